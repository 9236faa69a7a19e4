"""A detector's folder: JSON and safetensors under one checksum, and never a pickle."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from torch import Tensor

from layermix.core.errors import InputError, check_version
from layermix.core.files import atomically
from layermix.probes.base import FORMAT_VERSION
from layermix.sources.hub import HUB_ID

DESCRIPTION = "detector.json"
WEIGHTS = "weights.safetensors"


def seal(description: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], bytes]:
    """The description with its checksum, and the tensors as bytes."""
    weights = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})
    return description | {"checksum": _checksum(description, weights)}, weights


def write(path: str | Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder = Path(path).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Save the detector to a new folder.")
    sealed, weights = seal(description, tensors)
    with atomically(folder) as partial:
        partial.mkdir()
        (partial / WEIGHTS).write_bytes(weights)
        (partial / DESCRIPTION).write_text(json.dumps(sealed, indent=2) + "\n")


def read(source: str | Path, trusted: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """From a detector or run folder, or the hub. Only a `trusted` download may name imports."""
    folder = Path(source).expanduser()
    on_hub = isinstance(source, str) and re.fullmatch(HUB_ID, source) and not folder.parent.exists()
    if on_hub:
        folder = _download(str(source))
    if (folder / "detector").is_dir():
        folder /= "detector"
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{source} has no {DESCRIPTION}. Name the `detector` folder of a run.")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        version, checksum = description["format_version"], description.pop("checksum", None)
        weights = (folder / WEIGHTS).read_bytes()
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"The detector in {folder} is damaged. Copy it again.") from error
    check_version(version, FORMAT_VERSION, f"The detector in {folder}")
    if checksum != _checksum(description, weights):
        raise InputError(f"The detector in {folder} is damaged or edited. Copy it again.")
    foreign = re.search(
        r'"class_path": (?!"layermix\.probes\.\w+")([^,}]*)', json.dumps(description)
    )
    if on_hub and foreign and not trusted:
        raise InputError(
            f"{source} would import {foreign[1]}. If you trust it, pass --llm.trust_remote_code "
            "true."
        )
    return description, safetensors.torch.load(weights)


def _download(name: str) -> Path:
    import huggingface_hub

    files = [prefix + file for prefix in ("", "detector/") for file in (DESCRIPTION, WEIGHTS)]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} is not a folder, and it could not be fetched from the hub. Check the name and "
            "the connection; for a private one, run `hf auth login`."
        ) from error


def _checksum(description: dict[str, Any], weights: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(description, sort_keys=True).encode() + weights)
