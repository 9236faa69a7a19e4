"""The one reader of users' tables. It streams, and the cells of a text table stay as typed."""

import csv
import json
import logging
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile

import charset_normalizer
lazy import openpyxl
lazy import pyarrow
lazy import pyarrow.parquet
lazy from openpyxl.utils.escape import unescape

from layermix.core.errors import InputError
from layermix.sources.cells import unguard
from layermix.sources.tables import Located, Table, canonical, require_distinct, require_format

DELIMITERS = ",\t;|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
HEADER_SEARCH_ROWS = 20
MAX_LINE = 2**24
SAMPLE_BYTES = 2**25

Notify = Callable[[str], None]

log = logging.getLogger(__name__)
_field_limit = threading.Lock()


class Header(NamedTuple):
    """A row that may name the columns: how many of its cells are expected names, and filled."""

    row: int
    expected: int
    filled: int

    def merit(self) -> tuple[int, int, int]:
        """The most expected names win, then the earliest row, then the most cells."""
        return self.expected, HEADER_SEARCH_ROWS - self.row, self.filled


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    return Table.from_located(str(path), file_records(path, expected))


def file_records(
    path: Path,
    expected: Collection[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    notify: Notify = log.warning,
) -> Iterator[Located]:
    """A file's records. The header of a CSV or a sheet is its first row with `expected` names."""
    suffix, name, known = require_format(path), str(path), set(map(canonical, expected))
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
        elif suffix == ".xlsx":
            yield from _workbook(path, known, sheet, notify)
        else:
            encoding = encoding or _encoding(path, notify)
            with path.open(encoding=encoding, newline="") as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                is_json = suffix in (".json", ".jsonl")
                yield from _json(name, file) if is_json else _delimited(name, file, known)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not all in {encoding}. Name its encoding with --data.encoding, or save "
            "it as UTF-8."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error}).") from error


def _encoding(path: Path, notify: Notify) -> str:
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
    # A sample that is cut short must not end within a character.
    ends = (end for end in range(len(sample), 0, -2) if sample[end - 2 : end].isascii())
    end = next(ends, None) if len(sample) == SAMPLE_BYTES else None
    found = charset_normalizer.from_bytes(
        sample[:end], cp_isolation=ENCODINGS, threshold=1, language_threshold=1
    ).best()
    if found is None:
        raise InputError(
            f"Cannot tell the encoding of {path}. Name it with --data.encoding, or save the file "
            "as UTF-8."
        )
    if found.encoding != "utf_8":
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(found))
        notify(
            f"{path} is not UTF-8, and is read as {found.encoding}"
            + (f", which gives {word[0]!r}" if word else "")
            + ". If that is wrong, name its encoding with --data.encoding."
        )
    return found.encoding


def _too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: longer than {MAX_LINE:,} characters. Shorten or remove it."
    )


def _parquet(path: Path) -> Iterator[Located]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            records = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
            yield from (Located("row", place, record) for place, record in enumerate(records, 1))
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
        yield Located("record", count, record) if in_array else Located("line", line, record)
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
    headers = {mark: _find_header(rows, expected) for mark, rows in tried.items()}
    delimiter = max(headers, key=lambda mark: headers[mark].merit())
    skip = headers[delimiter].row
    header = [cell for row in tried[delimiter][skip : skip + 1] for cell in row if cell.strip()]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(
        chain(top, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )

    def numbered() -> Iterator[tuple[int, list[str]]]:
        line = 1
        try:
            while (cells := _next_cells(reader)) is not None:
                yield line, list(map(unguard, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: broken quoting ({error}). Enclose the field in double "
                "quotes, and write each quote inside it twice."
            ) from error

    fix = f"Give every row all its fields, and quote any that contains {delimiter!r}."
    return _under_header(name, "line", islice(numbered(), skip, None), fix)


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    # The limit on a field is the whole process's, so it is raised only while a row is parsed.
    with _field_limit:
        limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(limit)


def _workbook(
    path: Path, expected: set[str], sheet: str | None, notify: Notify
) -> Iterator[Located]:
    def cells(title: str) -> Iterator[list[str]]:
        book[title].reset_dimensions()  # some writers state a size that leaves rows out
        return (["" if c is None else unescape(str(c)) for c in row] for row in book[title].values)

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is not a readable workbook. Save it again as .xlsx or CSV."
        ) from error
    with closing(book):
        headers = {s.title: _find_header(cells(s.title), expected) for s in book.worksheets}
        sheet = _choose_sheet(path, headers, sheet)
        for title, header in headers.items():
            below = islice(cells(title), header.row + 1, None)
            if title != sheet and (count := sum(map(any, below))):
                notify(f"{path}: read sheet {sheet!r}, and left out {title!r} with {count} rows.")
        rows = islice(enumerate(cells(sheet), 1), headers[sheet].row, None)
        yield from _under_header(str(path), "row", rows, None)


def _choose_sheet(path: Path, headers: dict[str, Header], named: str | None) -> str:
    if named:
        if named not in headers:
            raise InputError(
                f"{path} has no sheet {named!r}. Give --data.sheet one of {', '.join(headers)}."
            )
        return named
    best = max(headers, key=lambda title: headers[title].merit())
    rivals = [title for title in headers if headers[title].expected == headers[best].expected > 0]
    if len(rivals) > 1:
        raise InputError(
            f"{path} has several sheets of data: {', '.join(rivals)}. Choose one with --data.sheet."
        )
    return best


def _find_header(rows: Iterable[Sequence[str]], expected: set[str]) -> Header:
    found = [Header(HEADER_SEARCH_ROWS, 0, 0)]
    for index, cells in enumerate(islice(rows, HEADER_SEARCH_ROWS)):
        if filled := [cell for cell in cells if cell.strip()]:
            found.append(Header(index, len(expected & set(map(canonical, filled))), len(filled)))
            if found[-1].expected > 1:
                break
    return max(found, key=Header.merit)


def _under_header(
    name: str, unit: str, rows: Iterator[tuple[int, list[str]]], ragged_fix: str | None
) -> Iterator[Located]:
    """Name each row's cells after the first row. With no `ragged_fix`, rows may be any length."""
    header = [cell.strip() for cell in next(rows, (0, []))[1]]
    require_distinct(name, header)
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
        yield Located(unit, place, {named.get(n, f"column_{n + 1}"): cell for n, cell in kept})
