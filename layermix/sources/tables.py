"""A user's table in memory."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from layermix.core.errors import InputError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


class Located(NamedTuple):
    """A record, with the unit and number by which its author would find it."""

    unit: str
    place: int
    record: Any


@dataclass
class Table:
    """Named columns of equal length, and where in the source each row stands."""

    name: str
    columns: dict[str, list[Any]]
    places: Sequence[int]
    unit: str = "row"
    start: int = 0
    """How many records of the source come before this piece of it."""

    @classmethod
    def from_located(cls, name: str, records: Iterable[Located]) -> Table:
        read = list(records)
        numbered = ((located.place, located.record) for located in read)
        return cls.from_records(name, numbered, read[0].unit if read else "row")

    @classmethod
    def from_records(
        cls, name: str, records: Iterable[tuple[int, Any]], unit: str = "row"
    ) -> Table:
        """Build from (place, dict) pairs. A key that a record lacks is None there."""
        numbered = list(records)
        if not numbered:
            raise InputError(f"{name} has no rows.")
        for place, record in numbered:
            if not isinstance(record, Mapping):
                raise InputError(f"{name}, {unit} {place}: expected an object with named fields.")
        keys = dict.fromkeys(key for _, record in numbered for key in record)
        columns = {key: [record.get(key) for _, record in numbered] for key in keys}
        return cls(name, columns, [place for place, _ in numbered], unit)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int) -> str:
        """Name a row as its author would look for it."""
        return f"{self.name}, {self.unit} {self.places[row]}"

    def take(self, rows: Iterable[int]) -> Table:
        kept = list(map(int, rows))
        columns = {name: [cells[row] for row in kept] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in kept])

    def rows(self) -> Iterable[dict[str, Any]]:
        return (
            dict(zip(self.columns, row, strict=True))
            for row in zip(*self.columns.values(), strict=True)
        )

    def records(self) -> Iterable[dict[str, Any]]:
        """The rows, under canonical column names."""
        names = [canonical(name) for name in self.columns]
        return (
            dict(zip(names, row, strict=True)) for row in zip(*self.columns.values(), strict=True)
        )


def in_pieces(name: str, records: Iterable[Located], rows: int, characters: int) -> Iterator[Table]:
    """Tables that each end on reaching so many rows or characters."""
    piece: list[Located] = []
    start = size = 0
    for located in records:
        if len(piece) == rows or size >= characters:
            yield replace(Table.from_located(name, piece), start=start)
            piece, start, size = [], start + len(piece), 0
        piece.append(located)
        size += len(str(located.record))
    yield replace(Table.from_located(name, piece), start=start)


def require_distinct(name: str, header: list[str]) -> None:
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r}. Rename one.")


def canonical(name: str) -> str:
    """`Best Answer`, `best-answer` and `bestAnswer` all become `best_answer`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "_".join(words).lower() or name


def require_format(path: Path) -> str:
    """The suffix of `path`, which must be that of a table."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a table's name must end in {', '.join(SUFFIXES)}.")
    return path.suffix.lower()


def join_columns(
    theirs: Mapping[str, Sequence[Any]],
    ours: Mapping[str, Sequence[Any]],
    taken: Collection[str] = (),
) -> dict[str, Sequence[Any]]:
    """The user's columns, then ours. One of theirs named as ours or `taken` gains `input_`."""
    joined = {}
    for name, cells in theirs.items():
        if name in ours or canonical(name) in taken:
            while name in ours or name in theirs:
                name = f"input_{name}"
        joined[name] = cells
    return {**joined, **ours}
