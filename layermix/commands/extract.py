"""Fill the activation cache and stop. Takes the options of `train`."""

from layermix.commands.job import parse_job
from layermix.job import extract


def main(args: list[str]) -> None:
    extract(parse_job("extract", __doc__, args))
