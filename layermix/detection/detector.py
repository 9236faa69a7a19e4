"""A trained probe with all that is needed to score new text."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.rows import Prompt, Row
from layermix.core.sites import Origin, require_sites
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Activations
from layermix.detection import stored as detector_files
from layermix.detection.calibration import Calibration, Target
from layermix.detection.familiarity import Familiarity, warn_if_unfamiliar
from layermix.fitting.devices import best_device
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings, LLMSettings, ModelSettings
from layermix.probes.base import Probe, rebuild
from layermix.sources.conversations import as_prompt


class Answer(NamedTuple):
    """A generated answer. An empty one has no state to read: it scores NaN, and is flagged."""

    text: str
    score: float
    flagged: bool


class Assessment(NamedTuple):
    """(row,) scores, and whether each row lies far from the training rows."""

    scores: np.ndarray
    unfamiliar: np.ndarray


class Detector:
    """Scores responses with the probability that they are hallucinated.

    Args:
        probe: A trained probe. Until `calibrate` is called, scores are raw, with no threshold.
        device: Where the model and the probe run. The default is the fastest.
        llm: Where to find the model and how to load it, if not as in training.
        model: The language model, if it is loaded already.
    """

    def __init__(
        self,
        probe: Probe,
        device: str | None = None,
        llm: ModelSettings | None = None,
        model: Any = None,
    ) -> None:
        if not probe.sites:
            raise InputError("This probe has not been trained. Fit it, or load a checkpoint.")
        self.device = best_device(device or (model and model.device))
        self._llm, self._loaded = llm or ModelSettings(), model
        self.probe = probe.eval().to(self.device)
        self.familiarity = Familiarity(probe.width).to(self.device)
        self.calibration: Calibration | None = None
        self.target = Target()

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | None = None,
        llm: ModelSettings | None = None,
        model: Any = None,
    ) -> Self:
        """Open a detector folder, a run folder or a hub id. The model loads on first use."""
        description, tensors = detector_files.read(path, bool(llm and llm.trust_remote_code))
        detector = cls(rebuild(description, path), device, llm, model)
        if stored := description["calibration"]:
            held_out = (
                tensors.pop(f"held_out.{name}").numpy() for name in ("factual", "hallucinated")
            )
            detector.calibration = Calibration(stored["slope"], stored["intercept"], *held_out)
            detector.target = Target(**stored["target"])
        detector._modules.load_state_dict(tensors)
        return detector

    def save(self, path: str | Path) -> None:
        """Write JSON and safetensors into a new folder."""
        detector_files.write(path, *self._stored())

    def digest(self) -> str:
        """Changes with anything that `save` would write."""
        return detector_files.seal(*self._stored())[0]["checksum"]

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors, stored = dict(self._modules.state_dict()), None
        if c := self.calibration:
            stored = {
                "slope": c.slope,
                "intercept": c.intercept,
                "target": asdict(self.target),
                "threshold": self.threshold,
            }
            tensors["held_out.factual"] = torch.from_numpy(c.factual)
            tensors["held_out.hallucinated"] = torch.from_numpy(c.hallucinated)
        return self.probe.describe() | {"calibration": stored}, tensors

    def calibrate(self, data: ActivationDataModule, calibration: Calibration | None = None) -> Self:
        """Learn what is familiar from `data`'s training rows, and calibrate on the rest of them."""
        if calibration is None:
            rows, sites = data.predict_rows, self.probe.sites
            if np.isin(rows, data.train_rows).any() or len(set(data.labels[rows])) < 2:
                raise InputError(
                    "Calibration needs held-out rows of both classes: use `data.subset`."
                )
            logits = [self._read(chunk)[0] for chunk in data.activations.chunks(sites, rows)]
            calibration = Calibration.fit(np.concatenate(logits), data.labels[rows])
        self.calibration = calibration
        self.familiarity.cpu().fit(data, self.probe.sites)
        self.familiarity.to(self.device)
        return self

    @property
    def threshold(self) -> float:
        """Scores above it are flagged. It follows `target`, which may be changed."""
        if self.calibration is None:
            raise InputError("This detector has no threshold. Call `calibrate` with held-out rows.")
        return self.calibration.threshold(self.target)

    def score(self, prompts: Any, responses: str | Sequence[str] | None = None) -> np.ndarray:
        """(row,) scores of prompts with their responses, or of single texts.

        A prompt is text or a list of chat messages. One may stand for all the responses.
        """
        return _noticed(self.assess(list(map(Row, *_pair(prompts, responses)))))

    def score_hidden(self, hidden: Tensor | np.ndarray) -> np.ndarray:
        """(row,) scores of (row, layer, width) last-token states that hold every layer."""
        activations = Activations.from_array(hidden)
        if activations.width != self.probe.width:
            raise InputError(
                f"The detector reads states of width {self.probe.width}, not {activations.width}. "
                "Use activations from the model that it was trained on."
            )
        require_sites(self.probe.sites, activations.sites)
        rows = torch.arange(len(activations)).split(activations.chunk_rows(self.probe.sites))
        batches = zip(map(Tensor.tolist, rows), activations.chunks(self.probe.sites), strict=True)
        return _noticed(self._assess(len(activations), batches))

    def assess(self, rows: Sequence[Row]) -> Assessment:
        """As `score`, for callers that judge the unfamiliar rows themselves."""
        if not rows:
            return self._assess(0, [])
        tokens = self.model.encoder.encode(rows)
        batches = self.model.extractor.plan(tokens, range(len(tokens)))
        return self._assess(len(tokens), self.model.run(tokens, batches, self.probe.sites))

    def generate(self, prompts: Any, *, seed: int | None = None, **settings: Any) -> list[Answer]:
        """Answer each prompt, and score the answer from the states of that same generation.

        `settings` are those of `GenerationSettings`, such as `max_new_tokens` and `temperature`.
        """
        options = GenerationSettings(**settings)
        threshold = self.threshold
        prompts = _prompts(prompts)
        if not all(prompts):
            raise InputError("A prompt to answer must not be empty.")
        if not prompts:
            return []
        ids = self.model.encoder.encode_prompts(list(map(Row, prompts)), options.max_new_tokens)
        generator, read = Generator(self.model, options, self.probe.sites), []
        texts: dict[int, str] = {}
        for number, rows in enumerate(plan_prompts(ids, options.batch_size)):
            answers = generator([ids[row] for row in rows], None if seed is None else seed + number)
            texts |= {row: answer.text for row, answer in zip(rows, answers, strict=True)}
            states = {
                row: a.hidden for row, a in zip(rows, answers, strict=True) if a.hidden is not None
            }
            if states:
                read.append((list(states), torch.stack(list(states.values()))))
        scores = _noticed(self._assess(len(ids), read)).tolist()
        return [
            Answer(texts[row], score, not score <= threshold) for row, score in enumerate(scores)
        ]

    def best_of(self, prompt: Any, n: int = 4, **settings: Any) -> Answer:
        """The least suspect of `n` sampled answers. `settings` are those of `generate`."""
        if n < 1:
            raise InputError("n must be at least 1.")
        settings.setdefault("temperature", 0.7)
        answers = self.generate([prompt] * n, **settings)
        return min(answers, key=lambda answer: np.nan_to_num(answer.score, nan=np.inf))

    @property
    def origin(self) -> Origin:
        if self.probe.origin is None:
            raise InputError(
                "This detector was trained on activations made elsewhere, so it cannot read text. "
                "Give it activations: an .npz or .safetensors file, or `score_hidden` in Python."
            )
        return self.probe.origin

    @cached_property
    def model(self) -> LanguageModel:
        """The language model, checked to be the one that the probe was trained on."""
        origin, llm = self.origin, self._llm
        loaded_from = getattr(self._loaded, "name_or_path", "")
        name = llm.name or (
            loaded_from if loaded_from and Path(loaded_from).is_dir() else origin.model
        )
        settings = LLMSettings(
            name=name,
            revision=origin.revision if name == origin.model else None,
            dtype=llm.dtype or origin.dtype,  # type: ignore[arg-type]
            format=origin.format,
            template=origin.template,
            max_length=origin.max_length,
            device_map=llm.device_map,
            trust_remote_code=llm.trust_remote_code,
        )
        model = LanguageModel(settings, self.device)
        self.require_own(model.origin)
        if self._loaded is not None:
            model.adopt(self._loaded)
        return model

    def require_own(self, other: Origin) -> None:
        for part in ("weights", "tokenizer"):
            if getattr(other, part) != getattr(self.origin, part):
                raise InputError(
                    f"{other.model} does not have the {part} that this detector was trained on. "
                    f"Name an unchanged copy of {self.origin.model} with --llm.name, or train "
                    "again."
                )

    @property
    def _modules(self) -> torch.nn.Module:
        return torch.nn.ModuleDict({"probe": self.probe, "familiarity": self.familiarity})

    def _assess(self, count: int, batches: Iterable[tuple[list[int], Tensor]]) -> Assessment:
        logits, unfamiliar = np.full(count, np.nan), np.zeros(count, dtype=bool)
        for rows, hidden in batches:
            logits[rows], unfamiliar[rows] = self._read(hidden)
        return Assessment((self.calibration or expit)(logits), unfamiliar)

    @torch.inference_mode()
    def _read(self, hidden: Tensor) -> tuple[np.ndarray, np.ndarray]:
        hidden = hidden.to(self.device)
        logits = self.probe(hidden)
        if not logits.isfinite().all():
            raise InputError(
                "The model's states are not finite. Use --llm.dtype bfloat16 or float32."
            )
        return logits.cpu().double().numpy(), self.familiarity(hidden).cpu().numpy()


def _noticed(assessment: Assessment) -> np.ndarray:
    warn_if_unfamiliar(int(assessment.unfamiliar.sum()), len(assessment.scores))
    return assessment.scores


def _prompts(prompts: Any) -> list[Prompt]:
    """One prompt or many, as a list."""
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    prompts = [prompts] if prompts and isinstance(prompts[0], dict) else prompts
    return [
        as_prompt(prompt, f"Prompt {row} (counted from 0)") for row, prompt in enumerate(prompts)
    ]


def _pair(prompts: Any, responses: Any) -> tuple[list[Prompt], list[str]]:
    if responses is None:
        prompts, responses = None, prompts
    responses = [responses] if isinstance(responses, str) else list(responses)
    prompts = _prompts("" if prompts is None else prompts)
    prompts = prompts * len(responses) if len(prompts) == 1 else prompts
    if len(prompts) != len(responses):
        raise InputError(f"There are {len(prompts)} prompts for {len(responses)} responses.")
    for row, response in enumerate(responses):
        if not (isinstance(response, str) and response.strip()):
            raise InputError(f"Row {row} (counted from 0) must be text, with a non-empty response.")
    return prompts, responses
