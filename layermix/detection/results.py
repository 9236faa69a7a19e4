"""What a detector returns."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from layermix.detection.marking import Suspect


class Answer(NamedTuple):
    """A judged answer. An empty one has no state to read: it scores NaN, and is flagged."""

    text: str
    score: float
    flagged: bool


class Verdict(NamedTuple):
    """The end of a stream. `cut` says that the model could not read all of the row."""

    text: str
    score: float
    flagged: bool
    spans: list[Suspect]
    cut: bool


class Update(NamedTuple):
    """A piece of an answer, the spans that are settled so far and, at the end, the result."""

    text: str
    spans: Sequence[Suspect]
    result: Verdict | None = None


class Assessment(NamedTuple):
    """One value a row."""

    scores: np.ndarray
    spans: list[list[Suspect]]
    unfamiliar: np.ndarray
    """Far from the training rows."""
    windowed: np.ndarray
    """Its context was read in several windows."""
    cut: np.ndarray
    """Some of its text did not fit in any."""

    @classmethod
    def blank(cls, count: int) -> Self:
        return cls(np.full(count, np.nan), [[] for _ in range(count)], *np.zeros((3, count), bool))

    def by_owner(self, owners: np.ndarray, count: int) -> Self:
        """For the rows that these are parts of. Each scores as its worst part, or NaN."""
        whole = self.blank(count)
        np.fmax.at(whole.scores, owners, self.scores)
        for ours, theirs in zip(whole[2:], self[2:], strict=True):
            np.logical_or.at(ours, owners, theirs)
        for owner, spans in zip(owners, self.spans, strict=True):
            whole.spans[owner].extend(spans)
        return whole
