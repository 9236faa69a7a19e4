"""LayerMix+: a wider pool of linear members, combined by stacking."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.numerics.mixing import block_update
from layermix.numerics.outliers import tame
from layermix.numerics.solver import ROUGH
from layermix.probes.base import Member, Plan, one_a_layer
from layermix.probes.configured import require_positive
from layermix.probes.ensemble import LayerMix
from layermix.probes.layer_scores import LayerScorer, update_sites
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
        self.size, self.grid = members, sorted(set(grid))

    def candidates(self, available: list[Site]) -> list[Site]:
        return one_a_layer(available)

    def select(self, data: ActivationDataModule, scorer: LayerScorer) -> Plan:
        available, pool = data.activations.sites, []
        layers, numbers = self.candidates(available), data.activations.layers
        blocks = [site for site in layers if site.layer - 1 in numbers]
        families = [(L2LR, available, False), *([(BlockUpdate, blocks, True)] if blocks else [])]
        logits = []
        for kind, sites, updates in families:
            reads = [update_sites(site.layer, available) if updates else [site] for site in sites]
            for C, scores in zip(self.grid, scorer.grid(sites, self.grid, updates), strict=True):
                pool += [(kind, C, read) for read in reads]
                logits.append(scores.logits)
        rows = ~np.isnan(logits[0][0])
        held_out = np.concatenate([part[:, rows] for part in logits])
        weights = stack(held_out, data.labels[rows], self.size)
        plan = []
        for (kind, C, sites), weight in zip(pool, weights.tolist(), strict=True):
            if weight:
                probe = kind(C, pooling=sites[0].pooling)
                probe.tolerance = ROUGH  # as the fits were that earned it its weight
                plan.append(Member(probe, sites, weight))
        return plan

    def combine(self, logits: Tensor) -> Tensor:
        return self.weights @ logits


def stack(logits: np.ndarray, labels: np.ndarray, most: int) -> np.ndarray:
    """(candidate,) weights, at most `most` of them positive, for (candidate, row) `logits`."""
    logits = tame(logits)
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
