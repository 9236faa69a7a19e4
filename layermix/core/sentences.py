"""Cutting a response into sentences.

A cut depends on nothing past the first character of the next sentence. So all but the last
sentence of a text that is still being written are final, which no kept splitter promises.
"""

import re

from layermix.core.rows import Row, Span

_CLOSERS = r"""["')\]*\u2019\u201d\u300d\u300f\uff09]"""
_ENDING = re.compile(
    rf"[.!?\u2026\u061f\u0964]{{1,9}}{_CLOSERS}{{0,9}}(?=\s)"
    rf"|[\u3002\uff01\uff1f]+{_CLOSERS}*|\n"
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|Sr|Jr|Mt|No|Gen|Sen|Rep|Gov|vs|[a-z]\.[a-z])|^\W*\d{1,2})\.$"
)
_NEXT = re.compile(r"\S")


def sentences(text: str) -> list[Span]:
    """The sentences and lines of `text`, without the blanks between them."""
    found: list[Span] = []
    start = len(text) - len(text.lstrip())
    for ending in _ENDING.finditer(text):
        end = ending.end()
        if end <= start or not (following := _NEXT.search(text, end)):
            continue
        shortened = _ABBREVIATION.search(text[max(start, end - 12) : end])
        if ending[0] == "\n" or not (following[0].islower() or shortened):
            found.append(Span(start, start + len(text[start:end].rstrip())))
            start = following.start()
    return [*found, Span(start, len(text.rstrip()))] if text.strip() else []


def sentence_rows(row: Row) -> list[Row]:
    """A row for each sentence, with the parts of the true spans that lie in it."""
    rows = []
    for start, end in sentences(row.response):
        within = (Span(max(a, start) - start, min(b, end) - start) for a, b in row.spans or ())
        spans = None if row.spans is None else tuple(s for s in within if s.start < s.end)
        text = row.response[start:end]
        rows.append(Row(row.prompt, text, row.context, spans, (row, Span(start, end))))
    return rows
