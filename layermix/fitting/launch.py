"""Starting the processes of a job, and making Trainers that belong to it."""

import copy
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from layermix.core.errors import InputError
from layermix.core.processes import Processes

# One process's solved fit can take hours. A dead one ends the job without any timeout.
PATIENCE = timedelta(days=7)
PLACEMENT = ("accelerator", "devices", "num_nodes")
# Trainer options for one fit among many.
QUIET: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "num_sanity_val_steps": 0,
}
_TALKERS = (
    "pytorch.utilities.rank_zero",
    "fabric.utilities.rank_zero",
    "fabric.utilities.distributed",
)
_REFUSALS = (ValueError, TypeError, RuntimeError, ImportError, MisconfigurationException)
_lock = threading.RLock()


@contextmanager
def contained() -> Iterator[None]:
    """Silence a Trainer's banners and tips, and undo what it sets for the whole process."""

    def hush(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logs = [logging.getLogger(f"lightning.{name}") for name in _TALKERS]
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        strict = torch.are_deterministic_algorithms_enabled()
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        benchmark = torch.backends.cudnn.benchmark
        for log in logs:
            log.addFilter(hush)
        try:
            yield
        finally:
            for log in logs:
                log.removeFilter(hush)
            if strict != torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(strict, warn_only=lenient)
            torch.backends.cudnn.benchmark = benchmark


def environment(alone: bool) -> list[Any]:
    """Plugins for a Trainer. Left to itself under SLURM, it would save and load `hpc_ckpt` files."""
    if alone:
        return [LightningEnvironment()]
    return [SLURMEnvironment(auto_requeue=False)] if _under_srun() else []


def _under_srun() -> bool:
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


@contained()
def launch(options: dict[str, Any]) -> Processes:
    """Check the Trainer options, and start or join the processes that they ask for."""
    _check(options)
    try:
        trainer = Trainer(
            **QUIET
            | copy.deepcopy(options)
            | {"enable_checkpointing": True, "plugins": environment(True)}
        )
    except _REFUSALS as error:
        raise InputError(f"The --trainer options cannot be used: {error}") from error
    each, nodes = trainer.num_devices, options.get("num_nodes", 1)
    if _under_srun() and (tasks := int(os.environ["SLURM_NTASKS"])) != each * nodes:
        raise InputError(
            f"SLURM started {tasks} tasks, but --trainer.devices and --trainer.num_nodes ask for "
            f"{each * nodes}, one a device. Launch with `srun --nodes={nodes} "
            f"--ntasks-per-node={each} python train.py ...`, or change those options."
        )
    if (
        not _under_srun()
        and (started := int(os.environ.get("WORLD_SIZE", each * nodes))) != each * nodes
    ):
        raise InputError(
            f"{started} processes were started, but --trainer.devices and --trainer.num_nodes "
            f"ask for {each * nodes}. Make them agree."
        )
    if each * nodes == 1:
        return Processes(trainer.strategy.root_device)
    placement = {"devices": 1} | {key: options[key] for key in PLACEMENT if key in options}
    try:
        fabric = Fabric(
            strategy=DDPStrategy(timeout=PATIENCE), plugins=environment(False), **placement
        )
        fabric.launch()
    except _REFUSALS as error:
        raise InputError(f"Cannot use the devices that --trainer asks for: {error}") from error
    return Processes(fabric.device, fabric.global_rank, fabric.world_size)


def _check(options: dict[str, Any]) -> None:
    """Raise now what a Trainer would silently get wrong after the slow work."""
    if str(options.get("precision") or "32") not in ("32", "32-true", "16-mixed", "bf16-mixed"):
        raise InputError("--trainer.precision must be 32, bf16-mixed or 16-mixed.")
    for key in ("max_epochs", "max_steps", "limit_train_batches"):
        if options.get(key) == 0:
            raise InputError(f"--trainer.{key} 0 would leave the probe untrained. Raise it.")
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, str) and strategy not in ("auto", "ddp") and "_find_" not in strategy:
        raise InputError("--trainer.strategy must be auto, ddp or ddp_find_unused_parameters_true.")
