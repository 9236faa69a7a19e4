"""Figures."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from layermix.datamodules.activations import Site
from layermix.probes.selection import LayerScores

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, ORANGE = "#0072B2", "#E69F00"


def layer_curve(curve: LayerScores, chosen: Sequence[Site], name: str, auroc: float) -> Figure:
    """L2-LR's AUROC by layer, with the layers that the probe `name` reads, and its own AUROC."""
    layers = [site.layer for site in curve.sites]
    mean, spread = curve.auroc.mean(axis=1), curve.auroc.std(axis=1)
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, site in enumerate(chosen):
        label = "Layers in the detector" if index == 0 else None
        axes.axvspan(
            site.layer - 0.5, site.layer + 0.5, color=ORANGE, alpha=0.25, lw=0, label=label
        )
    axes.fill_between(layers, mean - spread, mean + spread, color=BLUE, alpha=0.2, lw=0)
    axes.plot(layers, mean, "o-", color=BLUE, ms=3, label="L2-LR on one layer, ±1 s.d. over folds")
    axes.axhline(auroc, color="black", ls="--", lw=1, label=f"{name}: {auroc:.3f}")
    axes.set(xlabel="Layer", ylabel="AUROC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    return figure
