"""The main job: cross-validate a probe, fit it on all rows, and save a calibrated detector."""

import shutil
from typing import Any

import numpy as np
from pandas import DataFrame
from scipy.special import expit

from layermix.detection.calibration import Calibration, Target, cross_calibrate, rates, reliability
from layermix.detection.detector import Detector
from layermix.fitting.evaluation import baseline_scores, baseline_sites
from layermix.fitting.statistics import Metrics
from layermix.jobs.run import Run
from layermix.probes import Probe
from layermix.reporting.dashboard import log_detector
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.reporting.tables import CONTROLS, TITLES, layer_curve, worst_errors
from layermix.reporting.verdict import verdict
from layermix.sources.tables import join_columns
from layermix.sources.writing import write_table


def train(
    run: Run, template: Probe, name: str, target: Target, before: Detector | None = None
) -> Findings | None:
    """Run on every rank; the first returns the findings. `before` is a detector to compare with."""
    run.check(template)
    with run.opened(name, before.digest() if before else ""):
        evaluation, labels = run.evaluation, run.examples.labels
        data = evaluation.data
        with run.timed("cross_validation"):
            curve = evaluation.rank_all(
                template.candidates(data.activations.sites), template.ranking_C
            )
            result = evaluation.cross_validate(template, standardise=True)
        with run.timed("final_fit"):
            probe = run.fitter.fit(
                template, data, evaluation.rank_all, "final", run.folder / "checkpoints"
            )
            spread = evaluation.spread(probe, data.train_rows)
        scores = {"probe": result.logits}
        if before:
            scores["before"] = run.fitter.predict(before.probe, data).logits
        if not run.processes.is_first:
            return None

        # More rows, or other layers, change a probe's scale. So the calibration is learned on each
        # fold's logits in units of their spread, and then put in the final probe's units.
        detector = Detector(probe, "cpu")
        detector.calibrate(data, Calibration.fit(result.standardised, labels).rescaled(*spread))
        detector.target = target
        shutil.rmtree(run.folder / "detector", ignore_errors=True)  # left by this run, if resumed
        detector.save(run.folder / "detector")
        probabilities, flagged = cross_calibrate(
            result.standardised, labels, run.folds.outer, target
        )
        reached = rates(probabilities, flagged, labels)
        _write_predictions(run, expit(result.logits), probabilities, flagged)

        scores |= baseline_scores(curve) | evaluation.text_controls(run.examples.responses)
        measured, sites = evaluation.measure(scores), baseline_sites(curve)
        shuffled = evaluation.shuffled_control(sites["oracle_layer"], template.ranking_C)
        metrics = measured.metrics | {"shuffled_labels": shuffled}
        titles = TITLES | {key: f"{TITLES[key]} ({site.layer})" for key, site in sites.items()}
        titles |= {"probe": name, "before": "Before adapting"}
        layers = sorted({site.layer for site in probe.sites})
        headline = verdict(measured, "probe", name)
        if before:
            gap = measured.difference("probe", "before")
            advice = " Keep that detector, or label more rows." if gap.difference <= 0 else ""
            headline += (
                f" Before adapting, it was {metrics['before'].auroc:.3f} on the same rows.{advice}"
            )
        findings = Findings(
            "Detector",
            headline,
            [
                _results(metrics, titles),
                layer_curve(curve, layers, name, metrics["probe"].auroc),
                *_calibration(probabilities, labels, reached, target, detector.threshold),
                worst_errors(run.examples, probabilities, name),
            ],
        )
        run.publish([findings])
        if run.logger:
            log_detector(
                run.logger,
                findings["layers"],
                labels,
                expit(result.logits),
                run.folder / "detector",
            )
        run.finish(
            {
                "probe": name,
                **_summary(metrics),
                "layers": layers,
                "fold_layers": [
                    sorted({site.layer for site in fold}) for fold in result.fold_sites
                ],
                "threshold": detector.threshold,
                "held_out": reached,
            }
        )
    return findings


def _write_predictions(
    run: Run, scores: np.ndarray, probabilities: np.ndarray, flagged: np.ndarray
) -> None:
    examples = run.examples
    ours: dict[str, Any] = {
        "row": range(len(examples)),
        "group": examples.groups,
        "fold": run.folds.outer.tolist(),
        "label": examples.labels.tolist(),
        "score": scores.tolist(),
        "probability": probabilities.tolist(),
        "flagged": flagged.tolist(),
    }
    write_table(run.folder / "predictions.csv", ours | join_columns(examples.extras, ours))


def _results(metrics: dict[str, Metrics], titles: dict[str, str]) -> Exhibit:
    frame = DataFrame({"method": titles[key], **row._asdict()} for key, row in metrics.items())
    caption = (
        "Means over the test folds, with intervals from resampling whole groups. The oracle layer "
        "is chosen on those folds, so it peeks. Shuffled labels are fitted by L2-LR on that layer."
    )
    return Exhibit("results", caption, frame)


def _calibration(
    probabilities: np.ndarray,
    labels: np.ndarray,
    reached: dict[str, float],
    target: Target,
    threshold: float,
) -> list[Exhibit]:
    plot = Plot(
        "lines",
        "predicted",
        "observed",
        "Predicted probability",
        "Share hallucinated",
        diagonal=True,
    )
    return [
        Exhibit(
            "threshold",
            f"The threshold aims at {target}. These rates were reached on held-out rows, each fold "
            "calibrated on the others.",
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


def _summary(metrics: dict[str, Metrics]) -> dict[str, Any]:
    """The headline figures, under the same names for every probe."""
    own = metrics["probe"]
    areas = {key: row.auroc for key, row in metrics.items() if key != "probe"}
    return {
        "auroc": own.auroc,
        "auroc_interval": [own.auroc_low, own.auroc_high],
        "auprc": own.auprc,
        "fpr_at_90_recall": own.fpr_at_90_recall,
        "baselines": {key: area for key, area in areas.items() if key not in CONTROLS},
        "controls": {key: area for key, area in areas.items() if key in CONTROLS},
    }
