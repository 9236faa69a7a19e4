"""Drawing a table."""

from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame

from layermix.core.files import atomically
from layermix.reporting.findings import Plot

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP*X"
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def save_figure(frame: DataFrame, plot: Plot, stem: Path) -> None:
    """Write `stem`.png and `stem`.pdf."""
    with matplotlib.rc_context(STYLE):
        figure = draw(frame, plot)
        for kind in ("png", "pdf"):
            with atomically(stem.with_suffix(f".{kind}")) as partial:
                figure.savefig(partial, format=kind, dpi=200)
            figure.set_layout_engine("none")  # the first layout serves both


def draw(frame: DataFrame, plot: Plot) -> Figure:
    frame = frame.dropna(subset=[plot.x, plot.y]).reset_index(drop=True)
    forest = plot.kind == "intervals"
    figure = Figure(figsize=(6.4, 1.2 + 0.2 * len(frame) if forest else 3.9), layout="constrained")
    axes = figure.subplots()
    series: Iterable[tuple[Any, DataFrame]] = (
        frame.groupby(plot.by, sort=False) if plot.by else [(None, frame)]
    )
    for (name, rows), colour, marker in zip(series, cycle(COLOURS), cycle(MARKERS)):
        _draw_series(axes, rows, plot, name and _literal(name), colour, marker)

    if plot.band:
        for index, x in enumerate(frame[plot.x][frame[plot.band].astype(bool)]):
            label = None if index else "Chosen layers"
            axes.axvspan(x - 0.5, x + 0.5, color="#E69F00", alpha=0.25, lw=0, label=label, zorder=0)
    if plot.level:
        line = axes.axvline if forest else axes.axhline
        line(plot.level[1], color="black", ls="--", lw=1, label=_literal(plot.level[0]))
    if plot.diagonal:
        axes.plot([0, 1], [0, 1], color="black", ls="--", lw=1, label="Perfect calibration")
    axes.set(xlabel=plot.x_label, ylabel="" if forest else plot.y_label)
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    if forest:
        axes.set_yticks(frame.index, map(_literal, frame[plot.y]), fontsize="small")
        axes.set_ylim(len(frame) - 0.5, -0.5)
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
    elif frame[plot.x].dtype.kind == "i" and not plot.log_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(1, min(4, 75 // (6 + max(map(len, labels)))))
        figure.legend(loc="outside upper center", ncols=columns)
    return figure


def _draw_series(
    axes: Axes, rows: DataFrame, plot: Plot, label: str | None, colour: str, marker: str
) -> None:
    x, style = rows[plot.x], dict[str, Any](color=colour, marker=marker, label=label, ms=4)
    if plot.kind == "intervals":
        axes.plot(x, rows.index, ls="", **style)
        if plot.low and plot.high:
            axes.hlines(rows.index, rows[plot.low], rows[plot.high], color=colour, lw=1.2)
    elif plot.kind == "scatter":
        crowd: dict[str, Any] = {"ms": 3, "alpha": 0.5, "mew": 0} if len(rows) > 50 else {"ms": 6}
        # The smaller series lies on top, where the larger cannot hide it.
        axes.plot(x, rows[plot.y], ls="", zorder=2 + 1 / len(rows), **style | crowd)
    else:
        axes.plot(x, rows[plot.y], markevery=1 + len(rows) // 50 * 5, **style)
        if plot.low and plot.high:
            axes.fill_between(x, rows[plot.low], rows[plot.high], color=colour, alpha=0.2, lw=0)


def _literal(text: Any) -> str:
    """A user's name for something must not be read as TeX."""
    return str(text).replace("$", r"\$")
