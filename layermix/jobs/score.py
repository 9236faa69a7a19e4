"""Scoring a file of any length, a piece at a time."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from layermix.commands.outputs import journal_for
from layermix.core.files import Journal
from layermix.sources.arrays import holds_arrays, read_arrays
from layermix.sources.columns import Texts, describe_columns, read_texts
from layermix.sources.examples import DataSettings, one_response_a_row
from layermix.sources.reading import read_tables
from layermix.sources.tables import Table, join_columns
from layermix.sources.writing import Columns, write_tables

if TYPE_CHECKING:
    from layermix.detection.detector import Detector

PIECE_ROWS = 2048

log = logging.getLogger(__name__)


class Input:
    """A file to score. Making one reads it through, so its faults come before the slow work."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings, self.path = settings, Path(settings.source)
        if holds_arrays(self.path):
            self.hidden, self.table = read_arrays(self.path)
            self.rows = len(self.table)
            return
        # A JSON record may have fields that those before it lack.
        self._columns = {name: None for table in self._tables() for name in table.columns}
        self.rows = 0
        for table, texts in self.pieces():
            self.rows, used = self.rows + len(table), texts.columns
        log.info("Columns: %s", describe_columns(used))

    def pieces(self) -> Iterator[tuple[Table, Texts]]:
        for table in self._tables():
            table.columns = {n: table.columns.get(n, [None] * len(table)) for n in self._columns}
            table, _ = one_response_a_row(table, self.settings)
            yield table, read_texts(table, self.settings)

    def _tables(self) -> Iterator[Table]:
        return read_tables(self.path, self.settings.header_names(), PIECE_ROWS)


def score_file(detector: "Detector", source: Input, output: Path) -> None:
    """Write the input again with `score` and `flagged`. A rerun skips the pieces that were done."""
    with journal_for(output) as journal:
        staged = journal.folder / output.name
        if holds_arrays(source.path):
            scored = _with_scores(source.table, detector.score_hidden(source.hidden), detector)
            write_tables(staged, lambda: [scored])
        else:
            write_tables(staged, partial(_scored_pieces, detector, source, journal))
        staged.replace(output)


def _scored_pieces(detector: "Detector", source: Input, journal: Journal) -> Iterator[Columns]:
    from layermix.detection.familiarity import warn_if_unfamiliar

    def assess(texts: Texts) -> dict[str, Any]:
        scores, unfamiliar = detector.assess(texts.rows)
        return {"scores": scores.tolist(), "unfamiliar": int(unfamiliar.sum())}

    identity, far = (detector.digest(), detector.model.origin), 0
    with tqdm(desc="Scoring", total=source.rows, unit="row", delay=3) as bar:
        for table, texts in source.pieces():
            stored = journal.recall((identity, texts), partial(assess, texts))
            far += stored["unfamiliar"]
            bar.update(len(table))
            yield _with_scores(table, np.array(stored["scores"]), detector)
    warn_if_unfamiliar(far, source.rows)


def _with_scores(table: Table, scores: np.ndarray, detector: "Detector") -> Columns:
    ours = {"score": scores.tolist()}
    if detector.calibration:
        ours["flagged"] = (scores > detector.threshold).tolist()
    return join_columns(table.columns, ours)
