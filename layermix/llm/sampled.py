"""Training-free scores of how much a model's sampled answers differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layermix.core.errors import NotApplicable
from layermix.core.rows import Row, clean
from layermix.core.sites import Site
from layermix.llm.caching import Extraction
from layermix.llm.entailment import Entailment
from layermix.llm.meanings import inconsistency, semantic_entropy
from layermix.llm.settings import ENTAILMENT_MODEL
from layermix.llm.token_scores import EigenScore, eigenscore
from layermix.sources.cells import unpack
lazy from layermix.llm.training_free import Desk

HOW = "Draw them with `layermix generate --sampling.n 10`."


@dataclass(frozen=True)
class _OfSamples:
    """`column` holds each row's list of sampled answers."""

    column: str = "samples"

    def samples(self, desk: Desk) -> list[list[str]]:
        """Raises before any model is fetched if there are none."""
        if self.column not in desk.extras:
            raise NotApplicable(f"It needs a column {self.column!r} of sampled answers. {HOW}")
        cells = [unpack(cell) for cell in desk.extras[self.column]]
        for row, cell in enumerate(cells):
            is_texts = isinstance(cell, list) and all(isinstance(text, str) for text in cell)
            if not is_texts or len(cell) < 2:
                raise NotApplicable(
                    f"In row {row} (counted from 0), {self.column!r} is not a list of two or more "
                    f"sampled answers. {HOW}"
                )
        return [readable(cell) for cell in cells]


@dataclass(frozen=True)
class SemanticEntropy(_OfSamples):
    """Farquhar et al. 2024: the entropy of the samples' meanings, by their frequencies.

    Samples that restate their question need not be compared `with_question`.
    """

    name = "semantic_entropy"
    model: str = ENTAILMENT_MODEL
    with_question: bool = True

    def scores(self, desk: Desk) -> np.ndarray:
        samples = self.samples(desk)
        questions = [row.question if self.with_question else "" for row in desk.rows]
        return semantic_entropy(questions, samples, _judge(self.model, desk))


@dataclass(frozen=True)
class SelfCheck(_OfSamples):
    """Manakul et al. 2023: how likely a sample is to contradict a sentence of the response."""

    name = "selfcheck"
    model: str = ENTAILMENT_MODEL

    def scores(self, desk: Desk) -> np.ndarray:
        samples = self.samples(desk)
        return inconsistency([row.answer for row in desk.rows], samples, _judge(self.model, desk))


@dataclass(frozen=True)
class SampledEigenScore(_OfSamples):
    """Chen et al. 2024: the spread of the samples' last-token states, by default at mid depth."""

    name = "inside_sampled"
    layer: int | None = None

    def scores(self, desk: Desk) -> np.ndarray:
        samples = self.samples(desk)
        rows = [
            Row(row.prompt, text, row.context)
            for row, own in zip(desk.rows, samples, strict=True)
            for text in own
        ]
        sites = [Site(layer) for layer in EigenScore(self.layer).layers(desk.model.layers)]
        extraction = Extraction(desk.model, desk.model.encoder.encode(rows), desk.root)
        extraction.fill(sites, desk.processes)
        states = extraction.open(sites).read(sites)[:, 0].split([len(own) for own in samples])
        return np.array([float(eigenscore(own)) for own in states])


def readable(samples: Sequence[str]) -> list[str]:
    """As models read them. An empty sample has no token, so a full stop stands for it."""
    return [clean(text) or "." for text in samples]


def _judge(name: str, desk: Desk) -> Entailment:
    desk.model.unload()  # the device may not hold both
    return Entailment(name, desk.root, desk.processes)
