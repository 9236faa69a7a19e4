"""Metrics of out-of-fold scores. Each is the mean over folds, as the paper reports it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_curve
from torch import Tensor

RESAMPLES = 1000
RECALL = 0.9


class Metrics(NamedTuple):
    auroc: float
    auroc_low: float
    auroc_high: float
    auprc: float
    fpr_at_90_recall: float


class Difference(NamedTuple):
    """A method's AUROC minus the reference's, with a 95% interval and a two-sided p-value."""

    difference: float
    difference_low: float
    difference_high: float
    p_value: float


class Measured:
    """Several methods' out-of-fold scores, resampled together. All arrays are (row,)."""

    def __init__(
        self,
        scores: Mapping[str, np.ndarray],
        labels: np.ndarray,
        groups: np.ndarray,
        folds: np.ndarray,
        seed: int,
        resamples: int = RESAMPLES,
    ) -> None:
        stacked = np.stack(list(scores.values()))
        drawn = bootstrap_auroc(stacked, labels, groups, folds, seed, resamples)
        self._samples = dict(zip(scores, drawn, strict=True))
        members = [folds == fold for fold in range(folds.max() + 1)]
        self.metrics: dict[str, Metrics] = {}
        for name, values in scores.items():
            by_fold = [_fold_metrics(values[rows], labels[rows]) for rows in members]
            area, precision, false_positives = np.mean(by_fold, axis=0).tolist()
            low, high = _interval(self._samples[name])
            self.metrics[name] = Metrics(area, low, high, precision, false_positives)

    def difference(self, name: str, reference: str) -> Difference:
        gaps = self._samples[name] - self._samples[reference]
        gaps = gaps[~np.isnan(gaps)]
        tail = min((gaps <= 0).sum(), (gaps >= 0).sum())
        observed = self.metrics[name].auroc - self.metrics[reference].auroc
        return Difference(
            observed, *_interval(gaps), min(1.0, 2 * (int(tail) + 1) / (len(gaps) + 1))
        )


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction for a family of tests."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)


def _interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.nanpercentile(samples, [2.5, 97.5]).tolist()
    return low, high


def _fold_metrics(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    fpr, recall, _ = roc_curve(labels, scores, drop_intermediate=False)
    area = np.trapezoid(recall, fpr)
    return area, average_precision_score(labels, scores), fpr[np.searchsorted(recall, RECALL)]


def bootstrap_auroc(
    scores: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    folds: np.ndarray,
    seed: int,
    resamples: int = RESAMPLES,
) -> np.ndarray:
    """(method, resample) mean AUROC over folds, for (method, row) `scores`.

    Whole groups are drawn, because a group's rows are not independent. A draw is a weight per row,
    and all methods share the draws, so their differences are paired.
    """
    count, generator = int(groups.max()) + 1, torch.Generator().manual_seed(seed)
    members = [folds == fold for fold in range(folds.max() + 1)]
    orders = [[_Order(s[rows], labels[rows], groups[rows]) for rows in members] for s in scores]
    together, results = max(16, 2**20 // len(labels)), []
    for start in range(0, resamples, together):
        draws = torch.randint(count, (count, min(together, resamples - start)), generator=generator)
        weights = torch.zeros(draws.shape).scatter_add_(0, draws, torch.ones(draws.shape))
        areas = [torch.stack([order.auroc(weights) for order in method]) for method in orders]
        results.append(torch.stack(areas).nanmean(dim=1))
    return torch.cat(results, dim=1).numpy()


class _Order:
    """One fold's scores, sorted once: a resample then costs a running sum over the factual rows."""

    def __init__(self, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        order = np.flatnonzero(labels == 0)[scores[labels == 0].argsort()]
        factual, hallucinated = scores[order], scores[labels == 1]
        self.negatives = torch.tensor(groups[order])
        self.positives = torch.tensor(groups[labels == 1])
        self.below = torch.from_numpy(factual.searchsorted(hallucinated, "left"))
        self.through = torch.from_numpy(factual.searchsorted(hallucinated, "right"))

    def auroc(self, weights: Tensor) -> Tensor:
        """(resample,) from (group, resample) weights; NaN where a class was not drawn."""
        positive, negative = (weights.index_select(0, g) for g in (self.positives, self.negatives))
        running = torch.nn.functional.pad(negative.cumsum(dim=0), (0, 0, 1, 0))
        beaten = running.index_select(0, self.below).add_(running.index_select(0, self.through))
        return beaten.mul_(positive).sum(dim=0) / (2 * positive.sum(dim=0) * running[-1])
