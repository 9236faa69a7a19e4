"""Contrast-consistent search (Burns et al. 2022)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from layermix.core.errors import NotApplicable
from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch, States
from layermix.datamodules.module import Supply
from layermix.numerics.metrics import auroc
from layermix.probes.base import Layer
from layermix.probes.configured import require_positive
from layermix.probes.linear import Logistic, SolvedProbe


class CCS(SolvedProbe):
    """A direction on which the two rows of a pair get opposite, confident probabilities.

    Labels only form the pairs and settle the sign. Sides are drawn at random, since a fixed order
    would leak the label, and centring each side would then erase the mean shift.

    Args:
        steps: Full-batch AdamW steps.
        restarts: Random starts, trained side by side. The lowest final loss wins.
    """

    def __init__(
        self,
        steps: int = 1000,
        restarts: int = 10,
        layer: Layer = "middle",
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(steps=steps, restarts=restarts)
        self.steps, self.restarts = steps, restarts

    def check(self, supply: Supply) -> None:
        contrast_pairs(supply.columns["labels"], supply.columns["groups"])

    def build(self) -> None:
        self.head = Logistic(self.width)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden[:, 0])

    def solve(self, states: States, batch: Batch) -> None:
        x, labels = states.whole()[:, 0].float(), batch["labels"]
        pairs = contrast_pairs(labels, batch["groups"])
        pairs = pairs.where(torch.rand(pairs.shape[1]) < 0.5, pairs.flip(0))
        self.head.scaler.mean.copy_(x.mean(dim=0))
        x, pairs = self.head.scaler(x), pairs.to(x.device)
        starts = torch.nn.Linear(self.width, self.restarts).to(x.device)

        def losses() -> Tensor:
            # A row can be in many pairs, so it is projected first.
            sides = (x @ starts.weight.T)[pairs]  # (2, pair, restart)
            logits = sides - sides.mean(dim=1, keepdim=True) + starts.bias
            return consistency_loss(*logits.sigmoid())

        optimizer = torch.optim.AdamW(starts.parameters(), lr=1e-3, weight_decay=0.01)
        with torch.enable_grad():
            for _ in range(self.steps):
                optimizer.zero_grad()
                losses().sum().backward()
                optimizer.step()
        best = losses().argmin()
        sign = 1 if auroc(x @ starts.weight[best], labels) >= 0.5 else -1
        self.head.linear.weight.copy_(sign * starts.weight[best])
        self.head.linear.bias.copy_(sign * starts.bias[best])


def consistency_loss(a: Tensor, b: Tensor) -> Tensor:
    """Of probabilities for the two sides, averaged over axis 0."""
    return (F.mse_loss(a, 1 - b, reduction="none") + torch.minimum(a, b).square()).mean(dim=0)


def contrast_pairs(labels: Tensor, groups: Tensor) -> Tensor:
    """(2, pair): each hallucinated row, and the nearest factual row of its group."""
    targets, owners, pairs = labels.cpu().numpy(), groups.cpu().numpy(), []
    order = np.argsort(owners, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        if len(factual := rows[targets[rows] == 0]):
            pairs += [
                (row, factual[np.abs(factual - row).argmin()]) for row in rows[targets[rows] == 1]
            ]
    if len(pairs) < 2:
        raise NotApplicable("CCS needs groups that hold both a factual and a hallucinated row.")
    return torch.from_numpy(np.array(pairs).T)
