"""Rows to score, from a source of any length, a piece at a time."""

import logging
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.sources.arrays import holds_arrays, read_arrays
from layermix.sources.cells import unpack
from layermix.sources.columns import Texts, describe_columns, find_role, read_texts
from layermix.sources.loading import one_response_a_row, source_records
from layermix.sources.settings import DataSettings, TextColumns, as_settings
from layermix.sources.tables import Table, in_pieces
from layermix.sources.writing import check_writable

PIECE_ROWS, PIECE_CHARACTERS = 2048, 2**23

log = logging.getLogger(__name__)


def is_long(settings: DataSettings) -> bool:
    """Whether a file or folder has too much text to be held at once. It is read only that far."""
    if not settings.path or holds_arrays(settings.name):
        return False
    sizes = (len(str(one.record)) for one in source_records(settings, notify=log.debug))
    return any(total > 4 * PIECE_CHARACTERS for total in accumulate(sizes))


class Unlabelled:
    """A file, folder or frame to score. Making one reads it through, so its faults come first.

    Attributes:
        count: How many rows it has, those with an empty response included.
        fields: Which of `prompt` and `context` it has columns for.
        unused: The columns that the model will not read.
        template: What wraps each prompt in the plain format.
        hidden: (row, layer, width) for a file of activations, else None.
    """

    def __init__(self, data: Any, columns: TextColumns | None = None) -> None:
        given = {f.name: getattr(columns, f.name) for f in fields(TextColumns)} if columns else {}
        self.settings = replace(as_settings(data), **{k: v for k, v in given.items() if v})
        name, path = self.settings.name, self.settings.path
        if not (self.settings.in_memory or (path and path.exists())):
            raise InputError(f"{name} is not a file or a folder. Check the path.")
        self.hidden: Any = None
        self.fields: set[str] = set()
        self.template = "{prompt}"
        if holds_arrays(name):
            self.hidden, self._arrays = read_arrays(name)
            self.count, self.unused = len(self._arrays), list(self._arrays.columns)
            return

        self._survey()
        self.count, self.unused = 0, []
        for table, texts in self._read():
            self.count, used = self.count + len(table), texts.columns
            self.unused = [column for column in table.columns if column not in used.values()]
        if not self.count:
            raise InputError(f"{name} has no rows to use.")
        self.fields = {"prompt" if role == "messages" else role for role in used}
        self.fields &= {"prompt", "context"}
        log.info("Columns: %s", describe_columns(used, self.unused))

    def pieces(self) -> Iterator[tuple[Table, list[Row]]]:
        """The table and its rows, in order. Activations come as one table, with no rows."""
        if self.hidden is not None:
            yield self._arrays, []
            return
        count = 0
        for table, texts in self._read():
            count += len(table)
            if count > self.count:
                break
            yield table, texts.rows
        if count != self.count:
            raise InputError(
                f"{self.settings.name} changed while it was being scored: it had {self.count} "
                "rows at the start. Run again on a copy that nothing else writes to."
            )

    def check_writable(self, path: Path) -> None:
        """Raise if the format that `path` names cannot hold these rows."""
        for table, _ in self.pieces():
            check_writable(path, table, self.count)
            if path.suffix.lower() != ".xlsx":  # the other formats hold any cell
                return

    def _survey(self) -> None:
        """Settle the columns for all pieces: a record may lack a field, or leave it empty."""
        name, first = self.settings.name, dict[str, list[Any]]()
        for table in in_pieces(name, source_records(self.settings), PIECE_ROWS, PIECE_CHARACTERS):
            for column, cells in table.columns.items():
                first[column] = first.get(column) or list(islice(filter(unpack, cells), 1))
        self._columns, self._named = list(first), self.settings
        if not self.settings.text_column:
            context = find_role(Table(name, first, []), "context", self.settings)
            self._named = replace(self.settings, context_column=context)

    def _read(self) -> Iterator[tuple[Table, Texts]]:
        records = source_records(self.settings, notify=log.debug)
        for table in in_pieces(self.settings.name, records, PIECE_ROWS, PIECE_CHARACTERS):
            table.columns = {n: table.columns.get(n, [None] * len(table)) for n in self._columns}
            table, recipe = one_response_a_row(table, self.settings)
            self.template = recipe.template if recipe else self.template
            if len(table):
                yield table, read_texts(table, self.settings if recipe else self._named)
