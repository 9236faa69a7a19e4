"""Many methods on the same folds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, words
from layermix.core.options import coerce
from layermix.detection.target import Target
from layermix.sources.settings import as_settings
lazy from layermix.commands.comparison import choose_methods, run_comparison
lazy from layermix.commands.methods import make_probe, title_of
lazy from layermix.commands.outcome import Outcome
lazy from layermix.commands.seeds import over_seeds
lazy from layermix.probes import Probe


def compare(
    data: Data = "facts",
    *,
    methods: Sequence[str] = ("all",),
    skip: Sequence[str] = (),
    method_args: dict[str, dict[str, Any]] | None = None,
    matched_C: float | None = None,
    reference: str = "layermix",
    probe: Probe | str | Options = "layermix",
    name: str | None = None,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    seeds: Sequence[int] = (),
    **options: Unpack[JobOptions],
) -> Outcome | None:
    """Evaluate many methods on the same folds, and test each against a reference.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        methods: Names, or import paths of probes or scikit-learn classifiers.
        skip: Names to leave out.
        method_args: As in {"clap": {"epochs": 10}}.
        matched_C: Give every method that has a C this one.
        reference: The method that the headline, the tests and the worst errors are about. `probe`
            stands for the one of --probe.
        probe: One of your own, which joins the others.
        name: Its name in tables.
        threshold: What the flags in the slices keep to.
        slices: Also give results by the values of these columns.
        seeds: Run once with each, and table the mean and spread.
    """
    job, settings, target = Job.of(options), as_settings(data), coerce(Target, threshold)
    seeds = job.checked(seeds)
    datasets = job.datasets(settings)

    own = make_probe(probe)
    title = title_of(probe, own, name)
    given: Mapping[str, Any] = {
        "methods": words(methods),
        "skip": words(skip),
        "method_args": method_args or {},
        "matched_C": matched_C,
        "reference": reference,
    }
    chosen, leader = choose_methods(**given, own=own, title=title)
    config = job.config(
        settings, **given, probe=own.spec(), name=title, threshold=target, slices=words(slices)
    )
    work = partial(
        run_comparison, datasets=datasets, methods=chosen, reference=leader, target=target
    )
    return over_seeds(seeds, work, job, config, datasets, chosen.values(), "compare", "compare")
