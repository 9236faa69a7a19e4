"""The one reader of users' tables. It streams, and the cells of a text table stay as typed."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import charset_normalizer

from layermix.core.errors import InputError
from layermix.sources.tables import Table, canonical, require_format

DELIMITERS = ",\t;|"
HEADER_SEARCH_ROWS = 20
MAX_LINE = 2**24
SAMPLE_BYTES = 2**25

# The unit and number by which its author would find a record, and the record.
Located = tuple[str, int, Any]

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Read a table. The header of a CSV or a sheet is its first row with `expected` names."""
    return next(read_tables(path, expected, None))


def read_tables(path: Path, expected: Collection[str], rows: int | None) -> Iterator[Table]:
    """Read a table in pieces of so many `rows`."""
    records = _records(path, set(map(canonical, expected)))
    piece = list(islice(records, rows))
    if not piece:
        raise InputError(f"{path} has no rows.")
    while piece:
        yield Table.from_records(str(path), (located[1:] for located in piece), piece[0][0])
        piece = list(islice(records, rows))


def _records(path: Path, expected: set[str]) -> Iterator[Located]:
    suffix, name = require_format(path), str(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if suffix in (".parquet", ".xlsx"):
        yield from _parquet(path) if suffix == ".parquet" else _workbook(path, expected)
        return
    try:
        with path.open(encoding=_encoding(path), newline="") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            is_json = suffix in (".json", ".jsonl")
            yield from _json(name, file) if is_json else _delimited(name, file, expected)
    except UnicodeError as error:
        raise InputError(f"{path} mixes text encodings. Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
    # A sample that is cut short must not end within a character.
    ends = (end for end in range(len(sample), 0, -2) if sample[end - 2 : end].isascii())
    end = next(ends, None) if len(sample) == SAMPLE_BYTES else None
    found = charset_normalizer.from_bytes(
        sample[:end], cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1, language_threshold=1
    ).best()
    if found is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return found.encoding


def _too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: longer than {MAX_LINE:,} characters. Shorten or remove it."
    )


def _parquet(path: Path) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        for place, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield "row", place, record
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _json(name: str, file: IO[str]) -> Iterator[Located]:
    """An array of objects, or objects one after another, whatever the file is called."""
    decoder, text, at, line, count = json.JSONDecoder(), file.read(2**20), 0, 1, 0
    in_array = text.lstrip().startswith("[")
    gap, closed = re.compile(r"[\s,\[\]]*" if in_array else r"[\s,]*"), not in_array
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        if between := text[at:start].strip():
            closed = not in_array or between.endswith("]")
        line, at = line + text.count("\n", at, start), start
        try:
            record, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The record may only be cut off by the end of what has been read.
            if len(text) - start <= MAX_LINE and (more := file.read(2**20)):
                text, at = text[start:] + more, 0
                continue
            if start == len(text) and closed:
                return
            if len(text) - start > MAX_LINE and "\n" not in text[error.pos :]:
                raise _too_long(name, line) from error
            line += text.count("\n", start, error.pos)
            raise InputError(f"{name}, line {line}: invalid JSON ({error.msg}).") from error
        count += 1
        yield ("record", count, record) if in_array else ("line", line, record)
        line += text.count("\n", start, at)


def _delimited(name: str, file: IO[str], expected: set[str]) -> Iterator[Located]:
    def bounded() -> Iterator[str]:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise _too_long(name, number)
            yield line

    lines = bounded()
    top = list(islice(lines, HEADER_SEARCH_ROWS))
    tried = {
        mark: list(csv.reader([line[: 2**16] for line in top], delimiter=mark))
        for mark in DELIMITERS
    }
    delimiter = max(tried, key=lambda mark: _find_header(tried[mark], expected))
    skip = -_find_header(tried[delimiter], expected)[1]
    header = [cell for row in tried[delimiter][skip : skip + 1] for cell in row if cell.strip()]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(
        chain(top, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )

    def numbered() -> Iterator[tuple[int, list[str]]]:
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: broken quoting ({error}). Enclose the field in double "
                "quotes, and write each quote inside it twice."
            ) from error

    fix = f"Give every row all its fields, and quote any that contains {delimiter!r}."
    return _under_header(name, "line", islice(numbered(), skip, None), fix)


def _workbook(path: Path, expected: set[str]) -> Iterator[Located]:
    import openpyxl

    def cells(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some writers state a size that leaves rows out
        return (["" if cell is None else str(cell) for cell in row] for row in sheet.values)

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is not a readable workbook. Save it again as .xlsx or CSV."
        ) from error
    with closing(book):
        found = {
            s.title: _find_header(islice(cells(s), HEADER_SEARCH_ROWS), expected) for s in book
        }
        best = max(found, key=found.__getitem__)
        if len(rivals := [title for title in found if found[title][0] == found[best][0] > 0]) > 1:
            raise InputError(f"{path} has several sheets of data: {', '.join(rivals)}. Keep one.")
        rows = islice(enumerate(cells(book[best]), 1), -found[best][1], None)
        yield from _under_header(str(path), "row", rows, None)


def _find_header(rows: Iterable[Sequence[str]], expected: set[str]) -> tuple[int, int, int]:
    """The best row's count of expected names, its index negated, and its count of filled cells."""
    merits = []
    for index, cells in enumerate(rows):
        if filled := [cell for cell in cells if cell.strip()]:
            merits.append((len(expected & set(map(canonical, filled))), -index, len(filled)))
            if merits[-1][0] > 1:
                break
    return max(merits, default=(0, -HEADER_SEARCH_ROWS, 0))


def _under_header(
    name: str, unit: str, rows: Iterator[tuple[int, list[str]]], ragged_fix: str | None
) -> Iterator[Located]:
    """Name each row's cells after the first row. With no `ragged_fix`, rows may be any length."""
    header = [cell.strip() for cell in next(rows, (0, []))[1]]
    if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
    named = {index: cell for index, cell in enumerate(header) if cell}
    for place, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        if ragged_fix and (
            len(cells) <= max(named, default=0) or any(map(str.strip, cells[len(header) :]))
        ):
            raise InputError(
                f"{name}, {unit} {place}: {len(cells)} fields under a header of {len(header)}. "
                f"{ragged_fix}"
            )
        cells += [""] * (len(header) - len(cells))
        # A column with no name is a spreadsheet's spare one, unless it holds something.
        kept = ((n, cell) for n, cell in enumerate(cells) if n in named or cell.strip())
        yield unit, place, {named.get(n, f"column_{n + 1}"): cell for n, cell in kept}
