"""The network of `layermix_spans`, on the tokens of several responses laid end to end."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.overlap import FEATURES
from layermix.datamodules.batches import Batch

STEPS = (1, 2, 4)  # each doubles a window, to 2, 4 and 8 tokens
# Thousands of noisy channels would drown the few sure ones, and be learned by heart first.
STATE_GAIN, OVERLAP_GAIN = 3.0, 4.0


class Tagger(nn.Module):
    """`members` networks side by side. A token sees its own sentence and those before it."""

    def __init__(self, features: int, members: int, width: int, dropout: float) -> None:
        super().__init__()
        self.gain, self.dropout = STATE_GAIN / features**0.5, nn.Dropout(dropout)
        self.states = nn.Linear(features, members * width)
        self.overlap = nn.Linear(FEATURES, members * width, bias=False)
        self.mix = _Separate(members, (2 * len(STEPS) + 3) * width, width)
        self.output = _Separate(members, width, 1)
        nn.init.constant_(self.output.bias, -3)  # few tokens are wrong

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """(token, member) logits, from standardised (token, feature) states."""
        x = self.gain * self.states(states) + OVERLAP_GAIN * self.overlap(batch["overlap"])
        x = self.dropout(F.gelu(x))
        mixed = self.mix(x, *surroundings(x, batch["owners"], batch["sentences"]))
        return self.output(self.dropout(F.gelu(mixed))).float()


def surroundings(x: Tensor, owners: Tensor, sentences: Tensor) -> list[Tensor]:
    """Means of (token, channel) `x`: its sentence, all so far, and windows before and after it."""
    counted = F.pad(x, (0, 1), value=1.0)  # the last channel of a sum is its count
    own = sum_by(counted.float(), sentences)
    rows = owners_of(sentences, owners)
    so_far = (rows[:, None] == rows).tril().to(own) @ own
    sums = [part.to(x).index_select(0, sentences) for part in (own, so_far)]
    at = torch.arange(len(x), device=x.device)
    for direction, bounds in ((1, owners), (-1, sentences)):
        window = counted
        for step in STEPS:
            other = at - direction * step
            within = (bounds.roll(direction * step) == bounds) & (other >= 0) & (other < len(x))
            sums.append(window := window + window.roll(direction * step, 0) * within[:, None])
    return [part[:, :-1] / part[:, -1:].detach() for part in sums]


def owners_of(sentences: Tensor, owners: Tensor) -> Tensor:
    """(sentence,) the row of each."""
    return max_by(owners[:, None], sentences)[:, 0]


def sum_by(values: Tensor, groups: Tensor) -> Tensor:
    """(group, channel), from (token, channel) and ascending (token,) group numbers."""
    return values.new_zeros(int(groups[-1]) + 1, values.shape[1]).index_add(0, groups, values)


def mean_by(values: Tensor, groups: Tensor) -> Tensor:
    return sum_by(values, groups) / torch.bincount(groups)[:, None]


def max_by(values: Tensor, groups: Tensor) -> Tensor:
    empty = values.new_zeros(int(groups[-1]) + 1, values.shape[1])
    index = groups[:, None].expand_as(values)
    return empty.scatter_reduce(0, index, values, "amax", include_self=False)


class _Separate(nn.Module):
    """A linear layer for each member."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) / (3 * inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(members * outputs))

    def forward(self, *parts: Tensor) -> Tensor:
        x = torch.cat([part.unflatten(1, (len(self.weight), -1)) for part in parts], dim=2)
        return torch.einsum("tmi,mio->tmo", x, self.weight).flatten(1) + self.bias
