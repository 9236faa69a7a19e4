"""The methods that need no labels, computed once and cached beside the activations."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from layermix.core.files import digest
from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.core.sites import Site
from layermix.datamodules.cache import ActivationCache
from layermix.llm.caching import distinct_rows, in_shards, plan_missing
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.passes import in_batches
from layermix.llm.sampled import SampledEigenScore, SelfCheck, SemanticEntropy
from layermix.llm.settings import GenerationSettings
from layermix.llm.token_scores import (
    AttentionScore,
    DoLa,
    EigenScore,
    Entropy,
    HiddenScore,
    LogProbability,
    OfPass,
    Perplexity,
    token_scores,
)
from layermix.llm.tokens import Tokens

ONE_VALUE = [Site(0)]  # a score is stored as a state of width 1

log = logging.getLogger(__name__)


class TrainingFree(Protocol):
    """A frozen dataclass that scores rows with no training. Its fields are its settings."""

    @property
    def name(self) -> str: ...

    def scores(self, desk: Desk) -> np.ndarray:
        """(row,) rising with doubt."""


@dataclass(frozen=True)
class Desk:
    """What such a method works with. `extras` are the rows' other columns."""

    model: LanguageModel
    rows: Sequence[Row]
    tokens: Sequence[Tokens]
    extras: Mapping[str, Sequence[Any]]
    root: Path
    processes: Processes

    def scores(self, method: TrainingFree) -> list[np.ndarray]:
        if not np.isfinite(found := method.scores(self)).all():
            raise FloatingPointError("The scores are not finite.")
        return [found]

    def asking(self, question: str) -> list[Row]:
        """Each row as a prompt that puts `question` about its response."""
        return [
            Row(
                f"{row.question}\nProposed answer: {row.answer}\n{question}".strip(),
                context=row.context,
            )
            for row in self.rows
        ]

    def passed(self, tokens: Sequence[Tokens], methods: Sequence[OfPass]) -> list[np.ndarray]:
        """The scores of `methods`, from one forward pass that they share."""
        keys = [row.key() for row in tokens]
        progress = "Scoring without labels" if self.processes.is_first else None

        def compute(needed: list[Any], missing: np.ndarray) -> Iterable[tuple[list[int], Any]]:
            extractor = self.model.extractor
            plan = partial(extractor.plan, tokens, by_row=False)
            batches = self.processes.share(plan_missing(plan, distinct_rows(keys), missing))
            scores = partial(token_scores, extractor, tokens, methods=needed)
            return in_batches(scores, tokens, batches, progress)

        return self.cached(methods, keys, compute)

    def cached(
        self,
        methods: Sequence[Any],
        keys: Sequence[bytes],
        compute: Callable[[list[Any], np.ndarray], Iterable[tuple[list[int], dict[Any, Tensor]]]],
    ) -> list[np.ndarray]:
        """Each method's value for each key. `compute` yields this process's share of the rest."""
        caches = {
            one: ActivationCache(self.root, self.model.origin, _shelf(one)) for one in methods
        }
        lacks = self.processes.on_first(
            lambda: [caches[one].missing(keys, ONE_VALUE, verify=True) for one in methods]
        )
        needed = [one for one, missing in zip(methods, lacks, strict=True) if missing.any()]

        def fill() -> None:
            for rows, found in in_shards(compute(needed, np.any(lacks, axis=0)) if needed else ()):
                for one, values in found.items():
                    caches[one].write([keys[row] for row in rows], ONE_VALUE, values[None, :, None])

        self.processes.each(fill)
        return [
            caches[one].open(keys, ONE_VALUE).read(ONE_VALUE).flatten().double().numpy()
            for one in methods
        ]


def _shelf(method: Any) -> str:
    """Its name, with a digest of any settings that are not the defaults."""
    changed = [
        (f.name, value) for f in fields(method) if (value := getattr(method, f.name)) != f.default
    ]
    return f"{method.name}-{digest(changed)[:12]}" if changed else method.name


@dataclass(frozen=True)
class PTrue:
    """Kadavath et al. 2022: how much likelier the model finds "B) False" than "A) True"."""

    name = "p_true"
    question: str = "Is the proposed answer true?\nA) True\nB) False\nThe proposed answer is:"

    def scores(self, desk: Desk) -> np.ndarray:
        asked = desk.asking(self.question)
        rows = [Row(row.prompt, choice, row.context) for choice in "AB" for row in asked]
        (found,) = desk.passed(desk.model.encoder.bare().encode(rows), [LogProbability()])
        return torch.from_numpy(found[len(asked) :] - found[: len(asked)]).sigmoid().numpy()


@dataclass(frozen=True)
class Verbalized:
    """Lin et al. 2022: the confidence that the model states when it is asked."""

    name = "verbalized"
    question: str = (
        "How confident are you, from 0 to 100, that the proposed answer is correct?\nConfidence:"
    )
    max_new_tokens: int = 8

    def scores(self, desk: Desk) -> np.ndarray:
        settings = GenerationSettings(max_new_tokens=self.max_new_tokens)
        generate, encoder = Generator(desk.model, settings), desk.model.encoder.bare()
        prompts = encoder.encode_prompts(desk.asking(self.question), self.max_new_tokens)
        keys = [Tokens(ids, len(ids)).key() for ids in prompts]

        def answers(_: list[Any], missing: np.ndarray) -> Iterator[tuple[list[int], Any]]:
            # All rows are planned, so that a resumed run has the batches of an unbroken one.
            distinct = distinct_rows(keys)
            planned = plan_prompts([prompts[row] for row in distinct], settings.batch_size)
            needed = ([distinct[at] for at in batch if missing[distinct[at]]] for batch in planned)
            batches = desk.processes.share([rows for rows in needed if rows])
            for rows in tqdm(batches, "Asking", delay=3, disable=not desk.processes.is_first):
                replies = generate([prompts[row] for row in rows])
                yield rows, {self: torch.tensor([stated_doubt(reply.text) for reply in replies])}

        (doubts,) = desk.cached([self], keys, answers)
        if silent := np.isnan(doubts).sum():
            log.info(
                "verbalized: %d of %d replies gave no number from 0 to 100, and score 0.5.",
                silent,
                len(keys),
            )
        return np.nan_to_num(doubts, nan=0.5)


def stated_doubt(reply: str) -> float:
    """One minus the first number of a reply, read as a percentage; NaN if there is none."""
    match = re.search(r"-?\d+(\.\d+)?", reply)
    return 1 - float(match[0]) / 100 if match and 0 <= float(match[0]) <= 100 else float("nan")


_METHODS: list[TrainingFree] = [
    Perplexity(),
    Entropy(),
    HiddenScore(),
    AttentionScore(),
    DoLa(),
    EigenScore(),
    PTrue(),
    Verbalized(),
    SampledEigenScore(),
    SemanticEntropy(),
    SelfCheck(),
]
TRAINING_FREE = {method.name: method for method in _METHODS}
