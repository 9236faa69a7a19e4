"""Finding a model's files and naming them by their content, without loading them."""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import errors
from safetensors.torch import load_file
from transformers.utils.hub import cached_file

from layermix.datamodules.errors import InputError, causes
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


def weight_files(name: str, commit: str | None) -> list[Path]:
    """The files that hold the weights, downloaded if need be."""
    found = (_fetch(name, commit, file, required=False) for file in WEIGHT_FILES)
    main = next(filter(None, found), None)
    if main is None:
        raise InputError(
            f"{name} has no weights here: expected one of {', '.join(WEIGHT_FILES)}. If it is on "
            "the hub, check the connection."
        )
    if main.suffix != ".json":
        return [main]
    names = sorted(set(json.loads(main.read_text())["weight_map"].values()))
    with ThreadPoolExecutor() as pool:
        return [*filter(None, pool.map(partial(_fetch, name, commit), names))]


def weights_digest(name: str, commit: str | None, memo: Path) -> str:
    """A digest of all that decides the model's outputs. `memo` remembers large files' hashes."""
    files = [*filter(None, [_fetch(name, commit, "config.json")]), *weight_files(name, commit)]
    if commit is None:  # transformers also loads an adapter or code that lies in the folder
        files += sorted([*Path(name).glob("adapter_*"), *Path(name).glob("modeling_*.py")])
    with ThreadPoolExecutor() as pool:
        hashes = pool.map(partial(_sha256, memo=memo), files)
    return xxhash.xxh3_128_hexdigest(" ".join(hashes).encode())


def holds_weights(model: Any, files: Sequence[Path]) -> bool:
    """Whether a loaded model has these files' weights, judged by the first row of every tensor."""
    live, compared = model.state_dict(), 0
    for path in files:
        is_safe = path.suffix == ".safetensors"
        stored = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
        for key, theirs in stored.items():
            ours = live.get(key, live.get(f"{model.base_model_prefix}.{key}"))
            if ours is None or not ours.ndim or ours.is_meta or not ours.is_floating_point():
                continue
            # Either may have been rounded to half precision on the way.
            a, b = ours[0].cpu().float(), theirs[0].float()
            if a.shape != b.shape or not torch.allclose(a, b, rtol=2**-8, atol=1e-7):
                return False
            compared += 1
    # An adapter leaves the stored tensors as they were, and adds its own.
    return compared > 0 and not any("lora_" in key for key in live)


def explain_failure(name: str, error: BaseException) -> str:
    """Why a model did not load, and what to do about it."""
    if "trust_remote_code" in str(error):
        return (
            f"{name} comes with its own Python code. If you trust it, pass "
            "--llm.trust_remote_code true."
        )
    for cause in causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on its hub page, then run `hf auth login`."
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is neither a folder nor a model on the hub. Check --llm.name; for a "
                "private model, run `hf auth login`."
            )
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes(error)):
        return (
            f"{name} has not been downloaded, and the hub cannot be reached. Check the "
            "connection, or give --llm.name a local folder."
        )
    return f"Cannot load the model {name}: {error}"


def _fetch(name: str, commit: str | None, file: str, required: bool = True) -> Path | None:
    path = cached_file(name, file, revision=commit, _raise_exceptions_for_missing_entries=required)
    return Path(path) if path else None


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
