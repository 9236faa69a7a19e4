"""Fitting probes with Lightning Trainers, one checkpoint each."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from layermix.callbacks import Predictions
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.errors import InputError
from layermix.datamodules.files import atomically
from layermix.datamodules.ranks import Ranks
from layermix.probes import LayerMix, Probe, load_checkpoint
from layermix.probes.selection import LayerScores

QUIET = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "num_sanity_val_steps": 0,
}
PLACEMENT = ("accelerator", "devices", "num_nodes")


class Fitter:
    """Trains and runs probes under the user's Trainer options.

    Args:
        options: Arguments for `Trainer`.
        ranks: The processes, which all make the same calls.
        seed: Seeds each probe's initial weights.
    """

    def __init__(self, options: dict[str, Any], ranks: Ranks, seed: int) -> None:
        self.options, self.ranks, self.seed = options, ranks, seed

    def fit(
        self, template: Probe, data: ActivationDataModule, scores: LayerScores, folder: Path
    ) -> Probe:
        """Train a probe like `template`. What `folder` already holds is loaded, not trained."""
        torch.manual_seed(self.seed)
        probe = template.fresh()
        probe.attach(data, scores)
        if isinstance(probe, LayerMix):
            paths = [self._checkpoint(member, data, folder) for member in probe.members]
            return LayerMix.from_checkpoints(paths)
        return load_checkpoint(self._checkpoint(probe, data, folder))

    def predict(self, probe: Probe, data: ActivationDataModule) -> Predictions:
        """Predict in float32 whatever the training precision, as a saved detector will."""
        predictions = Predictions()
        placement = {key: self.options[key] for key in PLACEMENT if key in self.options}
        trainer = Trainer(**QUIET | placement, callbacks=[predictions])
        trainer.predict(probe, datamodule=data, return_predictions=False)
        return predictions

    def _checkpoint(self, probe: Probe, data: ActivationDataModule, folder: Path) -> Path:
        path = folder / (
            "probe.ckpt" if probe.cross_layer else f"layer_{probe.sites[0].layer}.ckpt"
        )
        if self.ranks.is_first and not path.exists():
            trainer = Trainer(**QUIET | copy.deepcopy(self.options), max_epochs=probe.epochs)
            trainer.fit(probe, datamodule=data)
            with atomically(path) as partial:
                trainer.save_checkpoint(partial, weights_only=True)
        self.ranks.wait()
        return path
