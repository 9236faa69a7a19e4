"""Many methods in one table, each tested against a reference."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from pandas import DataFrame

from layermix.fitting.statistics import Measured, Metrics, holm
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.reporting.tables import CONTROLS, worst_errors
from layermix.reporting.verdict import verdict
from layermix.sources.examples import Examples

RESAMPLES = 2000
COLUMNS = "auroc auroc_low auroc_high difference difference_low difference_high p_value p_holm"


def comparison(
    measured: Measured,
    examples: Examples,
    scores: Mapping[str, np.ndarray],
    reference: str,
    shuffled: Metrics,
    seconds: Mapping[str, float],
    notes: Mapping[str, str],
    training_free: Collection[str],
) -> Findings:
    """`examples` and `scores` are of the tested rows. `notes` say why other methods have none."""
    kinds = dict.fromkeys(CONTROLS, "control") | dict.fromkeys(training_free, "training-free")
    kinds["oracle_layer"], title = "oracle", {"layermix": "LayerMix"}.get(reference, reference)
    rows: list[dict[str, Any]] = [
        {"method": "shuffled_labels", **shuffled._asdict(), "kind": "control"}
    ]
    for name in scores:
        row = {"method": name, **measured.metrics[name]._asdict()}
        if reference in scores and name != reference:
            row |= measured.difference(name, reference)._asdict()
        rows.append(row | {"seconds": seconds.get(name), "kind": kinds.get(name, "trained")})
    rows.sort(key=lambda row: (row["kind"] == "control", -row["auroc"]))
    rows += [{"method": name, "note": note} for name, note in notes.items()]
    frame = DataFrame(rows, columns=["method", *COLUMNS.split(), "seconds", "kind", "note"])
    frame["p_holm"] = holm(frame["p_value"].to_numpy(float))

    caption = (
        f"All methods on the same folds. Differences are from {title}, by {RESAMPLES:,} paired "
        "resamples of whole groups, with Holm's correction. Seconds cover all folds, without the "
        "layer scoring that the methods share; methods that share a forward pass each show its "
        "whole time."
    )
    if reference not in scores:
        headline = f"{title} has no scores, so there are no differences."
        return Findings("Comparison", headline, [Exhibit("methods", caption, frame)])
    plot = Plot(
        "intervals",
        "auroc",
        "method",
        "AUROC, with its 95% interval",
        by="kind",
        low="auroc_low",
        high="auroc_high",
        level=(title, measured.metrics[reference].auroc),
    )
    ahead = [n for n in frame["method"][frame["p_holm"] < 0.05] if measured.beats(n, reference)]
    headline = verdict(measured, reference, title)
    if not measured.no_interval:
        headline += (
            f" Significantly better than it: {', '.join(ahead)}."
            if ahead
            else " No method is significantly better."
        )
    errors = worst_errors(examples, scores[reference], title)
    return Findings("Comparison", headline, [Exhibit("methods", caption, frame, plot), errors])
