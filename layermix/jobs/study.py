"""Running studies into one report."""

import logging

from scipy.special import expit

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import Site, require_sites
from layermix.jobs.run import Run
from layermix.reporting.findings import Findings
from layermix.reporting.tables import worst_errors
from layermix.reporting.verdict import verdict
from layermix.studies import STUDIES, Lab, StudySettings, require

log = logging.getLogger(__name__)


def study(run: Run, settings: StudySettings) -> list[Findings] | None:
    """Run on every rank; the first returns the findings. `all` skips those that do not apply."""
    job, everything = run.job, "all" in settings.names
    require_sites([Site(settings.layer or 0, settings.pooling)], run.preparation.sites)
    titles = [data.title for data in [job.data, *job.others]]
    names = (
        titles
        if len(set(titles)) == len(titles)
        else [f"{t} ({n + 1})" for n, t in enumerate(titles)]
    )
    examples = [part.examples for part in [run.preparation, *run.others]]
    chosen = list(STUDIES if everything else dict.fromkeys(settings.names))
    sections = {}
    skipped = {}
    for name in list(chosen):
        try:
            require(name, examples, settings)
        except NotApplicable as reason:
            if not everything:
                raise InputError(f"The {name} study does not apply. {reason}") from None
            log.info("Skipping %s. %s", name, reason)
            skipped[name] = str(reason)
            chosen.remove(name)

    with run.opened("-".join(settings.names)):
        lab = Lab(
            lambda: run.evaluation,
            run.fitter,
            names,
            examples,
            settings,
            job.llm,
            job.cv,
            job.cache_dir,
        )
        for name in chosen:
            log.info("Studying %s", name)
            with run.timed(name):
                sections[name] = STUDIES[name](lab)
        report = [*sections.values(), *([] if chosen == ["scaling"] else [_errors(lab)])]
        if not run.processes.is_first:
            return None
        run.publish(report)
        run.finish(
            {
                "studies": {name: found.headline for name, found in sections.items()},
                "not_applicable": skipped,
            }
        )
    return report


def _errors(lab: Lab) -> Findings:
    """The probe that the studies take apart, against the text alone."""
    logits = lab.view.held_out(lab.view.l2lr())
    measured = lab.evaluation.measure(
        {"probe": logits} | lab.evaluation.text_controls(lab.examples[0].responses)
    )
    headline = verdict(measured, "probe", f"At {lab.where}, L2-LR")
    return Findings("Errors", headline, [worst_errors(lab.examples[0], expit(logits), "L2-LR")])
