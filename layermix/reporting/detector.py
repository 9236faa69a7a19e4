"""What a report says of a detector, from its held-out scores. All arrays are (row,)."""

from collections.abc import Mapping, Sequence

import numpy as np
from pandas import DataFrame
from sklearn.metrics import confusion_matrix_at_thresholds

from layermix.detection.calibration import Target, reliability
from layermix.fitting.statistics import Metrics
from layermix.reporting.findings import Exhibit, Plot
from layermix.reporting.review import UNCHECKED, Marked

CURVE_POINTS = 1000
FALSE_POSITIVE_RATES = (0, 0.01, 0.05, 0.1, 0.2)
RECALLS = (0.5, 0.8, 0.9, 0.95)
ON_FOLDS = "held-out rows, each fold calibrated on the others"
TEST_CAPTION = (
    "On the test rows, with intervals from resampling whole groups. Any oracle layer is chosen on "
    "those rows, so it peeks."
)
RESULTS_CAPTION = (
    "Means over the test folds, with intervals from resampling whole groups. The oracle layer "
    "is chosen on those folds, so it peeks. Shuffled labels are fitted by L2-LR on that layer."
)


def results_table(
    metrics: Mapping[str, Metrics], titles: Mapping[str, str], caption: str = RESULTS_CAPTION
) -> Exhibit:
    frame = DataFrame({"method": titles[key], **row._asdict()} for key, row in metrics.items())
    return Exhibit("results", caption, frame)


def calibration_tables(
    probabilities: np.ndarray,
    labels: np.ndarray,
    reached: Mapping[str, float],
    target: Target | str,
    threshold: float,
    measured_on: str = ON_FOLDS,
) -> list[Exhibit]:
    plot = Plot(
        "lines",
        "predicted",
        "observed",
        "Predicted probability",
        "Share hallucinated",
        diagonal="Perfect calibration",
    )
    return [
        Exhibit(
            "threshold",
            f"The threshold aims at {target}. These rates were reached on {measured_on}.",
            DataFrame([{"threshold": threshold, **reached}]),
        ),
        Exhibit(
            "reliability",
            "Calibration on those rows, in ten bins of equal count.",
            DataFrame(reliability(probabilities, labels)),
            plot,
            shown=False,
        ),
    ]


def curves(probabilities: np.ndarray, labels: np.ndarray) -> list[Exhibit]:
    """ROC and precision-recall, in one figure. There are none without both classes."""
    if labels.min() == labels.max():
        return []
    points = _operating_points(probabilities, labels)
    picks = np.linspace(0, len(points) - 1, min(len(points), CURVE_POINTS)).round()
    frame = points.iloc[picks.astype(int)].reset_index(drop=True)
    base_rate = "Chance", float(labels.mean())
    plot = Plot(
        "curve",
        "false_positive_rate",
        "recall",
        "False-positive rate",
        "Recall",
        diagonal="Chance",
        beside=Plot("curve", "recall", "precision", "Recall", "Precision", level=base_rate),
    )
    caption = "The ROC curve, and precision against recall, over all held-out rows together."
    return [Exhibit("curves", caption, frame, plot, shown=False)]


def thresholds(probabilities: np.ndarray, labels: np.ndarray, chosen: float) -> Exhibit:
    """What a range of thresholds would flag. One that meets several aims is listed once."""
    points = _operating_points(probabilities, labels)
    rate, recall = points["false_positive_rate"], points["recall"]
    # The first point at a recall has the fewest false positives.
    aims = {}
    if labels.min() < labels.max():
        for limit in FALSE_POSITIVE_RATES:
            aims[f"FPR {limit:.0%}"] = recall[rate <= limit].idxmax()
        aims |= {f"recall {least:.0%}": (recall >= least).idxmax() for least in RECALLS}
        aims["best F1"] = points["f1"].idxmax()
    met: dict[int, list[str]] = {}
    for aim, point in aims.items():
        if point:  # the first point flags nothing
            met.setdefault(point, []).append(aim)
    rows = [
        {**points.loc[point], "aim": ", ".join(names), "chosen": False}
        for point, names in met.items()
    ]
    flagged = probabilities > chosen
    own = _rates(chosen, (flagged & (labels == 1)).sum(), (flagged & (labels == 0)).sum(), labels)
    rows.append({**own, "aim": "the detector's own", "chosen": True})
    frame = DataFrame(rows).astype({"false_positives": int})
    caption = (
        "Scores above a threshold are flagged. An aim is the most false positives, or the least "
        "recall, to accept. These thresholds were picked on the rows that they are measured on, "
        "so expect a little less on new ones."
    )
    frame = frame.sort_values("threshold", ascending=False, ignore_index=True)
    return Exhibit("thresholds", caption, frame)


def marked_answers(items: Sequence[Marked], checked: bool) -> Exhibit:
    """Answers with their suspect words marked. Only span labels make the marks `checked`."""
    lines = (
        {
            "row": item.number,
            "score": item.score,
            "flagged": bool(item.flagged),
            "prompt": item.row.question,
            "context": item.row.context,
            "response": item.row.response,
            "spans": [
                {"start": int(start), "end": int(end), "text": text, "score": float(score)}
                for start, end, text, score in item.found
            ],
            "true_spans": None if item.row.spans is None else np.array(item.row.spans).tolist(),
        }
        for item in items
    )
    # A response is as the user gave it, and pandas' own text type refuses half of an emoji.
    frame = DataFrame(lines, dtype=object)
    caption = "Held-out answers, with the words that the detector suspects. Rows count from 0."
    caption += "" if checked else f" {UNCHECKED}"
    return Exhibit("marked_answers", caption, frame, shown=False, answers=items)


def _operating_points(probabilities: np.ndarray, labels: np.ndarray) -> DataFrame:
    """Every distinct way to flag, from nothing to all. A threshold lies midway between scores."""
    _, false, _, true, scores = confusion_matrix_at_thresholds(labels, probabilities, pos_label=1)
    scores = scores.astype(float)
    below = np.append(scores[1:], np.nextafter(min(scores[-1], 0), -1))
    cuts = np.minimum((scores + below) / 2, np.nextafter(scores, -np.inf))
    return DataFrame(_rates(np.r_[scores[0], cuts], np.r_[0, true], np.r_[0, false], labels))


def _rates(
    threshold: np.ndarray | float, true: np.ndarray, false: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray | float]:
    """From the counts of true and false positives. A rate of nothing is NaN."""
    hallucinated = labels.sum()
    with np.errstate(invalid="ignore"):
        return {
            "threshold": threshold,
            "precision": true / (true + false),
            "recall": true / hallucinated,
            "f1": 2 * true / (true + false + hallucinated),
            "false_positives": false,
            "false_positive_rate": false / (len(labels) - hallucinated),
        }
