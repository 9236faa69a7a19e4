"""A grid of models and datasets (section 6.5, Appendices A and Q)."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pandas import DataFrame

from layermix.fitting.evaluation import Evaluation, baseline_scores
from layermix.fitting.preparation import Preparation
from layermix.probes import TopK
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.sources.examples import Examples
from layermix.studies.lab import Lab, layer_scores, mixed

TUNED = re.compile(r"-(instruct|it|chat)(?=-|$)", re.IGNORECASE)


def scaling(lab: Lab) -> Findings:
    models = lab.settings.models
    short = [Path(model).name for model in models]
    titles = short if len(set(short)) == len(short) else models
    grid = DataFrame(
        {"model": title, "dataset": name}
        | lab.fitter.recall(("scaling", model, name), partial(_cell, lab, model, examples))
        for model, title in zip(models, titles, strict=True)
        for name, examples in lab.datasets.items()
    )
    means = grid.groupby(["parameters", "model"], as_index=False)[["layermix", "oracle"]].mean()
    curves = means.rename(columns={"layermix": "LayerMix", "oracle": "Oracle layer"})
    curves = curves.melt(["parameters", "model"], var_name="method", value_name="auroc")
    tables = [
        Exhibit(
            "scaling_grid",
            "AUROC of LayerMix and of the oracle layer, which peeks at the test folds.",
            grid,
        ),
        Exhibit(
            "scaling",
            "The same by model size, averaged over the datasets.",
            curves,
            Plot("scatter", "parameters", "auroc", "Parameters", by="method", log_x=True),
            shown=False,
        ),
    ]
    areas = means.set_index("model")["layermix"]
    bases = {tuned: TUNED.sub("", tuned) for tuned in areas.index}
    if pairs := [(base, tuned) for tuned, base in bases.items() if base != tuned and base in areas]:
        rows = (
            {"model": b, "base": areas[b], "instruct": areas[t], "gain": areas[t] - areas[b]}
            for b, t in pairs
        )
        caption = "LayerMix before and after instruction tuning."
        tables.append(Exhibit("scaling_instruct", caption, DataFrame(rows)))
    return Findings(
        "Scaling",
        f"LayerMix goes from an AUROC of {areas.iloc[0]:.3f} on the smallest model "
        f"({areas.index[0]}) to {areas.iloc[-1]:.3f} on the largest ({areas.index[-1]}). It "
        f"matches or beats the oracle layer in {(grid['layermix'] >= grid['oracle']).sum()} of "
        f"{len(grid)} conditions.",
        tables,
    )


def _cell(lab: Lab, model: str, examples: Examples) -> dict[str, Any]:
    pooling = lab.settings.pooling
    llm = replace(lab.setup.llm, name=model, revision=None, poolings=(pooling,))
    preparation = Preparation(examples, llm, lab.setup.cache_dir, lab.fitter.processes)
    assert preparation.reader
    evaluation = Evaluation(preparation.data(lab.setup.cv, lab.setup.seed), lab.fitter)
    curve = layer_scores(evaluation, pooling)
    scores = {
        "layermix": mixed(evaluation, pooling, TopK()),
        "oracle": baseline_scores(curve)["oracle_layer"],
    }
    areas = {name: row.auroc for name, row in evaluation.measure(scores).metrics.items()}
    return {
        "parameters": preparation.reader.model.count_parameters(),
        **areas,
        "oracle_layer": curve.best(1)[0].layer,
    }
