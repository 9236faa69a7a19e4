"""Span labels, in the forms that files have."""

from itertools import zip_longest
from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import Span
from layermix.core.sentences import sentences
from layermix.sources.cells import unpack
from layermix.sources.labels import LABEL_NAMES, means_hallucinated
from layermix.sources.tables import canonical

STARTS = ("start", "begin", "start_char", "char_start", "start_offset", "start_index", "start_idx")
ENDS = ("end", "stop", "end_char", "char_end", "end_offset", "end_index", "end_idx")
QUOTES = ("text", "quote", "span", "sentence")


def read_spans(cell: Any, response: str, column: str, where: str) -> tuple[Span, ...]:
    """The hallucinated ranges of `response`, sorted and apart. An empty cell marks none."""
    try:
        found = _spans(_marks(cell), response, column)
    except InputError as error:
        raise InputError(f"{where}, column {column!r}: {error}") from None
    merged: list[Span] = []
    for span in sorted(found):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return tuple(merged)


def are_predicted(cells: list[Any]) -> bool:
    """Whether a detector wrote these spans, as `score` does."""
    return any(isinstance(m, dict) and "score" in m for cell in cells for m in _marks(cell))


def _marks(cell: Any) -> list[Any]:
    marks = unpack(cell)
    if marks is None or (isinstance(marks, str) and not marks.strip()):
        return []
    if isinstance(marks, dict) and all(isinstance(part, list) for part in marks.values()):
        # `datasets` can store a list of objects as an object of lists.
        return [dict(zip(marks, parts, strict=True)) for parts in zip_longest(*marks.values())]
    return marks if isinstance(marks, list) else [marks]


def _spans(marks: list[Any], response: str, column: str) -> list[Span]:
    if not any(isinstance(mark, list | dict) for mark in marks):
        labels = [means_hallucinated(mark, column) for mark in marks]
        if all(isinstance(mark, str) for mark in marks) and (
            None in labels or all(mark in response for mark in marks)
        ):
            return [_quoted(quote, response) for quote in marks]
        return _by_sentence(labels, response)

    found, reached = [], 0
    for mark in marks:
        start, end, quote, label = _parts(mark, column)
        if start is not None or end is not None:
            span = _ranged(start, end, quote, response)
        else:
            # Sentences with labels come in order, so one that is repeated still has its place.
            span = _quoted(quote, response, None if label is None else reached)
        reached = span.end
        if label is not False:
            found.append(span)
    return found


def _parts(mark: Any, column: str) -> tuple[Any, Any, Any, bool | None]:
    """A mark's start, end, text and label, each None if it has none."""
    if isinstance(mark, list) and len(mark) in (2, 3):
        label = means_hallucinated(mark[2], column) if mark[2:] else None
        return mark[0], mark[1], None, label
    if not isinstance(mark, dict):
        return None, None, mark, None
    given = {canonical(str(key)): part for key, part in mark.items() if part is not None}
    start, end, quote = (
        next((given[key] for key in keys if key in given), None) for keys in (STARTS, ENDS, QUOTES)
    )
    key = next((key for key in given if key in LABEL_NAMES or key == "verdict"), None)
    label = means_hallucinated(given[key], column if key == "label" else key) if key else None
    # A span's label may name its kind of error. A sentence's must say whether it is one.
    if key and label is None and "sentence" in given:
        raise InputError(
            f"{given[key]!r} does not say whether a sentence is hallucinated. Write 1 if it is, "
            "and 0 if not."
        )
    return start, end, quote, label


def _ranged(start: Any, end: Any, quote: Any, response: str) -> Span:
    if not all(str(offset).removesuffix(".0").isdecimal() for offset in (start, end)):
        raise InputError(f"{start!r} and {end!r} are not offsets. Give two whole numbers from 0.")
    span = Span(int(float(start)), int(float(end)))
    if not span.start < span.end <= len(response):
        raise InputError(
            f"{span.start} to {span.end} is not a range of the response's {len(response)} "
            "characters. Give offsets such that response[start:end] is the text."
        )
    text = response[span.start : span.end]
    if quote is not None and str(quote).strip() != text.strip():
        raise InputError(
            f"characters {span.start} to {span.end} of the response are {text!r}, not {quote!r}. "
            "Count characters from 0, leading spaces included, and not bytes or UTF-16 units."
        )
    return span


def _quoted(quote: Any, response: str, after: int | None = None) -> Span:
    """Where `quote` stands: its first place `after` an offset, or else its only place."""
    if not (isinstance(quote, str) and quote.strip()):
        raise InputError(
            "a span has neither offsets nor text. Give objects with `start` and `end`, "
            "[start, end] pairs, quoted text, or one label a sentence."
        )
    quote = quote.strip()
    start = -1 if after is None else response.find(quote, after)
    if start < 0:
        start = response.find(quote)
        if start < 0:
            raise InputError(f"{quote!r} is not in the response. Quote it exactly.")
        if start != response.rfind(quote):
            raise InputError(
                f"{quote!r} stands more than once in the response. Quote more of it, or give "
                "offsets."
            )
    return Span(start, start + len(quote))


def _by_sentence(labels: list[bool | None], response: str) -> list[Span]:
    if None in labels:
        raise InputError(
            "a flat list gives each sentence a label of 0 or 1. Write ranges as [[start, end]]."
        )
    parts = sentences(response)
    if len(parts) != len(labels):
        raise InputError(
            f"{len(labels)} labels for {len(parts)} sentences. If you split them differently, "
            "give objects that each have a `sentence` and its `label`."
        )
    return [part for part, label in zip(parts, labels, strict=True) if label]
