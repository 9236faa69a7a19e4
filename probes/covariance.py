"""CovFisher: what the classes' covariances add to their means (Appendix J)."""

import torch
from torch import Tensor

from layermix.core.sites import Pooling
from layermix.datamodules.batches import States
from layermix.numerics import directions
from layermix.numerics.scaler import Scaler
from layermix.probes.base import Layer
from layermix.probes.configured import require_positive
from layermix.probes.linear import FeatureProbe


class CovFisher(FeatureProbe):
    """Fisher's direction and the axes on which the class covariances differ most, with squares.

    The squares are our addition: a difference in spread is invisible to a linear function.

    Args:
        k: Axes of C₁ − C₀, by absolute eigenvalue.
    """

    axes: Tensor

    def __init__(
        self, k: int = 20, C: float = 1.0, layer: Layer = None, pooling: Pooling = "last"
    ) -> None:
        super().__init__(C, layer, pooling)
        require_positive(k=k)
        self.k = k

    def build(self) -> None:
        self.scaler = Scaler(1, self.width)
        self.register_buffer("axes", torch.zeros(self.width, 1 + min(self.k, self.width)))
        super().build()

    def learn(self, states: States, labels: Tensor) -> None:
        self.scaler.fit(states.chunks())
        x = self.scaler(states.whole())[:, 0]
        values, vectors = directions.contrast(x, labels, self.k)
        self.axes[:, 0] = directions.fisher(x, labels)
        self.axes[:, 1:] = vectors[:, values.abs().argsort(descending=True)[: self.k]]

    def features(self, hidden: Tensor) -> Tensor:
        projections = self.scaler(hidden)[:, 0] @ self.axes
        return torch.cat([projections, projections[:, 1:].square()], dim=1)
