"""Tables and sentences that several reports share."""

from collections.abc import Collection

import numpy as np
from pandas import DataFrame

from layermix.probes.layer_scores import LayerScores
from layermix.reporting.findings import Exhibit, Plot
from layermix.sources.examples import Examples

TITLES = {
    "oracle_layer": "Oracle layer",
    "middle_layer": "Middle layer",
    "last_layer": "Last layer",
    "all_layers": "All-layer average",
    "length": "Length alone",
    "tfidf": "TF-IDF of the response",
    "overlap": "Word overlap with the context",
    "shuffled_labels": "Shuffled labels",
    "before": "Before adapting",
}
CONTROLS = ("length", "tfidf", "overlap", "shuffled_labels")
SHOWN_CHARACTERS = 600


def layer_curve(curve: LayerScores, chosen: Collection[int], name: str, auroc: float) -> Exhibit:
    mean, spread = curve.auroc.mean(axis=1), curve.auroc.std(axis=1)
    layers = [site.layer for site in curve.sites]
    frame = DataFrame(
        {
            "layer": layers,
            "auroc": mean,
            "minus_sd": mean - spread,
            "plus_sd": mean + spread,
            "chosen": [int(layer in chosen) for layer in layers],
        }
    )
    plot = Plot(
        "lines",
        "layer",
        "auroc",
        "Layer",
        "AUROC of L2-LR on one layer",
        low="minus_sd",
        high="plus_sd",
        band="chosen",
        level=(f"{name}: {auroc:.3f}", auroc),
    )
    caption = "Each layer on its own, ± one standard deviation over the folds."
    return Exhibit("layers", caption, frame, plot, shown=False)


def worst_errors(examples: Examples, scores: np.ndarray, name: str, count: int = 10) -> Exhibit:
    order = np.argsort(scores, kind="stable")
    is_factual = examples.labels[order] == 0
    rows = np.concatenate([order[is_factual][::-1][:count], order[~is_factual][:count]])
    labels = np.where(examples.labels[rows], "hallucinated", "factual")
    frame = DataFrame({"row": examples.numbers[rows], "label": labels, "score": scores[rows]})
    if examples.responses:
        frame["prompt"] = [_ending(examples.rows[row].question) for row in rows]
        if any(row.context for row in examples.rows):
            frame["context"] = [_ending(examples.rows[row].context) for row in rows]
        frame["response"] = [_ending(examples.rows[row].answer) for row in rows]
    caption = (
        f"The worst errors of {name}: the factual rows with the highest scores, and the "
        "hallucinated rows with the lowest. Rows count from 0. A long text shows its ending."
    )
    return Exhibit("worst_errors", caption, frame)


def _ending(text: str) -> str:
    return str(text) if len(text) <= SHOWN_CHARACTERS else "…" + text[-SHOWN_CHARACTERS:]
