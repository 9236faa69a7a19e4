"""The one reader and writer of users' tables. Cells of a text table stay text, as typed."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from layermix.datamodules.errors import InputError
from layermix.datamodules.files import atomically

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
DELIMITERS = ",\t;|"
HEADER_SEARCH_ROWS = 20

csv.field_size_limit(2**31 - 1)


@dataclass
class Table:
    """Named columns of equal length, and where in the source each row stands."""

    name: str
    columns: dict[str, list[Any]]
    places: Sequence[int]
    unit: str = "row"

    @classmethod
    def from_records(
        cls, name: str, records: Iterable[tuple[int, Any]], unit: str = "row"
    ) -> "Table":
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

    def records(self) -> Iterable[dict[str, Any]]:
        """The rows, under canonical column names."""
        names = [canonical(name) for name in self.columns]
        return (
            dict(zip(names, row, strict=True)) for row in zip(*self.columns.values(), strict=True)
        )


def canonical(name: str) -> str:
    """`Best Answer`, `best-answer` and `bestAnswer` all become `best_answer`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "_".join(words).lower() or name


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Read a table. The header of a CSV is its first row with one of the `expected` names."""
    suffix = require_format(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if suffix == ".parquet":
        return _read_parquet(path)
    decoded = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1, language_threshold=1
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if suffix in (".json", ".jsonl"):
        return _read_json(str(path), str(decoded))
    return _read_delimited(str(path), str(decoded), set(map(canonical, expected)))


def require_format(path: Path) -> str:
    """The suffix of `path`, which must be that of a table."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a table's name must end in {', '.join(SUFFIXES)}.")
    return path.suffix.lower()


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
    return Table.from_records(str(path), enumerate(rows, 1))


def _read_json(name: str, text: str) -> Table:
    """An array of objects, or objects one after another, whatever the file is called."""
    decoder, blank = json.JSONDecoder(), re.compile(r"\s*")
    records, position, line = [], 0, 1
    while (start := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            record, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {error.lineno}: invalid JSON ({error.msg}).") from error
        records.append((line, record))
        line += text.count("\n", start, position)
    if len(records) == 1 and isinstance(records[0][1], list):
        return Table.from_records(name, enumerate(records[0][1], 1), "record")
    return Table.from_records(name, records, "line")


def _read_delimited(name: str, text: str, expected: set[str]) -> Table:
    delimiter, skip, spaced = _find_header(text, expected)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    header = [cell.strip() for cell in next(islice(reader, skip, None), [])]
    names = [cell or f"column_{index + 1}" for index, cell in enumerate(header)]
    if repeated := [cell for cell in names if names.count(cell) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
    needed = max((index + 1 for index, cell in enumerate(header) if cell), default=0)

    records, line = [], reader.line_num + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
                    raise InputError(
                        f"{name}, line {line}: {len(cells)} fields under a header of {len(names)}. "
                        f"Give every row all its fields, and quote any that contains {delimiter!r}."
                    )
                records.append((line, dict(zip(names, cells, strict=False))))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: broken quoting ({error}). Enclose the field in double quotes, "
            "and write each quote inside it twice."
        ) from error
    table = Table.from_records(name, records, "line")
    for cell, column in zip(header, names, strict=True):
        if not cell and not any(table.columns.get(column, ())):  # a spreadsheet's spare column
            table.columns.pop(column, None)
    return table


def _find_header(text: str, expected: set[str]) -> tuple[str, int, bool]:
    """The delimiter, the number of rows above the header, and whether spaces follow delimiters."""
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text[: 2**20], newline=""), delimiter=delimiter)
        first = None
        for index, cells in enumerate(islice(reader, HEADER_SEARCH_ROWS)):
            filled = [cell for cell in cells if cell.strip()]
            known = len(expected & set(map(canonical, filled)))
            first = index if first is None and filled else first
            if known or index == first:
                spaced = len(filled) > 1 and all(cell.startswith(" ") for cell in filled[1:])
                candidates.append(((known, -index, len(filled)), (delimiter, index, spaced)))
            if known > 1:
                break
    return max(candidates, key=lambda pair: pair[0], default=(None, (",", 0, False)))[1]


def write_table(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Write in the format that the suffix names. In CSV and TSV, no text can act as a formula."""
    suffix = require_format(path)
    rows = zip(*columns.values(), strict=True)
    with atomically(path) as partial:
        if suffix == ".parquet":
            return _write_parquet(partial, columns)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix in (".csv", ".tsv"):
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerow(map(_inert, columns))
                writer.writerows(map(_inert, row) for row in rows)
                return
            lines = (_json(dict(zip(columns, row, strict=True))) for row in rows)
            if suffix == ".json":
                file.write("[\n" + ",\n".join(lines) + "\n]\n")
            else:
                file.writelines(line + "\n" for line in lines)


def _write_parquet(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    import pyarrow
    import pyarrow.parquet

    arrays = {}
    for name, cells in columns.items():
        try:
            arrays[name] = pyarrow.array(cells)
        except pyarrow.ArrowException:  # JSON allows a column of mixed types, Parquet does not
            arrays[name] = pyarrow.array(
                [c if isinstance(c, str | None) else _json(c) for c in cells]
            )
    pyarrow.parquet.write_table(pyarrow.table(arrays), path)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _inert(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return _json(cell)
    if not isinstance(cell, str) or re.fullmatch(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?", cell):
        return cell
    return f"'{cell}" if re.match(r"[\t\r]|\s*[=+\-@]", cell) else cell


def join_columns(
    theirs: Mapping[str, Sequence[Any]], ours: Mapping[str, Sequence[Any]]
) -> dict[str, Sequence[Any]]:
    """The user's columns and then ours. One of theirs with a name of ours gains `input_`."""
    joined = {}
    for name, cells in theirs.items():
        if name in ours:
            while name in ours or name in theirs:
                name = f"input_{name}"
        joined[name] = cells
    return {**joined, **ours}
