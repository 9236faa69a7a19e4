"""Reporting a detector's held-out scores: the end of `train`, `adapt` and `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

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
from layermix.reporting.slices import check_slices, slices
from layermix.reporting.tables import CONTROLS, TITLES, worst_errors
from layermix.reporting.terminal import as_text
from layermix.reporting.verdict import verdict
from layermix.sources.examples import Examples
from layermix.sources.tables import join_columns

SHOWN_ANSWERS = 12

Found = Sequence[Sequence[Suspect]]
"""Each row's marked spans."""


@dataclass(frozen=True)
class Judged:
    """What a detector made of rows that it did not see. Arrays are (row,), of those rows alone.

    Attributes:
        best_flags: At the threshold that has the best F1 on other rows.
        scores: Of the `probe`, its baselines and the controls.
        columns: More for `predictions.csv`.
    """

    examples: Examples
    folds: np.ndarray
    probabilities: np.ndarray
    flagged: np.ndarray
    best_flags: np.ndarray
    found: Found | None = None
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def across_folds(
        cls,
        examples: Examples,
        folds: np.ndarray,
        logits: np.ndarray,
        target: Target,
        found: Found | None,
    ) -> Self:
        """Each fold by a calibration on the others."""
        probabilities, flagged = cross_calibrate(logits, examples.labels, folds, target)
        best_flags = cross_flags(logits, examples.labels, folds)
        return cls(examples, folds, probabilities, flagged, best_flags, found)

    @classmethod
    def by_detector(
        cls, examples: Examples, detector: Detector, probabilities: np.ndarray, found: Found | None
    ) -> Self:
        """By the calibration that a detector brings."""
        assert detector.calibration
        classes = detector.calibration.factual, detector.calibration.hallucinated
        labels = np.repeat([0, 1], list(map(len, classes)))
        best_flags = probabilities > best_f1_threshold(np.concatenate(classes), labels)
        folds = np.zeros(len(examples), np.int64)
        return cls(examples, folds, probabilities, detector.flags(probabilities), best_flags, found)

    @cached_property
    def span_counts(self) -> np.ndarray | None:
        """(row, 3) characters in both, marked and true. None without marks or span labels."""
        rows = self.examples.rows
        return span_counts(rows, self.found) if self.found and any(r.spans for r in rows) else None

    @cached_property
    def rates(self) -> dict[str, float]:
        return rates(self.probabilities, self.flagged, self.examples.labels)

    @cached_property
    def f1(self) -> dict[str, float]:
        labels, flags = self.examples.labels, self.best_flags
        figures = {"f1": _f1(labels[flags].sum(), flags.sum(), labels.sum())}
        if self.span_counts is None:
            return figures
        return figures | span_figures(self.span_counts)


def span_figures(counts: np.ndarray) -> dict[str, float]:
    both, marked, true = counts.sum(axis=0).tolist()
    return {
        "span_f1": _f1(both, marked, true),
        "span_precision": both / max(marked, 1),
        "span_recall": both / true,
    }


@dataclass(frozen=True)
class Standing:
    """Where a detector stands among its baselines and the controls.

    Attributes:
        source: All the rows, tested or not.
        about: More for `results.json`.
        remark: Ends the verdict.
        titles: Of the baselines, where they are not the usual ones.
        layers: The layer curve.
    """

    name: str
    measured: Measured
    source: Examples
    about: Mapping[str, Any]
    remark: str = ""
    shuffled: Metrics | None = None
    titles: Mapping[str, str] = field(default_factory=dict)
    layers: Exhibit | None = None

    @property
    def metrics(self) -> dict[str, Metrics]:
        return self.measured.metrics | ({"shuffled_labels": self.shuffled} if self.shuffled else {})


def publish(
    run: RunFolder, detector: Detector, judged: Judged, standing: Standing, sliced: Sequence[str]
) -> Outcome:
    """Write the report, the predictions and `results.json`. `sliced` names columns to slice by."""
    headline = _headline(detector, judged, standing)
    findings = Findings("Detector", headline, _tables(detector, judged, standing, sliced))
    origin = detector.origin if detector.description["origin"] else None
    predictions = run.write_predictions(_predictions(judged))
    run.publish([findings], origin)
    if run.logger:
        labels, saved = judged.examples.labels, run.path / "detector"
        layers = standing.layers.frame if standing.layers else None
        log_folds(run.logger, judged.scores, labels, judged.folds)
        log_detector(
            run.logger, layers, labels, judged.probabilities, saved if saved.is_dir() else None
        )
    results = run.finish(_results(detector, judged, standing), standing.source, origin)
    summary = _summary(findings, detector, judged)
    return Outcome(run.path, results, [findings], summary, predictions, detector)


def predictions_table(
    examples: Examples, folds: np.ndarray, scores: Mapping[str, Any]
) -> dict[str, Any]:
    table: dict[str, Any] = {"row": examples.numbers.tolist()}
    if places := [row.part_of[1] for row in examples.rows if row.part_of]:
        table["start"] = [place.start for place in places]
        table["end"] = [place.end for place in places]
    return table | {
        "group": examples.groups,
        "fold": folds.tolist(),
        "label": examples.labels.tolist(),
        **scores,
    }


def length_marks(windowed: np.ndarray, cut: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that mark rows too long to be read at once, if there are any."""
    return {"windowed": windowed, "truncated": cut} if (windowed | cut).any() else {}


def _headline(detector: Detector, judged: Judged, standing: Standing) -> str:
    said = [verdict(standing.measured, "probe", standing.name), standing.remark]
    if "span_f1" in (f1 := judged.f1):
        said.append(
            f"Its F1 is {f1['f1']:.3f} on responses and {f1['span_f1']:.3f} on the characters of "
            "spans."
        )
    if detector.marker and not detector.marker.checked:
        said.append(UNCHECKED)
    if detector.marker and detector.sites[0].signal != "evidence":
        said.append("This model's attention cannot be read, so the detector does without it.")
    if crossing := standing.source.crossing_groups:
        said.append(f"{crossing} groups have rows in more than one split, which flatters.")
    if detector.calibration:
        said.append(detector.calibration.shortfall(detector.target) or "")
    return " ".join(filter(None, said))


def _tables(
    detector: Detector, judged: Judged, standing: Standing, sliced: Sequence[str]
) -> list[Exhibit]:
    probabilities, labels = judged.probabilities, judged.examples.labels
    if judged.folds.any():
        caption, where = exhibits.RESULTS_CAPTION, exhibits.ON_FOLDS
    else:
        caption, where = exhibits.TEST_CAPTION, "the test rows"
    titles = {**TITLES, **standing.titles, "probe": standing.name}
    tables = [
        exhibits.results_table(standing.metrics, titles, caption),
        *exhibits.curves(probabilities, labels),
        exhibits.thresholds(probabilities, labels, detector.threshold),
        *exhibits.calibration_tables(
            probabilities, labels, judged.rates, detector.target, detector.threshold, where
        ),
    ]
    if sliced:
        tables.append(_slices(judged, sliced))
    if judged.found:
        checked = judged.span_counts is not None
        tables.append(
            marked_answers(judged.examples, probabilities, judged.flagged, judged.found, checked)
        )
    if standing.layers:
        tables.append(standing.layers)
    return [*tables, worst_errors(judged.examples, probabilities, standing.name)]


def _slices(judged: Judged, names: Sequence[str]) -> Exhibit:
    examples = judged.examples
    controls = {key: values for key, values in judged.scores.items() if key in CONTROLS}
    return slices(
        check_slices(examples.extras, names),
        examples.labels,
        judged.folds,
        {"probe": judged.probabilities} | controls,
        judged.best_flags,
        judged.span_counts,
    )


def marked_answers(
    examples: Examples, scores: np.ndarray, flagged: np.ndarray, found: Found, checked: bool
) -> Exhibit:
    """Evenly spaced by score, so that the page shows misses and false alarms as they occur."""
    order = [n for n in np.argsort(-scores, kind="stable") if examples.labels[n] or found[n]]
    places = np.unique(np.linspace(0, len(order) - 1, SHOWN_ANSWERS).astype(int))
    items = [
        Marked(examples.rows[n], scores[n], flagged[n], found[n], examples.numbers[n])
        for n in np.take(order, places)
    ]
    return exhibits.marked_answers(items, checked)


def _predictions(judged: Judged) -> dict[str, Any]:
    ours = {"score": judged.probabilities, **judged.columns}
    ours |= {"probability": judged.probabilities, "flagged": judged.flagged}
    cells = {key: values.tolist() for key, values in ours.items()}
    table = predictions_table(judged.examples, judged.folds, cells)
    if judged.found:
        table["spans"] = [[span._asdict() for span in own] for own in judged.found]
    extras = dict(judged.examples.extras)
    if list(map(str, extras.get("group", ()))) == table["group"]:  # it is there already
        del extras["group"]
    return table | join_columns(extras, table)


def _results(detector: Detector, judged: Judged, standing: Standing) -> dict[str, Any]:
    """The headline figures, under the same names for every probe."""
    own = standing.metrics["probe"]
    areas = {key: row.auroc for key, row in standing.metrics.items() if key != "probe"}
    return {
        "probe": standing.name,
        "auroc": own.auroc,
        "auroc_interval": None if np.isnan(own.auroc_low) else [own.auroc_low, own.auroc_high],
        "auprc": own.auprc,
        "fpr_at_90_recall": own.fpr_at_90_recall,
        "baselines": {key: area for key, area in areas.items() if key not in CONTROLS},
        "controls": {key: area for key, area in areas.items() if key in CONTROLS},
        **judged.f1,
        "layers": detector.layers,
        **standing.about,
        "threshold": detector.threshold,
        "held_out": judged.rates,
    }


def _summary(findings: Findings, detector: Detector, judged: Judged) -> str:
    """What the command line prints."""
    tables = [as_text(one.frame) for one in findings.tables if one.name in ("results", "slices")]
    recall, false_positives = judged.rates["recall"], judged.rates["false_positive_rate"]
    closing = (
        f"{findings.headline}\nLayers in the detector: {_ranges(detector.layers)}\n"
        f"Threshold {detector.threshold:.3f}: flags {recall:.0%} of held-out hallucinations "
        f"and {false_positives:.0%} of factual rows"
    )
    return "\n\n".join([*tables, closing])


def _f1(both: float, predicted: float, true: float) -> float:
    return float(2 * both / (predicted + true))


def _ranges(layers: Sequence[int]) -> str:
    is_run = len(layers) > 5 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]} to {layers[-1]}" if is_run else ", ".join(map(str, layers))
