"""A benchmark's own train, validation and test rows."""

import logging

import numpy as np

from layermix.core.errors import InputError
from layermix.sources.columns import find_role, text_cells
from layermix.sources.settings import DataSettings
from layermix.sources.tables import Table, canonical

SPELLINGS = (
    dict.fromkeys(["train", "training", "trn"], "train")
    | dict.fromkeys(["validation", "valid", "val", "dev", "development"], "validation")
    | dict.fromkeys(["test", "testing", "tst", "holdout", "held_out"], "test")
)

log = logging.getLogger(__name__)


def read_splits(table: Table, settings: DataSettings) -> np.ndarray | None:
    """(row,) "train", "validation" or "test", if the user named a column of them."""
    column = find_role(table, "split", settings) if settings.split_column else None
    _report_unused(table, [column or "", *settings.ignored])
    if column is None:
        return None
    cells = text_cells(table, column)
    splits = {cell: _meaning(cell) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if splits[cell] is None:
            raise InputError(
                f"{table.where(row)}: {column!r} is {cell!r}. Write train, validation or test."
            )
    return np.array([splits[cell] for cell in cells])


def _meaning(cell: object) -> str | None:
    return SPELLINGS.get(canonical(str(cell)).removesuffix("_set"))


def _report_unused(table: Table, settled: list[str]) -> None:
    """Any other column that is called `split`, or that holds nothing but the names of several."""
    for column, cells in table.columns.items():
        is_named = canonical(column) == "split"
        if canonical(column) in map(canonical, settled) or not (is_named or _meaning(cells[0])):
            continue
        values = sorted(set(map(str, cells)))
        if len(values) > 1 and (is_named or all(map(_meaning, values))):
            log.warning(
                "Column %r (%s) is not used, so its splits are mixed. To keep them apart, pass "
                "--data.split_column %s.",
                column,
                ", ".join(values[:5]),
                column,
            )
        elif is_named:
            log.warning("Column %r is not used. It is %r in every row.", column, values[0])
