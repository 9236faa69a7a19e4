"""Finding a model's files and naming them by their content, without loading them."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from layermix.core.errors import InputError, causes
from layermix.core.files import atomically

# In the order in which transformers prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class ModelFiles:
    """One commit of a model on the hub, or a local folder, whose `commit` is None.

    Attributes:
        adapter: The config file of a PEFT adapter, if there is one.
        base: What holds the model's own config and weights: this, or the model that it adapts.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.commit, self.is_folder = name, revision, Path(name).is_dir()
        self.offline = self.is_folder or not _hub_answers(name, revision)
        config, self.adapter = self.fetch("config.json"), None
        with suppress(errors.GatedRepoError):  # what was downloaded stays usable without a login
            self.adapter = self.fetch("adapter_config.json")
        if not (found := config or self.adapter):
            if self.offline and not self.is_folder:
                raise InputError(_not_downloaded(name))
            raise InputError(f"{name} has no config.json. Name a model saved by transformers.")
        self.folder, self.commit = found.parent, None if self.is_folder else found.parent.name
        self.base = self
        # transformers' rule: only a folder can hold both an adapter and its model.
        if self.adapter and not (config and self.is_folder):
            stated = json.loads(self.adapter.read_text())
            if (base := stated.get("base_model_name_or_path")) in (None, "", name):
                raise InputError(f"Set base_model_name_or_path in {self.adapter} to its model.")
            self.base = ModelFiles(base, stated.get("revision"))

    @property
    def options(self) -> dict[str, Any]:
        """For the loaders of transformers and of the hub."""
        return {"revision": self.commit, "local_files_only": self.offline}

    def weights(self, names: tuple[str, ...] = WEIGHT_FILES) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""
        main = self._first(*names)
        if main.suffix != ".json":
            return [main]
        shards = sorted(set(json.loads(main.read_text())["weight_map"].values()))
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self._first, shards))

    def digest(self, memo: Path) -> str:
        """Of all that decides the model's outputs. `memo` remembers large files' hashes."""
        if self.base is not self:
            first, files = [self.base.digest(memo)], self.weights(ADAPTER_FILES)
            files.append(self.folder / "adapter_config.json")
        else:
            first, files = [], [self.folder / "config.json", *self.weights()]
            if self.is_folder:  # transformers also loads an adapter or code that lies there
                files += sorted(
                    [*self.folder.glob("adapter_*"), *self.folder.glob("modeling_*.py")]
                )
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(partial(_sha256, memo=memo), files)
        return xxhash.xxh3_128_hexdigest(" ".join([*first, *hashes]).encode())

    def fetch(self, file: str) -> Path | None:
        """The file, downloaded if need be, or None if it cannot be had."""
        if self.is_folder:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file, **self.options))
        except errors.EntryNotFoundError:
            return None

    def _first(self, *names: str) -> Path:
        if found := next(filter(None, map(self.fetch, names)), None):
            return found
        raise InputError(
            f"{self.name} has no weights here: expected {' or '.join(names)}. If it is on the "
            "hub, check the connection."
        )


def _hub_answers(name: str, revision: str | None) -> bool:
    """Asked once: without a network, the loaders would retry every file for half a minute."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
    except errors.HfHubHTTPError as error:
        return error.response.status_code < 500  # a refusal is for the loaders to explain
    except Exception:  # each HTTP library has its own classes for a failed connection
        return False
    return True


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
        return _not_downloaded(name)
    return f"Cannot load the model {name}: {error}"


def _not_downloaded(name: str) -> str:
    return (
        f"{name} has not been downloaded, and the hub cannot be reached. Check the connection, or "
        "give --llm.name a local folder."
    )


def _sha256(path: Path, memo: Path) -> str:
    # The hub's cache names a large file by its SHA-256. After a Xet download, that name is itself
    # a link to a file with another kind of name, so links are followed one at a time.
    while path.is_symlink():
        path = path.parent / path.readlink()
        if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
            return path.name
    path = path.resolve()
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
