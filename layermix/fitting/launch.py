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
WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"  # a deterministic Trainer sets it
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
        benchmark, workspace = torch.backends.cudnn.benchmark, os.environ.get(WORKSPACE)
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
            if workspace is None:
                os.environ.pop(WORKSPACE, None)
            else:
                os.environ[WORKSPACE] = workspace


def environment(alone: bool) -> list[Any]:
    """Plugins for a Trainer, which under SLURM would otherwise save an `hpc_ckpt` on a signal."""
    if alone:
        return [LightningEnvironment()]
    return [SLURMEnvironment(auto_requeue=False)] if _under_slurm() else []


def _under_slurm() -> bool:
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


def _tasks() -> int:
    """How many SLURM started. A batch script is one, however many it has reserved."""
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return 1 if is_script else int(os.environ["SLURM_NTASKS"])


@contained()
def launch(options: dict[str, Any]) -> Processes:
    """Check the Trainer options, and start or join the processes that they ask for."""
    _check(options)
    trial: dict[str, Any] = {"enable_checkpointing": True, "plugins": environment(alone=True)}
    try:
        trainer = Trainer(**QUIET | copy.deepcopy(options) | trial)
    except _REFUSALS as error:
        raise InputError(f"The --trainer options cannot be used: {error}") from error
    each, nodes = trainer.num_devices, options.get("num_nodes", 1)
    _require_started(each, nodes)
    if each * nodes == 1:
        return Processes(trainer.strategy.root_device)
    placement = {key: value for key, value in (QUIET | options).items() if key in PLACEMENT}
    strategy = DDPStrategy(timeout=PATIENCE)
    try:
        fabric = Fabric(strategy=strategy, plugins=environment(alone=False), **placement)
        fabric.launch()
    except _REFUSALS as error:
        raise InputError(f"Cannot use the devices that --trainer asks for: {error}") from error
    return Processes(fabric.device, fabric.global_rank, fabric.world_size)


def _require_started(each: int, nodes: int) -> None:
    """Too few processes would leave devices idle, and too many would each run the whole job."""
    wanted = each * nodes
    asked = f"--trainer.devices and --trainer.num_nodes ask for {wanted}"
    if not _under_slurm():
        if (started := int(os.environ.get("WORLD_SIZE", wanted))) != wanted:
            raise InputError(f"{started} processes were started, but {asked}. Make them agree.")
    elif (tasks := _tasks()) != wanted:
        raise InputError(
            f"SLURM started {tasks} task{'s' * (tasks > 1)}, but {asked}, one a device. Launch "
            f"with `srun --nodes={nodes} --ntasks-per-node={each} python train.py ...`, or change "
            "those options."
        )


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
