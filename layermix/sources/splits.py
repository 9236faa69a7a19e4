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
    if not settings.split_column:
        _report_unnamed(table, settings)
        return None
    column = find_role(table, "split", settings) or ""
    cells = text_cells(table, column)
    splits = {cell: SPELLINGS.get(canonical(cell).removesuffix("_set")) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if splits[cell] is None:
            raise InputError(
                f"{table.where(row)}: {column!r} is {cell!r}. Write train, validation or test."
            )
    return np.array([splits[cell] for cell in cells])


def _report_unnamed(table: Table, settings: DataSettings) -> None:
    for column, cells in table.columns.items():
        if canonical(column) != "split" or "split" in map(canonical, settings.ignored):
            continue
        if len(values := sorted(set(map(str, cells)))) > 1:
            log.warning(
                "Column %r (%s) is not used, so the folds mix its splits. To keep them, pass "
                "--data.split_column %s.",
                column,
                ", ".join(values[:5]),
                column,
            )
