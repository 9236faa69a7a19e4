"""Reporting a detector's held-out scores: the end of `train`, `adapt` and `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from layermix.commands.folder import RunFolder
from layermix.commands.outcome import Outcome
from layermix.detection.calibration import best_f1_threshold, cross_calibrate, cross_flags, rates
from layermix.detection.detector import Detector
from layermix.detection.marking import Suspect, span_counts
from layermix.detection.target import Target
from layermix.fitting.statistics import Measured, Metrics
from layermix.reporting import detector as exhibits
from layermix.reporting.dashboard import log_detector, log_folds
from layermix.reporting.findings import Exhibit, Findings
from layermix.reporting.review import UNCHECKED, Marked
from layermix.reporting.slices import slices
from layermix.reporting.tables import CONTROLS, TITLES, worst_errors
from layermix.reporting.terminal import as_text
from layermix.reporting.verdict import verdict
from layermix.sources.examples import Examples
from layermix.sources.tables import join_columns

SHOWN_ANSWERS = 12


class Judged(NamedTuple):
    """What a detector made of rows that it did not see. Rows of fold -1 were not judged."""

    examples: Examples
    folds: np.ndarray
    probabilities: np.ndarray
    flagged: np.ndarray
    best_flags: np.ndarray
    """At the threshold that has the best F1 on other rows."""
    found: Sequence[Sequence[Suspect]] | None = None

    @classmethod
    def across_folds(
        cls, examples: Examples, folds: np.ndarray, logits: np.ndarray, target: Target
    ) -> Self:
        """Each fold by a calibration on the others."""
        probabilities, flagged = cross_calibrate(logits, examples.labels, folds, target)
        return cls(
            examples, folds, probabilities, flagged, cross_flags(logits, examples.labels, folds)
        )

    @classmethod
    def by_detector(
        cls,
        examples: Examples,
        detector: Detector,
        probabilities: np.ndarray,
        found: Sequence[Sequence[Suspect]] | None,
    ) -> Self:
        """By the calibration that a detector brings. Rows with no probability were not judged."""
        assert detector.calibration
        classes = detector.calibration.factual, detector.calibration.hallucinated
        best = best_f1_threshold(
            np.concatenate(classes), np.repeat([0, 1], list(map(len, classes)))
        )
        folds = np.where(np.isnan(probabilities), -1, 0)
        return cls(
            examples,
            folds,
            probabilities,
            probabilities > detector.threshold,
            probabilities > best,
            found,
        )


def publish(
    run: RunFolder,
    detector: Detector,
    judged: Judged,
    scores: Mapping[str, np.ndarray],
    measured: Measured,
    name: str,
    columns: Mapping[str, Sequence[Any]],
    *,
    about: Mapping[str, Any],
    shuffled: Metrics | None = None,
    titles: Mapping[str, str] | None = None,
    layers: Exhibit | None = None,
    predictions: Mapping[str, np.ndarray] | None = None,
    remark: str = "",
) -> Outcome:
    """Write the report, the predictions and `results.json`. `columns` are those to slice by."""
    rows = np.flatnonzero(judged.folds >= 0)
    examples, folds = judged.examples.take(rows), judged.folds[rows]
    labels, probabilities, best = (
        examples.labels,
        judged.probabilities[rows],
        judged.best_flags[rows],
    )
    found = judged.found and [judged.found[row] for row in rows]
    counts = (
        span_counts(examples.rows, found) if found and any(r.spans for r in examples.rows) else None
    )
    reached = rates(probabilities, judged.flagged[rows], labels)
    metrics = measured.metrics | ({"shuffled_labels": shuffled} if shuffled else {})
    f1 = {"f1": _f1(labels[best].sum(), best.sum(), labels.sum())}
    headline = verdict(measured, "probe", name) + remark
    if counts is not None:
        both, marked, true = counts.sum(axis=0)
        f1 |= {
            "span_f1": _f1(both, marked, true),
            "span_precision": both / max(marked, 1),
            "span_recall": both / true,
        }
        headline += f" Its F1 is {f1['f1']:.3f} on responses and {f1['span_f1']:.3f} on the characters of spans."
    if detector.marker and not detector.marker.checked:
        headline += f" {UNCHECKED}"
    if crossing := judged.examples.crossing_groups:
        headline += f" {crossing} groups have rows in more than one split, which flatters."
    if detector.calibration and (reason := detector.calibration.shortfall(detector.target)):
        headline += f" {reason}"

    on_folds = folds.max() > 0
    caption = exhibits.RESULTS_CAPTION if on_folds else exhibits.TEST_CAPTION
    where = "held-out rows, each fold calibrated on the others" if on_folds else "the test rows"
    tables = [
        exhibits.results_table(metrics, {**TITLES, **(titles or {}), "probe": name}, caption),
        *exhibits.curves(probabilities, labels),
        exhibits.thresholds(probabilities, labels, detector.threshold),
        *exhibits.calibration_tables(
            probabilities, labels, reached, detector.target, detector.threshold, where
        ),
    ]
    if columns:
        controls = {key: values[rows] for key, values in scores.items() if key in CONTROLS}
        cells = {key: [values[row] for row in rows] for key, values in columns.items()}
        tables.append(
            slices(cells, labels, folds, {"probe": probabilities} | controls, best, counts)
        )
    if found:
        # Evenly spaced by score, so that the page shows misses and false alarms as they occur.
        order = np.argsort(-probabilities, kind="stable")
        order = order[(labels[order] == 1) | np.array([bool(found[row]) for row in order])]
        shown = order[np.unique(np.linspace(0, len(order) - 1, SHOWN_ANSWERS).astype(int))]
        items = [
            Marked(
                examples.rows[n],
                probabilities[n],
                judged.flagged[rows[n]],
                found[n],
                examples.numbers[n],
            )
            for n in shown
        ]
        tables.append(exhibits.marked_answers(items, checked=counts is not None))
    tables += [*([layers] if layers else []), worst_errors(examples, probabilities, name)]
    findings = Findings("Detector", headline, tables)

    ours = {"score": judged.probabilities, **(predictions or {})}
    ours |= {"probability": judged.probabilities, "flagged": judged.flagged}
    table = predictions_table(
        examples, folds, {key: values[rows].tolist() for key, values in ours.items()}
    )
    if found:
        table["spans"] = [[span._asdict() for span in own] for own in found]
    frame = run.write_predictions(table | join_columns(examples.extras, table))
    origin = detector.origin if detector.description["origin"] else None
    run.publish([findings], origin)
    if run.logger:
        saved = run.path / "detector"
        log_folds(run.logger, scores, judged.examples.labels, judged.folds)
        log_detector(
            run.logger,
            layers and layers.frame,
            labels,
            probabilities,
            saved if saved.is_dir() else None,
        )
    figures = {"probe": name, **_summary(metrics), **f1, **about}
    results = run.finish(
        figures | {"threshold": detector.threshold, "held_out": reached}, judged.examples, origin
    )
    lines = [
        as_text(findings["results"]),
        *([as_text(findings["slices"])] if columns else []),
        f"{headline}\nLayers in the detector: {_ranges(detector.layers)}\n"
        f"Threshold {detector.threshold:.3f}: flags {reached['recall']:.0%} of held-out hallucinations "
        f"and {reached['false_positive_rate']:.0%} of factual rows",
    ]
    return Outcome(run.path, results, [findings], "\n\n".join(lines), frame, detector)


def predictions_table(
    examples: Examples, folds: np.ndarray, scores: Mapping[str, Any]
) -> dict[str, Any]:
    table: dict[str, Any] = {"row": examples.numbers.tolist()}
    if places := [row.part_of[1] for row in examples.rows if row.part_of]:
        table["start"], table["end"] = map(list, zip(*places, strict=True))
    return table | {
        "group": examples.groups,
        "fold": folds.tolist(),
        "label": examples.labels.tolist(),
        **scores,
    }


def _f1(both: float, predicted: float, true: float) -> float:
    return float(2 * both / (predicted + true))


def _ranges(layers: Sequence[int]) -> str:
    is_run = len(layers) > 5 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]} to {layers[-1]}" if is_run else ", ".join(map(str, layers))


def _summary(metrics: Mapping[str, Metrics]) -> dict[str, Any]:
    """The headline figures, under the same names for every probe."""
    own = metrics["probe"]
    areas = {key: row.auroc for key, row in metrics.items() if key != "probe"}
    return {
        "auroc": own.auroc,
        "auroc_interval": None if np.isnan(own.auroc_low) else [own.auroc_low, own.auroc_high],
        "auprc": own.auprc,
        "fpr_at_90_recall": own.fpr_at_90_recall,
        "baselines": {key: area for key, area in areas.items() if key not in CONTROLS},
        "controls": {key: area for key, area in areas.items() if key in CONTROLS},
    }
