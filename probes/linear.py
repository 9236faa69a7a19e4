"""L2-regularised logistic regression, the paper's probe."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.datamodules.activations import Pooling
from layermix.datamodules.batches import Batch
from layermix.probes.base import PAPER_C, Probe
from layermix.probes.configured import require_positive
from layermix.probes.scaler import Scaler
from layermix.probes.solver import fit_logistic


class SolvedProbe(Probe):
    """A probe that is fitted in one step, from all its training rows, with no optimizer."""

    def __init__(self, layer: int | None = None, pooling: Pooling = "last") -> None:
        super().__init__(layer, pooling)
        self.automatic_optimization = False

    def solve(self, batch: Batch) -> None:
        """Set the parameters from the training rows."""
        raise NotImplementedError

    def training_step(self, batch: Batch) -> None:
        self.solve(batch)
        with torch.no_grad():
            loss = F.binary_cross_entropy_with_logits(
                self(batch["hidden"]), batch["labels"].float()
            )
        self.log("train_loss", loss, logger=False, batch_size=len(batch["labels"]))
        self.trainer.should_stop = True

    def validation_step(self, batch: Batch) -> None:
        """There is no epoch to choose, so no rows are set aside."""

    def configure_optimizers(self) -> Any:
        return []


class L2LR(SolvedProbe):
    """Standardisation and a linear layer, fitted to scikit-learn's objective (section 4).

    Args:
        C: The inverse strength of the penalty. The paper uses 0.001.
        layer: The decoder block to read, from 0. By default inner cross-validation chooses it.
        pooling: `last` is the last response token, `mean` the mean over the response.
    """

    def __init__(
        self, C: float = PAPER_C, layer: int | None = None, pooling: Pooling = "last"
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(C=C)
        self.C = C

    def build(self) -> None:
        self.scaler = Scaler(len(self.sites), self.width)
        self.linear = nn.Linear(len(self.sites) * self.width, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        # Half precision would save nothing here, and would round scores into ties.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.linear(self.scaler(hidden).flatten(1)).squeeze(1)

    @torch.no_grad()
    def solve(self, batch: Batch) -> None:
        labels = batch["labels"]
        everything = torch.ones(len(labels), 1, dtype=torch.bool)
        fit = fit_logistic(batch["hidden"].flatten(1), labels, everything, self.C)
        self.scaler.mean.copy_(fit.mean.view_as(self.scaler.mean))
        self.scaler.scale.copy_(fit.scale.view_as(self.scaler.scale))
        self.linear.weight.copy_(fit.weight.T)
        self.linear.bias.copy_(fit.bias[0])
