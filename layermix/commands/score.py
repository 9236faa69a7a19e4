"""Scoring a file of any length, a piece at a time."""

from __future__ import annotations

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from layermix.commands.job import Frame, Options
from layermix.commands.outputs import journal_for
from layermix.core.errors import InputError
from layermix.core.files import Journal, cache_root
from layermix.core.options import coerce
from layermix.core.rows import Row
from layermix.detection.target import Target
from layermix.llm.settings import ModelSettings
from layermix.sources.settings import TextColumns
from layermix.sources.tables import Table, join_columns, require_format
from layermix.sources.unlabelled import Unlabelled
from layermix.sources.writing import write_tables
lazy from layermix.detection.detector import Detector
lazy from layermix.detection.results import Assessment
lazy from layermix.llm.passes import report_long
lazy from layermix.reporting.review import Marked, write_review

TEMPLATE_BYTES = 4096
Piece = tuple[Table, Sequence[Row], dict[str, list[Any]]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    """A file that was written."""

    path: Path
    rows: int
    note: str

    def __str__(self) -> str:
        return f"Scored {self.rows} rows into {self.path}\n{self.note}"


def score(
    input: str | Path | Frame,
    *,
    detector: Detector | str | Path,
    output: str | Path,
    device: str | None = None,
    data: TextColumns | Options | None = None,
    llm: ModelSettings | Options | str | None = None,
    threshold: Target | Options | None = None,
) -> Scored:
    """Score each row of a file, and write it again with `score`, `flagged` and any `spans`.

    Args:
        input: A table, or activations.
        detector: A folder or a hub id.
        output: A new table, or an .html page of marked answers.
        device: Default: the fastest.
    """
    path = Path(output).expanduser()
    is_page = path.suffix.lower() in (".html", ".htm")
    if not is_page:
        require_format(path)
    _require_replaceable(path, input)
    source = Unlabelled(input, coerce(TextColumns, data))
    if is_page and source.hidden is not None:
        raise InputError("A page shows text, and the input holds activations. Write a table.")
    if not is_page:
        source.check_writable(path)

    loaded = open_detector(detector, device, coerce(ModelSettings, llm), coerce(Target, threshold))
    note = "The detector is not calibrated, so the scores are raw and no row is flagged"
    if loaded.calibration:
        note = f"Rows above {loaded.threshold:.3f} are flagged"
        note += "" if loaded.results.get("words_alone") else f", for {loaded.target}"
    scoring = _Scoring(loaded, source)
    with journal_for(path) as journal:
        staged = journal.folder / path.name
        pieces = partial(scoring.pieces, journal)
        if is_page:
            _write_page(staged, pieces(), loaded, source.settings.title)
        else:
            write_tables(staged, lambda: (join_columns(t.columns, ours) for t, _, ours in pieces()))
        _require_replaceable(path, input)
        staged.replace(path)
    with suppress(OSError):  # with a read-only cache, only a rerun is refused
        _written().put(path.resolve(), _content(path))
    scoring.report()
    return Scored(path, source.count, note)


def open_detector(
    detector: Detector | str | Path, device: str | None, llm: ModelSettings, target: Target
) -> Detector:
    """With `target` if one is given. A detector that was passed keeps its own."""
    if not isinstance(detector, Detector):
        loaded = Detector.load(detector, device, llm)
    elif device or llm != ModelSettings():
        raise InputError(
            "The detector is loaded already. Give `device` and `llm` to Detector.load."
        )
    else:
        loaded = copy.copy(detector) if target else detector
    loaded.target = target or loaded.target
    return loaded


def _require_replaceable(path: Path, source: object) -> None:
    """Only a file that `score` wrote, and that nobody has changed since, may be written again."""
    is_input = (
        isinstance(source, str | Path) and path.resolve() == Path(source).expanduser().resolve()
    )
    if is_input or path.is_dir():
        raise InputError(f"--output {path} is a folder or the input itself. Name another file.")
    if path.exists() and _written().get(path.resolve()) != _content(path):
        raise InputError(
            f"--output {path} exists already, and is not as `layermix score` left it. Remove it, "
            "or name another file."
        )


def _written() -> Journal:
    return Journal(cache_root() / "outputs")


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


class _Scoring:
    """One source under one detector. Making it checks every row, before the weights load."""

    def __init__(self, detector: Detector, source: Unlabelled) -> None:
        self.detector, self.source = detector, source
        self.has_long_rows = source.hidden is None and self._survey()
        self.counts = Counter[str]()

    def pieces(self, journal: Journal) -> Iterator[Piece]:
        """Each piece with our columns. Those that were done come from the journal."""
        if self.source.hidden is not None:
            ((table, _),) = self.source.pieces()
            yield table, [], self._columns(self.detector.assess_hidden(self.source.hidden))
            return
        identity = self.detector.digest(), self.detector.model.origin, self.has_long_rows
        self.counts.clear()
        with tqdm(desc="Scoring", total=self.source.count, unit="row", delay=3) as bar:
            for table, rows in self._rows():
                ours = journal.recall((identity, rows), partial(self._assess, rows))
                self.counts["empty"] += ours["score"].count(None)
                for mark in ("windowed", "truncated"):
                    self.counts[mark] += sum(ours.get(mark, ()))
                bar.update(len(table))
                yield table, rows, ours

    def report(self) -> None:
        if self.has_long_rows:
            limit = self.detector.origin.max_length
            report_long(self.counts["windowed"], self.counts["truncated"], limit)
        if empty := self.counts["empty"]:
            log.warning("%d rows have an empty response, so they get a flag and no score.", empty)

    def _rows(self) -> Iterator[tuple[Table, Sequence[Row]]]:
        is_named = self.source.settings.context_column
        for table, rows in self.source.pieces():
            yield table, rows if is_named else self.detector.as_trained(rows)

    def _survey(self) -> bool:
        """Returns whether any row is too long to read at once."""
        first, found = 0, False
        for _, rows in self._rows():
            self.detector.require_fields(rows, first)
            first += len(rows)
            found = found or self._any_long(rows)
        return found

    def _any_long(self, rows: Sequence[Row]) -> bool:
        # A token has at least a byte, and a template adds little: other rows need no closer look.
        room = self.detector.origin.max_length - TEMPLATE_BYTES
        big = [row for row in rows if row.answer and len(repr(row).encode()) > room]
        return any(own.cut or own.windows for own in self.detector.model.encoder.encode(big))

    def _assess(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        return self._columns(self.detector.assess(rows))

    def _columns(self, found: Assessment) -> dict[str, list[Any]]:
        ours: dict[str, list[Any]] = {}
        ours["score"] = [None if np.isnan(score) else score for score in found.scores.tolist()]
        if self.detector.calibration:
            ours["flagged"] = self.detector.flags(found.scores).tolist()
        if self.detector.locates:
            ours["spans"] = [[span._asdict() for span in own] for own in found.spans]
        if self.has_long_rows:
            ours |= {"windowed": found.windowed.tolist(), "truncated": found.cut.tolist()}
        return ours


def _write_page(path: Path, pieces: Iterator[Piece], detector: Detector, about: str) -> None:
    def items() -> Iterator[Marked]:
        numbers = count()
        for _, rows, ours in pieces:
            for at, row in enumerate(rows):
                spans = ours["spans"][at] if "spans" in ours else []
                found = [tuple(span.values()) for span in spans]
                value = np.nan if ours["score"][at] is None else ours["score"][at]
                flagged = "flagged" in ours and ours["flagged"][at]
                yield Marked(row, value, flagged, found, next(numbers))

    write_review(path, items(), about, checked=not detector.marker or detector.marker.checked)
