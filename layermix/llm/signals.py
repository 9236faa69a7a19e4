"""Turning what one forward pass shows into the sites that were asked for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import FROM_ATTENTION, Site, evidence_layers
from layermix.llm.attention import Observer
from layermix.llm.evidence import Attended, evidence_width
from layermix.llm.packing import Layout
from layermix.llm.tokens import Tokens

_ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
TAPS = {
    "heads": [
        f"{a}.{out}" for a in _ATTENTIONS for out in ("o_proj", "c_proj", "dense", "out_proj")
    ],
    # BLOOM's and MPT's own MLP modules add the residual, so their last layers are read.
    "mlp": [
        "mlp.dense_4h_to_h",
        "ffn.down_proj",
        "mlp",
        "feed_forward",
        "block_sparse_moe",
        "ffn",
        "fc2",
    ],
}
"""The modules of a block whose input is the heads' outputs, and whose output is the MLP's."""


def tap(
    block: nn.Module, signal: str, see: Callable[[Tensor], None]
) -> AbstractContextManager[Any]:
    """Show `see` a signal from inside a block."""
    modules = dict(block.named_modules())
    name = next((name for name in TAPS[signal] if name in modules), None)
    if name is None:
        raise NotApplicable(f"{type(block).__name__} has no {signal} to read. Drop --llm.signal.")
    if signal == "heads":
        return modules[name].register_forward_pre_hook(lambda _, inputs: see(inputs[0]))
    return modules[name].register_forward_hook(
        lambda _, __, out: see(out if isinstance(out, Tensor) else out[0])
    )


def width_of(site: Site, config: Any) -> int:
    """From the text config alone."""
    if site.signal in ("output", "mlp"):
        return config.hidden_size
    heads = config.num_attention_heads
    if site.signal == "evidence":
        return evidence_width(site.layer, config.hidden_size, heads)
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads if site.signal == "lookback" else heads * head


class Reading:
    """Collects `sites` for the `rows` of one layout, pooling each signal as it passes."""

    def __init__(
        self,
        sites: Sequence[Site],
        rows: Sequence[Tokens],
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.sites, self.rows, self.device, self.dtype = sites, rows, device, dtype
        self._wanted: dict[tuple[int, str], set[Site]] = defaultdict(set)
        for site in sites:
            parts = [site]
            if site.signal == "evidence":
                parts = [Site(layer, "tokens") for layer in evidence_layers(site.layer)]
            for part in parts:
                self._wanted[part.layer, part.signal].add(part)
        self.layers = {layer for layer, _ in self._wanted}
        self._found: dict[Site, Tensor] = {}
        self._attended: list[Attended] = []

        lengths = np.array(list(map(len, layout.responses)))
        slots, firsts = np.concatenate(layout.responses), lengths.cumsum() - lengths
        picks = {
            "tokens": slots,
            "last": slots[firsts + lengths - 1],
            "prompt": layout.parents[slots[firsts]],
        }
        self._slots = {name: torch.from_numpy(own).to(device) for name, own in picks.items()}
        self._firsts = torch.from_numpy(firsts).to(device)

    def observers(self) -> list[Observer]:
        """One for each row, if any site needs attention weights."""
        if signals := {site.signal for site in self.sites}.intersection(FROM_ATTENTION):
            self._attended = list(map(partial(Attended, signals, self.device), self.rows))
        return [partial(self._show, attended) for attended in self._attended]

    def _show(self, attended: Attended, layer: int, first: int, weights: Tensor) -> None:
        attended.see(layer, first, weights.to(self.device))  # the layer may lie on another GPU

    def see(self, layer: int, signal: str, values: Tensor) -> None:
        """Take a signal of every token in the layout, as (..., width)."""
        values = values.flatten(0, -2).to(self.device)
        for site in self._wanted.get((layer, signal), ()):
            if site.pooling in ("mean", "max"):
                slots = self._slots["tokens"]
                pooled = F.embedding_bag(slots, values.float(), self._firsts, mode=site.pooling)
            else:
                pooled = values.index_select(0, self._slots[site.pooling])
            self._found[site] = pooled

    def finish(self, numbers: Sequence[int]) -> dict[Site, Tensor]:
        """The sites, checked to be finite. `numbers` name the rows."""
        found = {site: self._gather(site).to(self.dtype) for site in sorted(self.sites)}
        # The extremes carry any inf or NaN.
        extremes = torch.stack([end for values in found.values() for end in values.aminmax()])
        if not extremes.isfinite().all():
            site, values = next((s, v) for s, v in found.items() if not v.isfinite().all())
            bad = (~values.isfinite()).any(dim=1).nonzero()[:, 0]
            if site.pooling == "tokens":
                bad = torch.searchsorted(self._firsts, bad, right=True) - 1
            fix = "float16 overflows at 65,504: use --llm.dtype bfloat16 or float32."
            raise InputError(
                f"Row {min(numbers[row] for row in bad)} (counted from 0) is not finite at layer "
                f"{site.layer}. "
                + (fix if self.dtype == torch.float16 else "Check the model's weights.")
            )
        return found

    def _gather(self, site: Site) -> Tensor:
        if site.signal == "lookback":
            return torch.stack([row.lookback(site.layer).mean(dim=0) for row in self._attended])
        if site.signal == "evidence":
            states = [self._found[Site(layer, "tokens")] for layer in evidence_layers(site.layer)]
            statistics = torch.cat([row.statistics(site.layer) for row in self._attended])
            return torch.cat([*states, statistics.to(self.dtype)], dim=1)
        return self._found[site]
