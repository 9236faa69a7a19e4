"""What happens at each epoch of a fit: its progress and its curves."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from tqdm.auto import tqdm


class EpochProgress(Callback):
    """One bar for a whole fit, shown only if it takes a while."""

    def __init__(self, name: str) -> None:
        self.name = name

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            desc=f"Training {self.name}",
            total=trainer.max_epochs,
            initial=trainer.current_epoch,
            unit="epoch",
            delay=3,
            mininterval=1,
            disable=not trainer.is_global_zero,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()


class TrainingCurves(Callback):
    """Logs each epoch's metrics under `name`, so that all the fits of a job share one W&B run."""

    def __init__(self, logger: WandbLogger | None, name: str) -> None:
        self.logger, self.name = logger, name

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.logger:
            run, epoch = self.logger.experiment, f"{self.name}/epoch"
            run.define_metric(epoch, hidden=True, summary="none")
            run.define_metric(f"{self.name}/*", step_metric=epoch, summary="none")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Reading the metrics syncs them, so ranks without a logger must do it too.
        metrics: dict[str, Any] = {"epoch": trainer.current_epoch, **trainer.callback_metrics}
        if self.logger:
            self.logger.log_metrics({f"{self.name}/{k}": float(v) for k, v in metrics.items()})
