"""The mean and spread of runs that differ in their seed."""

from collections.abc import Mapping
from typing import Any

from pandas import DataFrame

from layermix.reporting.findings import Exhibit, Findings
from layermix.reporting.tables import TITLES

FIGURES = ("auprc", "f1", "span_f1")


def across_seeds(
    results: Mapping[int, Mapping[str, Any]], remark: str
) -> tuple[Findings, dict[str, Any]]:
    """From each seed's `results.json`: the tables, and the figures for a `results.json` of all."""
    first = next(iter(results.values()))
    leader = first.get("reference") or first["probe"]
    each = DataFrame(
        {"seed": seed, **line} for seed, own in results.items() for line in _lines(own)
    )
    methods = each.drop(columns="seed").groupby("method", sort=False)
    means, spreads = methods.mean(), methods.std()
    frame = means.join(spreads.add_suffix("_sd")).assign(seeds=methods.size()).reset_index()
    seeds = ", ".join(map(str, results))
    caption = f"Mean ± standard deviation over the seeds {seeds}. {remark}"
    tables = [
        Exhibit("seeds", caption, frame),
        Exhibit("each_seed", "The results of each seed.", each, shown=False),
    ]
    areas, deviations = means["auroc"].to_dict(), spreads["auroc"].dropna().to_dict()
    headline = f"{leader} has no scores."
    if leader in areas:
        spread = f" ± {deviations[leader]:.3f}" if leader in deviations else ""
        headline = (
            f"{leader} reaches an AUROC of {areas[leader]:.3f}{spread} over the seeds {seeds}. "
            "Each seed's own report has the interval over rows, which the spread is not."
        )
    figures = {"seeds": list(results), "reference": leader}
    figures |= {"auroc": areas.get(leader), "auroc_sd": deviations.get(leader)}
    figures |= {"methods": areas, "methods_sd": deviations}
    return Findings("Seeds", headline, tables), figures


def _lines(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A line for each method of `compare`, or for the probe of `train` and those beside it."""
    if "methods" in results:
        return [{"method": name, "auroc": area} for name, area in results["methods"].items()]
    own = {key: results[key] for key in ("auroc", *FIGURES) if key in results}
    others = results["baselines"] | results["controls"]
    return [
        {"method": results["probe"], **own},
        *({"method": TITLES[key], "auroc": area} for key, area in others.items()),
    ]
