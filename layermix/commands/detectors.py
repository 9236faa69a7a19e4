"""Making a detector and judging it: the work of `train` and `adapt`."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from layermix.commands.folder import RunFolder
from layermix.commands.job import Job
from layermix.commands.judging import Found, Judged, Standing, length_marks, publish
from layermix.commands.outcome import Outcome
from layermix.commands.run import Prepared, folds_of
from layermix.commands.words_alone import by_marked_share, publish_words, word_detector
from layermix.core.errors import InputError
from layermix.core.rows import number
from layermix.core.sites import require_sites
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import Calibration
from layermix.detection.detector import Detector
from layermix.detection.marking import Marker, cross_mark
from layermix.detection.target import Target
from layermix.fitting.evaluation import Evaluation, Folds, HeldOut, baseline_scores, baseline_sites
from layermix.fitting.fitter import Fitter
from layermix.fitting.preparation import Preparation
from layermix.fitting.statistics import Measured
from layermix.probes import LayerMix, Probe
from layermix.probes.checkpoints import save_checkpoint
from layermix.probes.layer_scores import LayerScores
from layermix.reporting.slices import check_slices
from layermix.reporting.tables import TITLES, layer_curve
from layermix.sources.examples import Examples


class Trained(NamedTuple):
    """A probe fitted to all training rows, with the fits that calibrate and measure it."""

    probe: Probe
    spread: tuple[float, float]
    """Of its logits."""
    crossed: Evaluation
    """On folds of the training rows, since calibration rests on folds whatever the split."""
    held_out: HeldOut
    tested: Evaluation
    """On a benchmark's own test rows if there are any, else `crossed`."""
    reported: HeldOut
    """Under `tested`."""
    curve: LayerScores

    @property
    def has_split(self) -> bool:
        return self.tested is not self.crossed


def make_detector(
    command: str,
    job: Job,
    config: dict[str, Any],
    datasets: Sequence[Examples],
    template: Probe,
    name: str,
    target: Target,
    before: Detector | None = None,
) -> Outcome | None:
    """Run on every process. `before` is a detector to compare with."""
    source = examples = datasets[0]
    if words_alone := template.locates and _lacks_factual_rows(source, job):
        if target or before or config["slices"]:
            raise InputError(
                "Too few responses are factual to judge whole ones, which `adapt`, --threshold and "
                "--slices need. Add factual rows, or train without those."
            )
        datasets = [examples := by_marked_share(source), *datasets[1:]]
    folds, *_ = (folds_of(own, job, fixed=False) for own in datasets)
    split = None if examples.splits is None else folds_of(examples, job)
    template.require_storable()
    target.check(examples.labels[folds.outer.among])
    check_slices(examples.extras, config["slices"])
    layout = before.origin.layout if before and before.description["origin"] else 2
    prepared = Prepared.of(job, datasets, [template.pooling], layout)
    extra_sites, main = prepared.check(template), prepared.parts[0]
    if before:
        _require_comparable(before, main)

    with prepared.opened(command, name, config, before and before.digest()) as (run, fitter):
        with run.timed("extraction"):
            data = prepared.data(extra_sites)
        trained = _train(run, fitter, data, template, folds, split)
        scores = {"probe": trained.reported.logits}
        if before:
            scores["before"] = fitter.predict(before.probe, data.subset([], slice(None))).logits
        if not prepared.processes.is_first:
            return None
        if words_alone:
            assert trained.held_out.token_logits is not None
            detector = word_detector(trained.probe, data, trained.held_out.token_logits)
            detector.fingerprints = np.unique(examples.fingerprints()[data.train_rows])
            _save(detector, trained.probe, run.path)
            found = _marks(trained, detector, examples) or []
            return publish_words(run, detector, source, trained.tested.outer.folds, found, name)

        scores |= baseline_scores(trained.curve) | trained.tested.text_controls(examples.rows)
        # An old detector's AUROC on its own training rows would flatter it.
        unfair = before and np.isin(examples.fingerprints(), before.fingerprints).any()
        shown = {key: own for key, own in scores.items() if not (unfair and key == "before")}
        measured = trained.tested.measure(shown)
        detector = _detector(trained, measured, examples, target, config["data"]["unit"])
        _save(detector, trained.probe, run.path)

        judged = _judged(trained, detector, main, scores)
        standing = _standing(trained, detector, examples, measured, name)
        if before:
            standing = replace(standing, remark=_against(before, judged, job.seed))
        return publish(run, detector, judged, standing, config["slices"])


def _lacks_factual_rows(examples: Examples, job: Job) -> bool:
    """Whether spans are marked in so many rows that the rest cannot fill the folds."""
    if not any(row.spans for row in examples.rows) or examples.labels.mean() <= 0.5:
        return False
    try:
        folds_of(examples, job, fixed=False)
    except InputError:
        return True
    return False


def _train(
    run: RunFolder,
    fitter: Fitter,
    data: ActivationDataModule,
    template: Probe,
    folds: Folds,
    split: Folds | None,
) -> Trained:
    """All the fits. `folds` leave out the test rows of `split`."""
    crossing = copy.copy(data)
    crossing.validation = None  # within folds, validation rows are like any others
    crossed = Evaluation(crossing, fitter, folds)
    tested = Evaluation(data, fitter, split) if split else crossed
    with run.timed("cross_validation"):
        sites = template.candidates(data.activations.sites)
        chooses_layers = not template.extra_sites(data.supply)
        curve = tested.curve(sites, template.ranking_C, nested=chooses_layers)
        reported = held_out = crossed.cross_validate(template, standardise=True)
    with run.timed("final_fit"):
        if split:
            reported = tested.cross_validate(template, "final")
            (probe,) = reported.probes
        else:
            probe = fitter.fit(template, data, crossed.scorer, "final")
        spread = crossed.spread(probe, data.train_rows)
    return Trained(probe, spread, crossed, held_out, tested, reported, curve)


def _detector(
    trained: Trained, measured: Measured, examples: Examples, target: Target, unit: str
) -> Detector:
    """Calibrated, and with its record. A benchmark's test rows leave no trace in it."""
    data, held_out = trained.tested.data, trained.held_out
    rows = data.train_rows
    detector = Detector(trained.probe, str(trained.tested.fitter.processes.device))
    # More rows, or other layers, change a probe's scale. So the calibration is learned on each
    # fold's logits in units of their spread, and then put in the final probe's units.
    calibration = Calibration.fit(held_out.standardised[rows], data.labels[rows])
    detector.calibrate(data, calibration.rescaled(*trained.spread))
    if held_out.token_logits is not None and data.reader:
        detector.marker = Marker.fit(data.reader.units, held_out.token_logits, data.labels, rows)
    if trained.has_split:
        measured = trained.crossed.measure({"probe": held_out.logits})
    detector.target, detector.unit = target, unit
    detector.fingerprints = np.unique(examples.fingerprints()[rows])
    detector.results = {
        "auroc": measured.metrics["probe"].auroc,
        "rows": len(rows),
        "has_skill": measured.has_skill("probe"),
    }
    return detector


def _judged(
    trained: Trained, detector: Detector, main: Preparation, scores: dict[str, np.ndarray]
) -> Judged:
    """Of the test rows of a split, else of all rows."""
    folds, reported = trained.tested.outer.folds, trained.reported
    rows = np.flatnonzero(folds >= 0)
    found = _marks(trained, detector, main.examples)
    if trained.has_split:
        assert detector.calibration
        probabilities = detector.calibration(reported.logits[rows])
        judged = Judged.by_detector(main.examples.take(rows), detector, probabilities, found)
    else:
        logits = reported.standardised
        judged = Judged.across_folds(main.examples, folds, logits, detector.target, found)
    columns = {"score": expit(reported.logits[rows])}
    if main.reader:
        columns |= length_marks(main.reader.windowed[rows], main.reader.cut[rows])
    return replace(judged, scores={key: own[rows] for key, own in scores.items()}, columns=columns)


def _marks(trained: Trained, detector: Detector, examples: Examples) -> Found | None:
    """The spans of each tested row, if the probe locates."""
    data, logits = trained.tested.data, trained.reported.token_logits
    if logits is None or not (data.reader and detector.marker):
        return None
    units = data.reader.units
    if not trained.has_split:
        return cross_mark(examples.rows, units, logits, data.labels, trained.tested.outer.folds)
    return [
        detector.marker.mark(examples.rows[row].response, units, row, logits[units.span(row)])
        for row in data.predict_rows.tolist()
    ]


def _standing(
    trained: Trained, detector: Detector, examples: Examples, measured: Measured, name: str
) -> Standing:
    baselines = baseline_sites(trained.curve)
    fold_layers = [sorted({site.layer for site in one.sites}) for one in trained.held_out.probes]
    return Standing(
        name,
        measured,
        examples,
        about={"fold_layers": fold_layers},
        shuffled=trained.tested.shuffled_control(
            baselines["oracle_layer"], trained.probe.ranking_C
        ),
        titles={key: f"{TITLES[key]} ({site.layer})" for key, site in baselines.items()},
        layers=layer_curve(trained.curve, detector.layers, name, measured.metrics["probe"].auroc),
    )


def _save(detector: Detector, probe: Probe, folder: Path) -> None:
    for name in ("detector", "checkpoints"):  # left by this run, if it was resumed
        shutil.rmtree(folder / name, ignore_errors=True)
    detector.save(folder / "detector")
    members = list(probe.members) if isinstance(probe, LayerMix) else [probe]
    stems = [f"layer_{member.sites[-1].layer}" for member in members]
    if len(members) == 1 and len(probe.sites) > 1:
        stems = ["probe"]
    elif len(set(stems)) < len(stems):
        stems = [f"{stem}_member_{index}" for index, stem in enumerate(stems)]
    for member, stem in zip(members, stems, strict=True):
        save_checkpoint(member, folder / "checkpoints" / f"{stem}.ckpt")


def _require_comparable(before: Detector, main: Preparation) -> None:
    if main.reader:
        main.reader.model.require_same(before.origin)
    elif main.imported.width != before.description["width"]:
        raise InputError("These activations come from another model than the detector's.")
    else:
        require_sites(before.sites, main.sites)


def _against(before: Detector, judged: Judged, seed: int) -> str:
    """The old detector beside the new one, on the rows that it was not trained on."""
    examples = judged.examples
    seen = np.isin(examples.fingerprints(), before.fingerprints)
    pair = {key: judged.scores[key] for key in ("probe", "before")}
    folds = np.where(seen, -1, judged.folds)
    try:
        fair = Measured(pair, examples.labels, number(examples.groups), folds, seed)
    except InputError:
        return (
            f"The old detector was trained on {seen.sum()} of these rows, so it cannot be judged "
            "on them."
        )
    new, old = fair.metrics["probe"].auroc, fair.metrics["before"].auroc
    where = "the same rows"
    if seen.any():
        where = f"the {(~seen).sum()} rows that it had not seen, against {new:.3f} now"
    advice = " Keep that detector, or label more rows." if new <= old else ""
    return f"Before adapting, it was {old:.3f} on {where}.{advice}"
