"""Drawing a table."""

import threading
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame, Series

from layermix.core.files import atomically
from layermix.reporting.findings import Plot

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP*X"
DPI = 200
WIDTH, GAP = 6.4, 0.12  # inches

STYLE: Any = {
    # Embedding the default font took half of a figure's time. This one also suits a paper.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "mathtext.fontset": "stix",
    "font.size": 12,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
FORMATS: dict[str, Any] = {"png": {"pil_kwargs": {"compress_level": 3}}, "pdf": {}}

# Matplotlib takes a style only through its global settings, and is not safe for threads.
_DRAWING = threading.Lock()


def save_figure(frame: DataFrame, plot: Plot, stem: Path) -> None:
    """Write `stem`.png and `stem`.pdf."""
    with _DRAWING, matplotlib.rc_context(STYLE):
        figure = draw(frame, plot)
        for kind, options in FORMATS.items():
            with atomically(stem.with_suffix(f".{kind}")) as partial:
                figure.savefig(partial, format=kind, dpi=DPI, **options)


def draw(frame: DataFrame, plot: Plot) -> Figure:
    figure = Figure(dpi=DPI)
    FigureCanvasAgg(figure)
    plots = [plot, plot.beside] if plot.beside else [plot]
    panels = figure.subplots(1, len(plots), squeeze=False)[0]
    for axes, part in zip(panels, plots, strict=True):
        _draw_panel(axes, frame.dropna(subset=[part.x, part.y]).reset_index(drop=True), part)

    # A layout engine would draw the whole figure twice more, only to measure what is measured here.
    top, height = GAP, 3.1 if plot.beside else 3.9
    handles, labels = panels[0].get_legend_handles_labels()
    if labels:
        columns = max(1, min(4, 75 // (6 + max(map(len, labels)))))
        legend = figure.legend(
            handles, labels, loc="upper center", ncols=columns, frameon=False, fontsize="small"
        )
        top += legend.get_window_extent().height / DPI + GAP / 2
    if plot.kind == "intervals":
        height = 0.8 + top + 0.2 * len(panels[0].get_yticks())
    figure.set_figheight(height)
    figure.subplots_adjust(bottom=0.55 / height, top=1 - top / height, wspace=0.3)
    names = panels[0].yaxis.get_tightbbox() or panels[0].bbox
    left = GAP + (panels[0].bbox.x0 - names.x0) / DPI
    width = max(WIDTH, left + WIDTH / 2)
    figure.set_figwidth(width)
    figure.subplots_adjust(left=left / width, right=1 - 2 * GAP / width)
    return figure


def _draw_panel(axes: Axes, frame: DataFrame, plot: Plot) -> None:
    if plot.kind == "map":
        return _draw_map(axes, frame, plot)
    forest = plot.kind == "intervals"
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
        axes.plot([0, 1], [0, 1], color="black", ls="--", lw=1, label=plot.diagonal)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=plot.x_label, ylabel="" if forest else plot.y_label)
    if plot.log_x:
        axes.set_xscale("log")
    if plot.log_y:
        axes.set_yscale("log")
    if forest:
        axes.set_yticks(frame.index, map(_literal, frame[plot.y]), fontsize="small")
        axes.set_ylim(len(frame) - 0.5, -0.5)
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
    elif plot.kind == "curve":
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    elif frame[plot.x].dtype.kind == "i" and not plot.log_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_map(axes: Axes, frame: DataFrame, plot: Plot) -> None:
    cells = frame.pivot(index=plot.y, columns=plot.x, values=plot.shade)
    mesh = axes.pcolormesh(cells.columns, cells.index, cells, shading="nearest")
    axes.figure.colorbar(mesh, label=str(plot.shade).upper(), pad=0.02)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def _draw_series(
    axes: Axes, rows: DataFrame, plot: Plot, label: str | None, colour: str, marker: str
) -> None:
    x, style = rows[plot.x], dict[str, Any](color=colour, marker=marker, label=label, ms=4)
    if plot.kind == "intervals":
        axes.plot(x, rows.index, ls="", **style)
        if plot.low and plot.high:
            axes.hlines(rows.index, *_bounds(rows, plot), color=colour, lw=1.2)
    elif plot.kind == "curve":
        axes.plot(x, rows[plot.y], color=colour, label=label)
    elif plot.kind == "scatter":
        crowd: dict[str, Any] = {"ms": 3, "alpha": 0.5, "mew": 0} if len(rows) > 50 else {"ms": 6}
        # The smaller series lies on top, where the larger cannot hide it.
        axes.plot(x, rows[plot.y], ls="", zorder=2 + 1 / len(rows), **style | crowd)
    else:
        axes.plot(x, rows[plot.y], markevery=1 + len(rows) // 50 * 5, **style)
        if plot.low and plot.high:
            axes.fill_between(x, *_bounds(rows, plot), color=colour, alpha=0.2, lw=0)


def _bounds(rows: DataFrame, plot: Plot) -> tuple[Series, Series]:
    """An absent interval is NaN, which is not drawn."""
    return rows[plot.low].astype(float), rows[plot.high].astype(float)


def _literal(text: Any) -> str:
    """A user's name for something must not be read as TeX."""
    return str(text).replace("$", r"\$")
