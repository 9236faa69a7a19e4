"""What an analysis found, as data. Nothing here draws or writes."""

from dataclasses import dataclass
from typing import Any, Literal

from pandas import DataFrame

PRIVATE = ["prompt", "response"]
"""Columns that hold users' text."""


@dataclass(frozen=True)
class Plot:
    """How a table is best seen. `x`, `y`, `by`, `low`, `high` and `band` name its columns.

    Attributes:
        kind: `intervals` is a forest plot, with one line for each value of `y`.
        by: One series, or colour, for each of its values.
        low: With `high`, the interval or spread around each value.
        band: Shades the `x` where it is true.
        level: A labelled reference line.
    """

    kind: Literal["lines", "scatter", "intervals"]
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
    diagonal: bool = False


@dataclass(frozen=True)
class Exhibit:
    """`name` is the stem of its files. A table that is not `shown` is read from its figure."""

    name: str
    caption: str
    frame: DataFrame
    plot: Plot | None = None
    shown: bool = True


@dataclass(frozen=True)
class Findings:
    """Tables under a headline, which states the result in a sentence or two."""

    title: str
    headline: str
    tables: list[Exhibit]

    def __getitem__(self, name: str) -> DataFrame:
        return {table.name: table.frame for table in self.tables}[name]


def readable(frame: DataFrame) -> DataFrame:
    """For people: every cell as text, with each `_low` and `_high` pair as one interval."""
    columns: dict[str, list[str]] = {}
    for name in frame:
        cells = [_format(name, cell) for cell in frame[name].tolist()]
        if name.endswith("_low"):
            highs = (
                _format(name, cell) for cell in frame[name.removesuffix("low") + "high"].tolist()
            )
            title = "95% interval" + " " * len(columns)  # a table can have two
            columns[title] = [
                low and f"{low} to {high}" for low, high in zip(cells, highs, strict=True)
            ]
        elif not name.endswith("_high") and any(cells):
            words = [
                word.upper() if word in ("auroc", "auprc", "fpr", "mc1") else word
                for word in name.split("_")
            ]
            columns[" ".join(words).replace(" 90 ", " 90% ")] = cells
    return DataFrame(columns)


def _format(column: str, cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if not isinstance(cell, float):
        return str(cell)
    if column == "seconds":
        return f"{cell:.1f}"
    return f"{cell:.2g}" if column == "C" or column.startswith("p_") else f"{cell:.3f}"
