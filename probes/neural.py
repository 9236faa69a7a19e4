"""Probes that learn by minibatch gradients, and the MLP."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from layermix.core.errors import InputError
from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch
from layermix.numerics.metrics import unit_ranks
from layermix.numerics.scaler import Scaler
from layermix.probes.base import Layer, Probe
from layermix.probes.configured import require_fraction, require_positive


class NeuralProbe(Probe):
    """A network on standardised states. A subclass needs only `make_network`.

    A fit ends with the weights of the best epoch on a validation split of the training rows.

    Args:
        lr: AdamW's learning rate.
        weight_decay: AdamW's decay, which spares biases.
        batch_size: Rows per step on each rank.
        epochs: How long to train, unless `--trainer.max_epochs` says otherwise.
    """

    best_by: ClassVar[str] = "val_auroc"
    """`val_auroc`, `val_auprc` or `val_loss`."""

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        batch_size: int = 128,
        epochs: int = 20,
        layer: Layer = None,
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(lr=lr, batch_size=batch_size, epochs=epochs)
        if weight_decay < 0:
            raise InputError(f"weight_decay must be at least 0, not {weight_decay}.")
        self.lr, self.weight_decay = lr, weight_decay
        self.batch_size, self.epochs = batch_size, epochs
        self._best: dict[str, Any] | None = None
        self._validated: list[tuple[Tensor, Tensor]] = []

    def make_network(self, sites: int, width: int) -> nn.Module:
        """A module from standardised (batch, site, width) to one logit a row."""
        raise NotImplementedError

    def build(self) -> None:
        self.scaler = Scaler(len(self.sites), self.width)
        self.network: Any = self.make_network(len(self.sites), self.width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.network(self.scaler(hidden)).view(len(hidden)).float()

    def loss(self, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(batch["hidden"]), batch["labels"].float())

    def configure_optimizers(self) -> Any:
        biases = [p for name, p in self.named_parameters() if name.endswith("bias")]
        weights = [p for name, p in self.named_parameters() if not name.endswith("bias")]
        groups: list[Any] = [{"params": weights}, {"params": biases, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.lr, weight_decay=self.weight_decay, foreach=True)

    def on_fit_start(self) -> None:
        # Every rank reads all the rows: DDP overwrites the others' statistics with the first's.
        rows, _ = self.data.validation_split()
        self.scaler.fit(self.data.activations.chunks(self.sites, rows))

    def training_step(self, batch: Batch) -> Tensor:
        loss, rows = self.loss(batch), len(batch["labels"])
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=rows, sync_dist=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self._validated.append((self(batch["hidden"]), batch["labels"]))

    def on_validation_epoch_end(self) -> None:
        logits, labels = map(torch.cat, zip(*self._validated, strict=True))
        self._validated = []
        if self.trainer.sanity_checking:
            return
        if not logits.isfinite().all():
            raise InputError("Training diverged: scores are not finite. Lower the probe's lr.")
        metrics: dict[str, Any] = {
            "val_loss": F.binary_cross_entropy_with_logits(logits, labels.float()),
            "val_auroc": binary_auroc(unit_ranks(logits), labels),
            "val_auprc": binary_average_precision(unit_ranks(logits), labels),
        }
        self.log_dict(metrics, sync_dist=True)
        # The loss breaks ties, which are common once the ranking is perfect.
        merits = {name: float(value) for name, value in metrics.items()}
        merits["val_loss"] *= -1
        merit = [merits[self.best_by], merits["val_loss"]]
        if self._best is None or merit > self._best["merit"]:
            state = {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}
            self._best = {"merit": merit, "state": state}

    def on_fit_end(self) -> None:
        if self._best:
            self.load_state_dict(self._best["state"])
        self._best = None
        self.eval()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["best_epoch"] = self._best

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._best = checkpoint["best_epoch"]


class MLP(NeuralProbe):
    """A ReLU network on one layer. The defaults are the paper's control (section 6.3).

    Args:
        widths: Units in each hidden layer.
        dropout: Dropout after each hidden layer.
    """

    def __init__(
        self,
        widths: Sequence[int] = (256,),
        dropout: float = 0.3,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        batch_size: int = 128,
        epochs: int = 20,
        layer: Layer = None,
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(lr, weight_decay, batch_size, epochs, layer, pooling)
        require_positive(widths=min(widths, default=0))
        require_fraction(dropout=dropout)
        self.widths, self.dropout = widths, dropout

    def make_network(self, sites: int, width: int) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise([sites * width, *self.widths]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(self.dropout)]
        return nn.Sequential(*layers, nn.Linear(self.widths[-1], 1))
