"""The work of `compare`: choosing the methods, and giving each its turn."""

import dataclasses
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from layermix.commands.job import Job
from layermix.commands.judging import predictions_table
from layermix.commands.methods import bundled_probe, make_probe, probe_names
from layermix.commands.outcome import Outcome
from layermix.commands.run import Prepared, folds_of
from layermix.core.errors import InputError, NotApplicable
from layermix.core.processes import Processes
from layermix.detection.calibration import cross_calibrate
from layermix.detection.target import Target
from layermix.fitting.evaluation import Evaluation, baseline_scores
from layermix.fitting.fitter import Fitter, code_of
from layermix.fitting.preparation import TextReader
from layermix.llm.training_free import TRAINING_FREE, Desk, OfPass, TrainingFree
from layermix.probes import L2LR, Classifier, Probe
from layermix.probes.configured import instantiate
from layermix.reporting.comparison import RESAMPLES, comparison
from layermix.reporting.dashboard import log_folds
from layermix.reporting.findings import Exhibit
from layermix.reporting.slices import check_slices, slices
from layermix.reporting.tables import CONTROLS
from layermix.reporting.terminal import as_text
from layermix.sources.examples import Examples

Method = Probe | TrainingFree | None
"""None is one of `SPECIAL`."""
SPECIAL = ("oracle_layer", "procrustes")

log = logging.getLogger(__name__)


def choose_methods(
    methods: Sequence[str],
    skip: Sequence[str],
    method_args: Mapping[str, Mapping[str, Any]],
    matched_C: float | None,
    reference: str,
    own: Probe,
    title: str,
) -> tuple[dict[str, Method], str]:
    """The methods by name, and the name of the reference."""
    known, title = [*probe_names(), *SPECIAL, *TRAINING_FREE], title.lower()
    default = bundled_probe("layermix")
    is_own = reference.lower() in ("probe", title) and own.spec() != default.spec()
    if reference == "probe" and not is_own:
        reference = "layermix"
    leading = [] if is_own else [reference]
    for name in [*methods, *skip, *method_args, *leading]:
        if name not in (*known, *CONTROLS, "all") and "." not in name:
            raise InputError(f"There is no method named {name!r}. Choose from {', '.join(known)}.")
    if reference in ("all", "shuffled_labels"):
        raise InputError(f"--reference takes one method that scores the rows, not {reference}.")
    listed = [one for name in methods for one in (known if name == "all" else [name])]
    names = [*leading, *(name for name in listed if name not in skip)]
    chosen = {
        name: _method(name, method_args.get(name, {}), matched_C)
        for name in names
        if name not in CONTROLS
    }
    if unused := [name for name in method_args if not chosen.get(name)]:
        raise InputError(f"--method_args names {unused[0]}, which takes none in this comparison.")
    if own.spec() == default.spec():
        return chosen, reference
    for name, method in chosen.items():
        if isinstance(method, Probe) and method.spec() == own.spec():
            return chosen, name if is_own else reference
    name = f"your_{title}" if title in (*chosen, *CONTROLS, *SPECIAL, *TRAINING_FREE) else title
    return chosen | {name: own}, name if is_own else reference


def _method(name: str, arguments: Mapping[str, Any], matched_C: float | None) -> Method:
    if name in SPECIAL:
        return None
    try:
        if name in TRAINING_FREE:
            return dataclasses.replace(TRAINING_FREE[name], **arguments)  # type: ignore[type-var]
        probe = make_probe(name)
        if isinstance(probe, Classifier):
            return probe.changed(arguments, matched_C)
        spec = _with_C(probe.spec(), matched_C) if matched_C is not None else probe.spec()
        return instantiate(spec | {"init_args": spec["init_args"] | dict(arguments)})
    except (TypeError, AttributeError) as error:
        raise InputError(f"--method_args does not suit {name}: {error}") from error


def _with_C(spec: Any, C: float) -> Any:
    """With every C in it replaced, a member's too."""
    if not isinstance(spec, dict):
        return spec
    return {key: C if key == "C" else _with_C(value, C) for key, value in spec.items()}


@dataclass
class Turns:
    """Each method's (row,) scores and time, or why it has none."""

    processes: Processes
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def notes(self) -> dict[str, str]:
        skipped = {name: f"Not applicable. {why}" for name, why in self.skipped.items()}
        return skipped | {name: f"Failed. {why}" for name, why in self.failed.items()}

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
            trace = "".join(traceback.format_exception(error, limit=-3))
            log.error("%s failed:\n%s", ", ".join(names), trace)
            if not self.processes.in_step(error):  # the others are waiting in the middle of it
                raise SystemExit(1) from error
            self.failed |= dict.fromkeys(names, f"{type(error).__name__}: {error}")

    def take(
        self,
        fitter: Fitter,
        names: list[str],
        key: object,
        compute: Callable[[], Sequence[np.ndarray]],
    ) -> None:
        """Score the methods of `names`, unless an earlier try of this run did."""

        def timed() -> dict[str, Any]:
            log.info("Evaluating %s", ", ".join(names))
            start, scores = time.perf_counter(), compute()
            return {
                "scores": [own.tolist() for own in scores],
                "seconds": time.perf_counter() - start,
            }

        with self.attempt(*names):
            stored = fitter.recall((names, key), timed)
            self.scores |= dict(zip(names, map(np.array, stored["scores"]), strict=True))
            self.seconds |= dict.fromkeys(names, stored["seconds"])


def run_comparison(
    job: Job,
    config: dict[str, Any],
    datasets: Sequence[Examples],
    methods: Mapping[str, Method],
    reference: str,
    target: Target,
) -> Outcome | None:
    """If a method fails the run stays unfinished, so that the same command retries it alone."""
    examples = datasets[0]
    probes = {name: method for name, method in methods.items() if isinstance(method, Probe)}
    free = {name: method for name, method in methods.items() if name in TRAINING_FREE}
    folds, *_ = (folds_of(own, job) for own in datasets)
    columns = check_slices(examples.extras, config["slices"])
    prepared = Prepared.of(job, datasets, [probe.pooling for probe in probes.values()])
    turns, main, extra_sites = Turns(prepared.processes), prepared.parts[0], []
    for name, probe in probes.items():
        with turns.attempt(name):
            extra_sites += prepared.check(probe)
    if "procrustes" in methods:
        turns.skipped["procrustes"] = "It aligns two datasets: see `layermix study transfer`."
    if main.reader is None:
        turns.skipped |= dict.fromkeys(free, "It needs the text and the language model.")
    if reason := (turns.skipped | turns.failed | _absent_controls(examples)).get(reference):
        raise InputError(f"The reference, {reference}, does not apply. {reason}")

    with prepared.opened("compare", "compare", config) as (run, fitter):
        with run.timed("extraction"):
            evaluation = Evaluation(prepared.data(extra_sites), fitter, folds)
        with run.timed("layer_scoring"):
            ranker = probes.get(reference) or L2LR(pooling=main.sites[0].pooling)
            curve = evaluation.curve(ranker.candidates(main.sites), ranker.ranking_C)
        if "oracle_layer" in methods:
            turns.scores["oracle_layer"] = baseline_scores(curve)["oracle_layer"]
        for name, probe in probes.items():
            if name not in turns.skipped | turns.failed:
                held_out = partial(_held_out, evaluation, probe, name)
                turns.take(fitter, [name], code_of(probe), held_out)
        if main.reader:
            _training_free(turns, fitter, main.reader, examples, free)
        if not prepared.processes.is_first:
            return None

        turns.scores |= evaluation.text_controls(examples.rows)
        with run.timed("bootstrap"):
            # With no scores at all, a constant stands in, so that the failures are still reported.
            measured = evaluation.measure(turns.scores or {"": examples.labels * 0.0}, RESAMPLES)
            shuffled = evaluation.shuffled_control(curve.best(1)[0], ranker.ranking_C)
        tested = np.flatnonzero(folds.outer.folds >= 0)
        shown, numbers = examples.take(tested), folds.outer.folds[tested]
        scores = {name: values[tested] for name, values in turns.scores.items()}
        findings = comparison(
            measured, shown, scores, reference, shuffled, turns.seconds, turns.notes, free
        )
        if columns and reference in scores:
            cells = {key: [values[row] for row in tested] for key, values in columns.items()}
            findings.tables.insert(1, _slices(cells, shown, numbers, scores, reference, target))
        listed = {name: values.tolist() for name, values in scores.items()}
        frame = run.write_predictions(predictions_table(shown, numbers, listed))
        run.publish([findings], main.origin)
        if run.logger:
            log_folds(run.logger, scores, shown.labels, numbers)
        table = findings["methods"].dropna(subset="auroc")
        areas = table.set_index("method")["auroc"].to_dict()
        results = {
            "auroc": areas.get(reference),
            "reference": reference,
            "methods": areas,
            "not_applicable": turns.skipped,
        }
        if not turns.failed:
            results = run.finish(results, examples, main.origin)
    hidden = ["difference_low", "difference_high", "p_value", "kind", "note"]
    notes = [f"{name}: {note}" for name, note in turns.notes.items()]
    summary = "\n".join([as_text(table.drop(columns=hidden)), "", *notes, findings.headline])
    return Outcome(run.path, results, [findings], summary, frame, failed=turns.failed)


def _absent_controls(examples: Examples) -> dict[str, str]:
    if not any(row.answer for row in examples.rows):
        return dict.fromkeys(CONTROLS, "It needs the text.")
    return {} if any(row.context for row in examples.rows) else {"overlap": "It needs a context."}


def _slices(
    cells: Mapping[str, Sequence[Any]],
    examples: Examples,
    folds: np.ndarray,
    scores: Mapping[str, np.ndarray],
    reference: str,
    target: Target,
) -> Exhibit:
    """The reference's results by slice, beside the other methods' AUROCs."""
    own, labels = scores[reference], examples.labels
    ordered = {"probe": own} | {name: x for name, x in scores.items() if name != reference}
    if folds.max():
        return slices(cells, labels, folds, ordered, cross_calibrate(own, labels, folds, target)[1])
    # A fixed split has no other fold to set a threshold on.
    table = slices(cells, labels, folds, ordered, np.zeros(len(labels), bool))
    return dataclasses.replace(table, frame=table.frame.drop(columns="f1"))


def _held_out(evaluation: Evaluation, probe: Probe, name: str) -> list[np.ndarray]:
    return [evaluation.cross_validate(probe, name).logits]


def _training_free(
    turns: Turns, fitter: Fitter, reader: TextReader, examples: Examples, methods: Mapping[str, Any]
) -> None:
    desk = Desk(
        reader.model, examples.rows, reader.tokens, examples.extras, reader.root, turns.processes
    )
    shared = {name: method for name, method in methods.items() if isinstance(method, OfPass)}
    if len(shared) > 1:
        together = Turns(turns.processes)
        together.take(
            fitter, list(shared), None, partial(desk.passed, reader.tokens, list(shared.values()))
        )
        turns.scores |= together.scores
        turns.seconds |= together.seconds
    # If the shared pass did not succeed, each of its methods gets a try of its own.
    for name, method in methods.items():
        if name not in turns.scores:
            turns.take(fitter, [name], None, partial(desk.scores, method))
    reader.model.unload()
