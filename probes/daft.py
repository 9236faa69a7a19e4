"""DAFT: features that tell hallucinations apart, and datasets not (Appendix J)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch
from layermix.datamodules.module import DATASET, Supply
from layermix.probes.base import Layer
from layermix.probes.neural import MLP

MAX_DOMAINS = 64


class DAFT(MLP):
    """An MLP with a domain classifier behind a gradient reversal (Ganin et al. 2016).

    Args:
        domain: The column that says where each row is from. With `--others`, the datasets are the
            domains, and all their rows join each fold's training rows.
        strength: The weight that the reversed gradient reaches as training goes on.
    """

    learns_from_others = True

    def __init__(
        self,
        domain: str = "domain",
        strength: float = 1.0,
        lr: float = 1e-3,
        batch_size: int = 128,
        epochs: int = 20,
        layer: Layer = None,
        pooling: Pooling = "last",
        patience: int | None = 5,
        half_precision: bool = True,
    ) -> None:
        super().__init__(
            lr=lr,
            batch_size=batch_size,
            epochs=epochs,
            layer=layer,
            pooling=pooling,
            patience=patience,
            half_precision=half_precision,
        )
        self.domain, self.strength = domain, strength

    def check(self, supply: Supply) -> None:
        if supply.has_others or DATASET in supply.columns:
            return
        count = len(supply.columns.get(self.domain, torch.zeros(1)).nan_to_num().unique())
        if count < 2:
            raise NotApplicable(
                f"DAFT learns from several datasets. Name more with --others, or give the rows a "
                f"column {self.domain!r}."
            )
        if count > MAX_DOMAINS:
            raise InputError(
                f"Column {self.domain!r} has {count} values; DAFT takes {MAX_DOMAINS}."
            )

    def build(self) -> None:
        super().build()
        self.adversary = nn.Sequential(
            nn.Linear(self.widths[-1], 64), nn.ReLU(), nn.Linear(64, MAX_DOMAINS)
        )

    def prepare(self) -> None:
        super().prepare()
        columns = self.data.columns
        column = columns[DATASET if DATASET in columns else self.domain]
        self._domains = column.nan_to_num().unique(return_inverse=True)[1].to(self.device)

    def loss(self, batch: Batch) -> Tensor:
        features = self.network[:-1](self.scaler(batch["hidden"]))
        logits = self.network[-1](features)[:, 0].float()
        done = self.current_epoch / (self.trainer.max_epochs or self.epochs)
        guesses = self.adversary(reverse_gradient(features, self.strength * math.tanh(5 * done)))
        confusion = F.cross_entropy(guesses.float(), self._domains[batch["rows"]])
        return F.binary_cross_entropy_with_logits(logits, batch["labels"].float()) + confusion


def reverse_gradient(x: Tensor, weight: float) -> Tensor:
    """`x` itself, with its gradient multiplied by −`weight`."""
    return x.detach() - weight * (x - x.detach())
