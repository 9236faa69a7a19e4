"""Cross-validate a probe, then fit it on all rows and save it as a detector."""

from rich.console import Console

from layermix.commands.job import parse_job
from layermix.job import train


def main(args: list[str]) -> None:
    outcome = train(parse_job("train", __doc__, args))
    if outcome:
        report, folder = outcome
        Console().print(report.terminal_table())
        layers = ", ".join(str(site.layer) for site in report.probe.sites)
        print(f"Layers in the detector: {'all' if report.probe.cross_layer else layers}")
        print(f"Saved to {folder}")
