"""Many methods on the same folds, each tested against LayerMix."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from pandas import DataFrame
from scipy.special import expit

from layermix.core.errors import NotApplicable
from layermix.fitting.evaluation import baseline_scores
from layermix.fitting.statistics import Metrics, holm
from layermix.jobs.run import Run
from layermix.llm.training_free import SHARED_PASS, TRAINING_FREE, TrainingFree
from layermix.probes import Probe
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.reporting.tables import CONTROLS, worst_errors
from layermix.reporting.verdict import verdict
from layermix.sources.writing import write_table

REFERENCE = "layermix"
RESAMPLES = 10_000
NOT_PROBES = ("oracle_layer", *TRAINING_FREE, "procrustes")

log = logging.getLogger(__name__)


@dataclass
class Outcomes:
    """Each method's (row,) scores and time, or why it has none."""

    scores: dict[str, np.ndarray] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, *names: str) -> Iterator[None]:
        """One method's fault must not cost the others their results."""
        try:
            yield
        except NotApplicable as reason:
            self.skipped |= dict.fromkeys(names, str(reason))
        except OSError:  # a full disk is no method's fault
            raise
        except Exception as error:
            log.error(
                "%s failed:\n%s",
                ", ".join(names),
                "".join(traceback.format_exception(error, limit=-3)),
            )
            self.failed |= dict.fromkeys(names, f"{type(error).__name__}: {error}")


def compare(run: Run, methods: Mapping[str, Probe | None]) -> tuple[Findings, Outcomes] | None:
    """Evaluate probes, and the methods of `NOT_PROBES`, which map to None. One is `REFERENCE`.

    If a method fails the run stays unfinished, so that the same command retries it alone.
    """
    outcomes, probes = Outcomes(), {name: probe for name, probe in methods.items() if probe}
    run.check(reference := probes[REFERENCE])
    for name, probe in list(probes.items()):
        with outcomes.attempt(name):
            run.check(probe)
    if "procrustes" in methods:
        outcomes.skipped["procrustes"] = (
            "It aligns a source with a target: see `layermix study transfer`."
        )

    with run.opened("compare"):
        evaluation = run.evaluation
        with run.timed("layer_scoring"):
            curve = evaluation.rank_all(
                reference.candidates(run.preparation.sites), reference.ranking_C
            )
        if "oracle_layer" in methods:
            outcomes.scores["oracle_layer"] = baseline_scores(curve)["oracle_layer"]
        for name, probe in probes.items():
            if name not in outcomes.skipped | outcomes.failed:
                _evaluate(run, outcomes, [name], partial(_out_of_fold, run, name, probe))
        _training_free(run, outcomes, [name for name in methods if name in TRAINING_FREE])
        if not run.processes.is_first:
            return None

        outcomes.scores |= evaluation.text_controls(run.examples.responses)
        with run.timed("bootstrap"):
            findings = _findings(
                run, outcomes, evaluation.shuffled_control(curve.best(1)[0], reference.ranking_C)
            )
        about = {
            "row": range(len(run.examples)),
            "group": run.examples.groups,
            "fold": run.folds.outer.tolist(),
        }
        columns: dict[str, Any] = about | {"label": run.examples.labels.tolist()}
        write_table(
            run.folder / "predictions.csv",
            columns | {k: v.tolist() for k, v in outcomes.scores.items()},
        )
        run.publish([findings])
        if not outcomes.failed:
            areas = (
                findings["methods"].dropna(subset="auroc").set_index("method")["auroc"].to_dict()
            )
            run.finish(
                {"auroc": areas[REFERENCE], "methods": areas, "not_applicable": outcomes.skipped}
            )
    return findings, outcomes


def _out_of_fold(run: Run, name: str, probe: Probe) -> dict[str, np.ndarray]:
    return {name: run.evaluation.cross_validate(probe, name).logits}


def _evaluate(
    run: Run, outcomes: Outcomes, names: list[str], compute: Callable[[], dict[str, np.ndarray]]
) -> None:
    def timed() -> dict[str, Any]:
        log.info("Evaluating %s", ", ".join(names))
        start, scores = time.perf_counter(), compute()
        if not all(np.isfinite(values).all() for values in scores.values()):
            raise FloatingPointError("The scores are not finite.")
        return {
            "scores": {k: v.tolist() for k, v in scores.items()},
            "seconds": time.perf_counter() - start,
        }

    with outcomes.attempt(*names):
        stored = run.fitter.recall(names, timed)
        outcomes.scores |= {name: np.array(values) for name, values in stored["scores"].items()}
        outcomes.seconds |= dict.fromkeys(names, stored["seconds"])


def _training_free(run: Run, outcomes: Outcomes, names: list[str]) -> None:
    model, examples = run.preparation.model, run.examples
    if model is None:
        outcomes.skipped |= dict.fromkeys(names, "It needs the text and the language model.")
        return
    scorer = TrainingFree(model, examples.rows, run.preparation.root, run.processes)
    shared, together = [name for name in names if name in SHARED_PASS], Outcomes()
    if len(shared) > 1:
        _evaluate(run, together, shared, partial(scorer.scores, shared))
        outcomes.scores |= together.scores
        outcomes.seconds |= together.seconds
    # If the shared pass did not succeed, each of its methods gets a try of its own.
    for name in names:
        if name not in outcomes.scores:
            _evaluate(run, outcomes, [name], partial(scorer.scores, [name]))
    model.unload()


def _findings(run: Run, outcomes: Outcomes, shuffled: Metrics) -> Findings:
    measured = run.evaluation.measure(
        outcomes.scores or {"": np.zeros(len(run.examples))}, RESAMPLES
    )
    rows: list[dict[str, Any]] = []
    for name in outcomes.scores:
        row = {"method": name, **measured.metrics[name]._asdict()}
        if REFERENCE in outcomes.scores and name != REFERENCE:
            row |= measured.difference(name, REFERENCE)._asdict()
        rows.append(row | {"seconds": outcomes.seconds.get(name), "kind": _kind(name)})
    rows.append({"method": "shuffled_labels", **shuffled._asdict(), "kind": "control"})
    rows.sort(key=lambda row: (row["kind"] == "control", -row["auroc"]))
    rows += [
        {"method": name, "note": f"Not applicable. {why}"} for name, why in outcomes.skipped.items()
    ]
    rows += [{"method": name, "note": f"Failed. {why}"} for name, why in outcomes.failed.items()]
    columns = "auroc auroc_low auroc_high difference difference_low difference_high p_value p_holm"
    frame = DataFrame(rows, columns=["method", *columns.split(), "seconds", "kind", "note"])
    tested = frame["p_value"].notna()
    frame.loc[tested, "p_holm"] = holm(frame["p_value"][tested].to_numpy(float))

    caption = (
        f"All methods on the same folds. Differences are from LayerMix, by {RESAMPLES:,} paired "
        "resamples of whole groups, with Holm's correction. Seconds cover all folds, without the "
        "layer scoring that the methods share; methods that share a forward pass each show its "
        "whole time."
    )
    label = "AUROC, with its 95% interval"
    if REFERENCE not in outcomes.scores:
        return Findings(
            "Comparison",
            "LayerMix failed, so there are no differences.",
            [Exhibit("methods", caption, frame)],
        )
    level = "LayerMix", measured.metrics[REFERENCE].auroc
    plot = Plot(
        "intervals",
        "auroc",
        "method",
        label,
        by="kind",
        low="auroc_low",
        high="auroc_high",
        level=level,
    )
    ahead = frame["method"][(frame["p_holm"] < 0.05) & (frame["difference"] > 0)].tolist()
    headline = verdict(measured, REFERENCE, "LayerMix") + (
        f" Significantly better than it: {', '.join(ahead)}."
        if ahead
        else " No method is significantly better."
    )
    errors = worst_errors(run.examples, expit(outcomes.scores[REFERENCE]), "LayerMix")
    return Findings("Comparison", headline, [Exhibit("methods", caption, frame, plot), errors])


def _kind(name: str) -> str:
    kinds = dict.fromkeys(CONTROLS, "control") | dict.fromkeys(TRAINING_FREE, "training-free")
    return (kinds | {"oracle_layer": "oracle"}).get(name, "trained")
