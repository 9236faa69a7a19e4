"""Linear probes that first confine the states to some directions (sections 3 and 5)."""

import torch
from torch import Tensor

from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch, States
from layermix.numerics import directions
from layermix.numerics.algebra import principal_axes
from layermix.numerics.kernels import product
from layermix.numerics.solver import fit_logistic
from layermix.probes.base import PAPER_C, Layer
from layermix.probes.configured import require_positive
from layermix.probes.linear import FeatureProbe


class ProjectedProbe(FeatureProbe):
    """Logistic regression on projections of the standardised states, stored as one vector."""

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        """(feature, direction), from standardised (row, feature) training states."""
        raise NotImplementedError

    def solve(self, states: States, batch: Batch) -> None:
        hidden, labels = states.whole().flatten(1), batch["labels"]
        self.head.scaler.fit(hidden.split(256))
        x = self.head.scaler(hidden)
        basis = self.basis(x, labels)
        fit = fit_logistic(product(x, basis), labels, None, self.C)
        weight = fit.weight / fit.scale
        self.head.linear.weight.copy_((basis @ weight).T)
        self.head.linear.bias.copy_(fit.bias[0] - (fit.mean * weight).sum())


class MeanShift(ProjectedProbe):
    """The projection on the difference of the class means (MeanDiff)."""

    def __init__(self, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(1.0, layer, pooling)

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        return directions.mean_shift(x, labels)[:, None]


class LDA(MeanShift):
    """Fisher's discriminant under Ledoit-Wolf shrinkage."""

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        return directions.fisher(x, labels)[:, None]


class PLS(ProjectedProbe):
    """Partial least squares discriminant analysis.

    Args:
        k: Components. The first is the mean shift; two are the paper's "2D subspace probe".
    """

    def __init__(self, k: int = 5, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__(1.0, layer, pooling)
        require_positive(k=k)
        self.k = k

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        return directions.partial_least_squares(x, labels, self.k)[:, None]


class SVD(ProjectedProbe):
    """Logistic regression on the leading principal components, each scaled to unit variance.

    Args:
        k: Components. With all of them (`null`), this is ZCA whitening up to a rotation, which
            the penalty ignores.
    """

    def __init__(
        self, k: int | None = 100, C: float = 1.0, layer: Layer = None, pooling: Pooling = "last"
    ) -> None:
        super().__init__(C, layer, pooling)
        require_positive(k=1 if k is None else k)
        self.k = k

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        return principal_axes(x, self.k)[1]


class ContrastivePCA(ProjectedProbe):
    """Logistic regression on the directions in which hallucinated rows vary more than factual ones.

    Args:
        k: Components.
        alpha: The weight of the factual covariance. `null` is gcPCA, which needs none.
    """

    def __init__(
        self,
        k: int = 10,
        alpha: float | None = 1.0,
        C: float = 1.0,
        layer: Layer = None,
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(C, layer, pooling)
        require_positive(k=k)
        self.k, self.alpha = k, alpha

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.alpha is None:
            return directions.generalised_contrast(x, labels, self.k)[1]
        return directions.contrast(x, labels, self.k, self.alpha)[1][:, : self.k]


class SparseNeurons(ProjectedProbe):
    """L2-LR on the neurons that an L1-penalised regression ranks first (Appendix H).

    Args:
        neurons: How many to keep.
        l1_C: The inverse strength of the L1 penalty.
    """

    def __init__(
        self,
        neurons: int = 200,
        l1_C: float = 0.01,
        C: float = PAPER_C,
        layer: Layer = None,
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(C, layer, pooling)
        require_positive(neurons=neurons, l1_C=l1_C)
        self.neurons, self.l1_C = neurons, l1_C

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        kept = directions.rank_neurons(x, labels, self.l1_C)[: self.neurons]
        return torch.nn.functional.one_hot(kept, x.shape[1]).T.to(x)
