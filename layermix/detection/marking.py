"""From the logits of tokens to marked words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from layermix.core.rows import Row
from layermix.datamodules.units import Units
from layermix.detection.calibration import Calibration, best_f1_threshold


class Suspect(NamedTuple):
    """A flagged span: `text` is `response[start:end]`, and `score` that of its worst word."""

    start: int
    end: int
    text: str
    score: float


@dataclass(frozen=True)
class Marker:
    """Platt's sigmoid for token logits, and the threshold with the best held-out F1.

    Attributes:
        checked: Whether it was fitted to span labels. If not, it marks whole sentences, and was
            fitted to each response's label by its worst sentence.
    """

    slope: float
    intercept: float
    threshold: float
    checked: bool

    @classmethod
    def fit(cls, units: Units, logits: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> Self:
        """From held-out (token,) `logits` of `rows`, and (row,) `labels`."""
        tokens = units.tokens(rows)
        tokens = tokens[~np.isnan(units.labels[tokens])]
        if checked := len(np.unique(units.labels[tokens])) == 2:
            values, targets = logits[tokens], units.labels[tokens].astype(np.int64)
            weights = np.diff(units.ranges[tokens])[:, 0]
        else:
            spans = map(units.span, rows)
            values = np.array([_by_sentence(logits[s], units.sentences[s]).max() for s in spans])
            targets, weights = labels[rows], None
        platt = Calibration.fit(values, targets)
        return cls(
            platt.slope,
            platt.intercept,
            best_f1_threshold(platt(values), targets, weights),
            checked,
        )

    def mark(self, response: str, units: Units, row: int, logits: np.ndarray) -> list[Suspect]:
        """The runs of flagged tokens within each sentence, from one row's (token,) `logits`."""
        ranges, sentences = units.ranges[units.span(row)], units.sentences[units.span(row)]
        logits = logits if self.checked else _by_sentence(logits, sentences)
        scores = expit(self.slope * logits.astype(np.float64) + self.intercept)
        flagged = np.flatnonzero(scores > self.threshold)
        breaks = np.flatnonzero((np.diff(flagged) > 1) | (np.diff(sentences[flagged]) > 0)) + 1
        found: list[Suspect] = []
        for run in np.split(flagged, breaks) if len(flagged) else ():
            start, end = _whole_words(response, int(ranges[run[0], 0]), int(ranges[run[-1], 1]))
            score = float(scores[run].max())
            if start >= end:
                continue
            if found and start < found[-1].end:  # two runs within one word
                start, score = found[-1].start, max(score, found.pop().score)
            found.append(Suspect(start, end, response[start:end], score))
        return found


def _by_sentence(logits: np.ndarray, sentences: np.ndarray) -> np.ndarray:
    """(token,) the mean of each token's sentence."""
    return (np.bincount(sentences, logits) / np.bincount(sentences).clip(min=1))[sentences]


def _whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """The range without its outer blanks, and with the rest of any word that it cuts."""
    part = text[start:end]
    start, end = end - len(part.lstrip()), start + len(part.rstrip())

    def inside_word(at: int) -> bool:
        # Scripts without spaces have no word edges to go by.
        return 0 < at < len(text) and all(
            c.isalnum() and c < "\u0e00" for c in text[at - 1 : at + 1]
        )

    if start < end:
        while inside_word(start):
            start -= 1
        while inside_word(end):
            end += 1
    return start, end


def cross_mark(
    rows: Sequence[Row], units: Units, logits: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> list[list[Suspect]]:
    """Each tested row's spans, by a marker that was fitted to the other folds."""
    found: list[list[Suspect]] = [[] for _ in rows]
    for fold in range(folds.max() + 1):
        marker = Marker.fit(units, logits, labels, np.flatnonzero((folds >= 0) & (folds != fold)))
        for row in np.flatnonzero(folds == fold).tolist():
            found[row] = marker.mark(rows[row].response, units, row, logits[units.span(row)])
    return found


def span_counts(rows: Sequence[Row], found: Sequence[Sequence[Suspect]]) -> np.ndarray:
    """(row, 3) characters that are in both, in a suspect span, and in a true one."""
    counts = np.zeros((len(rows), 3), np.int64)
    for index, (row, suspects) in enumerate(zip(rows, found, strict=True)):
        if row.spans is not None:
            ours, true = (
                {at for s in own for at in range(s[0], s[1])} for own in (suspects, row.spans)
            )
            counts[index] = len(ours & true), len(ours), len(true)
    return counts
