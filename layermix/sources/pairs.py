"""Tables with a right and a hallucinated answer on one line."""

from typing import Any

from layermix.core.errors import InputError
from layermix.sources.columns import (
    USUAL_NAMES,
    TextColumns,
    find_column,
    missing_column,
    text_cells,
)
from layermix.sources.tables import Table, canonical, join_columns

# What the lines gain when they are split, and so what must not be confused with the user's columns.
RESPONSE, LABEL = "response", "hallucinated"


def split_pairs(table: Table, named: TextColumns) -> Table | None:
    """Two rows for each line, the right answer first, or None if the table is not paired."""
    names = set(map(canonical, table.columns))
    has_response = (
        named.response_column or named.text_column or names & set(USUAL_NAMES["response"])
    )
    if (
        not (named.right_column or named.wrong_column)
        and has_response
        and names & set(USUAL_NAMES["label"])
    ):
        return None
    right = find_column(table, "right", named.right_column)
    wrong = find_column(table, "wrong", named.wrong_column)
    if right is None and wrong and not named.response_column:
        right = find_column(table, "response", None)
    if right is None or wrong is None:
        if named.right_column or named.wrong_column:
            raise missing_column(
                table, "pair of answers", "--data.right_column and --data.wrong_column"
            )
        return None
    if named.response_column or named.text_column:
        return None

    answers = text_cells(table, right), text_cells(table, wrong)
    for row, (good, bad) in enumerate(zip(*answers, strict=True)):
        if not (good and bad):
            raise InputError(
                f"{table.where(row)}: {wrong if good else right!r} is empty. Fill it in or remove "
                "the row."
            )
    kept = {
        n: [c for c in cells for _ in "01"]
        for n, cells in table.columns.items()
        if n not in (right, wrong)
    }
    ours: dict[str, list[Any]] = {
        RESPONSE: [text for pair in zip(*answers, strict=True) for text in pair],
        LABEL: [0, 1] * len(table),
    }
    taken = {*USUAL_NAMES["response"], *USUAL_NAMES["label"]}
    columns = {name: list(cells) for name, cells in join_columns(kept, ours, taken).items()}
    return Table(table.name, columns, [place for place in table.places for _ in "01"], table.unit)
