"""A probe that learns which of a response's tokens to read."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import Site
from layermix.datamodules.batches import Batch
from layermix.datamodules.module import Supply
from layermix.probes.base import Layer, named_layers, one_a_layer
from layermix.probes.configured import require_positive
from layermix.probes.neural import NeuralProbe

LIMIT = 8.0  # standard deviations, so that no one token decides a step


class AttentionPooling(NeuralProbe):
    """A linear probe on one layer's token states, pooled by learned attention.

    Each head gives a token a weight and a value, both linear in its state. The logit is the sum of
    the heads' weighted means. All weights start equal, which is mean pooling.

    Args:
        heads: How many ways to weigh the tokens.
        layer: A number from 0, `first`, `middle` or `last`. Only its tokens are cached.
    """

    def __init__(
        self,
        heads: int = 4,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        batch_size: int = 64,
        epochs: int = 20,
        layer: Layer = "middle",
        patience: int | None = 5,
    ) -> None:
        super().__init__(
            lr, weight_decay, batch_size, epochs, layer, patience=patience, half_precision=False
        )
        require_positive(heads=heads)
        if layer is None:
            raise InputError("Attention pooling needs a layer: a number, first, middle or last.")
        self.heads = heads

    def candidates(self, available: list[Site]) -> list[Site]:
        return one_a_layer(available)

    def check(self, supply: Supply) -> None:
        if not supply.reader:
            raise NotApplicable("Attention pooling reads each token, so it needs text.")
        if isinstance(self.layer, int) and not 0 <= self.layer < supply.reader.depth:
            raise InputError(f"The model has layers 0 to {supply.reader.depth - 1}.")

    def extra_sites(self, supply: Supply) -> list[Site]:
        self.check(supply)
        sites, layer = self.candidates(supply.sites), self.layer
        number = layer if isinstance(layer, int) else named_layers(sites)[str(layer)].layer
        return [Site(number, "tokens", sites[0].signal)]

    def make_network(self, sites: int, width: int) -> nn.Module:
        network = nn.Linear(width, 2 * self.heads)
        nn.init.zeros_(network.weight[: self.heads])
        return network

    def forward(self, hidden: Tensor, counts: Sequence[int] = ()) -> Tensor:
        """(response,) logits of (token, 1, width), which is one response or is cut by `counts`."""
        tokens = self.network(self.scaler(hidden)[:, 0].clamp(-LIMIT, LIMIT)).float()
        counts = list(counts) or [len(hidden)]
        weights, values = pad_sequence(list(tokens.split(counts)), True).chunk(2, dim=2)
        is_padding = torch.arange(max(counts)) >= torch.tensor(counts)[:, None]
        weights = weights.masked_fill(is_padding.to(hidden.device)[..., None], -torch.inf)
        return (weights.softmax(dim=1) * values).sum(dim=(1, 2))

    def judge(self, batch: Batch) -> tuple[Tensor, ...]:
        counts = batch["owners"].unique_consecutive(return_counts=True)[1].tolist()
        logits = list(self(batch["hidden"], counts))
        # A row that was read in several windows is as sound as the best of them shows.
        for row, others in batch.get("windows", {}).items():
            windows = self(others, [counts[row]] * (len(others) // counts[row]))
            logits[row] = logits[row].minimum(windows.min())
        return (torch.stack(logits),)

    def loss(self, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.judge(batch)[0], batch["labels"].float())
