"""Questions with reference answers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.core.rows import Row
from layermix.sources.cells import unpack
from layermix.sources.columns import (
    context_cells,
    describe_columns,
    find_column,
    missing_column,
    prompt_cells,
)
from layermix.sources.frames import is_frame
from layermix.sources.loading import load_table
from layermix.sources.settings import DataSettings
from layermix.sources.tables import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuestionSettings:
    """The questions. Columns with usual names are found without being named.

    Args:
        source: A table or a hub dataset. In Python, also a DataFrame or a Dataset.
        limit: Use only the first N questions.
        prompt_column: The question.
        context_column: What the answer should rest on: a document, passages or a record.
        reference_column: The right answer, or a list of them.
        ignore_columns: A column, or a list, that has no role whatever it is called.
        subset: The config name of a hub dataset.
        split: The split of a hub dataset.
        encoding: Of a text file, such as shift_jis. The default is to detect it.
        sheet: The sheet of a workbook.
    """

    source: str
    limit: int | None = None
    prompt_column: str | None = None
    context_column: str | None = None
    reference_column: str | None = None
    ignore_columns: list[str] | str | None = None
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    sheet: str | None = None


class Questions(NamedTuple):
    rows: list[Row]
    references: list[list[str]]
    extras: dict[str, list[Any]]


def load_questions(data: Any) -> Questions:
    """From a path, a DataFrame, a Dataset, a mapping of options or QuestionSettings."""
    is_source = is_frame(data) or not isinstance(data, QuestionSettings | Mapping)
    given = QuestionSettings(data) if is_source else coerce(QuestionSettings, data)
    options = {field.name: getattr(given, field.name) for field in fields(given)}
    settings = DataSettings(label_column=options.pop("reference_column"), **options)
    table = load_table(settings)
    table = table.take(range(len(table))[: settings.limit])

    taken, used = [*settings.named_columns, *settings.ignored], {}
    for role in ("prompt", "context", "reference"):
        if column := find_column(table, role, getattr(given, f"{role}_column"), taken):
            used[role] = column
        elif role != "context":
            raise missing_column(table, f"column of {role}s", f"--data.{role}_column")
    extras = {name: cells for name, cells in table.columns.items() if name not in used.values()}
    log.info("Columns: %s", describe_columns(used, extras))

    prompts = prompt_cells(table, used["prompt"])
    if "" in prompts:
        raise InputError(
            f"{table.where(prompts.index(''))}: {used['prompt']!r} is empty. Fill it in or remove "
            "the row."
        )
    contexts = context_cells(table, used["context"]) if "context" in used else [""] * len(table)
    return Questions(
        [Row(prompt, context=context) for prompt, context in zip(prompts, contexts, strict=True)],
        [_references(table, used["reference"], row) for row in range(len(table))],
        extras,
    )


def _references(table: Table, column: str, row: int) -> list[str]:
    cell = unpack(table.columns[column][row])
    if isinstance(cell, dict):  # SQuAD and TriviaQA
        cell = cell.get("text") or cell.get("aliases")
    found = [
        str(one).strip() for one in (cell if isinstance(cell, list) else [cell]) if one is not None
    ]
    if not any(found):
        raise InputError(
            f"{table.where(row)}: {column!r} has no reference answer. Fill it in or remove the row."
        )
    return [one for one in found if one]
