"""A trained probe with all that is needed to score new text."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from layermix.core.devices import best_device
from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.core.rows import Row
from layermix.core.sentences import sentence_rows
from layermix.core.sites import Origin, Site, require_origin
from layermix.datamodules.batches import Batch
from layermix.datamodules.units import Units
from layermix.detection import answering, stored
from layermix.detection.calibration import Calibration
from layermix.detection.familiarity import SAMPLE_ROWS, Watchman
from layermix.detection.hidden import at_sites
from layermix.detection.marking import Marker, Suspect
from layermix.detection.reading import as_batch, read_batches
from layermix.detection.results import Answer, Assessment
from layermix.detection.stream import Stream
from layermix.llm.attention import Prefixes
from layermix.llm.model import LanguageModel
from layermix.llm.passes import report_long, tokenise, units_of
from layermix.llm.settings import ModelSettings
from layermix.numerics.collector import Collector
from layermix.sources.arguments import prompts_from, rows_from
lazy from layermix.datamodules import ActivationDataModule
lazy from layermix.probes import Probe

log = logging.getLogger(__name__)


class Detector:
    """Scores responses with the probability that they are hallucinated. Threads can share one.

    Args:
        probe: A trained probe. Until `calibrate` is called, scores are raw, with no threshold.
        device: Where the model and the probe run. The default is the fastest.
        llm: Where to find the model and how to load it, if not as in training.
        model: The language model, if it is loaded already. It is never hooked or changed.

    Attributes:
        target: What the threshold keeps to. It may be changed.
        results: What was measured in training, as in `results.json`.
        unit: `sentence` if it was trained on sentences. A response then scores as its worst one.
    """

    def __init__(
        self,
        probe: Probe | stored.Contents,
        device: str | None = None,
        llm: ModelSettings | None = None,
        model: Any = None,
    ) -> None:
        contents = probe if isinstance(probe, stored.Contents) else stored.Contents.of(probe)
        self.device = best_device(device or getattr(model, "device", None))
        self.description = contents.description
        self.probe = contents.scorer().to(self.device)
        self.familiarity = contents.familiarity.to(self.device)
        self.calibration = contents.calibration
        self.marker = contents.marker
        self.target = contents.target
        self.unit = contents.unit
        self.results = contents.results
        self.fingerprints = contents.fingerprints
        self._stored = contents
        self._llm, self._loaded = coerce(ModelSettings, llm), model
        self._model: LanguageModel | None = None
        self._lock = threading.Lock()
        self._watchman = Watchman()
        self._said: set[str] = set()

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | None = None,
        llm: ModelSettings | None = None,
        model: Any = None,
    ) -> Self:
        """Open a detector folder, a run folder or a hub id. The model loads on first use."""
        contents = stored.read(path, coerce(ModelSettings, llm).trust_remote_code)
        return cls(contents, device, llm, model)

    def save(self, path: str | Path) -> None:
        """Write JSON and safetensors into a new folder."""
        stored.write(path, self._contents())

    def digest(self) -> str:
        """Changes with anything that `save` would write."""
        return stored.seal(self._contents())[0]["checksum"]

    def _contents(self) -> stored.Contents:
        return replace(
            self._stored,
            calibration=self.calibration,
            threshold=self.threshold if self.calibration else None,
            target=self.target,
            marker=self.marker,
            unit=self.unit,
            results=self.results,
            fingerprints=self.fingerprints,
        )

    @property
    def sites(self) -> list[Site]:
        return self.probe.sites

    @property
    def layers(self) -> list[int]:
        """The decoder blocks whose states it reads, from 0."""
        if self.sites[0].signal == "evidence":
            return list(range(self.sites[0].layer + 1))
        return sorted({site.layer for site in self.sites})

    @property
    def locates(self) -> bool:
        """Whether it says where in a response the fault is."""
        return self.marker is not None or self.unit == "sentence"

    @property
    def origin(self) -> Origin:
        if self._stored.origin is None:
            raise InputError(
                "This detector was trained on activations made elsewhere, so it cannot read text. "
                "Give it activations: an .npz or .safetensors file, or `score_hidden` in Python."
            )
        return self._stored.origin

    @property
    def model(self) -> LanguageModel:
        """The language model, checked to be the one that the probe was trained on."""
        with self._lock:
            if self._model is None:
                self._model = LanguageModel.of(self.origin, self._llm, self.device, self._loaded)
            return self._model

    @property
    def threshold(self) -> float:
        """Scores above it are flagged. It follows `target`."""
        if self.calibration is None:
            raise InputError("This detector has no threshold. Call `calibrate` with held-out rows.")
        kept = self._stored
        is_unchanged = self.calibration is kept.calibration and self.target == kept.target
        if self.results.get("words_alone") and self.target:
            raise InputError(
                "This detector was trained on too few factual responses to keep to a target. Leave "
                "the threshold as it is, or train with more of them."
            )
        if reason := self.calibration.shortfall(self.target):
            if self.target and not is_unchanged:
                raise InputError(f"{reason} Choose a looser target, or train on more rows.")
            self._warn_once(f"{reason} So the threshold does not keep its target.")
        if is_unchanged and kept.threshold is not None:
            return kept.threshold
        return self.calibration.threshold(self.target)

    def flags(self, scores: np.ndarray) -> np.ndarray:
        """(row,) above the threshold, or with no score because the response is empty."""
        return ~(scores <= self.threshold)

    def calibrate(self, data: ActivationDataModule, calibration: Calibration | None = None) -> Self:
        """Learn what is familiar from `data`'s training rows, and calibrate on the rest of them."""
        held, cpu = data.holding(self.sites), torch.device("cpu")
        require_origin(held.origin, held.width, self._stored.origin, self.description["width"])
        if calibration is None:
            rows = data.predict_rows
            if np.isin(rows, data.train_rows).any() or len(set(data.labels[rows])) < 2:
                raise InputError(
                    "Calibration needs held-out rows of both classes: use `data.subset`."
                )
            judged = Collector("dd")
            for batch in data.batches(self.sites, rows, cpu):
                judged.add(*self._judge(batch)[1:])
            logits, tokens = judged.columns()
            calibration = Calibration.fit(logits, data.labels[rows])
            if len(tokens) and data.reader:
                placed = np.zeros(len(data.reader.units.ranges))
                placed[data.reader.units.tokens(rows)] = tokens
                self.marker = Marker.fit(data.reader.units, placed, data.labels, rows)
        self.calibration = calibration
        sample = np.sort(np.random.default_rng(0).permutation(data.train_rows)[:SAMPLE_ROWS])
        self.familiarity.cpu().fit(data.batches([self.sites[len(self.sites) // 2]], sample, cpu))
        self.familiarity.to(self.device)
        return self

    def score(self, prompts: Any, responses: Any = None, contexts: Any = None) -> np.ndarray:
        """(row,) scores of prompts with their responses, of single texts, of chats or of a frame.

        A prompt is text or a list of chat messages. One prompt, or one context, may stand for all
        the responses. An empty response scores NaN.
        """
        rows = rows_from(prompts, responses, contexts)
        return self._reported(self.as_trained(rows) if contexts is None else rows).scores

    def locate(
        self, prompt: Any, response: str | None = None, context: Any = None
    ) -> list[Suspect]:
        """The flagged spans of one response."""
        if not self.locates:
            raise InputError(
                "This detector does not locate. Train one with --probe layermix_spans."
            )
        rows = rows_from(prompt, response, None if context is None else [context])
        if len(rows) != 1:
            raise InputError(
                f"`locate` takes one response, not {len(rows)}. Use `assess` for many."
            )
        return self._reported(rows).spans[0]

    def _reported(self, rows: Sequence[Row]) -> Assessment:
        found = self.assess(rows)
        report_long(int(found.windowed.sum()), int(found.cut.sum()), self.origin.max_length)
        return found

    def watch(
        self, prompt: Any = "", context: Any = None, prefixes: Prefixes | None = None
    ) -> Stream:
        """Read the context now, and then an answer as it is being written."""
        rows = prompts_from(prompt, None if context is None else [context])
        if len(rows) != 1:
            raise InputError(f"`watch` takes one prompt, not {len(rows)}.")
        return Stream(self, rows[0], prefixes)

    def score_hidden(self, hidden: Any) -> np.ndarray:
        """(row,) scores of states from any engine, with all the model's layers or just `layers`.

        `hidden` is (row, layer, width) last-token states, a dict of such arrays by pooling, or a
        (token, layer, width) array for each response.
        """
        return self.assess_hidden(hidden).scores

    def assess_hidden(self, hidden: Any) -> Assessment:
        width, depth = self.description["width"], self.description["depth"]
        return self.assess_states(at_sites(hidden, self.sites, width, depth))

    def assess_states(self, hidden: Tensor) -> Assessment:
        """Of (row, site, width) states at `sites`."""
        found = Assessment.blank(len(hidden))
        for rows in torch.arange(len(hidden)).split(1024):
            self.enter(found, rows.tolist(), {"hidden": hidden[rows]})
        self.notice(found.unfamiliar)
        return found

    def assess(self, rows: Sequence[Row], prefixes: Prefixes | None = None) -> Assessment:
        """All that there is to say of each row. `prefixes` keeps recent contexts between calls."""
        self.require_fields(rows)
        parts = [sentence_rows(row) if self.unit == "sentence" else [row] for row in rows]
        owners = np.array([n for n, own in enumerate(parts) for row in own if row.answer], np.int64)
        read = [row for own in parts for row in own if row.answer]
        found = Assessment.blank(len(read))
        if read:
            model = self.model
            tokens = tokenise(model.encoder, read)
            found.windowed[:] = [bool(own.windows) for own in tokens]
            found.cut[:] = [own.cut for own in tokens]
            units = units_of(read, tokens) if self.sites[0].pooling == "tokens" else None
            for numbers, states in read_batches(model.extractor, tokens, self.sites, prefixes):
                self.enter(found, numbers, as_batch(states, numbers, units), read, units)
        if self.unit == "sentence" and self.calibration:
            for n, flagged in enumerate(self.flags(found.scores)):
                if flagged and (place := read[n].part_of):
                    found.spans[n] = [Suspect(*place[1], read[n].response, found.scores[n].item())]
        self.notice(found.unfamiliar)
        return found.by_owner(owners, len(rows))

    def enter(
        self,
        found: Assessment,
        numbers: list[int],
        batch: Batch,
        rows: Sequence[Row] = (),
        units: Units | None = None,
    ) -> None:
        """Judge a batch, and write what it shows into `found` at `numbers`."""
        found.unfamiliar[numbers], logits, *tokens = self._judge(batch)
        found.scores[numbers] = (self.calibration or expit)(logits)
        if tokens and units and self.marker:
            edges = np.diff(units.offsets)[numbers].cumsum()[:-1]
            for n, own in zip(numbers, np.split(tokens[0], edges), strict=True):
                found.spans[n] = self.marker.mark(rows[n].response, units, n, own)

    def require_fields(self, rows: Sequence[Row], first: int = 0) -> None:
        """Raise if a row lacks a prompt or a context that every training row had."""
        for number, row in enumerate(rows, first):
            if row.answer and (lacking := set(self.origin.fields) - row.fields):
                name = min(lacking)
                raise InputError(
                    f"Row {number} (counted from 0) has no {name}, and this detector was trained "
                    f"with one in every row. Give it one; in a file, name its column with "
                    f"--data.{name}_column."
                )

    def as_trained(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Of rows whose contexts were found by a column's name, and not asked for.

        Format 1 passed over such a column, so its detectors still do: their scores must not move.
        """
        is_format_1 = self.origin.layout == 1 and self.description["trained_on"] is None
        if not (is_format_1 and any(row.context for row in rows)):
            return rows
        self._warn_once(
            "This detector is of format 1, which had no contexts, so the context column is not "
            "read. Train it again to use them. --data.context_column, or `contexts=` in Python, "
            "has them read all the same."
        )
        return [replace(row, context="") for row in rows]

    def notice(self, unfamiliar: np.ndarray) -> None:
        """Say, once each, what makes the scores doubtful."""
        self._watchman.note(unfamiliar)
        if self.results.get("has_skill") is False:
            self._warn_once(
                "This detector was not shown to be better than chance, by a held-out AUROC of "
                f"{self.results['auroc']:.3f} on {self.results['rows']} rows. Do not rely on its "
                "scores. Train on more rows, or with a larger model."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)

    def generate(
        self,
        prompts: Any,
        *,
        contexts: Any = None,
        stream: bool = False,
        seed: int | None = None,
        **settings: Any,
    ) -> Any:
        """Answer each prompt and score the answer: a list of `Answer`.

        `settings` are those of `GenerationSettings`, such as `max_new_tokens` and `temperature`.
        With `stream`, one prompt gives an iterator of `Update`, whose last has the result.
        """
        rows = prompts_from(prompts, contexts)
        return (answering.stream if stream else answering.answer)(self, rows, settings, seed)

    def best_of(self, prompt: Any, n: int = 4, context: Any = None, **settings: Any) -> Answer:
        """The least suspect of `n` sampled answers. `settings` are those of `generate`."""
        if n < 1:
            raise InputError("n must be at least 1.")
        settings.setdefault("temperature", 0.7)
        contexts = None if context is None else [context] * n
        answers = self.generate([prompt] * n, contexts=contexts, **settings)
        return min(answers, key=lambda answer: np.nan_to_num(answer.score, nan=np.inf))

    @torch.inference_mode()
    def _judge(self, batch: Batch) -> list[np.ndarray]:
        """Which rows are unfamiliar, their logits, and their tokens' if the probe has any."""
        batch = {name: _to(value, self.device) for name, value in batch.items()}
        logits = self.probe.judge(batch)
        if not logits[0].isfinite().all():
            raise InputError(
                "The model's states are not finite. Use --llm.dtype bfloat16 or float32."
            )
        return [self.familiarity(batch).cpu().numpy(), *(x.cpu().double().numpy() for x in logits)]


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: x.to(device) for key, x in value.items()}
    return value.to(device)
