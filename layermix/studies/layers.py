"""Which layers, and how many? (Section 3.3, Appendices B, M and O, Figure 2.)"""

import torch
from pandas import DataFrame

from layermix.core.sites import Site
from layermix.fitting.evaluation import baseline_scores
from layermix.fitting.preparation import TextReader
from layermix.numerics.solver import fit_logistic
from layermix.probes import CohensD, TopK
from layermix.probes.base import PAPER_C
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.reporting.tables import TITLES, layer_curve
from layermix.studies.lab import Lab, layer_scores, mixed
from layermix.studies.view import View

MOST = 7


def layers(lab: Lab) -> Findings:
    evaluation, pooling = lab.evaluation, lab.settings.pooling
    curve = layer_scores(evaluation, pooling)
    sizes = {k: mixed(evaluation, pooling, TopK(k)) for k in range(1, MOST + 1)}
    rules = {
        "LayerMix": sizes[5],
        "Best layer by inner CV": sizes[1],
        "First layer": curve.logits[0],
        **{TITLES[key]: scores for key, scores in baseline_scores(curve).items()},
        "Top 5 by Cohen's d": mixed(evaluation, pooling, CohensD()),
        "Top 5 by Cohen's d, weighted": mixed(evaluation, pooling, CohensD(weighted=True)),
    }
    measured = evaluation.measure(rules)
    frame = DataFrame(
        {"rule": name, "auroc": row.auroc}
        | ({} if name == "LayerMix" else measured.difference(name, "LayerMix")._asdict())
        for name, row in measured.metrics.items()
    )
    frame["p_bonferroni"] = (frame["p_value"] * (len(frame) - 1)).clip(upper=1)
    by_size = evaluation.measure({str(k): scores for k, scores in sizes.items()}).metrics
    counts = DataFrame({"k": int(k), **row._asdict()} for k, row in by_size.items()).iloc[:, :4]

    areas, chosen = frame.set_index("rule")["auroc"], [site.layer for site in curve.best(5)]
    return Findings(
        "Layers",
        f"The best layers are {', '.join(map(str, chosen))}. LayerMix reaches an AUROC of "
        f"{areas['LayerMix']:.3f}, against {areas['Oracle layer']:.3f} for the oracle layer and "
        f"{areas['Middle layer']:.3f} for the middle one.",
        [
            layer_curve(curve, chosen, "LayerMix", areas["LayerMix"]),
            Exhibit(
                "layer_rules",
                "Ways to choose layers, with their differences from LayerMix by a paired bootstrap "
                "of whole groups. Only the oracle sees the test folds.",
                frame,
            ),
            Exhibit(
                "layer_counts",
                "LayerMix by its number of layers, with 95% intervals.",
                counts,
                Plot(
                    "lines", "k", "auroc", "Layers averaged, K", low="auroc_low", high="auroc_high"
                ),
                shown=False,
            ),
            *_head_map(lab, curve.sites),
        ],
    )


def _head_map(lab: Lab, sites: list[Site]) -> list[Exhibit]:
    """L2-LR on each head's output alone, if those are what is cached."""
    reader = lab.data.reader
    if sites[0].signal != "heads" or not isinstance(reader, TextReader):
        return []
    heads, rows = reader.model.config.get_text_config().num_attention_heads, []
    for site in sites:
        view = View(lab.evaluation, site)
        by_head = torch.stack(view.x.chunk(heads, dim=1))
        logits = fit_logistic(by_head, view.labels, ~view.tests.T, PAPER_C).logits.mT
        areas = view.fold_auroc(logits).mean(axis=1)
        rows += [{"layer": site.layer, "head": n, "auroc": area} for n, area in enumerate(areas)]
    frame = DataFrame(rows)
    layer, head, best = max(frame.itertuples(index=False), key=lambda row: row.auroc)
    caption = (
        f"AUROC of L2-LR on one attention head's output. The best, head {head} of layer {layer}, "
        f"reaches {best:.3f}; it is chosen on the test folds, so that flatters it."
    )
    plot = Plot("map", "layer", "head", "Layer", "Attention head", shade="auroc")
    return [Exhibit("heads", caption, frame, plot, shown=False)]
