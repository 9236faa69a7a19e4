"""Signs that the model would not read all that it needs."""

import logging
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from layermix.core.errors import InputError
from layermix.sources.tables import Table

# Two words, or a run of a script that has no spaces.
_PROSE = re.compile(r"[^\W\d][\W]*\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")

log = logging.getLogger(__name__)


def holds_text(cells: Sequence[Any]) -> bool:
    """Whether most of the filled cells are prose, and not numbers, names or ids."""
    filled = [str(cell)[:200] for cell in cells if cell not in (None, "", [])]
    return 2 * sum(bool(_PROSE.search(cell)) for cell in filled) > len(filled)


def require_no_other_text(table: Table, response: str, unused: Iterable[str]) -> None:
    """A response answers something. Raise if that may be in a column that is not read."""
    if others := [column for column in unused if holds_text(table.columns[column])]:
        raise InputError(
            f"{table.name}: the model would read {response!r} alone, while there is text in "
            f"{', '.join(map(repr, others))}. Name it with --data.prompt_column or "
            "--data.context_column. If the response is the whole text, say so with "
            "--data.text_column, or list the others in --data.ignore_columns."
        )


def check_contradictions(
    table: Table, identities: Sequence[Hashable], labels: np.ndarray, unused: Iterable[str]
) -> None:
    """Count identical inputs with opposite labels, and raise if an unused column explains them."""
    clashes = _clashes(identities, labels, range(len(labels)))
    if not clashes:
        return
    rows = [row for clash in clashes for row in clash]
    first = clashes[0][0]
    other = next(row for row in clashes[0] if labels[row] != labels[first])
    finding = (
        f"{len(rows)} rows have the same input as a row with the opposite label, such as "
        f"{table.where(first)} and {table.unit} {table.places[other]}"
    )
    telling = []
    for column in unused:
        cells = list(map(str, table.columns[column]))
        # An id or a timestamp tells any two rows apart, and explains nothing.
        if 2 * len(set(cells)) > len(cells) and not holds_text(cells):
            continue
        left = _clashes(list(zip(identities, cells, strict=True)), labels, rows)
        if 2 * sum(map(len, left)) < len(rows):
            telling.append(column)
    if telling:
        raise InputError(
            f"{finding}. What tells them apart is {' or '.join(map(repr, telling))}, which the "
            "model would not read. Name it with --data.context_column or --data.prompt_column, or "
            "list it in --data.ignore_columns if the model should not."
        )
    log.warning("%s. No detector can get both right.", finding)


def _clashes(keys: Sequence[Hashable], labels: np.ndarray, rows: Iterable[int]) -> list[list[int]]:
    same = defaultdict(list)
    for row in rows:
        same[keys[row]].append(row)
    return [own for own in same.values() if len(own) > 1 and labels[own].min() < labels[own].max()]
