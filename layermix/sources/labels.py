"""Deciding which label value means hallucinated. Public files disagree, so nothing is guessed."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layermix.core.errors import InputError
from layermix.sources.settings import listed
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
LEFT_OUT = -1


def read_labels(
    cells: Sequence[Any],
    column: str,
    hallucinated_label: object,
    factual_label: object,
    where: Callable[[int], str],
    describe: Callable[[int], str],
) -> np.ndarray:
    """(row,) 1 for hallucinated, 0 for factual, and LEFT_OUT for a value stated as neither.

    Args:
        cells: The label column.
        column: Its name.
        hallucinated_label: The value or values that the user says are hallucinated, or None.
        factual_label: The same for factual.
        where: Names a row's place in the source.
        describe: Shows a row's content.
    """
    values = [_normalise(cell) for cell in cells]
    counts = Counter(filter(None, values))
    # Commonest first. Among equals, a stray value is more likely the fault than a 0 or a 1.
    kinds = sorted(counts, key=lambda kind: (counts[kind], kind in ("0", "1")), reverse=True)
    first = {value: row for row, value in reversed(list(enumerate(values)))}
    shown = {kind: str(cells[first[kind]]).strip() for kind in kinds}
    positive = _stated("hallucinated", hallucinated_label, column, shown)
    negative = _stated("factual", factual_label, column, shown)
    if both := positive & negative:
        raise InputError(f"{shown[min(both)]!r} is given as hallucinated and as factual. Choose.")

    if not (positive and negative):
        if "" in first:
            raise InputError(
                f"{where(first[''])}: no label. Fill it in, or leave such rows out by giving both "
                "--data.hallucinated_label and --data.factual_label."
            )
        others = [kind for kind in kinds if kind not in positive | negative]
        if len(kinds) == 1 or not others:
            raise InputError(
                f"Every row has {' or '.join(map(repr, shown.values()))} in column {column!r}. "
                "Training needs both hallucinated and factual rows."
            )
        if len(kinds) > 2 and len(others) > 1:
            raise InputError(
                f"{where(first[kinds[2]])}: column {column!r} has a third value, "
                f"{shown[kinds[2]]!r}, among {_some(shown)}. Correct it, or give both "
                "--data.hallucinated_label and --data.factual_label, each one value or a list "
                "such as '[a, b]'. Rows with other values are then left out."
            )
        if positive or negative:
            positive, negative = positive or set(others), negative or set(others)

    evident = _evident(kinds, column) if len(kinds) == 2 else None
    if evident in negative:
        raise InputError(
            f"The options make {shown[evident]!r} factual, but column {column!r} says that "
            f"{shown[evident]!r} is hallucinated. Drop them or correct the file."
        )
    if not positive:
        if evident is None:
            samples = "".join(f"\n  {shown[k]}: {describe(first[k])}" for k in sorted(kinds))
            options = " or ".join(f"--data.hallucinated_label {shown[k]}" for k in sorted(kinds))
            raise InputError(
                f"Column {column!r} does not say which of its values means hallucinated. "
                f"One row of each:{samples}\nPass {options}."
            )
        positive, negative = {evident}, set(kinds) - {evident}
    classes = dict.fromkeys(positive, 1) | dict.fromkeys(negative, 0)
    return np.array([classes.get(value, LEFT_OUT) for value in values], dtype=np.int64)


def means_hallucinated(cell: object, name: str) -> bool | None:
    """Of a span's or a sentence's label, or None if it is none.

    1 marks a hallucination, unless the `name` that it stands under says otherwise.
    """
    value = _normalise(cell)
    if value not in ("0", "1"):
        return _meaning(canonical(value))
    name = re.sub(r"sentences?_|_sentences?|_labels?", "", canonical(name))
    return (value == "1") == (_meaning(name) is not False)


def _stated(kind: str, option: object, column: str, shown: dict[str, str]) -> set[str]:
    """The values of `--data.{kind}_label`, which must all occur."""
    for value in listed(option):
        if _normalise(value) not in shown:
            raise InputError(
                f"--data.{kind}_label has {value!r}, but column {column!r} holds {_some(shown)}. "
                "Give one of those, or a list such as '[a, b]'."
            )
    return set(map(_normalise, listed(option)))


def _some(shown: dict[str, str]) -> str:
    return ", ".join(map(repr, list(shown.values())[:8])) + (" and more" if len(shown) > 8 else "")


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
        meaning = _meaning(canonical(column))
        return None if meaning is None else "1" if meaning else "0"
    first, second = (_meaning(canonical(kind)) for kind in kinds)
    if first == second:
        return None
    return kinds[0] if first is True or second is False else kinds[1]


def _meaning(name: str) -> bool | None:
    """Whether a canonical name means hallucinated, or None if it does not say."""
    if name in ("is_true", "is_false"):
        return name == "is_false"
    name = name.removeprefix("is_").removeprefix("has_")
    negation, _, rest = name.partition("_")
    negated = negation in ("not", "no", "non")
    word = rest if negated else name
    return None if word not in HALLUCINATED | FACTUAL else (word in HALLUCINATED) != negated
