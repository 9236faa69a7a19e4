"""Labelled rows with their groups, as every command takes them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from layermix.core.rows import Row, number
from layermix.sources.arrays import row_digests
from layermix.sources.groups import contents, near_duplicates, topic_links


@dataclass(frozen=True)
class Examples:
    """Labelled rows in input order: either text, or `hidden` states made elsewhere."""

    labels: np.ndarray
    """(row,) 1 for hallucinated."""
    groups: list[str]
    extras: dict[str, list[Any]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    template: str = "{prompt}"
    """Wraps each prompt in the plain format."""
    hidden: Any = None
    """(row, layer, width) as an array or a tensor, or None."""
    numbers: np.ndarray = field(default_factory=lambda: np.arange(0))
    """(row,) each one's index among the source's responses, counting those that were left out."""
    left_out: dict[str, int] = field(default_factory=dict)
    """How many rows of the source are not here, by reason."""
    splits: np.ndarray | None = None
    """(row,) "train", "validation" or "test"."""
    one_prompt: bool = False
    """Whether all rows of the source have the same prompt and context."""
    group_column: str | None = None
    """The column of `extras` that the groups follow, if there is one."""

    def __post_init__(self) -> None:
        if not len(self.numbers):
            object.__setattr__(self, "numbers", np.arange(len(self)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def responses(self) -> list[str]:
        return [row.answer for row in self.rows]

    @property
    def crossing_groups(self) -> int:
        """How many groups have rows in more than one split."""
        if self.splits is None:
            return 0
        pairs = set(zip(self.groups, self.splits, strict=True))
        return int((np.bincount(number([group for group, _ in pairs])) > 1).sum())

    def identities(self) -> Sequence[Hashable]:
        """Equal for rows that a model reads alike."""
        if self.hidden is not None:
            return row_digests(self.hidden)
        return [(row.prompt, row.context, row.answer) for row in self.rows]

    def fingerprints(self) -> np.ndarray:
        """(row,) a 64-bit hash of the question and context, else of the text or the activations."""
        if self.hidden is not None:
            keys = row_digests(self.hidden)
        else:
            keys = [
                "\0".join(text[:2] if any(text[:2]) and not self.one_prompt else text).encode()
                for text in contents(self.rows)
            ]
        return np.array([xxhash.xxh3_64_intdigest(key) for key in keys], dtype=np.uint64)

    def take(self, row_indices: Sequence[int] | np.ndarray) -> Examples:
        """These rows, given by index or as a mask."""
        rows = np.arange(len(self))[row_indices if len(row_indices) else slice(0)]

        def take(cells: list[Any]) -> list[Any]:
            return [cells[row] for row in rows] if cells else []

        return replace(
            self,
            labels=self.labels[rows],
            groups=take(self.groups),
            extras={name: take(cells) for name, cells in self.extras.items()},
            rows=take(self.rows),
            hidden=None if self.hidden is None else self.hidden[rows],
            numbers=self.numbers[rows],
            splits=None if self.splits is None else self.splits[rows],
        )

    def first_groups(self, count: int) -> Examples:
        return self.take(number(self.groups) < count)


def shared_groups(a: Examples, b: Examples) -> np.ndarray:
    """(row of a,) whether `b` has its question, its context or all but the same row."""
    links: list[Any] = []
    if a.rows and b.rows:
        texts = contents(a.rows + b.rows)
        links = [texts, *topic_links(texts)]
    elif a.hidden is not None and b.hidden is not None and a.hidden.shape[1:] == b.hidden.shape[1:]:
        links = [near_duplicates(a.hidden, b.hidden).tolist()]
    shared = np.zeros(len(a), dtype=bool)
    for link in links:
        theirs = set(link[len(a) :]) - {None}
        shared |= [key in theirs for key in link[: len(a)]]
    return shared
