"""Scoring a file of any length, a piece at a time."""

import copy
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from layermix.detection.detector import Detector

TEMPLATE_BYTES = 4096
Piece = tuple[Table, list[Row], dict[str, list[Any]]]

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
    detector: "Detector | str | Path",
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
        note = f"Rows above {loaded.threshold:.3f} are flagged, for {loaded.target}"
    is_long = source.hidden is None and _survey(loaded, source)
    with journal_for(path) as journal:
        staged, pieces = (
            journal.folder / path.name,
            partial(_pieces, loaded, source, journal, is_long),
        )
        if is_page:
            _write_page(staged, pieces(), loaded, source.settings.title)
        else:
            write_tables(staged, lambda: (join_columns(t.columns, ours) for t, _, ours in pieces()))
        _require_replaceable(path, input)
        staged.replace(path)
    with suppress(OSError):  # with a read-only cache, only a rerun is refused
        _written().put(path.resolve(), _content(path))
    return Scored(path, source.count, note)


def open_detector(
    detector: "Detector | str | Path", device: str | None, llm: ModelSettings, target: Target
) -> "Detector":
    """With `target` if one is given. A detector that was passed keeps its own."""
    from layermix.detection.detector import Detector

    loaded = (
        copy.copy(detector)
        if isinstance(detector, Detector)
        else Detector.load(detector, device, llm)
    )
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
            f"--output {path} exists already, and is not as `layermix score` left it. Remove it, or "
            "name another file."
        )


def _written() -> Journal:
    return Journal(cache_root() / "outputs")


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _survey(detector: "Detector", source: Unlabelled) -> bool:
    """Check every row before the weights load. Returns whether any is too long to read at once."""
    first, is_long, limit = 0, False, detector.origin.max_length
    for _, rows in source.pieces():
        detector.require_fields(rows, first)
        first += len(rows)
        # A token has at least a byte, and a template adds little: other rows need no closer look.
        big = [
            row for row in rows if row.answer and len(repr(row).encode()) + TEMPLATE_BYTES > limit
        ]
        for start in range(0, 0 if is_long else len(big), 64):
            if is_long := any(
                t.cut or t.windows for t in detector.model.encoder.encode(big[start : start + 64])
            ):
                break
    return is_long


def _pieces(
    detector: "Detector", source: Unlabelled, journal: Journal, is_long: bool
) -> Iterator[Piece]:
    """Each piece with our columns. A rerun takes the pieces that were done from the journal."""
    from layermix.llm.passes import report_long

    def assess(rows: list[Row]) -> dict[str, list[Any]]:
        found = detector.assess(rows) if rows else detector.assess_hidden(source.hidden)
        ours = {"score": [None if np.isnan(x) else x for x in found.scores.tolist()]}
        if detector.calibration:
            ours["flagged"] = detector.flags(found.scores).tolist()
        if detector.locates:
            ours["spans"] = [[span._asdict() for span in own] for own in found.spans]
        return ours | (
            {"windowed": found.windowed.tolist(), "truncated": found.cut.tolist()}
            if is_long
            else {}
        )

    identity = source.hidden is None and (detector.digest(), detector.model.origin, is_long)
    windowed = cut = empty = 0
    with tqdm(desc="Scoring", total=source.count, unit="row", delay=3) as bar:
        for table, rows in source.pieces():
            ours = journal.recall((identity, rows), partial(assess, rows)) if rows else assess(rows)
            windowed, cut = (
                windowed + sum(ours.get("windowed", ())),
                cut + sum(ours.get("truncated", ())),
            )
            empty += ours["score"].count(None)
            bar.update(len(table))
            yield table, rows, ours
    if is_long:
        report_long(windowed, cut, detector.origin.max_length)
    if empty:
        log.warning("%d rows have an empty response, so they get a flag and no score.", empty)


def _write_page(path: Path, pieces: Iterator[Piece], detector: "Detector", about: str) -> None:
    from layermix.reporting.review import Marked, write_review

    def items() -> Iterator[Marked]:
        numbers = count()
        for _, rows, ours in pieces:
            for at, row in enumerate(rows):
                found = (
                    [tuple(span.values()) for span in ours["spans"][at]] if "spans" in ours else []
                )
                value, flagged = ours["score"][at], "flagged" in ours and ours["flagged"][at]
                yield Marked(row, np.nan if value is None else value, flagged, found, next(numbers))

    write_review(path, items(), about, checked=not detector.marker or detector.marker.checked)
