"""Answers with their suspect words marked, for people to read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from layermix.core.rows import Row
from layermix.reporting.templates import write_page

UNCHECKED = "The marks are unchecked: there were no span labels to measure them against."


class Piece(NamedTuple):
    """A stretch of a response. `score` is None unless it is suspect."""

    text: str
    score: float | None
    labelled: bool
    ends_span: bool


@dataclass(frozen=True)
class Marked:
    """A row, its `number` from 0, and what a detector made of it.

    Attributes:
        found: The suspect spans of the response, each as (start, end, text, score).
    """

    row: Row
    score: float
    flagged: bool
    found: Sequence[tuple[int, int, str, float]]
    number: int

    def pieces(self) -> Iterator[Piece]:
        """The whole response, cut wherever a suspect or a true span starts or ends."""
        text, true = self.row.response, self.row.spans or ()
        edges = {0, len(text)}.union(*true, *((start, end) for start, end, _, _ in self.found))
        for left, right in pairwise(sorted(edges)):
            over = [(score, end) for start, end, _, score in self.found if start <= left < end]
            score, last = max(over, default=(None, None))
            labelled = any(start <= left < end for start, end in true)
            yield Piece(text[left:right], score, labelled, last == right)


def write_review(path: Path, items: Iterable[Marked], about: str, checked: bool = True) -> None:
    """One page that needs no other file. `items` is read once, an answer at a time."""
    write_page(path, "review.html", items=items, about=about, note="" if checked else UNCHECKED)
