"""What a command with a run folder returns."""

from __future__ import annotations  # or the dataclass would run the imports

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pandas import DataFrame

from layermix.detection.detector import Detector
from layermix.reporting.findings import Findings


@dataclass(frozen=True, repr=False)
class Outcome:
    """A finished run. `outcome["results"]` is one of its `tables`, and a notebook shows them all.

    Attributes:
        results: The content of `results.json`.
        predictions: Each row's held-out scores, as in `predictions.csv`.
        summary: What the command line prints.
        failed: The methods that failed, with their errors.
    """

    folder: Path
    results: dict[str, Any]
    sections: list[Findings]
    summary: str
    predictions: DataFrame | None = None
    detector: Detector | None = None
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        return " ".join(findings.headline for findings in self.sections)

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def tables(self) -> dict[str, DataFrame]:
        return {table.name: table.frame for findings in self.sections for table in findings.tables}

    def __getitem__(self, name: str) -> DataFrame:
        return self.tables[name]

    def __repr__(self) -> str:
        return f"{self.summary}\nSaved to {self.folder}"

    def _repr_html_(self) -> str:
        return "".join(findings._repr_html_() for findings in self.sections)
