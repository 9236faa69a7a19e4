"""One layer's L2-LR, with one thing varied: its penalty, its neurons, its form, its labels."""

import logging
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from pandas import DataFrame

from layermix.core.errors import InputError
from layermix.numerics.directions import rank_neurons
from layermix.probes import MLP, PLS, Probe
from layermix.probes.base import PAPER_C
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.studies.lab import Lab
from layermix.studies.view import logits_of, spread

PENALTIES = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1, 1.0, 10.0)
NEURONS = (5, 10, 20, 50, 100, 200, 500, 1000)
LABELS = (20, 50, 100, 200, 500, 1000, 2000)
DRAWS, TOP, L1_C = 3, 20, 0.01

log = logging.getLogger(__name__)
_curve = partial(Plot, "lines", y="auroc", low="minus_sd", high="plus_sd", log_x=True)


def regularization(lab: Lab) -> Findings:
    """Appendix D."""
    view = lab.view
    frame = DataFrame({"C": C, **spread(view.fold_auroc(view.l2lr(C)))} for C in PENALTIES)
    areas = frame.set_index("C")["auroc"]
    return Findings(
        "Regularisation",
        f"At {lab.where}, the best C is {areas.idxmax():g}, with an AUROC of {areas.max():.3f}. "
        f"The paper's {PAPER_C} gives {areas[PAPER_C]:.3f}.",
        [
            Exhibit(
                "regularization",
                "L2-LR by its inverse penalty, ± one standard deviation over the folds.",
                frame,
                _curve("C", x_label="C"),
                shown=False,
            )
        ],
    )


def sparsity(lab: Lab) -> Findings:
    """Appendix H."""
    view, width = lab.view, lab.view.x.shape[1]
    counts = [count for count in NEURONS if count < width] or [width]
    random, tops = torch.Generator().manual_seed(lab.data.seed), []
    areas = defaultdict(list)
    for fold, (train, x) in enumerate(view.standardised()):
        ranked = rank_neurons(x[train], view.labels[train], L1_C)
        tops.append(set(ranked[:TOP].tolist()))
        drawn = [torch.randperm(width, generator=random) for _ in range(DRAWS)]
        for kind, order in [("Top by L1 weight", ranked), *(("Random", order) for order in drawn)]:
            for count in counts:
                logits = logits_of(x[:, order[:count]], view.labels, train)
                areas[kind, count].append(view.fold_auroc(logits)[fold])
    frame = DataFrame(
        {"choice": k, "neurons": n, **spread(np.array(a))} for (k, n), a in areas.items()
    )

    full, shown = view.fold_auroc(view.l2lr()).mean(), max(n for n in counts if n <= 200)
    top, chance = frame["auroc"][frame["neurons"] == shown]
    overlap = {
        "top": len(tops[0]),
        "in_every_fold": len(set.intersection(*tops)),
        "in_any_fold": len(set.union(*tops)),
    }
    return Findings(
        "Sparsity",
        f"At {lab.where}, the top {shown} of {width} neurons give an AUROC of {top:.3f} and "
        f"{shown} random ones {chance:.3f}, against {full:.3f} for all. Of the top "
        f"{overlap['top']}, {overlap['in_every_fold']} are the same in every fold.",
        [
            Exhibit(
                "sparsity",
                "L2-LR on some of the neurons, ± one standard deviation over folds and draws.",
                frame,
                _curve("neurons", x_label="Neurons", by="choice", level=("All neurons", full)),
                shown=False,
            ),
            Exhibit(
                "sparsity_overlap",
                "How far the folds agree on the top neurons.",
                DataFrame([overlap]),
            ),
        ],
    )


def linearity(lab: Lab) -> Findings:
    """Section 6.3 and Appendix I."""
    view = lab.view
    network = lab.evaluation.cross_validate(
        MLP(layer=lab.site.layer, pooling=lab.site.pooling), "linearity"
    )
    # An MLP can beat a probe that is merely penalised too hard, so the best C gets its say too.
    best = max((view.l2lr(C) for C in PENALTIES), key=lambda logits: view.fold_auroc(logits).mean())
    linear = {"L2-LR": view.held_out(view.l2lr()), "L2-LR at the oracle C": view.held_out(best)}
    measured = lab.evaluation.measure({"MLP": network.logits} | linear)
    frame = DataFrame(
        {"probe": name, "auroc": row.auroc}
        | ({} if name == "MLP" else measured.difference(name, "MLP")._asdict())
        for name, row in measured.metrics.items()
    )
    mlp, paper, tuned = frame["auroc"]
    return Findings(
        "Linearity",
        f"At {lab.where}, an MLP reaches an AUROC of {mlp:.3f}, against {paper:.3f} for L2-LR and "
        f"{tuned:.3f} at its best C.",
        [
            Exhibit(
                "linearity",
                "Differences are from the MLP, by a paired bootstrap of whole groups.",
                frame,
            )
        ],
    )


def label_efficiency(lab: Lab) -> Findings:
    """Appendix N."""
    view, rows = lab.view, []
    for count in view.sizes(LABELS):
        masks = view.draw(count, DRAWS)
        pls = view.fitted(PLS(k=3, **view.at), masks)
        for name, logits in [
            ("L2-LR", logits_of(view.x, view.labels, masks)),
            ("PLS-DA, k = 3", pls),
        ]:
            rows.append({"probe": name, "labels": count, **spread(view.fold_auroc(logits))})
        if lab.probe:
            name = f"Your {type(lab.probe).__name__}"
            try:
                areas = view.fold_auroc(_own_logits(lab, lab.probe, masks[0], f"labels_{count}"))
                rows.append({"probe": name, "labels": count, **spread(areas)})
            except InputError as reason:  # such as too few rows for its own inner folds
                log.warning("%s has no result for %d labels. %s", name, count, reason)
    frame = DataFrame(rows)
    linear, low_rank = (
        frame[frame["probe"] == name].set_index("labels")["auroc"]
        for name in ("L2-LR", "PLS-DA, k = 3")
    )
    ahead = ", ".join(map(str, linear.index[low_rank > linear]))
    return Findings(
        "Label efficiency",
        f"At {lab.where}, L2-LR goes from an AUROC of {linear.iloc[0]:.3f} with {linear.index[0]} "
        f"labels to {linear.iloc[-1]:.3f} with {linear.index[-1]}. PLS-DA is "
        + (f"ahead at {ahead} labels." if ahead else "never ahead."),
        [
            Exhibit(
                "label_efficiency",
                "Training on fewer rows, drawn by whole groups; ± one standard deviation over "
                "folds and draws.",
                frame,
                _curve("labels", x_label="Labelled rows", by="probe"),
                shown=False,
            )
        ],
    )


def _own_logits(lab: Lab, probe: Probe, trains: torch.Tensor, name: str) -> torch.Tensor:
    """(fold, row), filled in for each fold's test rows. The probe chooses its own layers."""
    logits, tests = np.zeros(trains.shape, np.float32), lab.evaluation.outer.tests
    for fold, train in enumerate(trains.cpu().numpy()):
        data = lab.data.subset(train, tests[fold])
        fitted = lab.fitter.fit(probe, data, name=f"{name}/fold_{fold}")
        logits[fold, tests[fold]] = lab.fitter.predict(fitted, data).logits
    return torch.from_numpy(logits).to(trains.device)
