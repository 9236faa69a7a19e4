"""L2-regularised logistic regression, the paper's probe, and the probes built like it."""

from typing import Any

import torch
from torch import Tensor, nn

from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch, States
from layermix.numerics.scaler import Scaler
from layermix.numerics.solver import TOLERANCE, fit_logistic
from layermix.numerics.standardised import Chunks
from layermix.probes.base import PAPER_C, Layer, Probe
from layermix.probes.configured import require_positive
from layermix.probes.features import Features
from layermix.probes.seeds import seeded


class SolvedProbe(Probe):
    """A probe that is fitted in one step, from all its training rows, with no optimizer."""

    def __init__(self, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(layer, pooling)
        self.automatic_optimization = False

    def solve(self, states: States, batch: Batch) -> None:
        """Set the parameters from the training rows' states, and their columns in `batch`."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, hidden: Tensor) -> Tensor:
        # Half precision would save nothing here, and would round scores into ties.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.logits(hidden)

    @torch.no_grad()
    def training_step(self, batch: Batch, index: int) -> Any:
        data, device = self.data, self.device
        states = States(data.holding(self.sites), self.sites, batch["rows"].cpu().numpy(), device)
        with seeded(device, data.seed), torch.autocast(device.type, enabled=False):
            self.solve(states, batch)
        self.trainer.should_stop = True

    def configure_optimizers(self) -> Any:
        return []


class Logistic(nn.Module):
    """Standardisation and a linear layer, from (batch, feature) to (batch,) logits."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.scaler, self.linear = Scaler(features), nn.Linear(features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.scaler(features)).squeeze(1)

    @torch.no_grad()
    def fit(
        self, features: Tensor | Chunks, labels: Tensor, C: float, tolerance: float = TOLERANCE
    ) -> None:
        fit = fit_logistic(features, labels, None, C, tolerance)
        self.scaler.mean.copy_(fit.mean[:, 0])
        self.scaler.scale.copy_(fit.scale[:, 0])
        self.linear.weight.copy_(fit.weight.T)
        self.linear.bias.copy_(fit.bias[0])


class FeatureProbe(SolvedProbe):
    """Logistic regression on a feature map of the states. A subclass needs only `features`.

    Args:
        C: The inverse strength of the L2 penalty. The paper uses 0.001 on whole layers.
    """

    tolerance = TOLERANCE
    """The solver's. The default matches scikit-learn."""

    def __init__(self, C: float = PAPER_C, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(layer, pooling)
        require_positive(C=C)
        self.C = C

    def features(self, hidden: Tensor) -> Tensor:
        """(batch, site, width) to (batch, feature)."""
        return hidden.flatten(1)

    def learn(self, states: States, labels: Tensor) -> None:
        """Fit the buffers that `features` uses, if it has any."""

    def build(self) -> None:
        self.head = Logistic(self.features(torch.ones(1, len(self.sites), self.width)).shape[1])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.features(hidden))

    def solve(self, states: States, batch: Batch) -> None:
        self.learn(states, batch["labels"])
        matrix = Features(states, self.features).matrix()
        self.head.fit(matrix, batch["labels"], self.C, self.tolerance)


class L2LR(FeatureProbe):
    """Standardisation and a linear layer, fitted to scikit-learn's objective (section 4)."""

    def __init__(self, C: float = PAPER_C, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(C, layer, pooling)
        self.ranking_C = C


class Unregularized(FeatureProbe):
    """Logistic regression with a vanishing penalty: with none, separable rows have no optimum."""

    def __init__(self, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(1e4, layer, pooling)
