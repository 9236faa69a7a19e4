"""What a model's attention says of each token of a response."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from layermix.core.sites import evidence_layers
from layermix.llm.packing import response_start
from layermix.llm.tokens import Tokens


def evidence_width(deepest: int, width: int, heads: int) -> int:
    return len(evidence_layers(deepest)) * width + (deepest + 1) * heads * 5


class Attended:
    """Reduces one row's attention weights to a few numbers for each head and response token."""

    def __init__(self, signals: Collection[str], device: torch.device, row: Tokens) -> None:
        self.row, self.signals = row, signals
        self._parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        ids = torch.from_numpy(row.ids).to(device)
        self._context = ids[slice(*row.context)]
        self._ids = torch.cat([ids, ids.new_full((1,), -1)])

    def see(self, layer: int, first: int, weights: Tensor) -> None:
        """Take (head, query, key) weights of the queries from position `first` on."""
        count, opening = weights.shape[1], response_start(self.row)
        context, own = weights[..., slice(*self.row.context)], weights[..., opening:].sum(dim=2)
        total = context.sum(dim=2)
        if "lookback" in self.signals:
            written = torch.arange(first, first + count, device=own.device) - opening + 1
            looked = total / max(context.shape[2], 1)
            ratio = looked / (looked + own / written.clamp_min(1)).clamp_min(1e-30)
            self._parts["lookback", layer].append(ratio.T)
        if "evidence" in self.signals:
            same = (self._ids[first : first + count + 1, None] == self._context).float()
            peak = context.amax(dim=2) if context.shape[2] else total
            by_query = context.permute(1, 2, 0)
            copies = [(match[:, None] @ by_query)[:, 0] for match in (same[:-1], same[1:])]
            self._parts["evidence", layer].append(torch.stack([total.T, peak.T, own.T, *copies], 2))

    def lookback(self, layer: int) -> Tensor:
        """(token, head) mean attention to the context, as a share of that and the response's."""
        return torch.cat(self._parts["lookback", layer])[self.row.start - len(self.row.ids) :]

    def statistics(self, deepest: int) -> Tensor:
        """(token, layer × head × statistic)"""
        found = torch.stack([torch.cat(self._parts["evidence", k]) for k in range(deepest + 1)], 1)
        found[..., -1] = found[..., -1].roll(1, dims=0)
        return found[self.row.start - len(self.row.ids) :].flatten(1).sqrt()
