"""What an analysis found, as data. Nothing here draws or writes."""

from __future__ import annotations  # or the dataclass would run the lazy imports

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

from pandas import DataFrame, isna

lazy from layermix.reporting.review import Marked
lazy from layermix.reporting.terminal import as_text

PRIVATE = ["prompt", "context", "response", "spans", "true_spans"]
"""Columns that hold users' text."""

SPELLINGS = {word: word.upper() for word in ("auroc", "auprc", "fpr", "mc1", "f1")}
SPELLINGS["tfidf"] = "TF-IDF"
NOTEBOOK_ROWS = 100
# Without these classes, Jupyter reads the text between two dollar signs as TeX.
NO_MATH = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True)
class Plot:
    """How a table is best seen. `x`, `y`, `by`, `low`, `high` and `band` name its columns.

    Attributes:
        kind: `intervals` is a forest plot, with one line for each value of `y`. A `curve` is a
            line without markers between two rates.
        by: One series, or colour, for each of its values.
        low: With `high`, the interval or spread around each value.
        band: Shades the `x` where it is true.
        level: A labelled reference line.
        diagonal: The label of a reference line from (0, 0) to (1, 1).
        shade: The column that colours each (`x`, `y`) cell of a `map`.
        beside: A second panel of the same figure.
    """

    kind: Literal["lines", "curve", "scatter", "intervals", "map"]
    x: str
    y: str
    x_label: str
    y_label: str = "AUROC"
    by: str | None = None
    low: str | None = None
    high: str | None = None
    band: str | None = None
    level: tuple[str, float] | None = None
    log_x: bool = False
    log_y: bool = False
    diagonal: str | None = None
    shade: str | None = None
    beside: Plot | None = None


@dataclass(frozen=True)
class Exhibit:
    """A table, and how to see it.

    Attributes:
        name: The stem of its files.
        shown: A table that is not shown is read from its figure, or its marked answers.
        answers: What a page shows in place of the table.
    """

    name: str
    caption: str
    frame: DataFrame
    plot: Plot | None = None
    shown: bool = True
    answers: Sequence[Marked] = ()

    def _repr_html_(self) -> str:
        table = readable(self.frame).to_html(index=False, max_rows=NOTEBOOK_ROWS)
        return f'<div class="{NO_MATH}"><p>{escape(self.caption)}</p>{table}</div>'


@dataclass(frozen=True)
class Findings:
    """Tables under a headline, which states the result in a sentence or two."""

    title: str
    headline: str
    tables: list[Exhibit]

    def __getitem__(self, name: str) -> DataFrame:
        return {table.name: table.frame for table in self.tables}[name]

    def __str__(self) -> str:
        tables = (as_text(table.frame) for table in self.tables if table.shown)
        return "\n\n".join([*tables, self.headline])

    def _repr_html_(self) -> str:
        top = f"<h3>{escape(self.title)}</h3><p>{escape(self.headline)}</p>"
        tables = "".join(table._repr_html_() for table in self.tables if table.shown)
        return f'<div class="{NO_MATH}">{top}{tables}</div>'


def readable(frame: DataFrame) -> DataFrame:
    """For people: cells as text, no empty column, and each interval or `_sd` in one cell."""
    cells = {
        str(name): [_format(str(name), c) for c in column.tolist()]
        for name, column in frame.items()
    }
    stems = [name.removesuffix("_low") for name in cells if name.endswith("_low")]
    stems = [stem for stem in stems if f"{stem}_high" in cells]
    titles = {name: _title(name) for name in cells}
    for stem in stems:
        bounds = zip(cells[f"{stem}_low"], cells.pop(f"{stem}_high"), strict=True)
        cells[f"{stem}_low"] = [f"{low} to {high}" if low and high else "" for low, high in bounds]
        of = f" of {_title(stem)}" if len(stems) > 1 else ""
        titles[f"{stem}_low"] = f"95% interval{of}"
    for name in [name for name in cells if f"{name}_sd" in cells]:
        pairs = zip(cells[name], cells.pop(f"{name}_sd"), strict=True)
        cells[name] = [f"{mean} ± {spread}" if spread else mean for mean, spread in pairs]
    filled = DataFrame({name: texts for name, texts in cells.items() if any(texts)})
    return filled.rename(columns=titles)


def numeric_columns(texts: DataFrame) -> list[str]:
    """The columns of a readable table that hold only numbers and intervals, and so align right."""
    number = re.compile(r"(-?\d[\d.e+-]*( (to|±) -?[\d.]+)?)?")
    return [name for name, cells in texts.items() if all(map(number.fullmatch, cells))]


def _title(column: str) -> str:
    if column.startswith("--"):  # a flag
        return column
    words = (SPELLINGS.get(word, word) for word in column.split("_"))
    return " ".join(words).replace(" 90 ", " 90% ")


def _format(column: str, cell: Any) -> str:
    if isna(cell) is True:
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if not isinstance(cell, float):
        return str(cell).encode(errors="replace").decode()  # JSON can spell half of an emoji
    if column == "seconds":
        return f"{cell:.1f}"
    return f"{cell:.2g}" if column == "C" or column.startswith("p_") else f"{cell:.3f}"
