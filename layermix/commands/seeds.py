"""One command under several seeds: a run folder for each, within one that sums them up."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layermix.commands.folder import RESULTS
from layermix.commands.job import Job, as_config
from layermix.commands.outcome import Outcome
from layermix.commands.run import Prepared
from layermix.detection.detector import Detector
from layermix.fitting.fitter import code_of
from layermix.probes import Probe
from layermix.reporting.seeds import across_seeds
from layermix.sources.examples import Examples

Work = Callable[[Job, dict[str, Any]], Outcome | None]
"""One run, given its job and its config."""


def over_seeds(
    seeds: Sequence[int],
    work: Work,
    job: Job,
    config: dict[str, Any],
    datasets: Sequence[Examples],
    methods: Iterable[object],
    command: str,
    name: str,
) -> Outcome | None:
    """With no `seeds`, just the one run. The first seed fills the cache for the others."""
    if not seeds:
        return work(job, config)
    prepared = Prepared.of(job, datasets)
    processes, origin = prepared.processes, prepared.parts[0].origin
    code = [code_of(method) for method in methods if isinstance(method, Probe)]
    with prepared.opened(command, name, config | {"seeds": list(seeds)}, code) as (run, _):
        wandb = replace(job.wandb, group=job.wandb.group_for(run.path))
        results, detectors = {}, {}
        failed: dict[str, str] = {}
        for seed in seeds:
            folder = run.path / f"seed_{seed}"
            if finished := processes.on_first(partial(_results, folder)):
                results[seed] = finished
                continue
            changed: dict[str, Any] = {"seed": seed, "output": str(folder), "wandb": wandb}
            if outcome := work(replace(job, **changed), config | as_config(**changed)):
                results[seed], detectors[seed] = outcome.results, outcome.detector
                failed |= outcome.failed
        if not processes.is_first:
            return None

        findings, figures = across_seeds(results, _what_varies(job, datasets[0]))
        run.publish([findings], origin)
        if not failed:  # else the same command retries what failed
            figures = run.finish(figures, datasets[0], origin)
    saved, detector = run.path / f"seed_{seeds[0]}" / "detector", detectors.get(seeds[0])
    if detector is None and saved.is_dir():  # from an earlier try
        detector = Detector.load(saved, str(processes.device))
    notes = [f"{method}: Failed. {why}" for method, why in failed.items()]
    summary = "\n".join([str(findings), *notes])
    return Outcome(run.path, figures, [findings], summary, detector=detector, failed=failed)


def _results(folder: Path) -> dict[str, Any] | None:
    return json.loads((folder / RESULTS).read_bytes()) if (folder / RESULTS).exists() else None


def _what_varies(job: Job, examples: Examples) -> str:
    if examples.splits is not None:
        return "The test rows are the same for every seed."
    if job.cv.seed is not None:
        return "The folds are the same for every seed."
    return "Each seed draws its own folds."
