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
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
from safetensors.torch import load_file
from transformers.utils.hub import cached_file

from layermix.core.errors import InputError, causes
from layermix.core.files import atomically

# In the order in which transformers prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ModelFiles:
    """One commit of a model on the hub, or a local folder, whose `commit` is None."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.commit, is_folder = name, revision, Path(name).is_dir()
        self.offline = is_folder or not _hub_answers(name, revision)
        config = self._fetch("config.json")
        if config is None:
            raise InputError(
                f"{name} has no config.json. Name a model saved by transformers; merge a PEFT "
                "adapter into its base model first."
            )
        self.config, self.commit = config, None if is_folder else config.parent.name

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' loaders."""
        return {"revision": self.commit, "local_files_only": self.offline}

    def weights(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""
        main = next(
            filter(None, (self._fetch(file, required=False) for file in WEIGHT_FILES)), None
        )
        if main is None:
            raise InputError(
                f"{self.name} has no weights here: expected one of {', '.join(WEIGHT_FILES)}. If "
                "it is on the hub, check the connection."
            )
        if main.suffix != ".json":
            return [main]
        names = sorted(set(json.loads(main.read_text())["weight_map"].values()))
        with ThreadPoolExecutor() as pool:
            return [*filter(None, pool.map(self._fetch, names))]

    def digest(self, memo: Path) -> str:
        """Of all that decides the model's outputs. `memo` remembers large files' hashes."""
        files, folder = [self.config, *self.weights()], self.config.parent
        if self.commit is None:  # transformers also loads an adapter or code that lies there
            files += sorted([*folder.glob("adapter_*"), *folder.glob("modeling_*.py")])
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(partial(_sha256, memo=memo), files)
        return xxhash.xxh3_128_hexdigest(" ".join(hashes).encode())

    def _fetch(self, file: str, required: bool = True) -> Path | None:
        strict = {
            f"_raise_exceptions_for_{what}": required
            for what in ("missing_entries", "connection_errors")
        }
        path = cached_file(self.name, file, **self.options, **strict)
        return Path(path) if path else None


def _hub_answers(name: str, revision: str | None) -> bool:
    """Asked once: without a network, the loaders would retry every file for half a minute."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
    except errors.HfHubHTTPError as error:
        return error.response.status_code < 500  # a refusal is for the loaders to explain
    except Exception:  # each HTTP library has its own classes for a failed connection
        return False
    return True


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
