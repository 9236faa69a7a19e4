"""Finding the columns of a table, and reading its text."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from layermix.core.errors import InputError
from layermix.core.rows import Prompt, Row, clean
from layermix.sources.cells import plain, unpack
from layermix.sources.contexts import as_context
from layermix.sources.conversations import answered_chat, as_prompt, is_chat
from layermix.sources.labels import FACTUAL, HALLUCINATED, LABEL_NAMES
from layermix.sources.settings import TextColumns
from layermix.sources.tables import Table, canonical

MAX_CHARACTERS = 1_000_000
ANSWERS = ("response", "answer", "completion", "output", "reply")
PASSAGES = ("context", "contexts", "passage", "passages", "document", "documents", "docs", "chunks")
USUAL_NAMES: dict[str, Collection[str]] = {
    "prompt": ("prompt", "question", "query", "instruction", "input"),
    "context": (
        "context",
        "contexts",
        *(f"{how}_{what}" for how in ("retrieved", "retrieval") for what in PASSAGES),
    ),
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
    "spans": ("hallucinated_spans", "hallucination_spans", "span_labels", "hard_labels"),
    "group": ("group", "group_id"),
    "split": ("split",),
}
# These count only where no column has a usual name.
OTHER_NAMES: dict[str, Collection[str]] = {
    "prompt": ("user_input", "model_input", "dialogue_history"),
    "context": (*PASSAGES, "knowledge", "evidence", "article", "source_text", "source_documents"),
    "response": ("actual_output", "model_output_text", "summary"),
    "label": ("verdict",),
    "spans": ("spans",),
}


class Texts(NamedTuple):
    """A table's text, and the column of each role. A single text has an empty prompt."""

    rows: list[Row]
    columns: dict[str, str]


def find_column(
    table: Table, role: str, named: str | None, taken: Collection[str] = ()
) -> str | None:
    """The column that the user named, else the one with a usual name that is not `taken`."""
    if named in table.columns:
        return named
    if named:
        found = [column for column in table.columns if canonical(column) == canonical(named)]
        if not found:
            raise missing_column(table, f"column {named!r}", f"--data.{role}_column")
    else:
        free = [c for c in table.columns if canonical(c) not in map(canonical, taken)]
        usual, other = (
            [column for column in free if canonical(column) in names.get(role, ())]
            for names in (USUAL_NAMES, OTHER_NAMES)
        )
        if role == "context":  # evaluation tools export every field, filled or not
            usual, other = _filled(table, usual), _filled(table, other) or (usual + other)[:1]
        found = usual or other
    if len(found) > 1:
        raise InputError(
            f"{table.name} has several columns that could be the {role}: "
            f"{', '.join(map(repr, found))}. Choose one with --data.{role}_column."
        )
    return found[0] if found else None


def _filled(table: Table, columns: list[str]) -> list[str]:
    return [column for column in columns if any(map(unpack, table.columns[column]))]


def find_role(table: Table, role: str, named: TextColumns) -> str | None:
    """As `find_column`. A column that is ignored, or named for another role, is not found."""
    taken = [*named.named_columns, *named.ignored]
    return find_column(table, role, getattr(named, f"{role}_column"), taken)


def missing_column(table: Table, what: str, flags: str) -> InputError:
    return InputError(
        f"{table.name} has no {what}. Its columns are {', '.join(map(repr, table.columns))}. "
        f"Name the right one with {flags}."
    )


def describe_columns(used: dict[str, str], unused: Iterable[str] = ()) -> str:
    roles = ", ".join(f"{role} = {name!r}" for role, name in used.items())
    others = ", ".join(map(repr, unused))
    return f"{roles}. Not used: {others}" if others else roles


def read_texts(table: Table, named: TextColumns) -> Texts:
    """Each row's prompt, context and response. A response is kept as given, even if empty."""
    columns = _text_columns(table, named)
    if "messages" in columns:
        cells = table.columns[columns["messages"]]
        rows = [answered_chat(cell, table.where(n)) for n, cell in enumerate(cells)]
    else:
        responses = exact_cells(table, columns.get("response") or columns["text"])
        prompts = prompt_cells(table, columns["prompt"]) if "prompt" in columns else None
        rows = list(map(Row, prompts or [""] * len(table), responses, strict=True))
    if "context" in columns:
        contexts = context_cells(table, columns["context"])
        rows = [replace(row, context=text) for row, text in zip(rows, contexts, strict=True)]
    for index, row in enumerate(rows):
        if (length := max(map(len, (row.question, row.context, row.response)))) > MAX_CHARACTERS:
            raise InputError(
                f"{table.where(index)}: a text of {length:,} characters, where the limit is "
                f"{MAX_CHARACTERS:,}. Shorten it or remove the row."
            )
    return Texts(rows, columns)


def _text_columns(table: Table, named: TextColumns) -> dict[str, str]:
    roles = ["prompt", "context", "response", "messages"]
    if named.text_column:
        roles = ["context"] if named.context_column else []
    found = {role: column for role in roles if (column := find_role(table, role, named))}
    if messages := found.pop("messages", None):
        if named.messages_column or "response" not in found:
            return {"messages": messages} | {r: found[r] for r in found.keys() & {"context"}}
        found.setdefault("prompt", messages)
    response = found.pop("response", None) or find_role(table, "text", named)
    if response is None:
        raise missing_column(
            table, "column of responses", "--data.response_column or --data.text_column"
        )
    return found | {"response" if found else "text": response}


def prompt_cells(table: Table, column: str) -> Sequence[Prompt]:
    """As `text_cells`, but a cell of chat messages is allowed."""

    def prompt(row: int, cell: Any) -> Prompt:
        if isinstance(cell, list) or is_chat(unpack(cell)):
            return as_prompt(unpack(cell), table.where(row))
        return clean(_text(table, column, row))

    return [prompt(row, cell) for row, cell in enumerate(table.columns[column])]


def context_cells(table: Table, column: str) -> list[str]:
    """A column of texts, passages or records, as clean text."""
    contexts = []
    for row, cell in enumerate(table.columns[column]):
        try:
            contexts.append(as_context(cell))
        except InputError as error:
            raise InputError(f"{table.where(row)}, column {column!r}: {error}") from None
    return contexts


def text_cells(table: Table, column: str) -> list[str]:
    """A column as clean text. A missing cell is ""."""
    return list(map(clean, exact_cells(table, column)))


def exact_cells(table: Table, column: str) -> list[str]:
    return [_text(table, column, row) for row in range(len(table.columns[column]))]


def _text(table: Table, column: str, row: int) -> str:
    cell = plain(table.columns[column][row])
    if isinstance(cell, list | dict | bytes):
        raise InputError(
            f"{table.where(row)}: {column!r} holds a {type(cell).__name__}, not text. "
            "Give each row one string."
        )
    return "" if cell is None else str(cell)
