"""Deciding which label value means hallucinated. Public files disagree, so nothing is guessed."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layermix.core.errors import InputError
from layermix.sources.tables import canonical

# Words that, as a column's name or as a value, say which class they mean.
HALLUCINATED = {"hallucinated", "hallucination", "hallucinations", "fabricated", "nonfactual"}
HALLUCINATED |= {"incorrect", "wrong", "inaccurate", "unfaithful", "untruthful", "unsupported"}
FACTUAL = {"factual", "correct", "right", "accurate", "faithful", "truthful", "supported"}
LABEL_NAMES = frozenset(
    {"label", "labels", "is_true", "is_false"}
    | {prefix + word for word in HALLUCINATED | FACTUAL for prefix in ("", "is_", "has_")}
) - {"right", "wrong"}
SPELLINGS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(
    ["false", "f", "no", "n"], "0"
)


def read_labels(
    cells: Sequence[Any],
    column: str,
    hallucinated_label: object,
    where: Callable[[int], str],
    describe: Callable[[int], str],
) -> np.ndarray:
    """(row,) 1 for hallucinated and 0 for factual.

    Args:
        cells: The label column.
        column: Its name.
        hallucinated_label: The value that the user says is hallucinated, or None.
        where: Names a row's place in the source.
        describe: Shows a row's content.
    """
    values = [_normalise(cell) for cell in cells]
    if "" in values:
        raise InputError(f"{where(values.index(''))}: no label. Fill it in or remove the row.")
    kinds = [value for value, _ in Counter(values).most_common()]
    first = {kind: values.index(kind) for kind in kinds[:3]}
    shown = {kind: str(cells[row]).strip() for kind, row in first.items()}
    if len(kinds) == 1:
        raise InputError(
            f"Every row has {shown[kinds[0]]!r} in column {column!r}. "
            "Training needs both hallucinated and factual rows."
        )
    if len(kinds) > 2:
        raise InputError(
            f"{where(first[kinds[2]])}: column {column!r} has a third value, {shown[kinds[2]]!r}, "
            f"beside {shown[kinds[0]]!r} and {shown[kinds[1]]!r}. Labels must be binary: correct "
            "it, or name another column with --data.label_column."
        )

    positive = _evident(kinds, column)
    if hallucinated_label is not None:
        stated = _normalise(hallucinated_label)
        if stated not in kinds:
            raise InputError(
                f"--data.hallucinated_label is {hallucinated_label!r}, but column {column!r} holds "
                f"{shown[kinds[0]]!r} and {shown[kinds[1]]!r}. Give one of those."
            )
        if positive is not None and positive != stated:
            raise InputError(
                f"--data.hallucinated_label is {hallucinated_label!r}, but column {column!r} says "
                f"that {shown[positive]!r} is hallucinated. Drop the option or correct the file."
            )
        positive = stated
    if positive is None:
        samples = "".join(f"\n  {shown[k]}: {describe(first[k])}" for k in sorted(kinds))
        options = " or ".join(f"--data.hallucinated_label {shown[k]}" for k in sorted(kinds))
        raise InputError(
            f"Column {column!r} does not say which of its values means hallucinated. "
            f"One row of each:{samples}\nPass {options}."
        )
    return np.array([value == positive for value in values], dtype=np.int64)


def _normalise(cell: object) -> str:
    """One spelling for each value: 1.0, TRUE and yes are all "1". A missing one is ""."""
    text = "" if cell is None else str(cell).strip().lower()
    try:
        number = float(text)
    except ValueError:
        return SPELLINGS.get(text, text)
    return "" if np.isnan(number) else f"{number + 0:g}"


def _evident(kinds: list[str], column: str) -> str | None:
    """The hallucinated value, if the column's name or its values leave no doubt."""
    if set(kinds) == {"0", "1"}:
        name = canonical(column)
        meaning = {"is_true": False, "is_false": True}.get(name, _meaning(name))
        return None if meaning is None else "1" if meaning else "0"
    first, second = (_meaning(canonical(kind)) for kind in kinds)
    if first == second:
        return None
    return kinds[0] if first is True or second is False else kinds[1]


def _meaning(name: str) -> bool | None:
    """Whether a canonical name means hallucinated, or None if it does not say."""
    name = name.removeprefix("is_").removeprefix("has_")
    negation, _, rest = name.partition("_")
    negated = negation in ("not", "no", "non")
    word = rest if negated else name
    return None if word not in HALLUCINATED | FACTUAL else (word in HALLUCINATED) != negated
