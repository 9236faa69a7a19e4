"""A run's tables and figures as files, and as one page that needs no other file."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from layermix.core.files import atomically
from layermix.reporting.figures import save_figure
from layermix.reporting.findings import Findings, readable
from layermix.sources.writing import write_table


def write_report(sections: Sequence[Findings], folder: Path, about: str, command: str) -> None:
    """Write `tables/`, `figures/` and `report.html` into a run folder that has its config."""
    images = {}
    for table in (table for section in sections for table in section.tables):
        cells = table.frame.astype(object).where(table.frame.notna(), None)
        write_table(folder / "tables" / f"{table.name}.csv", cells.to_dict("list"))
        if table.plot:
            stem = folder / "figures" / table.name
            save_figure(table.frame, table.plot, stem)
            images[table.name] = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(source)
        .render(
            sections=sections,
            images=images,
            readable=readable,
            about=about,
            command=command,
            config=(folder / "config.yaml").read_text("utf-8"),
        )
    )
    with atomically(folder / "report.html") as partial:
        partial.write_text(page, "utf-8", "replace")
