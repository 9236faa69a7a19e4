"""Probes that learn by minibatch gradients, and the MLP."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.errors import InputError
from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch
from layermix.numerics.scaler import Scaler
from layermix.probes.base import Layer
from layermix.probes.configured import require_fraction, require_positive
from layermix.probes.learning import Learner


class NeuralProbe(Learner):
    """A network on standardised states. A subclass needs only `make_network`.

    A fit ends with the weights of the best epoch on a validation split of the training rows.

    Args:
        lr: AdamW's learning rate.
        weight_decay: AdamW's decay, which spares biases.
        batch_size: Rows per step on each rank.
        epochs: The most to train, unless `--trainer.max_epochs` says otherwise.
        patience: Stop after so many epochs with no better one. `null` never stops early.
        half_precision: Train in bfloat16 where the hardware has it, unless `--trainer.precision`
            says otherwise.
    """

    best_by: ClassVar[str] = "auroc"
    """`auroc`, `auprc` or `loss`, on the validation rows."""

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        batch_size: int = 128,
        epochs: int = 20,
        layer: Layer = None,
        pooling: Pooling = "last",
        patience: int | None = 5,
        half_precision: bool = True,
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(lr=lr, batch_size=batch_size, epochs=epochs)
        if weight_decay < 0:
            raise InputError(f"weight_decay must be at least 0, not {weight_decay}.")
        self.lr, self.weight_decay = lr, weight_decay
        self.batch_size, self.epochs = batch_size, epochs
        self.patience, self.half_precision = patience, half_precision
        self.best: dict[str, Any] | None = None

    def make_network(self, sites: int, width: int) -> nn.Module:
        """A module from standardised (batch, site, width) to one logit a row."""
        raise NotImplementedError

    def build(self) -> None:
        self.scaler, self.best = Scaler(len(self.sites), self.width), None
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

    def prepare(self) -> None:
        """Fit what needs no gradient, before the first step."""
        # Every process reads all the rows: DDP overwrites the others' statistics with the first's.
        rows, _ = self.data.split()
        self.scaler.fit(self.data.holding(self.sites).chunks(self.sites, rows))

    def keep_if_best(self, metrics: dict[str, float], epoch: int) -> None:
        # The loss breaks ties, which are common once the ranking is perfect.
        merits = metrics | {"loss": -metrics["loss"]}
        merit = [merits[self.best_by], merits["loss"]]
        if self.best is None or merit > self.best["merit"]:
            state = {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}
            self.best = {"merit": merit, "state": state, "epoch": epoch}
        self.best["since"] = epoch - self.best["epoch"]

    @property
    def stalled(self) -> bool:
        return bool(self.patience and self.best and self.best["since"] >= self.patience)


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
        patience: int | None = 5,
        half_precision: bool = True,
    ) -> None:
        super().__init__(
            lr, weight_decay, batch_size, epochs, layer, pooling, patience, half_precision
        )
        require_positive(widths=min(widths, default=0))
        require_fraction(dropout=dropout)
        self.widths, self.dropout = widths, dropout

    def make_network(self, sites: int, width: int) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise([sites * width, *self.widths]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(self.dropout)]
        return nn.Sequential(*layers, nn.Linear(self.widths[-1], 1))
