"""Metrics of out-of-fold scores. Each is the mean over folds, as the paper reports it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_curve

from layermix.probes.metrics import auroc

RESAMPLES = 1000
RECALL = 0.9


class Metrics(NamedTuple):
    auroc: float
    auroc_low: float
    auroc_high: float
    auprc: float
    fpr_at_90_recall: float


def measure(
    scores: Mapping[str, np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    folds: np.ndarray,
    seed: int,
) -> dict[str, Metrics]:
    """Each method's metrics, with a 95% interval for AUROC. All arrays are (row,)."""
    members = [folds == fold for fold in range(folds.max() + 1)]
    resampled = bootstrap_auroc(np.stack(list(scores.values())), labels, groups, folds, seed)
    metrics = {}
    for (name, values), samples in zip(scores.items(), resampled, strict=True):
        by_fold = [_fold_metrics(values[rows], labels[rows]) for rows in members]
        area, precision, false_positives = np.mean(by_fold, axis=0).tolist()
        low, high = np.nanpercentile(samples, [2.5, 97.5]).tolist()
        metrics[name] = Metrics(area, low, high, precision, false_positives)
    return metrics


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
    members = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
    together, results = max(1, 2**21 // len(labels)), []
    for start in range(0, resamples, together):
        draws = torch.randint(count, (min(together, resamples - start), count), generator=generator)
        weights = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))
        areas = []
        for rows in members:
            targets, drawn = torch.from_numpy(labels[rows]), weights[:, groups[rows]]
            areas.append(
                torch.stack([auroc(s, targets, drawn) for s in torch.from_numpy(scores[:, rows])])
            )
        results.append(torch.stack(areas).nanmean(dim=0))
    return torch.cat(results, dim=1).numpy()
