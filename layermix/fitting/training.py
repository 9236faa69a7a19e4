"""Fitting probes with Lightning Trainers, one checkpoint each."""

import copy
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from layermix.callbacks import EpochProgress, Predictions, SeedEachEpoch, TrainingCurves
from layermix.core.errors import InputError
from layermix.core.files import Journal, atomically
from layermix.core.processes import QUIET, Processes, alone_on, quietly
from layermix.datamodules import ActivationDataModule
from layermix.fitting.devices import placement
from layermix.probes import LayerMix, Probe, SolvedProbe, load_checkpoint
from layermix.probes.layer_scores import Rank

CHECKPOINTING: dict[str, Any] = {"enable_checkpointing": True}
# The Trainer options that mean something for a probe that is solved in one step.
FOR_SOLVED = (
    "callbacks",
    "deterministic",
    "enable_model_summary",
    "enable_progress_bar",
    "logger",
    "profiler",
)


class Fitter:
    """Trains and runs probes under the user's Trainer options. All ranks make the same calls.

    Args:
        options: Arguments for `Trainer`.
        processes: The processes.
        seed: Seeds the initial weights and dropout.
        work: Keeps what a resumed run can reuse.
        logger: Receives the training curves.
    """

    def __init__(
        self,
        options: dict[str, Any],
        processes: Processes,
        seed: int,
        work: Path,
        logger: WandbLogger | None = None,
    ) -> None:
        self.options, self.processes, self.seed = options, processes, seed
        self.work, self.logger = work, logger

    def fit(
        self,
        template: Probe,
        data: ActivationDataModule,
        rank: Rank | None,
        name: str,
        folder: Path | None = None,
    ) -> Probe:
        """Train a probe like `template` into `folder`. A checkpoint already there is reused."""
        torch.manual_seed(self.seed)
        probe, folder = template.fresh(), folder or self.work / name
        probe.attach(data, rank)
        members = list(probe.members) if isinstance(probe, LayerMix) else [probe]
        paths = [folder / f"{stem}.ckpt" for stem in _stems(members)]
        for member, path in zip(members, paths, strict=True):
            if self.processes.on_first(path.exists):
                continue
            own = data.with_others() if member.learns_from_others else data
            title = name if member is probe else f"{name}/{path.stem}"
            train = partial(self._train, member, own, title, path)
            if isinstance(member, SolvedProbe):
                self.processes.on_first(train)
            else:
                train()
        self.processes.wait()
        if isinstance(probe, LayerMix):
            return probe.load_members(paths, probe.weights.tolist())
        return load_checkpoint(paths[0])

    def recall(self, key: object, compute: Callable[[], Any]) -> Any:
        """The JSON value that an earlier try of this run stored, else `compute` on every rank."""
        journal = Journal(self.work / "journal")
        if (value := self.processes.on_first(partial(journal.get, key))) is None:
            value = compute()
            self.processes.on_first(partial(journal.put, key, value))
        return value

    @quietly()
    def predict(self, probe: Probe, data: ActivationDataModule) -> Predictions:
        """Predict in float32 whatever the training precision, as a saved detector will."""
        predictions = Predictions()
        trainer = Trainer(**QUIET | placement(self.options), callbacks=[predictions])
        trainer.predict(probe, datamodule=data, return_predictions=False)
        return predictions

    @quietly()
    def _train(self, probe: Probe, data: ActivationDataModule, name: str, path: Path) -> None:
        options: dict[str, Any] = {"max_epochs": probe.epochs} | copy.deepcopy(self.options)
        callbacks: list[Callback] = [
            SeedEachEpoch(self.seed),
            EpochProgress(name),
            TrainingCurves(self.logger, name),
        ]
        plugins: list[Any] = [_AtomicCheckpoints()]
        last = self.work / name / "last.ckpt"
        if isinstance(probe, SolvedProbe):
            kept = {key: options[key] for key in FOR_SOLVED if key in options}
            options = {"max_epochs": 1, **kept, **alone_on(self.processes.device)}
            plugins.append(LightningEnvironment())  # a cluster's would expect all its ranks
        else:
            options |= CHECKPOINTING
            callbacks.append(
                ModelCheckpoint(
                    last.parent,
                    last.stem,
                    save_on_train_epoch_end=True,
                    enable_version_counter=False,
                )
            )
        options["callbacks"] = callbacks + _listed(options.get("callbacks"))
        options["plugins"] = plugins + _listed(options.get("plugins"))

        trainer = Trainer(**QUIET | options, default_root_dir=self.work.parent)
        resumed = last if last.exists() else None
        trainer.fit(probe, datamodule=data, ckpt_path=resumed, weights_only=True)
        trainer.save_checkpoint(path, weights_only=True)


def _stems(members: list[Probe]) -> list[str]:
    """Distinct names for the checkpoints."""
    stems = [f"layer_{member.sites[-1].layer}" for member in members]
    if len(members) == 1 and len(members[0].sites) > 1:
        return ["probe"]
    return (
        stems if len(set(stems)) == len(stems) else [f"{s}_member_{n}" for n, s in enumerate(stems)]
    )


@quietly()
def check_options(options: dict[str, Any]) -> None:
    """Raise now what a Trainer would raise, or silently get wrong, after the slow work."""
    if str(options.get("precision") or "32") not in ("32", "32-true", "16-mixed", "bf16-mixed"):
        raise InputError("--trainer.precision must be 32, bf16-mixed or 16-mixed.")
    for key in ("max_epochs", "max_steps", "limit_train_batches"):
        if options.get(key) == 0:
            raise InputError(f"--trainer.{key} 0 would leave the probe untrained. Raise it.")
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, str) and strategy not in ("auto", "ddp") and "_find_" not in strategy:
        raise InputError("--trainer.strategy must be auto, ddp or ddp_find_unused_parameters_true.")
    try:
        Trainer(**QUIET | copy.deepcopy(options) | CHECKPOINTING)
    except (ValueError, TypeError, RuntimeError, ImportError, MisconfigurationException) as error:
        raise InputError(f"The --trainer options cannot be used: {error}") from error


class _AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's writer copies from the system's temporary folder, so a kill can tear a file."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        # Through memory, since torch reports a full disk as an error of its own.
        torch.save(checkpoint, buffer := io.BytesIO())
        with atomically(Path(path)) as temporary:
            temporary.write_bytes(buffer.getbuffer())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
