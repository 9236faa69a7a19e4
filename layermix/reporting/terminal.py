"""Findings in the terminal."""

from pandas import DataFrame
from rich import box
from rich.console import Console
from rich.table import Table

from layermix.reporting.findings import readable


def show_table(frame: DataFrame) -> None:
    """Never narrower than its content: a number that is cut short is worse than a long line."""
    texts = readable(frame)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for name in texts:
        numeric = texts[name].str.match(r"-?\d|$").all()
        table.add_column(name.strip(), justify="right" if numeric else "left")
    for row in texts.itertuples(index=False):
        table.add_row(*row)
    Console(width=200, markup=False, highlight=False, emoji=False).print(table)
