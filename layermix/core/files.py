"""Writing files so that nothing half-written looks finished."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import xxhash


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    partial = _partial_in(path.parent)
    try:
        yield partial
        partial.replace(path)
    finally:
        _remove(partial)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, which `remove_abandoned` finds if this process is killed."""
    folder = _partial_in(parent)
    folder.mkdir()
    try:
        yield folder
    finally:
        _remove(folder)


def _partial_in(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f".{uuid.uuid4().hex}.partial"


def remove_abandoned(folder: Path, seconds: float = 0) -> None:
    """Remove what killed runs left half-written more than `seconds` ago."""
    for partial in list(folder.rglob(f".{'[0-9a-f]' * 32}.partial")):
        with suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime >= seconds:
                _remove(partial)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


class Journal:
    """Finished pieces of work, kept as JSON under a checksum so that a rerun can skip them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: object) -> Any:
        """What was stored under `key`, or None."""
        try:
            checksum, _, content = self._path(key).read_bytes().partition(b"\n")
        except FileNotFoundError:
            return None
        return json.loads(content) if checksum == digest(content).encode() else None

    def put(self, key: object, value: Any) -> None:
        with atomically(self._path(key)) as partial:
            content = json.dumps(value).encode()
            partial.write_bytes(digest(content).encode() + b"\n" + content)

    def recall(self, key: object, compute: Callable[[], Any]) -> Any:
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        return value

    def _path(self, key: object) -> Path:
        return self.folder / digest(key)


def digest(value: object) -> str:
    """Of bytes, or of any value whose `repr` says all about it."""
    return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else ascii(value).encode())


def format_bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def cache_root(cache_dir: str | Path | None = None) -> Path:
    """`cache_dir`, else $LAYERMIX_CACHE, else the user's cache folder."""
    chosen = cache_dir or os.environ.get("LAYERMIX_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("layermix")
