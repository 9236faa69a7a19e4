"""Finding the text, label and group columns of a table."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from layermix.datamodules.errors import InputError
from layermix.datamodules.labels import LABEL_NAMES
from layermix.datamodules.tables import Table, canonical

USUAL_NAMES: dict[str, Collection[str]] = {
    "prompt": ("prompt", "question", "query", "instruction", "input"),
    "response": ("response", "answer", "completion", "output", "reply"),
    "text": ("text", "statement", "claim", "sentence"),
    "label": LABEL_NAMES,
    "group": ("group", "group_id"),
}


@dataclass(frozen=True)
class TextColumns:
    """Where a table's text is. Columns with usual names are found without these.

    Args:
        text_column: A single text that is all response, used as typed.
        prompt_column: The question or context.
        response_column: The answer to judge.
    """

    text_column: str | None = None
    prompt_column: str | None = None
    response_column: str | None = None

    def __post_init__(self) -> None:
        if self.text_column and (self.prompt_column or self.response_column):
            raise InputError(
                "--data.text_column is the whole text, so it cannot go with --data.prompt_column "
                "or --data.response_column. Drop one."
            )

    def header_names(self) -> set[str]:
        """Names by which a header row is known."""
        named = {value for key, value in vars(self).items() if key.endswith("_column") and value}
        return named.union(*USUAL_NAMES.values())


class Texts(NamedTuple):
    """A table's text, and the columns that it came from. A single text has an empty prompt."""

    prompts: list[str]
    responses: list[str]
    columns: dict[str, str]


def find_column(table: Table, role: str, named: str | None) -> str | None:
    """The column that the user named, else the one with a usual name for `role`, else None."""
    if named in table.columns:
        return named
    wanted = [canonical(named)] if named else USUAL_NAMES[role]
    found = [column for column in table.columns if canonical(column) in wanted]
    if len(found) > 1:
        raise InputError(
            f"{table.name} has several columns that could be the {role}: "
            f"{', '.join(map(repr, found))}. Choose one with --data.{role}_column."
        )
    if named and not found:
        raise missing_column(table, f"column {named!r}", f"--data.{role}_column")
    return found[0] if found else None


def missing_column(table: Table, what: str, flags: str) -> InputError:
    return InputError(
        f"{table.name} has no {what}. Its columns are {', '.join(map(repr, table.columns))}. "
        f"Name the right one with {flags}."
    )


def describe_columns(columns: dict[str, str]) -> str:
    return ", ".join(f"{role} = {name!r}" for role, name in columns.items())


def read_texts(table: Table, named: TextColumns) -> Texts:
    """Each row's stripped prompt and response."""
    prompt = response = None
    if not named.text_column:
        prompt = find_column(table, "prompt", named.prompt_column)
        response = find_column(table, "response", named.response_column)
    response = response or find_column(table, "text", named.text_column)
    if response is None:
        raise missing_column(
            table, "column of responses", "--data.response_column or --data.text_column"
        )
    responses = text_cells(table, response)
    if "" in responses:
        raise InputError(
            f"{table.where(responses.index(''))}: {response!r} is empty. "
            "Fill it in or remove the row."
        )
    if prompt is None or prompt == response:
        return Texts([""] * len(table), responses, {"text": response})
    return Texts(text_cells(table, prompt), responses, {"prompt": prompt, "response": response})


def text_cells(table: Table, column: str) -> list[str]:
    """A column as stripped text, with one kind of line break. A missing cell is ""."""

    def text(row: int, cell: Any) -> str:
        if isinstance(cell, list | dict | bytes):
            raise InputError(
                f"{table.where(row)}: {column!r} holds a {type(cell).__name__}, not text. "
                "Give each row one string."
            )
        if cell is None or cell != cell:  # NaN is how pandas exports a missing cell
            return ""
        # JSON can spell half of an emoji, which no tokenizer accepts.
        return str(cell).replace("\r\n", "\n").strip().encode(errors="replace").decode()

    return [text(row, cell) for row, cell in enumerate(table.columns[column])]
