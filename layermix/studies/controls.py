"""Could the result be an artefact? (Sections 5 and 7, Appendix P.)"""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pandas import DataFrame

from layermix.core.errors import NotApplicable
from layermix.core.rows import Row
from layermix.fitting.evaluation import Evaluation, Folds
from layermix.fitting.preparation import Preparation
from layermix.numerics.metrics import auroc
from layermix.probes import L2LR, Probe, TopK
from layermix.probes.base import PAPER_C
from layermix.reporting.findings import Exhibit, Findings
from layermix.reporting.tables import TITLES
from layermix.reporting.verdict import verdict
from layermix.studies.lab import Lab, mixed
from layermix.studies.view import View, logits_of

SHUFFLES = 10


def controls(lab: Lab) -> Findings:
    view, evaluation, data = lab.view, lab.evaluation, lab.data
    responses, pooling = [row.answer for row in lab.examples.rows], lab.settings.pooling
    scores = {"L2-LR": view.held_out(view.l2lr())}
    if responses:
        scores["L2-LR, length regressed out"] = view.held_out(_without_length(view, responses))
    if any(row.context for row in lab.examples.rows):
        scores["L2-LR without the context"] = _without_context(lab, L2LR(**view.at))
        if lab.probe:
            name = f"Your {type(lab.probe).__name__}"
            scores[name] = evaluation.cross_validate(lab.probe, "controls").logits
            with suppress(NotApplicable):  # it reads the attention to the context
                scores[f"{name} without the context"] = _without_context(lab, lab.probe)
    measured = evaluation.measure(scores | evaluation.text_controls(lab.examples.rows))
    rows = [
        {"check": TITLES.get(key, key), "auroc": row.auroc} for key, row in measured.metrics.items()
    ]

    noise = []
    for draw in range(SHUFFLES):
        labels, logits = map(torch.from_numpy, evaluation.shuffle(lab.site, PAPER_C, draw))
        noise.append(float(auroc(logits, labels, view.tests.cpu()).mean()))
    rows.append({"check": "Random labels", "auroc": np.mean(noise), "sd": np.std(noise)})

    protocols = []
    split: Literal["grouped", "stratified"]
    for split in ("grouped", "stratified"):
        on = evaluation
        if split != data.cv.split:
            folds = Folds.split(data.labels, data.groups, replace(data.cv, split=split), data.seed)
            on = Evaluation(data, lab.fitter, folds)
        found = {
            "nested": mixed(on, pooling, TopK()),
            "plain": mixed(on, pooling, TopK(), nested=False),
        }
        metrics = on.measure(found | on.text_controls(lab.examples.rows)).metrics
        protocols.append({"folds": split} | {key: row.auroc for key, row in metrics.items()})
    said = [
        verdict(measured, "L2-LR", f"At {lab.where}, L2-LR"),
        f"Random labels give {np.mean(noise):.3f}.",
    ]
    for key, row in measured.metrics.items():
        if key.endswith("without the context"):
            said.append(f"{key} gives {row.auroc:.3f}.")
    return Findings(
        "Controls",
        " ".join(said),
        [
            Exhibit(
                "controls",
                f"The probe beside what length, wording and {SHUFFLES} label shuffles give.",
                DataFrame(rows),
            ),
            Exhibit(
                "controls_protocol",
                "LayerMix's AUROC with its layers chosen within the training rows (nested) or on "
                "the test folds (plain), and the text controls, under both kinds of folds.",
                DataFrame(protocols),
            ),
        ],
    )


def _without_context(lab: Lab, probe: Probe) -> np.ndarray:
    """(row,) held-out logits on the same folds, of rows that are read without their context."""

    def blind(row: Row) -> Row:
        whole = row.part_of and (blind(row.part_of[0]), row.part_of[1])
        return replace(row, context="", part_of=whole)

    examples = replace(lab.examples, rows=list(map(blind, lab.examples.rows)))
    llm, cv, seed, cache_dir = lab.setup
    llm = replace(llm, poolings=tuple(dict.fromkeys([*llm.poolings, probe.pooling])))
    preparation = Preparation(examples, llm, cache_dir, lab.fitter.processes)
    data = preparation.data(cv, seed, extra_sites=probe.extra_sites(preparation.supply()))
    return Evaluation(data, lab.fitter).cross_validate(probe, "without_context").logits


def _without_length(view: View, responses: list[str]) -> torch.Tensor:
    """(fold, row) logits, after each channel's linear trend in the word count is removed."""
    words, logits = view.x.new_tensor([len(response.split()) for response in responses]), []
    for train, x in view.standardised():
        length = words - words[train].mean()
        slopes = length[train] @ x[train] / length[train].square().sum().clamp_min(1e-9)
        logits.append(logits_of(x - length[:, None] * slopes, view.labels, train))
    return torch.stack(logits)
