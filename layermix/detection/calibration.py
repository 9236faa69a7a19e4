"""From a probe's logits to probabilities and a threshold, learned on rows that it did not see."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import expit

from layermix.core.errors import InputError
from layermix.detection.target import Target
from layermix.numerics.outliers import tame
from layermix.numerics.solver import fit_logistic

BINS = 10


@dataclass(frozen=True)
class Calibration:
    """Platt's sigmoid, and the sorted held-out probabilities of each class."""

    slope: float
    intercept: float
    factual: np.ndarray
    hallucinated: np.ndarray

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        """From (row,) held-out logits. A wild one counts as no more than very sure."""
        if not (finite := np.isfinite(logits)).all():
            raise InputError(
                f"Held-out row {finite.argmin()} (counted from 0) has no finite score. Remove it."
            )
        fit = fit_logistic(torch.tensor(tame(logits)[:, None]), torch.tensor(labels), None, 10.0)
        # A probe with no signal can get a negative slope by chance, which would reverse its order.
        slope = max(float(fit.weight), 1e-3) / float(fit.scale)
        intercept = float(fit.bias) - slope * float(fit.mean)
        held_out = expit(slope * logits.astype(np.float64) + intercept)
        return cls(slope, intercept, np.sort(held_out[labels == 0]), np.sort(held_out[labels == 1]))

    def rescaled(self, mean: float, deviation: float) -> Self:
        """The same for raw logits, if this one takes them standardised."""
        slope = self.slope / deviation
        return replace(self, slope=slope, intercept=self.intercept - slope * mean)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.slope * logits.astype(np.float64) + self.intercept)

    def threshold(self, target: Target) -> float:
        """Scores above it are flagged. It keeps the target, and makes no error that buys nothing.

        The bound is the conformal rank, which errs on the safe side. From there the threshold moves
        until the next row of the other class, and then stands in the middle of that gap.
        """
        factual, hallucinated = self.factual, self.hallucinated
        bounded = hallucinated if target.recall else factual
        errors = max(math.floor((len(bounded) + 1) * target.error_rate + 1e-9), 1) - 1
        if target.recall:
            low = _below(factual, hallucinated[errors])
            return _between(low, min(_above(hallucinated, low), hallucinated[errors]))
        high = _above(hallucinated, factual[-1 - errors])
        return max(_between(_below(factual, high), high), float(factual[-1 - errors]))

    def shortfall(self, target: Target) -> str | None:
        """Why its rows cannot show the target, if so. The threshold is then the nearest one."""
        return target.shortfall(len(self.factual), len(self.hallucinated))


def _below(ordered: np.ndarray, value: float) -> float:
    """The next probability below `value`, or 0."""
    index = ordered.searchsorted(value, "left")
    return float(ordered[index - 1]) if index else 0.0


def _above(ordered: np.ndarray, value: float) -> float:
    """The next probability above `value`, or 1."""
    index = ordered.searchsorted(value, "right")
    return float(ordered[index]) if index < len(ordered) else 1.0


def _between(low: float, high: float) -> float:
    """The middle, which rounding may not carry up to `high`."""
    return float(min((low + high) / 2, np.nextafter(high, -np.inf)))


def spread(logits: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of (row,) logits, on which a wild one has little effect."""
    tamed = tame(logits.astype(np.float64))
    return float(tamed.mean()), float(tamed.std()) or 1.0


def _splits(folds: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, masks of the other folds' rows and of its own. Fold -1 is in neither."""
    tested = folds >= 0
    if len(names := np.unique(folds[tested])) < 2:
        raise ValueError("A threshold is chosen on the other folds, so there must be two or more.")
    return [(tested & (folds != fold), folds == fold) for fold in names]


def cross_calibrate(
    logits: np.ndarray, labels: np.ndarray, folds: np.ndarray, target: Target
) -> tuple[np.ndarray, np.ndarray]:
    """(row,) probabilities and flags, each fold's from a calibration on the other folds.

    Rows of fold -1 get NaN and no flag.
    """
    probabilities, flagged = np.full(len(labels), np.nan), np.zeros(len(labels), dtype=bool)
    for others, test in _splits(folds):
        calibration = Calibration.fit(logits[others], labels[others])
        probabilities[test] = calibration(logits[test])
        flagged[test] = probabilities[test] > calibration.threshold(target)
    return probabilities, flagged


def best_f1_threshold(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Flagging the (row,) scores above it gives the best F1, where a row counts `weights` times."""
    values, index = np.unique(scores, return_inverse=True)
    counts = np.ones(len(scores)) if weights is None else weights
    flagged, found = (np.bincount(index, w)[::-1].cumsum() for w in (counts, counts * labels))
    f1 = 2 * found / (flagged + found[-1]).clip(min=1e-30)
    lowest = len(values) - 1 - int(f1.argmax())
    # In the scores' own precision, because that is how numpy will compare them.
    high = values[lowest]
    return _between(values[lowest - 1] if lowest else high, high)


def cross_flags(scores: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(row,) each fold flagged at the threshold with the best F1 on the others."""
    flagged = np.zeros(len(labels), dtype=bool)
    for others, test in _splits(folds):
        flagged[test] = scores[test] > best_f1_threshold(scores[others], labels[others])
    return flagged


def reliability(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Ten bins of equal count: their mean probability, hallucinated share and size."""
    tested = int((~np.isnan(probabilities)).sum())  # NaN sorts last
    bins = np.array_split(np.argsort(probabilities, kind="stable")[:tested], min(BINS, tested))
    return {
        "predicted": np.array([probabilities[rows].mean() for rows in bins]),
        "observed": np.array([labels[rows].mean() for rows in bins]),
        "rows": np.array([len(rows) for rows in bins]),
    }


def rates(probabilities: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """What the flags and probabilities reach on the rows that have a probability."""
    tested = ~np.isnan(probabilities)
    probabilities, flagged, labels = probabilities[tested], flagged[tested], labels[tested]
    bins = reliability(probabilities, labels)
    gaps = np.abs(bins["predicted"] - bins["observed"])
    return {
        "false_positive_rate": float(flagged[labels == 0].mean()),
        "recall": float(flagged[labels == 1].mean()),
        "precision": float(labels[flagged].sum() / max(flagged.sum(), 1)),
        "calibration_error": float(np.average(gaps, weights=bins["rows"])),
        "brier": float(np.square(probabilities - labels).mean()),
        "brier_of_base_rate": float(labels.var()),
    }
