"""The one writer of tables. No text can act as a formula, and JSON keeps it exact."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import openpyxl
lazy import pyarrow
lazy import pyarrow.parquet
lazy from openpyxl.cell.cell import WriteOnlyCell

from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.sources.cells import as_json, guard
from layermix.sources.tables import Table, require_format

Columns = Mapping[str, Sequence[Any]]
SHEET_ROWS, SHEET_CHARACTERS = 2**20, 2**15 - 1
SHEET_DIGITS = 15
# A workbook spells these as _xHHHH_: what XML cannot hold, and what would be read as such a code.
SHEET_ESCAPED = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def check_writable(path: Path, table: Table, rows: int | None = None) -> None:
    """Raise if the format of `path` cannot hold `table`, which is part of so many `rows`."""
    if require_format(path) != ".xlsx":
        return
    _require_sheet_rows((rows or len(table)) + 1)
    for name, cells in table.columns.items():
        for row, cell in enumerate(cells):
            _sheet_value(cell, f"{table.where(row)}: {name!r}")


def write_table(path: Path, columns: Columns) -> None:
    """Write in the format that the suffix names."""
    write_tables(path, lambda: [columns])


def write_tables(path: Path, pieces: Callable[[], Iterable[Columns]]) -> None:
    """Write pieces that have the same columns. Parquet reads them twice, to settle the types."""
    suffix = require_format(path)
    with atomically(path) as partial:
        if suffix == ".parquet":
            return _write_parquet(partial, pieces)
        rows = _header_and_rows(pieces())
        if suffix == ".xlsx":
            return _write_workbook(partial, rows)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix in (".csv", ".tsv"):
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                return writer.writerows(map(_inert, row) for row in rows)
            header = next(rows)
            lines = (as_json(dict(zip(header, map(_finite, row), strict=True))) for row in rows)
            if suffix == ".jsonl":
                return file.writelines(line + "\n" for line in lines)
            file.write("[")
            file.writelines(f"{',' if n else ''}\n{line}" for n, line in enumerate(lines))
            file.write("\n]\n")


def _header_and_rows(pieces: Iterable[Columns]) -> Iterator[Sequence[Any]]:
    for index, columns in enumerate(pieces):
        if index == 0:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)


def _write_parquet(path: Path, pieces: Callable[[], Iterable[Columns]]) -> None:
    types: dict[str, Any] = {}
    as_text = set()  # columns that JSON allows and Parquet does not
    long_integers = set()
    for columns in pieces():
        for name, cells in columns.items():
            try:
                both = types.get(name, pyarrow.null()), pyarrow.array(cells).type
                schemas = [pyarrow.schema({"column": kind}) for kind in both]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except pyarrow.ArrowException, OverflowError, UnicodeError:
                types[name] = pyarrow.string()
                as_text.add(name)
            if any(isinstance(cell, int) and abs(cell) > 2**53 for cell in cells):
                long_integers.add(name)
    for name, kind in types.items():
        if "struct<>" in str(kind) or (name in long_integers and pyarrow.types.is_floating(kind)):
            as_text.add(name)
    schema = pyarrow.schema(
        (_utf8(name), pyarrow.string() if name in as_text else kind) for name, kind in types.items()
    )
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for columns in pieces():
            arrays = [list(map(_utf8, columns[n])) if n in as_text else columns[n] for n in types]
            writer.write_table(pyarrow.table(dict(zip(schema.names, arrays, strict=True)), schema))


def _write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def typed(value: Any) -> Any:
        cell = WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            cell.data_type = "s"
        return cell

    for count, row in enumerate(rows, 1):
        _require_sheet_rows(count)
        sheet.append([typed(_sheet_value(value, f"A cell of row {count}")) for value in row])
    book.save(path)


def _require_sheet_rows(count: int) -> None:
    if count > SHEET_ROWS:
        raise InputError(f"A workbook holds {SHEET_ROWS:,} rows. Write .jsonl or .csv.")


def _sheet_value(value: Any, where: str) -> Any:
    """A number if a spreadsheet would keep its digits, else text."""
    if isinstance(value, float | None):
        return _finite(value)
    if isinstance(value, int) and abs(value) < 10**SHEET_DIGITS:
        return value
    text = as_json(value) if isinstance(value, list | dict) else str(value)
    text = SHEET_ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text) > SHEET_CHARACTERS:
        raise InputError(
            f"{where} has {len(text):,} characters, and a workbook's cell holds "
            f"{SHEET_CHARACTERS:,}. Write .jsonl or .csv."
        )
    return text


def _finite(cell: Any) -> Any:
    """JSON and workbooks have no numbers for NaN and infinity."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    return cell


def _utf8(cell: Any) -> str | None:
    """As text, with half an emoji spelled as JSON does."""
    if cell is None:
        return None
    text = cell if isinstance(cell, str) else as_json(cell)
    return text.encode(errors="backslashreplace").decode()


def _inert(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return as_json(cell)
    return guard(cell) if isinstance(cell, str) else cell
