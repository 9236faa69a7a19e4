"""Making a detector and judging it: the work of `train` and `adapt`."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from layermix.commands.job import Job
from layermix.commands.judging import Judged, publish
from layermix.commands.outcome import Outcome
from layermix.commands.run import Prepared, folds_of
from layermix.core.errors import InputError
from layermix.core.sites import require_sites
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import Calibration
from layermix.detection.detector import Detector
from layermix.detection.marking import Marker, cross_mark
from layermix.detection.target import Target
from layermix.fitting.evaluation import Evaluation, HeldOut, baseline_scores, baseline_sites
from layermix.fitting.preparation import Preparation
from layermix.fitting.statistics import Measured
from layermix.probes import LayerMix, Probe
from layermix.probes.checkpoints import save_checkpoint
from layermix.reporting.slices import check_slices
from layermix.reporting.tables import TITLES, layer_curve
from layermix.sources.examples import Examples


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
    examples, labels = datasets[0], datasets[0].labels
    folds, *_ = (folds_of(own, job, fixed=False) for own in datasets)
    tested = None if folds.outer.among.all() else folds_of(examples, job)
    template.require_storable()
    target.check(labels[folds.outer.among])
    columns = check_slices(examples.extras, config["slices"])
    layout = before.origin.layout if before and before.description["origin"] else 2
    prepared = Prepared.of(job, datasets, [template.pooling], layout)
    extra_sites, main = prepared.check(template), prepared.parts[0]
    if before:
        _require_comparable(before, main)

    with prepared.opened(command, name, config, before and before.digest()) as (run, fitter):
        with run.timed("extraction"):
            data = prepared.data(extra_sites)
        # Calibration always rests on folds. A benchmark's own test rows are in none of them.
        crossing = copy.copy(data)
        crossing.validation = None
        crossed = Evaluation(crossing, fitter, folds)
        evaluation = Evaluation(data, fitter, tested) if tested else crossed
        with run.timed("cross_validation"):
            sites = template.candidates(data.activations.sites)
            curve = evaluation.curve(sites, template.ranking_C, nested=not extra_sites)
            held_out = crossed.cross_validate(template, standardise=True)
        with run.timed("final_fit"):
            final = evaluation.cross_validate(template, "final") if tested else None
            scorer = crossed.scorer if data.validation is None else None
            probe = final.probes[0] if final else fitter.fit(template, data, scorer, "final")
            spread = crossed.spread(probe, data.train_rows)
        scores = {"probe": (final or held_out).logits}
        if before:
            scores["before"] = fitter.predict(before.probe, data.subset([], slice(None))).logits
        if not prepared.processes.is_first:
            return None

        detector = _calibrated(probe, data, held_out, spread, prepared.processes.device.type)
        detector.target, detector.unit = target, config["data"]["unit"]
        detector.fingerprints = np.unique(examples.fingerprints()[data.train_rows])
        if final:
            judged = _on_test_rows(detector, data, examples, final)
        else:
            judged = Judged.across_folds(examples, folds.outer.folds, held_out.standardised, target)
            if held_out.token_logits is not None and data.reader:
                found = cross_mark(
                    examples.rows, data.reader.units, held_out.token_logits, labels, judged.folds
                )
                judged = judged._replace(found=found)

        scores |= baseline_scores(curve) | evaluation.text_controls(examples.rows)
        measured, baselines = evaluation.measure(scores), baseline_sites(curve)
        shuffled = evaluation.shuffled_control(baselines["oracle_layer"], template.ranking_C)
        titles = {key: f"{TITLES[key]} ({site.layer})" for key, site in baselines.items()}
        own = measured.metrics["probe"]
        detector.results = {
            "auroc": own.auroc,
            "rows": len(data.train_rows),
            "has_skill": measured.has_skill("probe"),
        }
        if final:  # the test rows leave no trace in the detector
            inner = crossed.measure({"probe": held_out.logits})
            detector.results |= {
                "auroc": inner.metrics["probe"].auroc,
                "has_skill": inner.has_skill("probe"),
            }
        _save(detector, probe, run.path)

        about = {
            "layers": detector.layers,
            "fold_layers": [sorted({s.layer for s in one.sites}) for one in held_out.probes],
        }
        extra: dict[str, Any] = {"score": expit(scores["probe"])}
        if main.reader and (main.reader.windowed | main.reader.cut).any():
            extra |= {"windowed": main.reader.windowed, "truncated": main.reader.cut}
        return publish(
            run,
            detector,
            judged,
            scores,
            measured,
            name,
            columns,
            about=about,
            shuffled=shuffled,
            titles=titles,
            layers=layer_curve(curve, detector.layers, name, own.auroc),
            predictions=extra,
            remark=_against(before, scores, judged, data) if before else "",
        )


def _calibrated(
    probe: Probe,
    data: ActivationDataModule,
    held_out: HeldOut,
    spread: tuple[float, float],
    device: str,
) -> Detector:
    # More rows, or other layers, change a probe's scale. So the calibration is learned on each
    # fold's logits in units of their spread, and then put in the final probe's units.
    rows, detector = data.train_rows, Detector(probe, device)
    calibration = Calibration.fit(held_out.standardised[rows], data.labels[rows])
    detector.calibrate(data, calibration.rescaled(*spread))
    if held_out.token_logits is not None and data.reader:
        detector.marker = Marker.fit(data.reader.units, held_out.token_logits, data.labels, rows)
    return detector


def _on_test_rows(
    detector: Detector, data: ActivationDataModule, examples: Examples, final: HeldOut
) -> Judged:
    assert detector.calibration
    found = None
    if detector.marker and data.reader and final.token_logits is not None:
        units, found = data.reader.units, [[] for _ in examples.rows]
        for row in data.predict_rows:
            logits = final.token_logits[units.span(row)]
            found[row] = detector.marker.mark(examples.rows[row].response, units, row, logits)
    return Judged.by_detector(examples, detector, detector.calibration(final.logits), found)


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


def _against(
    before: Detector, scores: dict[str, np.ndarray], judged: Judged, data: ActivationDataModule
) -> str:
    """The old detector beside the new one, on the rows that it was not trained on."""
    seen = np.isin(judged.examples.fingerprints(), before.fingerprints) & (judged.folds >= 0)
    folds, pair = (
        np.where(seen, -1, judged.folds),
        {key: scores[key] for key in ("probe", "before")},
    )
    where = f"the {(folds >= 0).sum()} rows that it had not seen" if seen.any() else "the same rows"
    try:
        fair = Measured(pair, data.labels, data.groups, folds, data.seed)
    except InputError:
        return f" The old detector was trained on {seen.sum()} of these rows, so it cannot be judged on them."
    new, old = (fair.metrics[key].auroc for key in pair)
    said = f" Before adapting, it was {old:.3f} on {where}" + (
        f", against {new:.3f} now." if seen.any() else "."
    )
    return said + (" Keep that detector, or label more rows." if new <= old else "")
