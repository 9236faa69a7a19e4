"""Finding a model's files and naming them by their content, without loading them."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash
from transformers.utils.hub import cached_file

from layermix.datamodules.errors import InputError
from layermix.datamodules.files import atomically

# In the order in which transformers prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def resolve_revision(name: str, revision: str | None) -> str | None:
    """The hub commit that `revision` names now, or None for a local folder."""
    config = cached_file(name, "config.json", revision=revision)
    if config is None:
        raise InputError(
            f"{name} has no config.json. Name a model saved by transformers; merge a PEFT adapter "
            "into its base model first."
        )
    return None if Path(name).is_dir() else Path(config).parent.name


def weights_digest(name: str, commit: str | None, memo: Path) -> str:
    """A digest of all that decides the model's outputs. `memo` remembers large files' hashes."""

    def fetch(filename: str, required: bool = True) -> Path | None:
        path = cached_file(
            name, filename, revision=commit, _raise_exceptions_for_missing_entries=required
        )
        return Path(path) if path else None

    main = next(filter(None, (fetch(file, required=False) for file in WEIGHT_FILES)), None)
    if main is None:
        raise InputError(f"{name} has no weights: expected one of {', '.join(WEIGHT_FILES)}.")
    names = [main.name]
    if main.suffix == ".json":
        names = sorted(set(json.loads(main.read_text())["weight_map"].values()))
    with ThreadPoolExecutor() as pool:
        files = [*filter(None, pool.map(fetch, ["config.json", *names]))]
        if commit is None:  # transformers also loads an adapter or code that lies in the folder
            files += sorted([*main.parent.glob("adapter_*"), *main.parent.glob("modeling_*.py")])
        hashes = pool.map(partial(_sha256, memo=memo), files)
    return xxhash.xxh3_128_hexdigest(" ".join(hashes).encode())


def _sha256(path: Path, memo: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # the hub's cache names a large file by its SHA-256
    # The change time moves on every write, even one that keeps the modification time.
    stat = path.stat()
    state = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    note = memo / xxhash.xxh3_128_hexdigest(state.encode())
    if note.exists():
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > 2**24:
        with suppress(OSError), atomically(note) as temporary:  # a read-only cache is only slower
            temporary.write_text(digest)
    return digest
