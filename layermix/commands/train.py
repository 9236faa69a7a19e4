"""The main job."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, words
from layermix.commands.methods import make_probe, title_of
from layermix.core.options import coerce
from layermix.detection.target import Target
from layermix.sources.settings import as_settings
lazy from layermix.commands.detectors import make_detector
lazy from layermix.commands.outcome import Outcome
lazy from layermix.commands.seeds import over_seeds
lazy from layermix.probes import Probe


def train(
    data: Data = "facts",
    *,
    probe: Probe | str | Options = "layermix",
    name: str | None = None,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    seeds: Sequence[int] = (),
    **options: Unpack[JobOptions],
) -> Outcome | None:
    """Cross-validate a probe, then fit it on all rows and save it as a detector.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        probe: A name from configs/probe/, a YAML file or an import path. --probe.ARG sets its
            arguments, and --probe.help NAME lists them.
        name: The probe's name in tables.
        threshold: What the threshold keeps to.
        slices: Also give results by the values of these columns.
        seeds: Run once with each, and table the mean and spread.

    Returns:
        The run, with its `results` and `detector`. Of several processes, only the first gets it.
    """
    job, settings, target = Job.of(options), as_settings(data), coerce(Target, threshold)
    seeds = job.checked(seeds)
    datasets = job.datasets(settings)

    template = make_probe(probe)
    title = title_of(probe, template, name)
    config = job.config(
        settings, probe=template.spec(), name=title, threshold=target, slices=words(slices)
    )
    work = partial(
        make_detector, "train", datasets=datasets, template=template, name=title, target=target
    )
    return over_seeds(seeds, work, job, config, datasets, [template], "train", title)
