"""Fill the activation cache and stop. Takes the options of `train`."""

from layermix.commands.job import DEFAULTS, add_probe, job_parser, parse_job
from layermix.core.errors import InputError
from layermix.fitting.devices import launch
from layermix.fitting.preparation import Preparation
from layermix.sources.examples import load_examples


def main(args: list[str]) -> None:
    add_probe(parser := job_parser("extract", __doc__))
    job, _ = parse_job(parser, [DEFAULTS, *args])
    datasets = [load_examples(data) for data in [job.data, *job.others]]
    if any(examples.hidden is not None for examples in datasets):
        raise InputError("The source holds activations already. Train on it directly.")
    processes = launch(job.trainer)
    for examples in datasets:
        Preparation(examples, job.llm, job.cache_dir, processes).data()
