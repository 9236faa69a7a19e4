"""Cross-validation folds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
lazy from sklearn.model_selection import StratifiedKFold

from layermix.core.errors import InputError
from layermix.core.options import check_seed


@dataclass(frozen=True)
class CrossValidation:
    """How rows are split.

    Args:
        split: `grouped` keeps a group's rows in one fold. `stratified` ignores groups, as the
            paper does.
        folds: Outer folds, which measure the result.
        inner_folds: Folds within the training rows, which choose layers and epochs.
        seed: Seeds the folds alone. The default is the run's seed.
    """

    split: Literal["grouped", "stratified"] = "grouped"
    folds: int = 5
    inner_folds: int = 5
    seed: int | None = None

    def __post_init__(self) -> None:
        if min(self.folds, self.inner_folds) < 2:
            raise InputError("--cv.folds and --cv.inner_folds must be at least 2.")
        if self.seed is not None:
            check_seed(self.seed, "--cv.seed")

    def assign(self, labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
        """(row,) each row's fold. Every fold holds both classes."""
        grouped, seed = self.split == "grouped", seed if self.seed is None else self.seed
        units = groups if grouped else np.arange(len(labels))
        for label, name in enumerate(("factual", "hallucinated")):
            if (have := len(np.unique(units[labels == label]))) < count:
                raise InputError(
                    f"Too little data for {count} folds: of the {len(labels)} rows to split, "
                    f"{have} {'groups have' if grouped else 'are'} {name}"
                    f"{' rows' if grouped else ''}. {_advice(have, (labels == label).sum(), count)}"
                )
        if grouped:
            return _deal_groups(labels, groups, count, seed)

        folds = np.empty(len(labels), dtype=np.int64)
        splitter = StratifiedKFold(count, shuffle=True, random_state=seed)
        for fold, (_, test) in enumerate(splitter.split(labels, labels)):
            folds[test] = fold
        return folds

    def inner(
        self, labels: np.ndarray, groups: np.ndarray, rows: np.ndarray, seed: int
    ) -> np.ndarray:
        """(row,) inner folds of `rows`, from those rows alone, and -1 for all others."""
        folds = np.full(len(labels), -1)
        folds[rows] = self.assign(labels[rows], groups[rows], self.inner_folds, seed)
        return folds


def _advice(units: int, rows: int, count: int) -> str:
    """Only what can work for a class that has so many groups and rows."""
    advice = "Add rows" if rows < count else "Add rows of other groups"
    # Two outer folds leave half the groups, and two inner folds must then get one each.
    if units >= 4:
        advice += ", or lower --cv.folds and --cv.inner_folds"
    if rows >= count:
        advice += ". If a group's rows are not related, pass --cv.split stratified"
    return f"{advice}."


def _deal_groups(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Give each group, largest first, to the fold that most lacks its classes.

    This is the idea of scikit-learn's StratifiedGroupKFold, which needs 20 s for 100,000 groups
    and can leave a fold without a class.
    """
    _, index = np.unique(groups, return_inverse=True)
    shares = np.zeros((index.max() + 1, 2))
    np.add.at(shares, (index, labels), 1)
    shares /= shares.sum(axis=0)

    order = np.random.default_rng(seed).permutation(len(shares))
    # Groups with both classes go first: an empty fold then always wins, so none lacks a class.
    order = order[np.lexsort((-shares[order].sum(axis=1), ~shares[order].all(axis=1)))]
    loads = [[0.0, 0.0] for _ in range(count)]
    folds = np.empty(len(shares), dtype=np.int64)
    for group, (factual, hallucinated) in zip(order, shares[order].tolist(), strict=True):
        costs = [(factual * a + hallucinated * b, a + b) for a, b in loads]
        folds[group] = fold = costs.index(min(costs))
        loads[fold][0] += factual
        loads[fold][1] += hallucinated
    return folds[index]
