"""Choosing devices, and starting the other ranks."""

import os
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException

from layermix.core.errors import InputError
from layermix.core.processes import Processes, quietly


def best_device(device: str | torch.device | None = None) -> torch.device:
    """`device`, else the accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError as error:
        raise InputError(f"{device} is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if chosen.type not in ("cpu", accelerator and accelerator.type):
        raise InputError(f"This machine has no {chosen.type} device. Use cpu, or leave it out.")
    return chosen


def placement(trainer: dict[str, Any]) -> dict[str, Any]:
    """Those of the Trainer options that say where it runs."""
    return {key: trainer[key] for key in ("accelerator", "devices", "num_nodes") if key in trainer}


@quietly()
def launch(trainer: dict[str, Any]) -> Processes:
    """Start or join the processes that the Trainer options ask for. Later Trainers reuse them."""
    options: dict[str, Any] = {"devices": 1} | placement(trainer)
    # Left to itself, Fabric takes one device a node for a single process.
    strategy = "ddp" if options.get("num_nodes", 1) > 1 else "auto"
    try:
        fabric = Fabric(strategy=strategy, **options)
        fabric.launch()
    except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
        raise InputError(f"Cannot use the devices that --trainer asks for: {error}") from error
    started = int(os.environ.get("WORLD_SIZE", fabric.world_size))
    if started != fabric.world_size:
        raise InputError(
            f"{started} processes were started, but --trainer.devices and --trainer.num_nodes "
            f"ask for {fabric.world_size}. Make them agree."
        )
    return Processes(fabric.device, fabric.global_rank, fabric.world_size)
