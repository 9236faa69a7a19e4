"""Finding the text, label and group columns of a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layermix.core.errors import InputError
from layermix.core.rows import Prompt, Row, clean
from layermix.sources.conversations import from_messages, read_messages
from layermix.sources.labels import FACTUAL, HALLUCINATED, LABEL_NAMES
from layermix.sources.tables import Table, canonical

MAX_CHARACTERS = 1_000_000
ANSWERS = ("response", "answer", "completion", "output", "reply")
USUAL_NAMES: dict[str, Collection[str]] = {
    "prompt": ("prompt", "question", "query", "instruction", "input"),
    "response": (
        *ANSWERS,
        *(f"{who}_{what}" for who in ("model", "llm", "generated") for what in ANSWERS),
    ),
    "reference": (
        "answer",
        "answers",
        "reference",
        "references",
        "reference_answer",
        "correct_answer",
        "correct_answers",
        "right_answer",
    ),
    "messages": ("messages", "conversation", "conversations"),
    "right": [
        f"{kind}_{what}"
        for kind in (*FACTUAL, "true")
        for what in (*ANSWERS, "summary", "statement")
    ],
    "wrong": [
        f"{kind}_{what}"
        for kind in (*HALLUCINATED, "false")
        for what in (*ANSWERS, "summary", "statement")
    ],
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
        messages_column: Chat messages that end with the answer to judge.
        right_column: The right answer, where one line holds a pair.
        wrong_column: The hallucinated answer of that pair.
    """

    text_column: str | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    messages_column: str | None = None
    right_column: str | None = None
    wrong_column: str | None = None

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

    rows: list[Row]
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
    messages = None if named.text_column else find_column(table, "messages", named.messages_column)
    if messages and (named.messages_column or not response):
        return _read_conversations(table, messages)
    prompt = prompt or messages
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
        return Texts([Row("", text) for text in responses], {"text": response})
    return Texts(
        list(map(Row, prompt_cells(table, prompt), responses)),
        {"prompt": prompt, "response": response},
    )


def _read_conversations(table: Table, column: str) -> Texts:
    texts = Texts([], {"messages": column})
    for row, cell in enumerate(table.columns[column]):
        messages = read_messages(cell, where := table.where(row))
        if not messages or messages[-1].role != "assistant" or not messages[-1].content:
            raise InputError(
                f"{where}: the messages must end with the assistant's answer, not empty."
            )
        response = _bounded(messages.pop().content, table, row)
        texts.rows.append(Row(from_messages(messages), response))
    return texts


def prompt_cells(table: Table, column: str) -> Sequence[Prompt]:
    """As `text_cells`, but a column of chat messages is allowed."""
    cells = table.columns[column]
    if canonical(column) in USUAL_NAMES["messages"] or any(isinstance(c, list) for c in cells):
        chats = [isinstance(c, list) or str(c).lstrip().startswith("[{") for c in cells]
        if all(chats):
            return [from_messages(read_messages(c, table.where(n))) for n, c in enumerate(cells)]
    return text_cells(table, column)


def text_cells(table: Table, column: str) -> list[str]:
    """A column as clean text. A missing cell is ""."""

    def text(row: int, cell: Any) -> str:
        if isinstance(cell, list | dict | bytes):
            raise InputError(
                f"{table.where(row)}: {column!r} holds a {type(cell).__name__}, not text. "
                "Give each row one string."
            )
        if cell is None or cell != cell:  # NaN is how pandas exports a missing cell
            return ""
        return _bounded(clean(str(cell)), table, row)

    return [text(row, cell) for row, cell in enumerate(table.columns[column])]


def _bounded(text: str, table: Table, row: int) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{table.where(row)}: a text of {len(text):,} characters, where the limit is "
            f"{MAX_CHARACTERS:,}. Shorten it or remove the row."
        )
    return text
