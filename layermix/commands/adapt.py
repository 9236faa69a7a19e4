"""Refit a detector on labelled rows of a new domain, and report held-out AUROC before and after."""

from dataclasses import replace
from pathlib import Path

from layermix.commands.job import job_parser, parse_job
from layermix.commands.train import show
from layermix.core.errors import InputError
from layermix.core.sites import require_sites
from layermix.detection.calibration import Target
from layermix.detection.detector import Detector
from layermix.jobs.run import Run
from layermix.jobs.train import train
from layermix.llm.settings import ModelSettings


def main(args: list[str]) -> None:
    parser = job_parser("adapt", __doc__)
    parser.add_argument("--detector", type=str, required=True, help="A folder or a hub id.")
    parser.add_class_arguments(Target, "threshold")
    _, first = parse_job(parser, [arg for arg in args if not arg.startswith("--print_config")])
    before = Detector.load(
        first.detector, "cpu", ModelSettings(trust_remote_code=first.llm.trust_remote_code)
    )
    # The detector's model and text format are the defaults of this run.
    if origin := before.probe.origin:
        parser.set_defaults({"llm.name": origin.model})
        own = {
            "dtype": origin.dtype,
            "format": origin.format,
            "template": origin.template,
            "max_length": origin.max_length,
        }
        parser.set_defaults({f"llm.{key}": value for key, value in own.items()})
    job, options = parse_job(parser, args)
    if origin and job.llm.name == origin.model and not job.llm.revision:
        job = replace(job, llm=replace(job.llm, revision=origin.revision))
    if (folder := Path(options.detector).expanduser()).is_dir():
        job.config["detector"] = str(folder.resolve())

    run = Run(job)
    prepared = run.preparation
    if prepared.origin:
        before.require_own(prepared.origin)
    elif prepared.imported.width != before.probe.width:
        raise InputError("These activations come from another model than the detector's.")
    require_sites(before.probe.sites, prepared.sites)
    show(
        run, train(run, before.probe.fresh(), "Adapted", options.threshold or before.target, before)
    )
