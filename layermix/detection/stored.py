"""A detector's folder: JSON and safetensors under one checksum, and never a pickle."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor
lazy import huggingface_hub

from layermix.core.errors import InputError, check_version
from layermix.core.files import atomically
from layermix.core.formats import FORMAT_VERSION, migrated
from layermix.core.sites import Origin, Site
from layermix.detection.calibration import Calibration
from layermix.detection.familiarity import Familiarity
from layermix.detection.linear import LinearScorer, plain_weights
from layermix.detection.marking import Marker
from layermix.detection.target import Target
from layermix.sources.hub import HUB_ID
lazy from layermix.probes.base import rebuild

DESCRIPTION = "detector.json"
WEIGHTS = "weights.safetensors"
LOCATION = "model_folder.txt"  # a local path is kept apart from what gets shared


@dataclass(frozen=True)
class Contents:
    """All that a detector keeps. `description` and `weights` are its probe's."""

    description: dict[str, Any]
    weights: dict[str, Tensor]
    familiarity: Familiarity
    calibration: Calibration | None = None
    target: Target = field(default_factory=Target)
    threshold: float | None = None
    marker: Marker | None = None
    unit: str = "response"
    results: dict[str, Any] = field(default_factory=dict)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Hashes of the training questions, by which `adapt` and `evaluate` know seen rows."""
    template: Callable[[], Any] | None = None
    """Makes the probe, where its class is at hand and may not be importable."""

    @classmethod
    def of(cls, probe: Any) -> Self:
        if not hasattr(probe, "describe"):
            raise InputError(
                f"A Detector takes a trained probe, not a {type(probe).__name__}. To open a saved "
                "one, use `Detector.load(path)`."
            )
        if not probe.sites:
            raise InputError("This probe has not been trained. Fit it, or load a checkpoint.")
        probe.require_storable()
        weights = {
            name: tensor.detach().cpu().clone() for name, tensor in probe.state_dict().items()
        }
        description, weights = _plainest(probe.describe(), weights)
        return cls(description, weights, Familiarity(probe.width), template=probe.fresh)

    @cached_property
    def origin(self) -> Origin | None:
        return self.description["origin"] and Origin(**self.description["origin"])

    def scorer(self) -> Any:
        """The module that judges batches. Only one that is not linear needs its probe's class."""
        if self.description.get("linear"):
            return LinearScorer([Site(*site) for site in self.description["sites"]], self.weights)
        if self.template:
            (probe := self.template()).restore(self.description)
        else:
            probe = rebuild(self.description, "The detector")
        probe.load_state_dict(self.weights)
        return probe.eval()


def _plainest(
    description: dict[str, Any], weights: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A linear probe as plain weights, and any other as it is."""
    if description.get("linear") or (plain := plain_weights(description, weights)) is None:
        return description, weights
    return {k: v for k, v in description.items() if k != "members"} | {"linear": True}, plain


def seal(contents: Contents) -> tuple[dict[str, Any], bytes]:
    """The description with its checksum, and the tensors as bytes."""
    tensors = {f"probe.{name}": tensor for name, tensor in contents.weights.items()}
    tensors |= contents.familiarity.state_dict(prefix="familiarity.")
    tensors["fingerprints"] = torch.from_numpy(contents.fingerprints.view(np.int64))
    calibration = None
    if c := contents.calibration:
        line = {"slope": c.slope, "intercept": c.intercept}
        calibration = line | {"target": asdict(contents.target), "threshold": contents.threshold}
        tensors["held_out.factual"] = torch.from_numpy(c.factual)
        tensors["held_out.hallucinated"] = torch.from_numpy(c.hallucinated)
    description = _with_model(contents.description, _public_name) | {
        "calibration": calibration,
        "marker": contents.marker and asdict(contents.marker),
        "unit": contents.unit,
        "results": contents.results,
    }
    weights = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})
    return description | {"checksum": _checksum(description, weights)}, weights


def _unseal(description: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    def part(name: str) -> dict[str, Tensor]:
        return {
            k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(f"{name}.")
        }

    familiarity = Familiarity(description["width"])
    familiarity.load_state_dict(part("familiarity"))
    more = {"unit": description.pop("unit", "response"), "results": description.pop("results", {})}
    if marker := description.pop("marker", None):
        more["marker"] = Marker(**marker)
    if "fingerprints" in tensors:
        more["fingerprints"] = tensors["fingerprints"].numpy().view(np.uint64)
    if line := description.pop("calibration"):
        held_out = {name: tensor.numpy() for name, tensor in part("held_out").items()}
        more["calibration"] = Calibration(line["slope"], line["intercept"], **held_out)
        more |= {"target": Target(**line["target"]), "threshold": line["threshold"]}
    return Contents(*_plainest(description, part("probe")), familiarity, **more)


def _public_name(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model


def _with_model(description: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    origin = description["origin"]
    changed = {"origin": origin and origin | {"model": rename(origin["model"])}}
    if "members" in description:
        changed["members"] = [_with_model(member, rename) for member in description["members"]]
    return description | changed


def write(path: str | Path, contents: Contents) -> None:
    folder = Path(path).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Save the detector to a new folder.")
    sealed, weights = seal(contents)
    with atomically(folder) as partial:
        partial.mkdir()
        (partial / WEIGHTS).write_bytes(weights)
        (partial / DESCRIPTION).write_text(json.dumps(sealed, indent=2) + "\n")
        if contents.origin and Path(contents.origin.model).is_absolute():
            (partial / LOCATION).write_text(contents.origin.model, "utf-8")


def read(source: str | Path, trusted: bool) -> Contents:
    """From a detector or run folder, or the hub. Only a `trusted` download may name imports."""
    if not isinstance(source, str | PathLike):
        raise InputError(f"Name a detector by its folder or hub id, not a {type(source).__name__}.")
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
    if (folder / LOCATION).is_file():
        location = (folder / LOCATION).read_text("utf-8").strip()
        description = _with_model(description, lambda _: location)
    return _unseal(migrated(description, folder), safetensors.torch.load(weights))


def _download(name: str) -> Path:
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
