"""Lightning checkpoints of probes: written whole or not at all, and read without unpickling."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.plugins import TorchCheckpointIO

from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.probes.base import Probe, rebuild


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's writer copies from the system's temporary folder, so a kill can tear a file."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        # Through memory, since torch reports a full disk as an error of its own.
        torch.save(checkpoint, buffer := io.BytesIO())
        with atomically(Path(path)) as temporary:
            temporary.write_bytes(buffer.getbuffer())


def save_checkpoint(probe: Probe, path: Path) -> None:
    """What `Trainer.save_checkpoint` keeps of a finished probe."""
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": probe.state_dict(),
        "hyper_parameters": probe.init_args,
    }
    probe.on_save_checkpoint(checkpoint)
    AtomicCheckpoints().save_checkpoint(checkpoint, path)


def is_sound(path: str | Path) -> bool:
    """Whether the file is there and passes the checksums of its archive, which torch ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except FileNotFoundError, zipfile.BadZipFile, EOFError:
        return False


def load_checkpoint(path: str | Path) -> Probe:
    """The probe in a Lightning checkpoint, whatever its class, on the CPU and ready to predict."""
    refusal = InputError(f"{path} is missing or damaged, or is not the checkpoint of a probe.")
    if not is_sound(path):
        raise refusal
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        description = checkpoint["layermix"]
    except (RuntimeError, KeyError, pickle.UnpicklingError) as error:
        raise refusal from error
    probe = rebuild(description, path)
    probe.load_state_dict(checkpoint["state_dict"])
    return probe.eval()
