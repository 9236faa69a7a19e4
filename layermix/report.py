"""What a finished run shows and stores."""

import json
import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Column, Table
from scipy.special import expit

from layermix import figures
from layermix.datamodules.examples import Examples
from layermix.datamodules.files import atomically
from layermix.datamodules.tables import join_columns, write_table
from layermix.evaluation import CrossValidated, baseline_sites
from layermix.probes import Probe
from layermix.run_folder import RESULTS
from layermix.statistics import Metrics

FORMAT_VERSION = 1
BASELINES = {
    "oracle_layer": "Oracle layer",
    "middle_layer": "Middle layer",
    "last_layer": "Last layer",
    "all_layers": "All-layer average",
}
CONTROLS = {
    "length": "Length alone",
    "tfidf": "TF-IDF of the response",
    "shuffled_labels": "Shuffled labels",
}
LIBRARIES = ("torch", "lightning", "transformers", "scikit-learn", "layermix")


@dataclass(frozen=True)
class Report:
    """The outcome of a run. `probe` is the final one, trained on all rows."""

    name: str
    probe: Probe
    examples: Examples
    folds: np.ndarray
    result: CrossValidated
    metrics: dict[str, Metrics]

    @property
    def scores(self) -> np.ndarray:
        return expit(self.result.logits)

    def tables(self) -> dict[str, dict[str, list[Any]]]:
        """Each table's columns."""
        curve = self.result.curve
        columns = zip(Metrics._fields, zip(*self.metrics.values(), strict=True), strict=True)
        methods = [self.name.lower() if key == "probe" else key for key in self.metrics]
        return {
            "results": {"method": methods} | {name: list(cells) for name, cells in columns},
            "layers": {
                "layer": [site.layer for site in curve.sites],
                "auroc": curve.auroc.mean(axis=1).tolist(),
                "auroc_std": curve.auroc.std(axis=1).tolist(),
                "chosen": [int(site in self.probe.sites) for site in curve.sites],
            },
        }

    def worst_errors(self, with_text: bool, count: int = 10) -> dict[str, list[Any]]:
        """The factual rows with the highest scores, and the hallucinated ones with the lowest."""
        examples, order = self.examples, np.argsort(self.result.logits, kind="stable")
        is_factual = examples.labels[order] == 0
        rows = np.concatenate([order[is_factual][::-1][:count], order[~is_factual][:count]])
        columns = {"row": rows, "label": examples.labels[rows], "score": self.scores[rows]}
        table = {name: cells.tolist() for name, cells in columns.items()}
        if with_text and examples.responses:
            table["prompt"] = [examples.prompts[row] for row in rows]
            table["response"] = [examples.responses[row] for row in rows]
        return table

    def summary(self) -> dict[str, Any]:
        """The headline figures, under the same names for every probe."""
        own, metrics = self.metrics["probe"], self.metrics
        return {
            "probe": self.name,
            "auroc": own.auroc,
            "auroc_interval": [own.auroc_low, own.auroc_high],
            "auprc": own.auprc,
            "fpr_at_90_recall": own.fpr_at_90_recall,
            "rows": len(self.examples),
            "groups": len(set(self.examples.groups)),
            "layers": [site.layer for site in self.probe.sites],
            "fold_layers": [[site.layer for site in sites] for sites in self.result.fold_sites],
            "baselines": {key: metrics[key].auroc for key in BASELINES},
            "controls": {key: metrics[key].auroc for key in CONTROLS if key in metrics},
        }

    def write(self, folder: Path) -> None:
        """The predictions, tables and figures."""
        ours: dict[str, Any] = {
            "row": range(len(self.examples)),
            "group": self.examples.groups,
            "fold": self.folds.tolist(),
            "label": self.examples.labels.tolist(),
            "score": self.scores.tolist(),
        }
        write_table(folder / "predictions.csv", ours | join_columns(self.examples.extras, ours))
        for name, columns in self.tables().items():
            write_table(folder / "tables" / f"{name}.csv", columns)
        figure = figures.layer_curve(
            self.result.curve, self.probe.sites, self.name, self.metrics["probe"].auroc
        )
        with atomically(folder / "figures" / "layers.png") as partial:
            figure.savefig(partial, format="png", dpi=200)

    def finish(self, folder: Path, timings: dict[str, float]) -> None:
        """Write `results.json`, which marks the run as finished."""
        installed = {name: _version(name) for name in LIBRARIES}
        results = {
            "format_version": FORMAT_VERSION,
            **self.summary(),
            "llm": self.probe.origin and asdict(self.probe.origin),
            "versions": {"python": platform.python_version(), **installed},
            "timings": timings,
        }
        with atomically(folder / RESULTS) as partial:
            partial.write_text(json.dumps(results, indent=2) + "\n")

    def terminal_table(self) -> Table:
        headers = "AUROC", "95% interval", "AUPRC", "FPR at 90% recall"
        columns = (Column(header, justify="right") for header in headers)
        table = Table("Method", *columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
        titles = {"probe": self.name, **BASELINES, **CONTROLS}
        for key, site in baseline_sites(self.result.curve).items():
            titles[key] += f" ({site.layer})"
        for key, row in self.metrics.items():
            table.add_row(
                titles[key],
                f"{row.auroc:.3f}",
                f"{row.auroc_low:.3f}-{row.auroc_high:.3f}",
                f"{row.auprc:.3f}",
                f"{row.fpr_at_90_recall:.3f}",
                style="bold" if key == "probe" else None,
                end_section=key == "all_layers",
            )
        return table


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # a checkout that is not installed
        return None
