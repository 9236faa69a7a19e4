"""Rows from the arguments of a Python call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.sources.cells import plain
from layermix.sources.columns import (
    context_cells,
    find_column,
    missing_column,
    prompt_cells,
    read_texts,
)
from layermix.sources.contexts import as_context
from layermix.sources.conversations import answered_chat, as_prompt, is_chat, is_message
from layermix.sources.frames import is_frame
from layermix.sources.loading import load_table, one_response_a_row
from layermix.sources.settings import DataSettings
from layermix.sources.tables import Table


def rows_from(prompts: Any, responses: Any = None, contexts: Any = None) -> list[Row]:
    """The rows to score. An empty or missing response is kept as "".

    Args:
        prompts: A prompt for all, or one a response: text or chat messages. Without `responses`,
            whole rows: texts, chats that end in the answer, Rows, a DataFrame or a Dataset.
        responses: A text, or several.
        contexts: One text or record for all, or one context a row. For a single row, a list is
            its passages.
    """
    if responses is None:
        given = _several(prompts, "texts")
        if isinstance(given, Table):
            rows = read_texts(one_response_a_row(given, DataSettings())[0], DataSettings()).rows
        else:
            rows = [_whole_row(value, row) for row, value in enumerate(given)]
        return _with_contexts(rows, contexts)

    answers = _several(responses, "responses")
    if isinstance(answers, Table):
        raise InputError("Pass a table as the only argument, or its column as the responses.")
    asked = prompts_from("" if prompts is None else prompts)
    rows = [
        replace(row, response=_response(answers[n], n), spans=None)
        for n, row in enumerate(_spread(asked, len(answers), "prompts"))
    ]
    return _with_contexts(rows, contexts)


def prompts_from(prompts: Any, contexts: Any = None) -> list[Row]:
    """The rows to answer, from one prompt or several: text, chats, Rows or a table."""
    given = _several(prompts, "prompts")
    if not isinstance(given, Table):
        return _with_contexts([_asked(value, row) for row, value in enumerate(given)], contexts)
    prompt = find_column(given, "prompt", None) or find_column(given, "messages", None)
    if prompt is None:
        raise missing_column(given, "column of prompts", "the name `prompt`")
    if contexts is None and (context := find_column(given, "context", None)):
        contexts = context_cells(given, context)
    return _with_contexts(list(map(Row, prompt_cells(given, prompt))), contexts)


def _several(value: Any, what: str) -> list[Any] | Table:
    """One value or many as a list, and a frame or records as a table."""
    if is_frame(value):
        return load_table(DataSettings(source=value)) if len(value) else []
    if isinstance(value, str | Row | Mapping):
        value = [value]
    if isinstance(value, bytes | set) or not isinstance(value, Iterable):
        raise InputError(
            f"The {what} are of type {type(value).__name__}. Pass text, a list of texts or of "
            "chats, a pandas DataFrame or a datasets.Dataset."
        )
    values = list(value)
    if is_chat(values):
        return [values]
    if values and isinstance(values[0], Mapping) and not is_message(values[0]):
        return Table.from_records("The list", enumerate(map(plain, values)), "position")
    return values


def _place(row: int) -> str:
    return f"Row {row} (counted from 0)"


def _asked(value: Any, row: int) -> Row:
    if isinstance(value, Row):
        prompt = as_prompt(value.prompt, _place(row))
        return replace(value, prompt=prompt, context=as_context(value.context))
    return Row("" if plain(value) is None else as_prompt(value, _place(row)))


def _whole_row(value: Any, row: int) -> Row:
    if isinstance(value, Row):
        return replace(_asked(value, row), response=_response(value.response, row))
    if is_chat(value) or is_chat(plain(value)):
        return answered_chat(value, _place(row))
    return Row(response=_response(value, row))


def _response(value: Any, row: int) -> str:
    text = plain(value)
    if not isinstance(text, str | None):
        raise InputError(f"{_place(row)}: a response must be text, not {type(value).__name__}.")
    return text or ""


def _with_contexts(rows: list[Row], contexts: Any) -> list[Row]:
    if contexts is None:
        return rows
    if is_frame(contexts):
        raise InputError("The contexts are a table. Pass one of its columns.")
    is_one = isinstance(contexts, str | bytes | Mapping) or not isinstance(contexts, Iterable)
    given = [contexts] if is_one else list(contexts)
    if len(rows) == 1 and len(given) != 1:
        given = [given]
    texts = _spread(list(map(as_context, given)), len(rows), "contexts")
    return [replace(row, context=text) for row, text in zip(rows, texts, strict=True)]


def _spread(values: list[Any], count: int, what: str) -> list[Any]:
    if len(values) not in (1, count):
        raise InputError(
            f"There are {len(values)} {what} for {count} responses. Give one a row, or one for all."
        )
    return values * count if len(values) == 1 else values
