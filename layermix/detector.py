"""A trained probe with all that is needed to score new text."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from scipy.special import expit
from torch import Tensor

from layermix.datamodules.activations import Activations, require_sites
from layermix.datamodules.errors import InputError, check_version
from layermix.datamodules.files import atomically
from layermix.devices import best_device
from layermix.llm.model import LanguageModel
from layermix.llm.settings import LLMSettings, ModelSettings
from layermix.probes.base import FORMAT_VERSION, Probe, rebuild

DESCRIPTION = "detector.json"
WEIGHTS = "weights.safetensors"


class Detector:
    """Scores responses from 0 to 1; a higher score is more likely hallucinated.

    Args:
        probe: A trained probe.
        device: Where the model and the probe run. The default is the fastest.
        llm: Where to find the model and how to load it, if not as in training.
    """

    def __init__(
        self, probe: Probe, device: str | None = None, llm: ModelSettings | None = None
    ) -> None:
        if not probe.sites:
            raise InputError("This probe has not been trained. Fit it, or load a checkpoint.")
        self.device, self._llm = best_device(device), llm or ModelSettings()
        self.probe = probe.eval().to(self.device)

    @classmethod
    def load(
        cls, path: str | Path, device: str | None = None, llm: ModelSettings | None = None
    ) -> Self:
        """Open a detector folder, or a run folder that has one. The model loads on first use."""
        folder = Path(path).expanduser()
        if (folder / "detector").is_dir():
            folder /= "detector"
        if not (folder / DESCRIPTION).is_file():
            raise InputError(f"{path} has no {DESCRIPTION}. Name the `detector` folder of a run.")
        try:
            description = json.loads((folder / DESCRIPTION).read_bytes())
            version, checksum = description["format_version"], description.pop("checksum", None)
            weights = (folder / WEIGHTS).read_bytes()
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"The detector in {folder} is damaged. Copy it again.") from error
        check_version(version, FORMAT_VERSION, f"The detector in {folder}")
        if checksum != _checksum(description, weights):
            raise InputError(f"The detector in {folder} is damaged or edited. Copy it again.")
        probe = rebuild(description, folder)
        probe.load_state_dict(safetensors.torch.load(weights))
        return cls(probe, device, llm)

    def save(self, path: str | Path) -> None:
        """Write JSON and safetensors into a new folder."""
        folder = Path(path).expanduser()
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Save the detector to a new folder.")
        state = self.probe.state_dict()
        weights = safetensors.torch.save(
            {k: v.cpu().contiguous().clone() for k, v in state.items()}
        )
        description = self.probe.describe()
        description["checksum"] = _checksum(description, weights)
        with atomically(folder) as partial:
            partial.mkdir()
            (partial / WEIGHTS).write_bytes(weights)
            (partial / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")

    def score(
        self,
        prompts: str | Sequence[str] | None,
        responses: str | Sequence[str] | None = None,
        *,
        progress: bool = False,
    ) -> np.ndarray:
        """(row,) scores of prompts with their responses, or of single texts.

        One prompt may stand for all the responses.
        """
        prompts, responses = _pair(prompts, responses)
        scores = np.empty(len(responses))
        if responses:
            model = self.model
            tokens = model.encoder.encode(prompts, responses)
            batches = model.extractor.plan(tokens, range(len(tokens)))
            for rows, hidden in model.run(tokens, batches, self.probe.sites, progress):
                scores[rows] = self._score(hidden)
        return scores

    def score_hidden(self, hidden: Tensor | np.ndarray) -> np.ndarray:
        """(row,) scores of (row, layer, width) last-token states that hold every layer."""
        activations = Activations.from_array(hidden)
        if activations.width != self.probe.width:
            raise InputError(
                f"The detector reads states of width {self.probe.width}, not {activations.width}. "
                "Use activations from the model that it was trained on."
            )
        require_sites(self.probe.sites, activations.sites)
        return np.concatenate([self._score(part) for part in activations.chunks(self.probe.sites)])

    @cached_property
    def model(self) -> LanguageModel:
        """The language model, checked to be the one that the probe was trained on."""
        origin, llm = self.probe.origin, self._llm
        if origin is None:
            raise InputError(
                "This detector was trained on activations made elsewhere, so it cannot read text. "
                "Give it activations: an .npz or .safetensors file, or `score_hidden` in Python."
            )
        settings = LLMSettings(
            name=llm.name or origin.model,
            revision=None if llm.name not in (None, origin.model) else origin.revision,
            dtype=llm.dtype or origin.dtype,  # type: ignore[arg-type]
            format=origin.format,
            template=origin.template,
            max_length=origin.max_length,
            device_map=llm.device_map,
            trust_remote_code=llm.trust_remote_code,
        )
        model = LanguageModel(settings, self.device)
        for part in ("weights", "tokenizer"):
            if getattr(model.origin, part) != getattr(origin, part):
                raise InputError(
                    f"{model.name} does not have the {part} that this detector was trained on. "
                    f"Name an unchanged copy of {origin.model} with --llm.name, or train again."
                )
        return model

    @torch.inference_mode()
    def _score(self, hidden: Tensor) -> np.ndarray:
        return expit(self.probe(hidden.to(self.device)).cpu().double().numpy())


def _checksum(description: dict[str, Any], weights: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(description, sort_keys=True).encode() + weights)


def _pair(prompts: Any, responses: Any) -> tuple[list[str], list[str]]:
    if responses is None:
        prompts, responses = None, prompts
    responses = [responses] if isinstance(responses, str) else list(responses)
    shared = prompts is None or isinstance(prompts, str)
    prompts = [prompts or ""] * len(responses) if shared else list(prompts)
    if len(prompts) != len(responses):
        raise InputError(f"There are {len(prompts)} prompts for {len(responses)} responses.")
    for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        if not (isinstance(prompt, str) and isinstance(response, str) and response.strip()):
            raise InputError(f"Row {row} (counted from 0) must be text, with a non-empty response.")
    return prompts, responses
