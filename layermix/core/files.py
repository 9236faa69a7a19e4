"""Writing files so that nothing half-written looks finished."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        _remove(partial)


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
    """Finished pieces of work, kept as JSON so that a rerun can skip them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: object) -> Any:
        """What was stored under `key`, or None."""
        try:
            return json.loads(self._path(key).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def put(self, key: object, value: Any) -> None:
        with atomically(self._path(key)) as partial:
            partial.write_text(json.dumps(value))

    def recall(self, key: object, compute: Callable[[], Any]) -> Any:
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        return value

    def _path(self, key: object) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.json"


def format_bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
