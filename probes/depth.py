"""Linear probes on several layers, or on how the states change between them (Appendix J)."""

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import NotApplicable
from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import States
from layermix.numerics import directions
from layermix.numerics.scaler import Scaler
from layermix.probes.base import PAPER_C, evenly_spaced
from layermix.probes.configured import require_positive
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.linear import FeatureProbe
from layermix.probes.subspace import ProjectedProbe


class _AcrossLayers(FeatureProbe):
    cross_layer = True
    fewest_layers = 2

    def __init__(self, C: float = 1.0, pooling: Pooling = "last") -> None:
        super().__init__(C, None, pooling)

    def candidates(self, available: list[Site]) -> list[Site]:
        sites = super().candidates(available)
        if len(sites) < self.fewest_layers:
            raise NotApplicable(
                f"{type(self).__name__} needs at least {self.fewest_layers} layers."
            )
        return sites


class ICR(_AcrossLayers):
    """ICR-Offline: two norm ratios and two cosines for each pair of adjacent layers."""

    def features(self, hidden: Tensor) -> Tensor:
        states = hidden.float()
        sizes, update = states.norm(dim=2), states.diff(dim=1)
        before, after, moved = sizes[:, :-1].clamp_min(1e-12), sizes[:, 1:], update.norm(dim=2)
        along = update.mul_(states[:, :-1]).sum(dim=2) / before  # the update along its input
        ratios = [after / before, moved / before]
        cosines = [(sizes[:, :-1] + along) / after.clamp_min(1e-8), along / moved.clamp_min(1e-8)]
        return torch.cat(ratios + cosines, dim=1)


class Trajectory(_AcrossLayers):
    """Twelve numbers on the shape of the log norm over depth, around a cubic fit."""

    fewest_layers = 3

    def features(self, hidden: Tensor) -> Tensor:
        curve = hidden.float().norm(dim=2).clamp_min(1e-12).log()  # (batch, layer)
        depth = np.linspace(-1, 1, curve.shape[1])
        powers = np.vander(depth, 4)
        # Without its level, a flat curve has residuals of exactly zero and not of rounding noise.
        level = curve.mean(dim=1, keepdim=True)
        cubic = (curve - level) @ curve.new_tensor(np.linalg.pinv(powers)).T
        residual = curve - level - cubic @ curve.new_tensor(powers).T
        bend = curve.diff(n=2, dim=1)
        shape = [
            bend.mean(dim=1),
            bend.abs().amax(dim=1),
            (bend[:, 1:] * bend[:, :-1] < 0).sum(dim=1),  # inflections of the curve itself
            torch.atan2(-cubic[:, 1] * cubic[:, 0].sign(), 3 * cubic[:, 0].abs()),  # of the cubic
            residual.std(dim=1),
            residual.amax(dim=1),
            residual.amin(dim=1),
            (residual[:, 1:] * residual[:, :-1]).mean(dim=1),
        ]
        return torch.cat([cubic[:, :3], cubic[:, 3:] + level, torch.stack(shape, dim=1)], dim=1)


class Concat(_AcrossLayers):
    """L2-LR on an early, a middle and a late layer side by side: 1/4, 1/2 and 3/4 of the depth."""

    def __init__(self, C: float = PAPER_C, pooling: Pooling = "last") -> None:
        super().__init__(C, pooling)

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        sites = self.candidates(data.activations.sites)
        return sorted({sites[len(sites) * quarter // 4] for quarter in (1, 2, 3)})


class RESIDE(_AcrossLayers):
    """L2-LR on what adjacent blocks add to the residual stream, around the best single layer.

    Args:
        blocks: How many differences to use.
    """

    def __init__(self, blocks: int = 5, C: float = PAPER_C, pooling: Pooling = "last") -> None:
        super().__init__(C, pooling)
        require_positive(blocks=blocks)
        self.blocks = blocks

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        sites = self.candidates(data.activations.sites)
        best = sites.index(scorer(sites, PAPER_C).best(1)[0])
        first = max(0, min(best - (self.blocks + 1) // 2, len(sites) - self.blocks - 1))
        return sites[first : first + self.blocks + 1]

    def features(self, hidden: Tensor) -> Tensor:
        return hidden.float().diff(dim=1).flatten(1)


class MSTP(_AcrossLayers):
    """L2-LR on standardised layers averaged at three strides: the whole depth, halves, quarters."""

    def __init__(self, C: float = PAPER_C, pooling: Pooling = "last") -> None:
        super().__init__(C, pooling)

    def build(self) -> None:
        self.scaler = Scaler(len(self.sites), self.width)
        super().build()

    def learn(self, states: States, labels: Tensor) -> None:
        self.scaler.fit(states.chunks())

    def features(self, hidden: Tensor) -> Tensor:
        x = self.scaler(hidden)
        windows = [w for parts in (1, 2, 4) for w in x.tensor_split(parts, dim=1) if w.shape[1]]
        return torch.cat([window.mean(dim=1) for window in windows], dim=1)


class CLDP(ProjectedProbe):
    """Logistic regression on the Fisher projections of several evenly spaced layers.

    Args:
        layers: How many.
    """

    cross_layer = True

    def __init__(self, layers: int = 15, C: float = PAPER_C, pooling: Pooling = "last") -> None:
        super().__init__(C, None, pooling)
        require_positive(layers=layers)
        self.layers = layers

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        return evenly_spaced(self.candidates(data.activations.sites), self.layers)

    def basis(self, x: Tensor, labels: Tensor) -> Tensor:
        fishers = [directions.fisher(layer, labels) for layer in x.split(self.width, dim=1)]
        return torch.block_diag(*fishers).T
