"""Cross-validate a probe, then fit it on all rows and save it as a detector."""

from layermix.commands.job import DEFAULTS, add_probe, job_parser, parse_job, probe_name
from layermix.jobs.run import Run
from layermix.jobs.train import train
from layermix.reporting.findings import Findings
from layermix.reporting.terminal import show_table


def main(args: list[str]) -> None:
    add_probe(parser := job_parser("train", __doc__))
    job, options = parse_job(parser, [DEFAULTS, *args])
    run = Run(job)
    show(run, train(run, options.probe, probe_name(options), options.threshold))


def show(run: Run, findings: Findings | None) -> None:
    if findings is None:
        return
    show_table(findings["results"])
    layers, reached = findings["layers"], findings["threshold"].iloc[0]
    chosen = layers["layer"][layers["chosen"] == 1]
    print(findings.headline)
    print(
        "Layers in the detector: "
        f"{'all' if len(chosen) == len(layers) else ', '.join(map(str, chosen))}"
    )
    print(
        f"Threshold {reached.threshold:.3f}: flags {reached.recall:.0%} of held-out hallucinations "
        f"and {reached.false_positive_rate:.0%} of factual rows"
    )
    print(f"Saved to {run.folder}")
