"""Results by the values of a user's columns, and what those columns alone give away."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pandas import DataFrame, Series, isna, qcut, to_numeric
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from layermix.core.errors import InputError
from layermix.core.rows import clean, number
from layermix.numerics.metrics import auroc
from layermix.reporting.findings import Exhibit
from layermix.sources.tables import canonical

MAX_VALUES = 20
RANGES = 5
EMPTY = "(empty)"


def check_slices(extras: Mapping[str, list[Any]], columns: Sequence[str]) -> dict[str, list[Any]]:
    """The columns that `--slices` names, under the names that the data gives them."""
    chosen = {}
    for wanted in columns:
        alike = [name for name in extras if canonical(name) == canonical(wanted)]
        found = [wanted] if wanted in extras else alike
        if len(found) != 1:
            fault = "could be several columns" if found else "is not a column to slice by"
            names = ", ".join(map(repr, found or extras))
            fix = f"Choose from {names}." if names else "The data has only its text and labels."
            raise InputError(f"--slices {wanted} {fault}. {fix}")
        chosen[found[0]] = extras[found[0]]
    return chosen


def slices(
    columns: Mapping[str, Sequence[Any]],
    labels: np.ndarray,
    folds: np.ndarray,
    scores: Mapping[str, np.ndarray],
    flagged: np.ndarray,
    span_counts: np.ndarray | None = None,
) -> Exhibit:
    """A line for each value of each column. Arrays are (row,), and `scores` must hold `probe`.

    Args:
        scores: Comparable across folds, since a value's rows are ranked together.
        span_counts: (row, 3) characters: in both, predicted, true.
    """

    def measure(rows: np.ndarray) -> dict[str, Any]:
        own, flags = labels[rows], flagged[rows]
        areas = {f"auroc_{key}": _auroc(values[rows], own) for key, values in scores.items()}
        line = {"rows": len(own), "hallucinated": own.mean(), "auroc": areas.pop("auroc_probe")}
        line |= areas | {"f1": _f1((flags * own).sum(), flags.sum(), own.sum())}
        if span_counts is not None:
            line["span_f1"] = _f1(*span_counts[rows].sum(axis=0))
        return line

    def alone(names: Sequence[str], value: str) -> dict[str, Any]:
        area = _auroc_of_values([values[name] for name in names], labels, folds)
        return {"column": " + ".join(names), "value": value, "rows": len(labels), "auroc": area}

    values = {name: _values(cells) for name, cells in columns.items()}
    lines = []
    for name, cells in values.items():
        lines += [{"column": name, "value": v, **measure(rows)} for v, rows in _parts(cells)]
        lines.append(alone([name], "(this column alone)"))
    if len(values) > 1:
        lines.append(alone(list(values), "(these columns alone)"))
    fitted = "out of fold" if len(set(folds)) > 1 else "in sample, which flatters it"
    caption = (
        "Results within each value, over all its held-out rows together. A line for columns alone "
        f"is the AUROC of guessing the label from nothing but their values, {fitted}: that much "
        "can be had without reading the answer."
    )
    return Exhibit("slices", caption, DataFrame(lines))


def _values(cells: Sequence[Any]) -> np.ndarray:
    """(row,) texts. Numbers that are too many to list become ranges of equal count."""
    texts = Series(["" if isna(cell) is True else clean(str(cell)) for cell in cells])
    given = texts[texts != ""]
    numbers = to_numeric(given, errors="coerce").astype(float)
    if np.isfinite(numbers).all() and numbers.nunique() > MAX_VALUES:
        for _, part in numbers.groupby(qcut(numbers, RANGES, labels=False, duplicates="drop")):
            texts[part.index] = f"{given[part.idxmin()]} to {given[part.idxmax()]}"
    return texts.replace("", EMPTY).to_numpy(object)


def _parts(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The commonest values with their (row,) masks, and then all the others as one."""
    counts = Counter(values)
    rest = np.ones(len(values), bool)
    common = [value for value, _ in counts.most_common(MAX_VALUES)]
    leading = to_numeric(Series(common).str.split(" to ").str[0], errors="coerce").fillna(np.inf)
    for _, value in sorted(zip(leading, common, strict=True)):
        rows = values == value
        rest &= ~rows
        yield value, rows
    if rest.any():
        yield f"({len(counts) - MAX_VALUES:,} more)", rest


def _auroc_of_values(columns: list[np.ndarray], labels: np.ndarray, folds: np.ndarray) -> float:
    """Logistic regression on the values and their combination, as a mean over the folds."""
    combined = list(zip(*columns, strict=True))
    codes = np.stack([*(number(list(cells)) for cells in columns), number(combined)], axis=1)
    features = OneHotEncoder().fit_transform(codes)
    areas = []
    for fold in np.unique(folds):
        test = folds == fold
        train = test if test.all() else ~test
        if len(set(labels[train])) == len(set(labels[test])) == 2:
            model = LogisticRegression(max_iter=1000).fit(features[train], labels[train])
            areas.append(_auroc(model.decision_function(features[test]), labels[test]))
    return float(np.mean(areas)) if areas else np.nan


def _auroc(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(auroc(torch.tensor(scores), torch.tensor(labels)))


def _f1(both: float, predicted: float, true: float) -> float:
    return 2 * both / (predicted + true) if predicted + true else np.nan
