"""Minibatch training: seeded steps, half precision, the best epoch and early stopping."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from layermix.core.devices import fastest_dtype
from layermix.datamodules.batches import Batch
from layermix.probes.base import Probe
from layermix.probes.seeds import seeded


class Learner(Probe):
    """Trains its `learners`: a neural probe itself, or all the members of an ensemble at once."""

    def learners(self) -> Sequence[Any]:
        return [self]

    def share_of(self, learner: Probe, batch: Batch) -> Batch:
        """What a learner reads of a batch."""
        return batch

    def on_fit_start(self) -> None:
        for learner in self.learners():
            learner.prepare()
        self._stop_if_stalled()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        learners, device = self.learners(), self.device
        # float16 would need the loss scaled, which only the Trainer can do.
        half = (
            self.chooses_precision
            and learners[0].half_precision
            and fastest_dtype(device) == "bfloat16"
        )
        own = half and not torch.is_autocast_enabled(device.type)
        step = self.current_epoch, index, self.global_rank
        with (
            seeded(device, self.data.seed, *step),
            torch.autocast(device.type, torch.bfloat16) if own else nullcontext(),
        ):
            loss = torch.stack([one.loss(self.share_of(one, batch)) for one in learners]).sum()
        mean, rows = loss.detach() / len(learners), len(batch["labels"])
        self.log("train_loss", mean, on_step=False, on_epoch=True, batch_size=rows, sync_dist=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        super().validation_step(batch)
        for learner in self.learners():
            if learner is not self:
                Probe.validation_step(learner, self.share_of(learner, batch))

    def on_validation_epoch_end(self) -> None:
        own = self.measure()
        self.log_dict({f"val_{name}": value for name, value in own.items()}, sync_dist=True)
        for learner in self.learners():
            metrics = own if learner is self else learner.measure()
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                learner.keep_if_best(metrics, self.current_epoch)
        if self.trainer.state.fn == "fit":
            self._stop_if_stalled()

    def _stop_if_stalled(self) -> None:
        if learners := self.learners():
            stalled = self.trainer.strategy.broadcast(all(one.stalled for one in learners))
            self.trainer.should_stop |= stalled

    def on_fit_end(self) -> None:
        for learner in self.learners():
            if learner.best:
                learner.load_state_dict(learner.best["state"])
            learner.best = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["best_epochs"] = [getattr(learner, "best", None) for learner in self.learners()]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for learner, best in zip(self.learners(), checkpoint.get("best_epochs", ()), strict=False):
            learner.best = best
