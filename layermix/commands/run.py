"""From a job's datasets to their evaluation: checks first, and the slow work in a run folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning.pytorch.utilities import rank_zero_only

from layermix.commands.folder import RunFolder
from layermix.commands.job import Job
from layermix.commands.methods import trainer_options
from layermix.core.processes import Processes
from layermix.core.rows import number
from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.fitting.evaluation import Folds
from layermix.fitting.fitter import Fitter
from layermix.fitting.launch import launch
from layermix.fitting.preparation import Preparation
from layermix.probes import Probe
from layermix.sources.examples import Examples


def folds_of(examples: Examples, job: Job, fixed: bool = True) -> Folds:
    """A benchmark's own split if it is to be `fixed`, else folds of all but its test rows."""
    splits, rest = examples.splits, (examples.labels, number(examples.groups), job.cv, job.seed)
    if splits is None or "test" not in splits:
        return Folds.split(*rest)
    return Folds.fixed(splits, *rest) if fixed else Folds.split(*rest, among=splits != "test")


class Prepared(NamedTuple):
    """A job's datasets, the main one first, bound to its model on its processes."""

    job: Job
    parts: list[Preparation]
    processes: Processes
    trainer: dict[str, Any]

    @classmethod
    def of(
        cls,
        job: Job,
        datasets: Sequence[Examples],
        poolings: Iterable[Pooling] = (),
        layout: int = 2,
    ) -> Self:
        """Quick, and raises whatever can be known before the slow work.

        `poolings` that are not cached by default join those of the job.
        """
        unusual = [pooling for pooling in poolings if pooling in ("max", "prompt")]
        llm = replace(job.llm, poolings=tuple(dict.fromkeys([*job.llm.poolings, *unusual])))
        trainer = trainer_options(job.trainer)[1]
        rank_zero_only(job.wandb.check)()
        processes = launch(trainer)
        parts = [Preparation(own, llm, job.cache_dir, processes, layout) for own in datasets]
        return cls(job, parts, processes, trainer)

    def check(self, probe: Probe) -> list[Site]:
        """Raise if the probe cannot run on this data. Returns the sites that only it needs."""
        supply = self.parts[0].supply(has_others=len(self.parts) > 1)
        probe.candidates(supply.sites)
        probe.check(supply)
        return probe.extra_sites(supply)

    @contextmanager
    def opened(
        self, command: str, name: str, config: dict[str, Any], identity: object = None
    ) -> Iterator[tuple[RunFolder, Fitter]]:
        """Hold a run folder, by default named after the data and `name`."""
        if origin := self.parts[0].origin:
            config = config | {"llm": config["llm"] | {"name": origin.model, "dtype": origin.dtype}}
        content = self.processes.on_first(lambda: [part.digest() for part in self.parts])
        with RunFolder.opened(
            command, Path(name).name, config, (content, identity), self.processes
        ) as run:
            yield run, Fitter(self.trainer, self.processes, run.work, run.logger)

    def data(self, extra_sites: Sequence[Site] = ()) -> ActivationDataModule:
        """The slow part: extract whatever is not cached."""
        (own, *others), cv, seed = self.parts, self.job.cv, self.job.seed
        return own.data(cv, seed, [other.data(cv, seed) for other in others], extra_sites)
