"""What `train`, `compare` and `study` share: checks first, then a run folder, then the data."""

import copy
import json
import logging
import platform
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash
import yaml
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.core.rows import number
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.devices import launch
from layermix.fitting.evaluation import Evaluation, Folds
from layermix.fitting.preparation import Preparation
from layermix.fitting.training import Fitter, check_options
from layermix.jobs.folder import RESULTS, WORK, claim
from layermix.llm.settings import LLMSettings
from layermix.probes import Probe
from layermix.reporting.dashboard import WandbSettings, log_findings, log_summary, wandb_run
from layermix.reporting.findings import Findings
from layermix.reporting.page import write_report
from layermix.sources.examples import DataSettings, Examples, load_examples

FORMAT_VERSION = 1
LIBRARIES = ("torch", "lightning", "transformers", "scikit-learn", "layermix")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run's options. `trainer` holds `Trainer` arguments; `config` is everything, as data."""

    command: str
    data: DataSettings
    others: list[DataSettings]
    llm: LLMSettings
    cv: CrossValidation
    wandb: WandbSettings
    trainer: dict[str, Any]
    cache_dir: str | None
    output: Path | None
    seed: int
    config: dict[str, Any]


class Run:
    """A job on one rank. Making one raises whatever can be known before the slow work."""

    folder: Path
    fitter: Fitter

    def __init__(self, job: Job) -> None:
        self.job, self.timings = job, dict[str, float]()
        self.logger: WandbLogger | None = None
        with self.timed("preparation"):
            self.examples, *others = (load_examples(data) for data in [job.data, *job.others])
            _require_apart(job, self.examples, others)
            self.folds, *_ = (
                Folds.split(examples.labels, number(examples.groups), job.cv, job.seed)
                for examples in [self.examples, *others]
            )
            check_options(job.trainer)
            rank_zero_only(job.wandb.check)()
            self.processes = launch(job.trainer)
            self.preparation, *self.others = (
                Preparation(examples, job.llm, job.cache_dir, self.processes)
                for examples in [self.examples, *others]
            )

    def check(self, probe: Probe) -> None:
        """Raise if the probe cannot run on this data."""
        probe.candidates(self.preparation.sites)
        probe.check(self.preparation.supply(bool(self.others)))

    @contextmanager
    def opened(self, name: str, identity: str = "") -> Iterator[None]:
        """Hold a run folder, by default named after the data and `name`, and its W&B run."""
        job, config = self.job, self._resolved_config()
        with ExitStack() as stack:

            def open_folder() -> Path:
                settings = json.dumps({**config, "output": None, "wandb": None}, sort_keys=True)
                content = [part.digest() for part in [self.preparation, *self.others]]
                digest = xxhash.xxh3_128_hexdigest(ascii((settings, content, identity)).encode())
                requested = job.output or Path(
                    "runs", f"{job.data.title}-{Path(name).name}".lower()
                )
                folder = stack.enter_context(claim(requested, digest))
                if (folder / "config.yaml").exists():
                    log.info("Resuming the unfinished run in %s", folder)
                with atomically(folder / "config.yaml") as partial:
                    partial.write_bytes(yaml.safe_dump(config, sort_keys=False, encoding="utf-8"))
                self.logger = stack.enter_context(wandb_run(job.wandb, folder, config))
                return folder

            self.folder = self.processes.on_first(open_folder)
            self.fitter = Fitter(
                job.trainer, self.processes, job.seed, self.folder / WORK, self.logger
            )
            yield

    @cached_property
    def evaluation(self) -> Evaluation:
        """The first use extracts whatever is not cached."""
        cv, seed = self.job.cv, self.job.seed
        with self.timed("extraction"):
            data = self.preparation.data(cv, seed, [other.data(cv, seed) for other in self.others])
        return Evaluation(data, self.fitter, self.folds)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - start, 3)

    def publish(self, sections: Sequence[Findings]) -> None:
        """Write the tables, figures and page, and log them. For the first rank only."""
        job, origin = self.job, self.preparation.origin
        about = Path(job.data.source).name + (
            f", read by {Path(origin.model).name}" if origin else ""
        )
        command = shlex.join(
            ["layermix", job.command, "--config", str(self.folder / "config.yaml")]
        )
        with self.timed("report"):
            write_report(sections, self.folder, about, command)
            if self.logger:
                log_findings(self.logger, sections, self.folder, job.wandb.log_text)

    def finish(self, results: dict[str, Any]) -> None:
        """Write `results.json`, which marks the run as finished. For the first rank only."""
        results = results | {"rows": len(self.examples), "groups": len(set(self.examples.groups))}
        if self.logger:
            log_summary(self.logger, results)
        origin, installed = self.preparation.origin, {name: _version(name) for name in LIBRARIES}
        about = {
            "llm": origin and asdict(origin),
            "versions": {"python": platform.python_version(), **installed},
            "timings": self.timings,
        }
        with atomically(self.folder / RESULTS) as partial:
            content = {"format_version": FORMAT_VERSION} | results | about
            partial.write_text(json.dumps(content, indent=2) + "\n")

    def _resolved_config(self) -> dict[str, Any]:
        """A config that repeats the run from any folder."""
        config = copy.deepcopy(self.job.config)
        config["others"] = [o if isinstance(o, dict) else {"source": o} for o in config["others"]]
        for data in [config["data"], *config["others"]]:
            if (path := Path(data.get("source", "")).expanduser()).is_file():
                data["source"] = str(path.resolve())
        if origin := self.preparation.origin:
            config["llm"] |= {"name": origin.model, "dtype": origin.dtype}
        return config


def _require_apart(job: Job, examples: Examples, others: list[Examples]) -> None:
    """Other datasets become training rows, so they must not hold this one's test rows."""
    own = set(examples.identities()) if others else set()
    for settings, other in zip(job.others, others, strict=True):
        if shared := len(own.intersection(other.identities())):
            raise InputError(
                f"--others {settings.source} shares {shared} rows with {job.data.source}, which "
                "would leak into training. Remove them from one of the two."
            )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # a checkout that is not installed
        return None
