"""Rerun the paper's analyses on your model and data."""

import json
from dataclasses import replace
from itertools import takewhile

from layermix.commands.job import job_parser, parse_job
from layermix.core.errors import InputError
from layermix.jobs.run import Run
from layermix.jobs.study import study
from layermix.reporting.terminal import show_table
from layermix.studies import STUDIES, StudySettings


def main(args: list[str]) -> None:
    choices = f"{', '.join(STUDIES)} or all"
    parser = job_parser("study", f"{__doc__} NAME is {choices}.")
    parser.usage = "%(prog)s NAME... [OPTIONS]"
    parser.add_class_arguments(StudySettings, "study")
    if names := list(takewhile(lambda arg: not arg.startswith("-"), args)):
        args = [f"--study.names={json.dumps(names)}", *args[len(names) :]]
    job, options = parse_job(parser, args)
    settings = options.study
    if not settings.names or not set(settings.names) <= {*STUDIES, "all"}:
        raise InputError(f"Name a study, as in `layermix study geometry`. Choose from {choices}.")
    if settings.models and set(settings.names) == {"scaling"}:  # so that no other model is fetched
        job = replace(job, llm=replace(job.llm, name=settings.models[0], revision=None))

    run = Run(job)
    if sections := study(run, settings):
        for findings in sections:
            print(f"{findings.title}: {findings.headline}")
            for table in findings.tables:
                if table.shown and table.name != "worst_errors":
                    show_table(table.frame)
        print(f"Saved to {run.folder}")
