"""Does a detector carry over to another dataset? (Section 7, Appendices E and F, Figure 6.)"""

import logging
from itertools import permutations

import numpy as np
import torch
from pandas import DataFrame
from torch import Tensor
from torch.nn import functional as F

from layermix.core.errors import NotApplicable
from layermix.core.rows import number
from layermix.fitting.evaluation import Evaluation
from layermix.numerics.algebra import principal_axes
from layermix.numerics.directions import mean_shift
from layermix.numerics.scaler import Scaler
from layermix.probes import DAFT, L2LR, Probe, VocabBridge
from layermix.probes.base import PAPER_C
from layermix.probes.linear import Logistic
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.sources.tables import canonical
from layermix.studies.lab import Lab
from layermix.studies.view import View, logits_of

ADAPTATION_ROWS = (50, 100, 200, 500)
PROCRUSTES_AXES, HALVINGS = 100, 10

log = logging.getLogger(__name__)


def transfer(lab: Lab) -> Findings:
    views = [
        lab.view,
        *(View(Evaluation(other, lab.fitter), lab.site) for other in lab.data.others),
    ]
    named = dict(zip(lab.datasets, views, strict=True))
    shifts = {name: _direction(*view.tame_data) for name, view in named.items()}
    pairs = DataFrame(
        {"source": a, "target": b, "cosine": float(shifts[a] @ shifts[b])}
        | _zero_shot(lab, named[a], named[b], a)
        for a, b in permutations(named, 2)
    )
    once = pairs[pairs["source"] < pairs["target"]]
    cosines = once[["source", "target", "cosine"]].to_dict("records")
    for name, examples in lab.datasets.items():
        columns = {canonical(key): cells for key, cells in examples.extras.items()}
        halves = _halves_cosine(named[name], columns.get(canonical(lab.settings.category_column)))
        if halves is not None:
            cosines.append({"source": name, "target": "its own category halves", "cosine": halves})

    tables = [
        Exhibit(
            "transfer",
            "AUROC on the target of probes that saw only the source's labels, beside the target's "
            "own. Procrustes also sees the target's rows, unlabelled.",
            pairs,
            Plot(
                "scatter",
                "cosine",
                "l2lr",
                "Cosine between the mean shifts",
                "AUROC of L2-LR on the target",
                by="source",
                level=("Chance", 0.5),
            ),
        ),
        Exhibit(
            "transfer_cosines",
            f"Cosines between standardised mean shifts. Halves are averaged over {HALVINGS} random "
            "splits.",
            DataFrame(cosines),
        ),
        _adaptation(named),
    ]
    if len(named) > 2:
        rows = [{"target": name} | _from_the_rest(lab, named, name) for name in named]
        caption = (
            "AUROC of probes trained on all other datasets. Span reads only their mean shifts."
        )
        tables.append(Exhibit("transfer_pooled", caption, DataFrame(rows)))
    trend = (
        f" Cosine and transfer correlate at r = {pairs['cosine'].corr(pairs['l2lr']):.2f}."
        if len(named) > 2
        else ""
    )
    return Findings(
        "Transfer",
        f"At {lab.where} of {next(iter(named))}, L2-LR averages an AUROC of "
        f"{pairs['l2lr'].mean():.3f} across datasets, against {pairs['in_domain'].mean():.3f} "
        f"within them. The mean shifts have a mean |cosine| of {pairs['cosine'].abs().mean():.2f}."
        + (trend or " DAFT and the span detector need a third dataset."),
        tables,
    )


def _direction(x: Tensor, labels: Tensor) -> Tensor:
    return F.normalize(mean_shift(Scaler.of(x)(x), labels), dim=0)


def _area(target: View, scores: Tensor) -> float:
    return float(target.fold_auroc(scores).mean())


def _carried(lab: Lab, probe: Probe, sources: list[View], target: View, name: str) -> float:
    """The AUROC on `target` of a probe trained on all rows of `sources`."""
    first, *others = (view.evaluation.data for view in sources)
    data = first.subset(first.train_rows)
    data.others = others
    fitted = lab.fitter.fit(probe, data.with_others(), None, f"transfer/{name}")
    logits = lab.fitter.predict(fitted, target.evaluation.data).logits
    return _area(target, torch.from_numpy(logits).to(target.x.device))


def _zero_shot(lab: Lab, source: View, target: View, name: str) -> dict[str, float]:
    at, key = lab.view.at, list(lab.datasets).index(name)
    probes: dict[str, Probe] = {"l2lr": L2LR(**at)}
    if lab.data.reader and lab.site.signal != "heads":
        probes["vocab_bridge"] = VocabBridge(**at)
    areas = {
        kind: _carried(lab, probe, [source], target, f"{kind}_{key}")
        for kind, probe in probes.items()
    }
    if lab.probe:
        try:
            areas["your_probe"] = _carried(lab, lab.probe, [source], target, f"your_probe_{key}")
        except NotApplicable as reason:
            log.warning("Your probe cannot be trained on %s alone. %s", name, reason)
    aligned = _area(target, procrustes(*source.tame_data, target.x, among=target.tame))
    return areas | {"procrustes": aligned, "in_domain": _area(target, target.l2lr())}


@torch.no_grad()
def procrustes(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    k: int = PROCRUSTES_AXES,
    among: Tensor | slice = slice(None),
) -> Tensor:
    """(row,) logits of `target`, rotated so that its `k` principal axes best match the source's.

    The datasets have no rows in common, so it is the axes that are aligned. The target's are
    those of the rows `among` it.
    """
    source, target = Scaler.of(source)(source), Scaler.of(target)(target)
    theirs, ours = principal_axes(source, k)[1], principal_axes(target[among], k)[1]
    left, _, right = torch.linalg.svd(ours.T @ theirs, full_matrices=False)
    head = Logistic(theirs.shape[1]).to(source.device)
    head.fit(source @ theirs, labels, PAPER_C)
    return head(target @ ours @ left @ right)


def _halves_cosine(view: View, categories: list[object] | None) -> float | None:
    if categories is None:
        return None
    numbers, random, cosines = number(list(map(str, categories))), np.random.default_rng(0), []
    x = Scaler.of(view.x)(view.x)
    for _ in range(HALVINGS):
        shuffled = random.permutation(numbers.max() + 1)[numbers]
        half = torch.from_numpy(shuffled % 2 == 0).to(x.device)
        halves = half & view.tame, ~half & view.tame
        if all(len(view.labels[rows].unique()) == 2 for rows in halves):
            first, second = (mean_shift(x[rows], view.labels[rows]) for rows in halves)
            cosines.append(float(F.cosine_similarity(first, second, dim=0)))
    return float(np.mean(cosines)) if cosines else None


def _adaptation(named: dict[str, View]) -> Exhibit:
    rows = []
    for (first, source), (second, target) in permutations(named.items(), 2):
        x, labels = torch.cat([target.x, source.x]), torch.cat([target.labels, source.labels])
        for count in target.sizes(ADAPTATION_ROWS):
            masks = target.draw(count, 1)[0]
            with_source = F.pad(masks, (0, len(source.x)), value=True)
            both = logits_of(x, labels, with_source)[:, : len(target.x)]
            alone = logits_of(target.x, target.labels, masks)
            areas = {
                "target_rows_alone": _area(target, alone),
                "with_the_source": _area(target, both),
            }
            rows.append({"pair": f"{first} → {second}", "target_rows": count, **areas})
    plot = Plot(
        "lines",
        "target_rows",
        "target_rows_alone",
        "Labelled rows of the target",
        by="pair",
        beside=Plot(
            "lines",
            "target_rows",
            "with_the_source",
            "The same, beside the whole source",
            by="pair",
        ),
    )
    return Exhibit(
        "transfer_adaptation",
        "Held-out AUROC after refitting with some target rows.",
        DataFrame(rows),
        plot,
    )


def _from_the_rest(lab: Lab, named: dict[str, View], name: str) -> dict[str, float]:
    target, sources = named[name], [view for other, view in named.items() if other != name]
    at, key = lab.view.at, list(lab.datasets).index(name)
    probes: dict[str, Probe] = {"l2lr": L2LR(**at), "daft": DAFT(**at)}
    areas = {
        kind: _carried(lab, probe, sources, target, f"{kind}_without_{key}")
        for kind, probe in probes.items()
    }

    known = [view.tame_data for view in sources]
    x, labels = map(torch.cat, zip(*known, strict=True))
    scaler, head = Scaler.of(x), Logistic(len(sources)).to(x.device)
    span = torch.stack([mean_shift(scaler(rows), own) for rows, own in known], dim=1)
    head.fit(scaler(x) @ span, labels, 1.0)
    return areas | {"span": _area(target, head(scaler(target.x) @ span).detach())}
