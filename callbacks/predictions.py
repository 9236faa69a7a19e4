"""Collecting a probe's predictions from all ranks."""

from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from layermix.core.processes import Processes
from layermix.datamodules.batches import Batch


class Predictions(Callback):
    """After `Trainer.predict`, every rank has `rows` and `logits`: each row once, in order."""

    rows: np.ndarray
    logits: np.ndarray

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor,
        batch: Batch,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._parts.append((batch["rows"].cpu().numpy(), outputs.cpu().numpy()))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        processes = Processes(pl_module.device, trainer.global_rank, trainer.world_size)
        parts = [part for share in processes.gather(self._parts) for part in share]
        rows, logits = map(np.concatenate, zip(*parts, strict=True))
        order = rows.argsort()
        self.rows, self.logits = rows[order], logits[order]
