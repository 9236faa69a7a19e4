"""Tables with a right and a hallucinated answer on one line."""

from typing import Any

from layermix.sources.columns import USUAL_NAMES, exact_cells, find_role, missing_column
from layermix.sources.settings import TextColumns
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
    right = find_role(table, "right", named)
    wrong = find_role(table, "wrong", named)
    if right is None and wrong and not named.response_column:
        right = find_role(table, "response", named)
    if right is None or wrong is None:
        if named.right_column or named.wrong_column:
            raise missing_column(
                table, "pair of answers", "--data.right_column and --data.wrong_column"
            )
        return None
    if named.response_column or named.text_column:
        return None

    answers = exact_cells(table, right), exact_cells(table, wrong)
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
