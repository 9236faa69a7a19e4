"""The one writer of tables. No text can act as a formula, and JSON keeps it exact."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.sources.tables import require_format

Columns = Mapping[str, Sequence[Any]]
SHEET_ROWS, SHEET_CHARACTERS = 2**20, 2**15 - 1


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
            lines = (_json(dict(zip(header, row, strict=True))) for row in rows)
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
    import pyarrow
    import pyarrow.parquet

    types: dict[str, Any] = {}
    mixed = set()  # JSON allows a column of mixed types, Parquet does not
    for columns in pieces():
        for name, cells in columns.items():
            try:
                both = types.get(name, pyarrow.null()), pyarrow.array(cells).type
                schemas = [pyarrow.schema({name: kind}) for kind in both]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError):
                types[name] = pyarrow.string()
                mixed.add(name)
    schema = pyarrow.schema(types)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for columns in pieces():
            texts = {
                n: [c if isinstance(c, str | None) else _json(c) for c in columns[n]] for n in mixed
            }
            writer.write_table(pyarrow.table({**columns, **texts}, schema))


def _write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def typed(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        text = _json(value) if isinstance(value, list | dict) else str(value)
        if len(text) > SHEET_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise InputError("A cell has text that a workbook cannot hold. Write .jsonl or .csv.")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"
        return cell

    for count, row in enumerate(rows, 1):
        if count > SHEET_ROWS:
            raise InputError(f"A workbook holds {SHEET_ROWS:,} rows. Write .jsonl or .csv.")
        sheet.append(list(map(typed, row)))
    book.save(path)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _inert(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return _json(cell)
    if not isinstance(cell, str) or re.fullmatch(r"[+-]?(\d+(\.\d+)?|\.\d+)([eE][+-]?\d+)?", cell):
        return cell
    return f"'{cell}" if re.match(r"[\t\r]|\s*[=+\-@]", cell) else cell
