"""Running `Trainer.fit`, the one way in which a probe is fitted, under a job's options."""

import copy
import inspect
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from layermix.callbacks import EpochProgress, TrainingCurves
from layermix.core.files import Journal, digest
from layermix.core.processes import Processes
from layermix.datamodules import ActivationDataModule
from layermix.fitting.launch import QUIET, contained, environment
from layermix.numerics.collector import Collector
from layermix.probes import LayerMix, Probe
from layermix.probes.base import Plan
from layermix.probes.checkpoints import (
    AtomicCheckpoints,
    is_sound,
    load_checkpoint,
    save_checkpoint,
)
from layermix.probes.layer_scores import LayerScorer

# The Trainer options that mean something for a probe that is solved in one step.
FOR_SOLVED = (
    "callbacks",
    "deterministic",
    "enable_model_summary",
    "enable_progress_bar",
    "logger",
    "profiler",
)
WORTH_KEEPING = 0.5  # seconds


class Predicted(NamedTuple):
    """Logits of the data's `predict_rows` in order, and of their tokens if the probe has any."""

    logits: np.ndarray
    token_logits: np.ndarray | None


@dataclass(frozen=True)
class Fitter:
    """Trains and runs probes. All processes make the same calls.

    Args:
        options: Arguments for `Trainer`.
        processes: Those of the job.
        work: Keeps what a resumed run can reuse. It must belong to one dataset.
        logger: Receives the training curves.
    """

    options: dict[str, Any] = field(default_factory=dict)
    processes: Processes = field(default_factory=Processes)
    work: Path | None = None
    logger: WandbLogger | None = None

    def fit(
        self,
        template: Probe,
        data: ActivationDataModule,
        scorer: LayerScorer | None = None,
        name: str = "probe",
    ) -> Probe:
        """A new probe like `template`, fitted to the training rows. `scorer` ranks its layers."""
        probe, processes = template.fresh(), self.processes
        scorer = scorer or LayerScorer(data, processes=processes)
        probe.next_plan = plan = probe.select(data, scorer)
        folder = self._folder(probe, plan, data, name)
        if folder and processes.on_first(partial(is_sound, folder / "done.ckpt")):
            return load_checkpoint(folder / "done.ckpt")
        if probe.batch_size or processes.count == 1:
            return self._train(probe, data, name, folder)
        state = processes.on_first(lambda: self._train(probe, data, name, folder).state_dict())
        probe.follow(plan, data)
        probe.load_state_dict(state)
        return probe.eval()

    def predict(self, probe: Any, data: ActivationDataModule) -> Predicted:
        """As `Trainer.predict` and a saved detector would: in float32, however it was trained."""
        processes, device = self.processes, self.processes.device
        rows = np.array_split(data.predict_rows, processes.count)[processes.rank]

        @torch.inference_mode()
        def own_share() -> list[np.ndarray]:
            found = Collector("ff")
            probe.to(device)
            for batch in data.batches(probe.sites, rows, device):
                found.add(*probe.judge(move_data_to_device(batch, device)))
            return found.columns()

        logits, tokens = map(np.concatenate, zip(*processes.each(own_share), strict=True))
        if not np.isfinite(logits).all():
            raise FloatingPointError("The probe returned scores that are not finite.")
        return Predicted(logits, tokens if len(tokens) else None)

    def recall(self, key: object, compute: Callable[[], Any]) -> Any:
        """The JSON value that an earlier try of this run kept, else `compute` on every process."""
        if self.work is None:
            return compute()
        journal = Journal(self.work / "journal")
        if (value := self.processes.on_first(partial(journal.get, key))) is None:
            value = compute()
            self.processes.on_first(partial(journal.put, key, value))
        return value

    def _folder(
        self, probe: Probe, plan: Plan, data: ActivationDataModule, name: str
    ) -> Path | None:
        """For this fit's checkpoints. It changes with anything that would change the fit."""
        if not (self.work and probe.storable):
            return None
        members = [(member.probe.spec(), member.sites, member.weight) for member in plan]
        key = digest((name, members, data.seed, digest(data.train_rows.tobytes()), code_of(probe)))
        return self.work / self.processes.on_first(lambda: key)

    @contained()
    def _train(
        self, probe: Probe, data: ActivationDataModule, name: str, folder: Path | None
    ) -> Probe:
        probe.chooses_precision = self.options.get("precision") is None
        trainer, start, resumed = self._trainer(probe, name, folder), time.monotonic(), None
        if folder and probe.batch_size:
            last = folder / "last.ckpt"
            resumed = last if self.processes.on_first(partial(is_sound, last)) else None
        with suppress(SIGTERMException):
            trainer.fit(probe, datamodule=copy.copy(data), ckpt_path=resumed, weights_only=True)
        if trainer.received_sigterm:  # Lightning would exit with status 0, or carry on
            raise SystemExit(128 + signal.SIGTERM)
        slow = probe.batch_size or time.monotonic() - start > WORTH_KEEPING
        if folder and slow and self.processes.is_first:
            save_checkpoint(probe, folder / "done.ckpt")
        probe.trainer = None
        return probe

    def _trainer(self, probe: Probe, name: str, folder: Path | None) -> Trainer:
        """For one fit. A minibatch probe's keeps its last epoch in `folder`."""
        options, device = copy.deepcopy(self.options), self.processes.device
        callbacks: list[Callback] = [EpochProgress(name), TrainingCurves(self.logger, name)]
        if probe.batch_size is None:
            options = {key: options[key] for key in FOR_SOLVED if key in options}
        elif folder:
            callbacks.append(
                ModelCheckpoint(
                    folder, "last", save_on_train_epoch_end=True, enable_version_counter=False
                )
            )
        if alone := probe.batch_size is None or self.processes.count == 1:
            options["accelerator"] = device.type
            options["devices"] = [device.index or 0] if device.type == "cuda" else 1
        callbacks += _listed(options.get("callbacks"))
        options |= {
            "callbacks": callbacks,
            "plugins": [AtomicCheckpoints(), *environment(alone), *_listed(options.get("plugins"))],
            "enable_checkpointing": any(isinstance(one, ModelCheckpoint) for one in callbacks),
        }
        # Never the current folder: under SLURM, Lightning loads any `hpc_ckpt` in this one.
        root = self.work.parent if self.work else Path(tempfile.gettempdir(), uuid.uuid4().hex)
        return Trainer(**QUIET | options, default_root_dir=root)


def code_of(probe: Probe) -> list[str]:
    """Changes with the source of a user's own probe, so that no fit outlives an edit."""
    parts = [probe, *([probe.template] if isinstance(probe, LayerMix) else [])]
    names = {kind.__module__ for part in parts for kind in type(part).__mro__}
    ours = ("layermix", "lightning", "torch", "builtins", "abc")
    try:
        return [
            inspect.getsource(sys.modules[n]) for n in sorted(names) if n.split(".")[0] not in ours
        ]
    except OSError, TypeError:  # a class typed at the prompt
        return [uuid.uuid4().hex]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
