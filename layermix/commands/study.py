"""Running studies into one report."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, words
from layermix.core.errors import InputError, NotApplicable
from layermix.core.options import coerce
from layermix.core.sites import Site, require_sites
from layermix.sources.settings import as_settings
from layermix.studies import STUDIES, StudySettings, require
lazy from layermix.commands.methods import make_probe
lazy from layermix.commands.outcome import Outcome
lazy from layermix.commands.run import Prepared, folds_of
lazy from layermix.fitting.evaluation import Evaluation
lazy from layermix.probes import Probe
lazy from layermix.reporting.terminal import as_text
lazy from layermix.studies.errors import errors
lazy from layermix.studies.lab import Lab, Setup

log = logging.getLogger(__name__)


def study(
    names: Sequence[str] = (),
    /,
    data: Data = "facts",
    *,
    probe: Probe | str | Options | None = None,
    study: StudySettings | Options | None = None,
    **options: Unpack[JobOptions],
) -> Outcome | None:
    """Rerun the paper's analyses on your model and data.

    Args:
        names: geometry, layers, regularization, sparsity, linearity, label_efficiency, controls,
            transfer, steering or scaling. `all` runs those that apply.
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        probe: One of your own, to join `transfer`, `label_efficiency` and `controls`.
    """
    job, source, settings = Job.of(options), as_settings(data), coerce(StudySettings, study)
    settings = replace(settings, names=tuple(words(names) or settings.names))
    if not settings.names or not set(settings.names) <= {*STUDIES, "all"}:
        raise InputError(
            "Name a study, as in `layermix study geometry`. Choose from "
            f"{', '.join(STUDIES)} or all."
        )
    if settings.models and set(settings.names) == {"scaling"}:  # so that no other model is fetched
        job = replace(job, llm=replace(job.llm, name=settings.models[0], revision=None))
    datasets = job.datasets(source)
    if any(own.splits is not None for own in datasets):
        log.info("Studies run on folds of the training and validation rows, without the test rows.")
        datasets = [
            own if own.splits is None else replace(own.take(own.splits != "test"), splits=None)
            for own in datasets
        ]
    chosen, skipped = [], {}
    for name in STUDIES if "all" in settings.names else dict.fromkeys(settings.names):
        try:
            require(name, datasets, settings, job.llm.signal)
            chosen.append(name)
        except NotApplicable as reason:
            if "all" not in settings.names:
                raise InputError(f"The {name} study does not apply. {reason}") from None
            log.info("Skipping %s. %s", name, reason)
            skipped[name] = str(reason)

    own_probe = None if probe is None else make_probe(probe)
    folds, *_ = (folds_of(own, job) for own in datasets)
    poolings = [settings.pooling, *([own_probe.pooling] if own_probe else [])]
    prepared = Prepared.of(job, datasets, poolings)
    sites = prepared.parts[0].sites
    layer = sites[0].layer if settings.layer is None else settings.layer
    require_sites([Site(layer, settings.pooling, sites[0].signal)], sites)
    extra_sites = prepared.check(own_probe) if own_probe else []
    titles = [own.title for own in [source, *map(as_settings, job.others)]]
    if len(set(titles)) < len(titles):
        titles = [f"{title} ({index})" for index, title in enumerate(titles, 1)]

    config = job.config(source, probe=own_probe and own_probe.spec(), study=settings)
    with prepared.opened("study", "-".join(settings.names), config) as (run, fitter):
        lab = Lab(
            lambda: Evaluation(prepared.data(extra_sites), fitter, folds),
            fitter,
            dict(zip(titles, datasets, strict=True)),
            settings,
            Setup(job.llm, job.cv, job.seed, job.cache_dir),
            own_probe,
        )
        sections = {}
        for name in chosen:
            log.info("Studying %s", name)
            with run.timed(name):
                sections[name] = STUDIES[name](lab)
        report = [*sections.values(), *([] if chosen == ["scaling"] else [errors(lab)])]
        if not prepared.processes.is_first:
            return None
        run.publish(report, origin := prepared.parts[0].origin)
        headlines = {name: found.headline for name, found in sections.items()}
        results = run.finish({"studies": headlines, "not_applicable": skipped}, datasets[0], origin)
    lines = []
    for found in report:
        shown = (table for table in found.tables if table.shown and table.name != "worst_errors")
        lines += [f"{found.title}: {found.headline}", *(as_text(table.frame) for table in shown)]
    return Outcome(run.path, results, report, "\n\n".join(lines))
