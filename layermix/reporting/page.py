"""A run's tables and figures as files, and as one page that needs no other file."""

import base64
from collections.abc import Sequence
from pathlib import Path

from layermix.reporting.figures import save_figure
from layermix.reporting.findings import Findings, numeric_columns, readable
from layermix.reporting.paper import MARKUP, write_exhibit
from layermix.reporting.templates import write_page


def write_report(sections: Sequence[Findings], folder: Path, about: str, command: str) -> None:
    """Write `tables/`, `figures/` and `report.html` into a run folder that has its config."""
    images = {}
    for table in (table for section in sections for table in section.tables):
        for suffix in (".csv", *(MARKUP if table.shown else ())):
            write_exhibit(table, folder / "tables" / f"{table.name}{suffix}")
        if table.plot:
            stem = folder / "figures" / table.name
            save_figure(table.frame, table.plot, stem)
            images[table.name] = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
    write_page(
        folder / "report.html",
        "page.html",
        sections=sections,
        images=images,
        readable=readable,
        numeric_columns=numeric_columns,
        about=about,
        command=command,
        config=(folder / "config.yaml").read_text("utf-8"),
    )
