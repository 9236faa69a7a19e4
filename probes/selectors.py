"""Choosing an ensemble's layers (stage 2 of Algorithm 1, and the alternatives of Appendix M)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.numerics.directions import mean_shift
from layermix.numerics.scaler import Scaler
from layermix.probes.configured import Configured, require_positive
from layermix.probes.layer_scores import LayerScorer


class Selector(Configured, ABC):
    @abstractmethod
    def select(
        self, data: ActivationDataModule, sites: list[Site], scorer: LayerScorer, C: float
    ) -> dict[Site, float]:
        """Some of `sites` with their weights, from `data.train_rows` or their scores at `C`."""


class TopK(Selector):
    """The `k` sites with the best cross-validated AUROC, or all if there are fewer.

    Args:
        k: How many to keep. The paper keeps 5.
    """

    def __init__(self, k: int = 5) -> None:
        super().__init__()
        require_positive(k=k)
        self.k = k

    def select(
        self, data: ActivationDataModule, sites: list[Site], scorer: LayerScorer, C: float
    ) -> dict[Site, float]:
        return dict.fromkeys(scorer(sites, C).best(self.k), 1.0)


class AllLayers(Selector):
    """Every site."""

    def select(
        self, data: ActivationDataModule, sites: list[Site], scorer: LayerScorer, C: float
    ) -> dict[Site, float]:
        return dict.fromkeys(sites, 1.0)


class CohensD(TopK):
    """The `k` sites with the largest Cohen's d along their mean shift, as in the paper's code.

    Args:
        weighted: Weight each member by its d.
    """

    def __init__(self, k: int = 5, weighted: bool = False) -> None:
        super().__init__(k)
        self.weighted = weighted

    def select(
        self, data: ActivationDataModule, sites: list[Site], scorer: LayerScorer, C: float
    ) -> dict[Site, float]:
        rows = data.tame_rows(sites)
        labels, sizes = data.columns["labels"][rows], {}
        for site in sites:
            x = data.activations.read([site], rows)[:, 0]
            x = Scaler.of(x)(x)
            sizes[site] = max(cohens_d(x @ mean_shift(x, labels), labels), 1e-6)
        chosen = sorted(sorted(sites, key=sizes.__getitem__, reverse=True)[: self.k])
        return {site: sizes[site] if self.weighted else 1.0 for site in chosen}


def cohens_d(values: Tensor, labels: Tensor) -> float:
    """The gap between the classes' means, in pooled standard deviations."""
    factual, hallucinated = values[labels == 0], values[labels == 1]
    deviations = torch.cat([part - part.mean() for part in (factual, hallucinated)])
    spread = (deviations.square().sum() / max(len(values) - 2, 1)).sqrt()
    return float((hallucinated.mean() - factual.mean()) / spread.clamp_min(1e-12))
