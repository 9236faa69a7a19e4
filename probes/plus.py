"""LayerMix+: a wider pool of linear members, combined by stacking."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.probes.configured import require_positive
from layermix.probes.ensemble import LayerMix, Member
from layermix.probes.layer_scores import Rank, block_update, update_sites
from layermix.probes.linear import L2LR, FeatureProbe

RIDGE = 0.1


class BlockUpdate(FeatureProbe):
    """A member of LayerMix+: L2-LR on what one block adds, all poolings side by side."""

    def features(self, hidden: Tensor) -> Tensor:
        return block_update(hidden)


class LayerMixPlus(LayerMix):
    """A weighted mean of logits, so the whole ensemble is one linear function of the states.

    The candidates are each layer under each pooling, and each block's update, at each C. States of
    neighbouring layers are nearly the same; updates are not, so their errors cancel. The weights
    are a non-negative fit to the candidates' inner out-of-fold logits.

    Args:
        members: The most to keep.
        grid: The values of C to choose among.
    """

    def __init__(self, members: int = 20, grid: Sequence[float] = (0.001, 0.005, 0.025)) -> None:
        super().__init__()
        require_positive(members=members, grid=min(grid, default=0))
        self.size, self.grid = members, grid

    def candidates(self, available: list[Site]) -> list[Site]:
        return [site for site in available if site.pooling == available[0].pooling]

    def choose_members(self, data: ActivationDataModule, rank: Rank) -> list[Member]:
        available, rows = data.activations.sites, data.train_rows
        layers = self.candidates(available)
        pool: list[tuple[type[FeatureProbe], float, list[Site]]] = []
        logits = []
        for C in self.grid:
            for pooling in sorted({site.pooling for site in available}):
                sites = [Site(site.layer, pooling) for site in layers]
                pool += [(L2LR, C, [site]) for site in sites]
                logits.append(rank(sites, C).logits[:, rows])
            if blocks := layers[1:]:
                pool += [(BlockUpdate, C, update_sites(site.layer, available)) for site in blocks]
                logits.append(rank(blocks, C, updates=True).logits[:, rows])
        weights = stack(np.concatenate(logits), data.labels[rows], self.size)
        return [
            Member(kind(C, pooling=sites[0].pooling), sites, weight)
            for (kind, C, sites), weight in zip(pool, weights.tolist(), strict=True)
            if weight
        ]

    def combine(self, logits: Tensor) -> Tensor:
        return self.weights @ logits


def stack(logits: np.ndarray, labels: np.ndarray, most: int) -> np.ndarray:
    """(candidate,) weights, at most `most` of them positive, for (candidate, row) `logits`."""
    spread = logits.std(axis=1, dtype=np.float64).clip(min=1e-9)
    z = (logits - logits.mean(axis=1, keepdims=True)) / spread[:, None]
    # Candidates are highly correlated: without a ridge the weights would follow the noise.
    gram, pull = z @ z.T / len(labels) + RIDGE * np.eye(len(z)), z @ labels / len(labels)

    def solve(among: np.ndarray) -> np.ndarray:
        root, weights = np.linalg.cholesky(gram[np.ix_(among, among)]), np.zeros(len(z))
        weights[among] = nnls(root.T, np.linalg.solve(root, pull[among]))[0]
        return weights

    weights = solve(np.argsort(-solve(np.arange(len(z))), kind="stable")[:most])
    return weights / spread if weights.any() else np.eye(len(z))[pull.argmax()]
