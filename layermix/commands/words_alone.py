"""A span detector from a file with too few factual responses to judge whole ones by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pandas import DataFrame

from layermix.commands.folder import RunFolder
from layermix.commands.judging import Found, marked_answers, predictions_table, span_figures
from layermix.commands.outcome import Outcome
from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import Calibration
from layermix.detection.detector import Detector
from layermix.detection.marking import Marker, span_counts
from layermix.detection.stored import Contents
from layermix.reporting.findings import Exhibit, Findings
from layermix.sources.examples import Examples
from layermix.sources.tables import join_columns


def by_marked_share(examples: Examples) -> Examples:
    """With the more heavily marked half as one class, which serves only to balance the folds."""
    if unmarked := sum(row.spans is None for row in examples.rows):
        raise InputError(
            f"There are too few factual rows to learn from responses' labels, and {unmarked} "
            "hallucinated rows have no span. Mark or remove those, or add factual rows."
        )
    ranks = np.argsort(list(map(_marked_share, examples.rows)), kind="stable").argsort()
    return replace(examples, labels=(2 * ranks >= len(ranks)).astype(np.int64))


def _marked_share(row: Row) -> float:
    return sum(end - start for start, end in row.spans or ()) / len(row.response)


def word_detector(probe: Any, data: ActivationDataModule, token_logits: np.ndarray) -> Detector:
    """A response scores as its worst word, and is flagged if any is marked."""
    assert data.reader
    units, tokens = data.reader.units, data.reader.units.tokens(data.train_rows)
    marker = Marker.fit(units, token_logits, data.labels, data.train_rows)
    calibration = Calibration.fit(token_logits[tokens], units.labels[tokens].astype(np.int64))
    probe.head.reset()
    contents = replace(
        Contents.of(probe),
        calibration=calibration,
        threshold=marker.threshold,
        marker=marker,
        results={"words_alone": True},
    )
    return Detector(contents, "cpu").calibrate(data, calibration)


def publish_words(
    run: RunFolder,
    detector: Detector,
    source: Examples,
    folds: np.ndarray,
    found: Found,
    name: str,
) -> Outcome:
    """`found` holds the spans of the rows that `folds` test."""
    examples = source.take(folds >= 0)
    figures = span_figures(counts := span_counts(examples.rows, found))
    true, characters = counts[:, 2].sum(), sum(len(row.response) for row in examples.rows)
    figures["span_f1_marking_all"] = float(2 * true / (true + characters))
    headline = (
        f"{name} reaches an F1 of {figures['span_f1']:.3f} on the characters of spans, where "
        f"marking every one gives {figures['span_f1_marking_all']:.3f}. Too few responses are "
        "factual to measure or calibrate it on whole ones: a response scores as its worst word, "
        "and is flagged if any is marked."
    )
    scores = np.array([max((span.score for span in own), default=0.0) for own in found])
    tables = [
        Exhibit("results", "On the characters of held-out responses.", DataFrame([figures])),
        marked_answers(examples, scores, scores > 0, found, checked=True),
    ]
    spans: Sequence[Any] = [[span._asdict() for span in own] for own in found]
    table = predictions_table(examples, folds[folds >= 0], {"spans": spans})
    predictions = run.write_predictions(table | join_columns(examples.extras, table))
    run.publish([findings := Findings("Detector", headline, tables)], detector.origin)
    results = {"probe": name, "auroc": None, "auroc_interval": None, "f1": None, **figures}
    results = run.finish(results | {"layers": detector.layers}, source, detector.origin)
    return Outcome(run.path, results, [findings], headline, predictions, detector)
