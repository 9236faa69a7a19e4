"""Writing a page from one of this folder's templates, which escape all that they are given."""

from pathlib import Path
from typing import Any

import jinja2

from layermix.core.files import atomically


def write_page(path: Path, template: str, **values: Any) -> None:
    """Written piece by piece, so a page can be longer than memory."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("layermix.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    with atomically(path) as partial, partial.open("wb") as file:
        environment.get_template(template).stream(values).dump(file, "utf-8", "replace")
