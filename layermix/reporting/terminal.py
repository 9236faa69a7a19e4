"""Tables as plain text."""

import io
import re

from pandas import DataFrame
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from layermix.reporting.findings import numeric_columns, readable


def as_text(frame: DataFrame) -> str:
    """Never narrower than its content: a number that is cut short is worse than a long line."""
    texts = readable(frame)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    numeric = numeric_columns(texts)
    for name in texts:
        table.add_column(_inert(name), justify="right" if name in numeric else "left")
    for row in texts.itertuples(index=False):
        table.add_row(*map(_inert, row))
    written = io.StringIO()
    Console(file=written, width=100_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines())


def _inert(text: str) -> Text:
    """A terminal would obey control characters."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text))
