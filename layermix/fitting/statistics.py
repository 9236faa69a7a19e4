"""Metrics of out-of-fold scores, with intervals where the data can bear them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtr, stdtrit
from sklearn.metrics import average_precision_score

from layermix.core.errors import InputError
from layermix.numerics.metrics import Order, auroc

RESAMPLES = 1000
RECALL = 0.9
CHANCE = 0.5
FEWEST_GROUPS = 15
"""An interval needs so many groups' worth of each class."""
EQUAL_FOLDS = 1.25
"""Folds are equal if the largest has at most so many times the pairs of the smallest."""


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
    """Several methods' out-of-fold scores, resampled together.

    All arrays are (row,), and rows of fold -1 are not tested.

    Attributes:
        metrics: Each method's means over the folds.
        no_interval: Why all intervals and p-values are NaN, if they are.
    """

    def __init__(
        self,
        scores: Mapping[str, np.ndarray],
        labels: np.ndarray,
        groups: np.ndarray,
        folds: np.ndarray,
        seed: int,
        resamples: int = RESAMPLES,
    ) -> None:
        members, shares = weigh_folds(labels, folds)
        worth = [_groups_worth(groups, members & (labels == label), shares) for label in (0, 1)]
        self._groups, self._folds = min(worth), len(members)
        # Each fold is compared only within itself, which costs it one group.
        self._freedom = self._groups - self._folds
        self.no_interval = _too_few(worth, self._folds)

        drawn = np.full((len(scores), 1), np.nan)
        if not self.no_interval:
            stacked = np.stack(list(scores.values()))
            drawn = bootstrap_auroc(stacked, labels, groups, folds, seed, resamples)
        self._samples = dict(zip(scores, drawn, strict=True))
        self._widening: dict[str, float] = {}
        self.metrics: dict[str, Metrics] = {}
        for name, values in scores.items():
            by_fold = [_fold_metrics(values[rows], labels[rows]) for rows in members]
            area, precision, false_positives = np.average(by_fold, 0, shares).tolist()
            error = self._error(self._samples[name])
            self._widening[name] = _widening(area, error) if self._folds > 1 else 1
            low, high = self._interval(area, error * self._widening[name], floor=0)
            self.metrics[name] = Metrics(area, low, high, precision, false_positives)

    def difference(self, name: str, reference: str) -> Difference:
        gap = self.metrics[name].auroc - self.metrics[reference].auroc
        error = self._error(self._samples[name] - self._samples[reference])
        error *= max(self._widening[name], self._widening[reference])
        p_value = float(2 * stdtr(self._freedom, -abs(gap) / error))
        return Difference(gap, *self._interval(gap, error, floor=-1), p_value)

    def has_skill(self, name: str) -> bool:
        """Whether it is shown to be better than chance. With no interval, nothing is shown."""
        return self.metrics[name].auroc_low > CHANCE

    def beats(self, name: str, reference: str) -> bool:
        """Whether it is shown to be better than both `reference` and chance."""
        return self.has_skill(name) and self.difference(name, reference).difference_low > 0

    def _error(self, samples: np.ndarray) -> float:
        """The standard error of a resampled AUROC, or of a difference of two."""
        if self.no_interval:
            return math.nan
        # No resample can show a kind of group that the data missed, so allow for one at chance.
        unseen = CHANCE / self._groups
        return math.sqrt(np.nanvar(samples) * self._groups / self._freedom + unseen**2)

    def _interval(self, value: float, error: float, floor: float) -> tuple[float, float]:
        margin = stdtrit(self._freedom, 0.975) * error
        low, high = np.clip([value - margin, value + margin], floor, 1).tolist()
        return low, high


def _widening(area: float, error: float) -> float:
    """What the standard error of a cross-validated AUROC must be multiplied by.

    Each fold trains on the rows that test the others, so a chance likeness of two rows counts
    twice, and resampling fixed scores sees it once. That doubles the variance of a probe that has
    learned only such likenesses. The allowance is smaller for one that is clear of chance.
    """
    return float(np.interp(abs(area - CHANCE) / error, [3, 4], [math.sqrt(2), 1.15]))


def weigh_folds(labels: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(fold, row) masks of the folds that hold both classes, and (fold,) their shares of a mean.

    Equal folds count equally, as in the paper. Others count by their pairs of a factual and a
    hallucinated row, so that a few easy rows in folds of their own cannot outvote the rest.
    """
    members = folds == np.arange(folds.max() + 1)[:, None]
    pairs = (members & (labels == 0)).sum(axis=1) * (members & (labels == 1)).sum(axis=1)
    if not pairs.any():
        raise InputError("The test rows must hold both factual and hallucinated responses.")
    members, pairs = members[pairs > 0], pairs[pairs > 0]
    weights = np.ones(len(pairs)) if pairs.max() <= EQUAL_FOLDS * pairs.min() else pairs
    return members, weights / weights.sum()


def _groups_worth(groups: np.ndarray, members: np.ndarray, shares: np.ndarray) -> float:
    """How many equal groups would tell as much as the (fold, row) `members` do (Kish)."""
    row_shares = (shares / members.sum(axis=1)) @ members
    return round(float(1 / np.square(np.bincount(groups, row_shares)).sum()), 6)


def _too_few(worth: list[float], folds: int) -> str | None:
    need = max(FEWEST_GROUPS, 2 * folds)
    if min(worth) >= need:
        return None
    name, have = "factual" if worth[0] < worth[1] else "hallucinated", int(min(worth))
    return (
        f"The {name} rows amount to only {have} independent group{'s' * (have != 1)} of equal "
        f"size, and an interval needs {need}. Add such rows from other prompts."
    )


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction for a family of tests. NaN is no test, and stays NaN."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)


def _fold_metrics(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    area = float(auroc(torch.from_numpy(scores), torch.from_numpy(labels)))
    descending = np.sort(scores[labels == 1])[::-1]
    lowest_flagged = descending[math.ceil(RECALL * len(descending) - 1e-9) - 1]
    false_positives = (scores[labels == 0] >= lowest_flagged).mean()
    return area, average_precision_score(labels, scores), false_positives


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
    members, shares = weigh_folds(labels, folds)
    tested = members.any(axis=0)
    names, numbers = np.unique(groups[tested], return_inverse=True)
    orders = []
    for method in scores[:, tested]:
        for rows in members[:, tested]:
            order = Order(torch.from_numpy(method[rows]), torch.from_numpy(labels[tested][rows]))
            group = torch.from_numpy(numbers[rows])
            orders.append((order, group[order.factual], group[order.hallucinated]))

    count, generator = len(names), torch.Generator().manual_seed(seed)
    together, results = max(16, 2**20 // len(numbers)), []
    for start in range(0, resamples, together):
        draws = torch.randint(count, (count, min(together, resamples - start)), generator=generator)
        once = torch.ones_like(draws, dtype=torch.int32)
        drawn = torch.zeros_like(once).scatter_add_(0, draws, once)
        found = [o.auroc(drawn.index_select(0, f), drawn.index_select(0, h)) for o, f, h in orders]
        results.append(torch.stack(found))
    areas = torch.cat(results, dim=1).view(len(scores), len(members), resamples)
    # A fold of which a class was not drawn leaves its share to the others.
    weights = torch.from_numpy(shares)[:, None] * ~areas.isnan()
    return ((areas.nan_to_num() * weights).sum(dim=1) / weights.sum(dim=1)).numpy()
