"""Probes that read the states through the model's unembedding matrix (Appendix J)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from layermix.core.errors import NotApplicable
from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import States
from layermix.datamodules.module import Supply
from layermix.numerics.algebra import principal_axes
from layermix.probes.base import Layer, evenly_spaced
from layermix.probes.configured import require_positive
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.linear import FeatureProbe

SHOWN_TOKENS = 64


class _Lens(FeatureProbe):
    """Keeps only the (width, `k`) part of the unembedding that it reads."""

    lens: Tensor

    def __init__(self, k: int, C: float, layer: Layer, pooling: Pooling) -> None:
        super().__init__(C, layer, pooling)
        require_positive(k=k - 1)
        self.k = k

    def check(self, supply: Supply) -> None:
        if supply.reader is None:
            raise NotApplicable(
                f"{type(self).__name__} needs the model's unembedding matrix, which activations "
                "made elsewhere lack. Train from text."
            )
        if supply.sites[0].signal == "heads":
            raise NotApplicable("The unembedding matrix does not apply to the heads' outputs.")

    def build(self) -> None:
        self.register_buffer("lens", torch.zeros(self.width, self.k))
        super().build()

    def choose_lens(self, unembedding: Tensor, states: States) -> Tensor:
        """(width, at most k), from the (vocabulary, width) matrix and the training states."""
        raise NotImplementedError

    def learn(self, states: States, labels: Tensor) -> None:
        assert self.data.reader
        lens = self.choose_lens(self.data.reader.unembedding(), states)
        self.lens[:, : lens.shape[1]] = lens

    def look(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), [self.width]) @ self.lens


class VocabBridge(_Lens):
    """Logistic regression on one layer's logits, in the vocabulary's `k` principal directions.

    Args:
        k: Directions.
    """

    def __init__(
        self, k: int = 256, C: float = 0.01, layer: Layer = None, pooling: Pooling = "last"
    ) -> None:
        super().__init__(k, C, layer, pooling)

    def choose_lens(self, unembedding: Tensor, states: States) -> Tensor:
        return principal_axes(unembedding - unembedding.mean(dim=0), self.k)[1]

    def features(self, hidden: Tensor) -> Tensor:
        return self.look(hidden)[:, 0]


class LogitFlow(_Lens):
    """Logistic regression on how the next-token distribution develops over depth.

    Each layer gives its entropy, its top log-probability, the margin to the second, its divergence
    from the last layer, and the log-probabilities of the 64 likeliest tokens overall.

    Args:
        k: Tokens in the distribution: those with the highest mean logit on the training rows.
        layers: How many evenly spaced layers to read.
    """

    cross_layer = True

    def __init__(
        self, k: int = 1024, layers: int = 8, C: float = 0.01, pooling: Pooling = "last"
    ) -> None:
        super().__init__(k, C, None, pooling)
        require_positive(layers=layers)
        self.layers = layers

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        return evenly_spaced(self.candidates(data.activations.sites), self.layers)

    def choose_lens(self, unembedding: Tensor, states: States) -> Tensor:
        last = states.at(states.sites[-1:]).chunks()
        sums = (F.rms_norm(x[:, 0].float(), [self.width]).sum(dim=0).cpu() for x in last)
        typical = sum(sums, torch.zeros(self.width))
        return unembedding[(unembedding @ typical).argsort(descending=True)[: self.k]].T

    def features(self, hidden: Tensor) -> Tensor:
        log_q = self.look(hidden).log_softmax(dim=2)  # (batch, layer, token)
        q, (first, second) = log_q.exp(), log_q.topk(2, dim=2).values.unbind(dim=2)
        entropy, divergence = -(q * log_q).sum(dim=2), (q * (log_q - log_q[:, -1:])).sum(dim=2)
        shown = log_q[..., :SHOWN_TOKENS].flatten(1)
        return torch.cat([entropy, first, first - second, divergence, shown], dim=1)
