"""Attention for a pack of long rows, one row at a time, through transformers' `AttentionInterface`.

A row's keys are those of the prefix that it shares, and then its own. So a context is computed
once, by the fused causal kernel, and the keys may as well come from an earlier pass.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from layermix.llm.packing import Branch, Pack, reshare, response_start
from layermix.llm.tokens import Tokens, shared_length

NAME = "layermix_by_row"
CHUNK_WEIGHTS = 2**24

Keys = list[tuple[Tensor, Tensor]]
"""For each layer, (head, token, width) keys and values."""
Observer = Callable[[int, int, Tensor], None]
"""Is shown a layer, a position, and (head, query, key) weights of the queries from there on."""

_current: ContextVar[RowAttention] = ContextVar(NAME)


class Prefixes:
    """The keys and values of recent rows, least recently used first, within `budget` bytes."""

    def __init__(self, budget: float) -> None:
        self.budget, self.size = budget, 0
        self._kept: OrderedDict[bytes, tuple[np.ndarray, Keys, int]] = OrderedDict()
        self._lock = threading.Lock()

    def shorten(
        self, tokens: Sequence[Tokens], pack: Pack, depth: int, rescaled_after: float
    ) -> tuple[Pack, dict[int, Keys]]:
        """The pack without the tokens that are kept here, and the kept keys that its rows use."""
        shared, found = [], {}
        with self._lock:
            for row, overlap in zip(pack.rows, pack.shared, strict=True):
                ids, start = tokens[row][:2]
                most = max(start - 1, 0)  # what is read must be computed
                matches = [
                    (min(shared_length(ids, theirs), most), name)
                    for name, (theirs, keys, _) in self._kept.items()
                    if len(keys) >= depth
                    and (len(theirs) > rescaled_after) == (len(ids) > rescaled_after)
                ]
                length, name = max(matches, default=(0, b""))
                if length > overlap:
                    self._kept.move_to_end(name)
                    found[row] = self._kept[name][1]
                shared.append(min(max(length, overlap), most))
        return reshare(tokens, pack, shared), found

    def keep(self, row: Tokens, keys: Keys) -> None:
        """Store a row, in place of any other with the same text before its response."""
        name = row.ids[: response_start(row)].tobytes()
        size = sum(part.nbytes for pair in keys for part in pair)
        if size > self.budget:  # it would push all others out, and then go itself
            return
        with self._lock:
            self.size += size - (self._kept.pop(name)[2] if name in self._kept else 0)
            self._kept[name] = row.ids, keys, size
            while self.size > self.budget:
                self.size -= self._kept.popitem(last=False)[1][2]


class _Rule(NamedTuple):
    """What a layer does besides plain attention."""

    scaling: float | None
    window: int | None
    softcap: float | None


class RowAttention:
    """One forward pass.

    Args:
        branches: The rows of the pack.
        kept: For each, keys that begin with its shared tokens, if those are not the last row's.
        observers: For each, who is shown the weights from the token before `start` onward.
        prefixes: Where `remember` stores the rows' keys.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        kept: Sequence[Keys | None] = (),
        observers: Sequence[Observer] = (),
        prefixes: Prefixes | None = None,
    ) -> None:
        self.branches, self.kept, self.observers = branches, kept, observers
        self.prefixes = prefixes
        # Of the rows that share all before their response, one is enough to remember.
        leads = {b.row.ids[: response_start(b.row)].tobytes(): n for n, b in enumerate(branches)}
        self._keys: dict[int, Keys] = {n: [] for n in leads.values() if prefixes is not None}

    @contextmanager
    def within(self, model: Any) -> Iterator[None]:
        """Be `model`'s attention. The caller holds the model's lock."""
        transformers.AttentionInterface.register(NAME, _attend)
        usual, token = model.config.get_text_config()._attn_implementation, _current.set(self)
        model.set_attn_implementation(NAME)
        try:
            yield
        finally:
            model.set_attn_implementation(usual)
            _current.reset(token)

    def remember(self) -> None:
        if self.prefixes is not None:
            for index, keys in self._keys.items():
                self.prefixes.keep(self.branches[index].row, keys)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: _Rule
    ) -> Tensor:
        """(token, head, width), from the pack's (head, token, width) queries, keys and values."""
        output = query.new_empty(query.shape[1], len(query), value.shape[2])
        keys, values = key, value
        for index, (row, shared, new, path) in enumerate(self.branches):
            if self.kept and (kept := self.kept[index]):
                keys, values = kept[layer]
            keys = torch.cat([keys[:, :shared], key[:, new]], dim=1)
            values = torch.cat([values[:, :shared], value[:, new]], dim=1)
            if index in self._keys:
                self._keys[index].append((keys, values))

            # Weights are spelled out from `plain` on; all before is left to the fused kernel.
            seen = max(row.start - 1, 0) if self.observers else len(path)
            plain, slot = min(seen, shared) if rule.softcap else seen, new.start - shared
            if plain > shared:
                queries = query[:, new.start : slot + plain]
                fused = _fused(queries, keys[:, :plain], values[:, :plain], rule)
                output[new.start : slot + plain] = fused.transpose(0, 1)
            step = max(1, CHUNK_WEIGHTS // (len(query) * len(path)))
            for first in range(plain, len(path), step):
                end = min(first + step, len(path))
                # A slice where it can be, since a list of places makes a GPU wait.
                places = slice(slot + first, slot + end) if first >= shared else path[first:end]
                weights = _weights(query[:, places], keys[:, :end], rule)
                if end > seen:
                    self.observers[index](
                        layer, max(first, seen), weights[:, max(seen - first, 0) :]
                    )
                if end > (own := max(first, shared)):
                    mixed = _grouped(weights[:, own - first :].to(values.dtype), values[:, :end])
                    output[slot + own : slot + end] = mixed.transpose(0, 1)
        return output


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    rule = _Rule(*(options.get(name) for name in ("scaling", "sliding_window", "softcap")))
    return _current.get()(module.layer_idx, query[0], key[0], value[0], rule)[None], None


def _fused(queries: Tensor, keys: Tensor, values: Tensor, rule: _Rule) -> Tensor:
    """The queries are those of the last keys."""
    count, total, mask = queries.shape[1], keys.shape[1], None
    if 2 * count < total or (rule.window or total) < total:
        mask = ~_unseen(count, total, rule.window, queries.device)
    elif count < total:  # a few idle queries cost less than a mask
        queries = F.pad(queries, (0, 0, total - count, 0))
    if not queries.is_cpu:  # with a mask or in float32, no fused CUDA kernel takes grouped heads
        keys, values = (x.repeat_interleave(len(queries) // len(x), dim=0) for x in (keys, values))
    output = F.scaled_dot_product_attention(
        queries[None],
        keys[None],
        values[None],
        attn_mask=mask,
        is_causal=mask is None,
        scale=rule.scaling,
        enable_gqa=len(keys) < len(queries),
    )
    return output[0, :, -count:]


def _weights(queries: Tensor, keys: Tensor, rule: _Rule) -> Tensor:
    """(head, query, key) in float32, for the queries of the last keys."""
    count, total = queries.shape[1], keys.shape[1]
    scores = _grouped(queries * (rule.scaling or queries.shape[2] ** -0.5), keys.mT).float()
    if rule.softcap:
        scores = scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
    masked = total if (rule.window or total) < total else count
    unseen = _unseen(count, masked, rule.window, queries.device)
    scores[..., -masked:].masked_fill_(unseen, -torch.inf)
    return scores.softmax(dim=2)


def _grouped(heads: Tensor, shared: Tensor) -> Tensor:
    """`heads @ shared`, where several heads share one matrix."""
    return (heads.reshape(len(shared), -1, heads.shape[2]) @ shared).view(*heads.shape[:2], -1)


def _unseen(count: int, total: int, window: int | None, device: torch.device) -> Tensor:
    """(query, key) True where a key lies ahead, or behind the window."""
    positions = torch.arange(total, device=device)
    behind = positions[-count:, None] - positions
    return (behind < 0) | (behind >= (window or total))
