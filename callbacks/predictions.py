"""Collecting a probe's predictions from all ranks."""

from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from layermix.core.processes import Processes
from layermix.datamodules.batches import Batch
from layermix.numerics.collector import Collector


class Predictions(Callback):
    """After `Trainer.predict`, every rank has `rows` and `logits`: each row once, in order."""

    rows: np.ndarray
    logits: np.ndarray

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._found = Collector("qf")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor,
        batch: Batch,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._found.add(batch["rows"], outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        processes = Processes(pl_module.device, trainer.global_rank, trainer.world_size)
        shares = processes.gather(self._found.columns())
        rows, logits = map(np.concatenate, zip(*shares, strict=True))
        order = rows.argsort()
        self.rows, self.logits = rows[order], logits[order]
