"""From a probe's logits to probabilities and a threshold, learned on rows that it did not see."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import expit

from layermix.detection.target import Target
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
        fit = fit_logistic(torch.from_numpy(logits[:, None]), torch.from_numpy(labels), None, 10.0)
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
        """Scores above it are flagged. The rank is the conformal one: it errs on the safe side."""
        if target.recall:
            missed = math.floor((len(self.hallucinated) + 1) * (1 - target.recall) + 1e-9)
            return float(np.nextafter(self.hallucinated[max(missed, 1) - 1], 0))
        rate = target.false_positive_rate or 0.1
        return float(self.factual[-max(math.floor((len(self.factual) + 1) * rate + 1e-9), 1)])


def cross_calibrate(
    logits: np.ndarray, labels: np.ndarray, folds: np.ndarray, target: Target
) -> tuple[np.ndarray, np.ndarray]:
    """(row,) probabilities and flags, each fold's from a calibration on the other folds."""
    probabilities, flagged = np.empty(len(labels)), np.empty(len(labels), dtype=bool)
    for fold in range(folds.max() + 1):
        test = folds == fold
        calibration = Calibration.fit(logits[~test], labels[~test])
        probabilities[test] = calibration(logits[test])
        flagged[test] = probabilities[test] > calibration.threshold(target)
    return probabilities, flagged


def reliability(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Ten bins of equal count: their mean probability, hallucinated share and size."""
    bins = np.array_split(np.argsort(probabilities, kind="stable"), min(BINS, len(labels)))
    return {
        "predicted": np.array([probabilities[rows].mean() for rows in bins]),
        "observed": np.array([labels[rows].mean() for rows in bins]),
        "rows": np.array([len(rows) for rows in bins]),
    }


def rates(probabilities: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    bins = reliability(probabilities, labels)
    gaps = np.abs(bins["predicted"] - bins["observed"])
    return {
        "false_positive_rate": float(flagged[labels == 0].mean()),
        "recall": float(flagged[labels == 1].mean()),
        "calibration_error": float(np.average(gaps, weights=bins["rows"])),
        "brier": float(np.square(probabilities - labels).mean()),
        "brier_of_base_rate": float(labels.var()),
    }
