"""The main job: from a source to a cross-validated detector in a run folder."""

import copy
import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from layermix.dashboard import WandbSettings, log_report, wandb_run
from layermix.datamodules.errors import InputError
from layermix.datamodules.examples import DataSettings, load_examples
from layermix.datamodules.files import atomically
from layermix.datamodules.folds import CrossValidation
from layermix.detector import Detector
from layermix.devices import launch
from layermix.evaluation import Folds, compare, cross_validate
from layermix.llm.settings import LLMSettings
from layermix.preparation import Preparation
from layermix.probes import Probe
from layermix.report import Report
from layermix.run_folder import WORK, claim
from layermix.training import Fitter, check_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run's options. `trainer` holds `Trainer` arguments; `config` is everything, as data."""

    data: DataSettings
    llm: LLMSettings
    cv: CrossValidation
    name: str
    probe: Probe
    wandb: WandbSettings
    trainer: dict[str, Any]
    cache_dir: str | None
    output: Path | None
    seed: int
    config: dict[str, Any]


def extract(job: Job) -> None:
    examples = load_examples(job.data)
    if examples.hidden is not None:
        raise InputError(f"{job.data.source} holds activations already. Train on it directly.")
    Preparation(examples, job.llm, job.cache_dir, launch(job.trainer)).data()


def train(job: Job) -> tuple[Report, Path] | None:
    """Run the job on every rank. The first returns the report and the run folder."""
    timings: dict[str, float] = {}
    with _timed(timings, "preparation"):  # every check comes here, before the slow work
        examples = load_examples(job.data)
        folds = Folds.split(examples, job.cv, job.seed)
        check_options(job.trainer)
        rank_zero_only(job.wandb.check)()
        ranks = launch(job.trainer)
        preparation = Preparation(examples, job.llm, job.cache_dir, ranks)
        job.probe.candidates(preparation.sites)

    with ExitStack() as stack:
        folder, logger = Path(), None
        if ranks.is_first:
            folder, logger = stack.enter_context(_open_run(job, preparation))
        folder = ranks.gather(folder)[0]
        fitter = Fitter(job.trainer, ranks, job.seed, folder / WORK, logger)
        with _timed(timings, "extraction"):
            data = preparation.data(job.cv, job.seed)
        with _timed(timings, "cross_validation"):
            result = cross_validate(job.probe, data, folds, fitter)
        with _timed(timings, "final_fit"):
            probe = fitter.fit(job.probe, data, result.curve, "final", folder / "checkpoints")
        if not ranks.is_first:
            return None
        with _timed(timings, "report"):
            shutil.rmtree(folder / "detector", ignore_errors=True)  # left by this run, if resumed
            Detector(probe, "cpu").save(folder / "detector")
            metrics = compare(result, job.probe.C, examples, data, folds)
            report = Report(job.name, probe, examples, folds.outer, result, metrics)
            report.write(folder)
            if logger:
                log_report(logger, report, folder, job.wandb.log_text)
        report.finish(folder, timings)
    return report, folder


@contextmanager
def _open_run(job: Job, preparation: Preparation) -> Iterator[tuple[Path, WandbLogger | None]]:
    """Claim a folder, and write into it a config that repeats the run from anywhere."""
    config = copy.deepcopy(job.config)
    source = Path(job.data.source).expanduser()
    if source.is_file():
        config["data"]["source"] = str(source.resolve())
    if origin := preparation.origin:
        config["llm"] |= {"name": origin.model, "dtype": origin.dtype}

    settings = json.dumps({**config, "output": None, "wandb": None}, sort_keys=True)
    identity = xxhash.xxh3_128_hexdigest((settings + preparation.digest()).encode())
    requested = job.output or Path("runs", f"{source.stem}-{job.name}".lower())
    with claim(requested, identity) as folder:
        if (folder / "config.yaml").exists():
            log.info("Resuming the unfinished run in %s", folder)
        with atomically(folder / "config.yaml") as partial:
            partial.write_bytes(yaml.safe_dump(config, sort_keys=False, encoding="utf-8"))
        with wandb_run(job.wandb, folder, config) as logger:
            yield folder, logger


@contextmanager
def _timed(timings: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[name] = round(time.perf_counter() - start, 3)
