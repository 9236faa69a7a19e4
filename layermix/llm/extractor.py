"""Running the decoder over packed rows and pooling each block's output."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from layermix.core.sites import Site
from layermix.llm.architecture import find_blocks, find_decoder, rescaled_after
from layermix.llm.attention import Keys, Prefixes, RowAttention
from layermix.llm.packing import (
    Layout,
    Pack,
    batch_packs,
    join_packs,
    lay_out,
    pack_singly,
    pack_trees,
    rows_of,
)
from layermix.llm.signals import TAPS, Reading, tap
from layermix.llm.tokens import Tokens
from layermix.numerics.kernels import PREFERS_ONEDNN, product

# The families in which tests show that a tree mask equals the plain pass. ALiBi and recurrent
# layers ignore it without an error, so nothing is packed on trust.
PACKABLE = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)
MAX_MASKED_TOKENS, MAX_PACK_TOKENS = 4096, 32768
LONG_ROW = 384  # from here on, a call for each row costs less than a mask


def can_attend(config: Any) -> bool:
    """Whether a model's attention can be packed, and its weights read."""
    return config.get_text_config().model_type in PACKABLE and type(config).__module__.startswith(
        "transformers."
    )


class _DeepEnough(Exception):
    """Ends a forward pass after the last block that is read."""


class _FastProducts(TorchFunctionMode):
    """Sends a model's linear layers through `product`, without changing the model."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear or kwargs:
            return function(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        output = product(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], -1)
        return output if bias is None else output.add_(bias)


class Extractor:
    """Runs a loaded causal model's decoder, without its output head."""

    def __init__(
        self, model: Any, *, packing: bool = True, batch_tokens: int | None = None
    ) -> None:
        self.model, self.decoder = model, find_decoder(model)
        # Hooks and rotary caches are the model's, so it runs one forward pass at a time.
        self.lock = threading.RLock()
        self.config = model.config.get_text_config()
        self.blocks = find_blocks(self.decoder, self.config.num_hidden_layers)
        self.device = model.get_input_embeddings().weight.device
        self.dtype = model.dtype
        # A CPU is fastest when a batch stays in its caches, a GPU when it is saturated.
        self.batch_tokens = batch_tokens or (1536 if self.device.type == "cpu" else 16384)
        self.attends = (
            can_attend(model.config)
            and type(model).__module__.startswith("transformers.")
            and self.config._attn_implementation in ("sdpa", "eager")
        )
        self.packing = packing and self.attends
        # LongRoPE rescales a whole batch once one row passes its limit, so those rows go apart.
        self.rescaled_after = rescaled_after(self.config)

    def plan(
        self, tokens: Sequence[Tokens], *families: Sequence[int], by_row: bool | None = None
    ) -> list[list[Pack]]:
        """Arrange rows into batches. Rows of different `families` share no tokens.

        Long rows attend row by row, unless `by_row` says that all do, or none. The plan depends
        on the rows' tokens, not on their order.
        """
        # A mask replaces the sliding window, so it serves only the rows within that.
        window = getattr(self.config, "sliding_window", None) or np.inf
        longest = min(window, self.rescaled_after, np.inf if by_row is False else LONG_ROW)
        positions = getattr(self.config, "max_position_embeddings", np.inf)
        limit = int(min(MAX_MASKED_TOKENS, positions))
        # Attention costs 4·width operations a token pair, and the rest of a block 24·width² a
        # token at about twice the throughput.
        attention_cost = 1 / (3 * self.config.hidden_size)

        def route(row: int) -> tuple[str, bool]:
            length = len(tokens[row].ids)
            how = "mask" if self.packing and length <= longest else "alone"
            if self.attends and (by_row or (by_row is None and self.packing and how == "alone")):
                how = "by row"
            return how, length > self.rescaled_after

        packs: dict[tuple[bool, bool], list[Pack]] = defaultdict(list)
        for family in families:
            for (how, rescaled), same in groupby(sorted(family, key=route), key=route):
                rows, into = list(same), packs[how == "by row", rescaled]
                if how == "alone" or not self.packing:
                    into += pack_singly(tokens, rows)
                elif how == "mask":
                    into += pack_trees(tokens, rows, limit, attention_cost)
                else:  # the small cost keeps rows apart that share only a header
                    into += pack_trees(tokens, rows, MAX_PACK_TOKENS, 2e-5)
        return [
            batch
            for (joined, _), some in sorted(packs.items(), reverse=True)
            for batch in (join_packs if joined else batch_packs)(some, self.batch_tokens)
        ]

    @torch.inference_mode()
    def run(
        self,
        tokens: Sequence[Tokens],
        batch: Sequence[Pack],
        sites: Sequence[Site],
        prefixes: Prefixes | None = None,
    ) -> dict[Site, Tensor]:
        """Each site's (row, width), or (token, width), for the rows of `batch` in `rows_of` order.

        Attention signals and `prefixes` need a batch that attends row by row.
        """
        depth, kept = max(site.layer for site in sites) + 1, dict[int, Keys]()
        if prefixes is not None and batch[0].by_row:
            pack, kept = prefixes.shorten(tokens, batch[0], depth, self.rescaled_after)
            batch = [pack]
        layout, rows = lay_out(tokens, batch, kept), rows_of(batch)
        reading = Reading(sites, [tokens[row] for row in rows], layout, self.device, self.dtype)
        attention = RowAttention(
            layout.branches, [kept.get(row) for row in rows], reading.observers(), prefixes
        )

        def see(layer: int, hidden: Tensor) -> None:
            reading.see(layer, "output", hidden)
            if layer == depth - 1:
                raise _DeepEnough

        with ExitStack() as stack:
            stack.enter_context(self.watching(reading.layers, see))
            for layer, signal in {(s.layer, s.signal) for s in sites if s.signal in TAPS}:
                stack.enter_context(
                    tap(self.blocks[layer], signal, partial(reading.see, layer, signal))
                )
            stack.enter_context(suppress(_DeepEnough))
            self.decode(layout, attention)
        attention.remember()
        return reading.finish(rows)

    def decode(self, layout: Layout, attention: RowAttention | None = None) -> Tensor:
        """(pack × token, width) states after the final norm."""
        inputs = {"input_ids": torch.from_numpy(layout.ids).to(self.device)}
        with self.lock, self.fast_products(), ExitStack() as stack:
            if layout.branches:
                stack.enter_context((attention or RowAttention(layout.branches)).within(self.model))
                inputs["position_ids"] = torch.from_numpy(layout.depths).to(self.device)
            elif layout.is_tree:  # padding on the right needs no mask: nothing looks at it
                inputs |= self._tree_inputs(layout)
            output = self.decoder(**inputs, use_cache=False)
        return output.last_hidden_state.flatten(0, 1).to(self.device)

    def fast_products(self) -> AbstractContextManager[Any]:
        applies = PREFERS_ONEDNN and self.device.type == "cpu" and self.dtype == torch.float32
        return _FastProducts() if applies else nullcontext()

    @contextmanager
    def watching(self, layers: Iterable[int], see: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Show `see` each of these layers' numbers and raw (batch, token, width) outputs.

        No other thread runs the model meanwhile.
        """

        def hook(layer: int, block: nn.Module, inputs: Any, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            if hidden.ndim == 4:  # Gemma 3n runs several streams; one goes on to the output
                hidden = hidden[self.config.altup_active_idx]
            see(layer, hidden.to(self.device))

        with self.lock, ExitStack() as hooks:
            for layer in sorted(layers):
                hooks.enter_context(self.blocks[layer].register_forward_hook(partial(hook, layer)))
            yield

    def _tree_inputs(self, layout: Layout) -> dict[str, Tensor]:
        ends = torch.from_numpy(layout.ends).to(self.device)
        slots = torch.arange(ends.shape[1], device=self.device)
        sees = (slots <= slots[:, None]) & (slots[:, None] < ends[:, None])  # (pack, query, key)
        # Additive, because eager attention misreads a boolean mask without an error.
        mask = torch.zeros_like(sees, dtype=self.dtype)
        mask.masked_fill_(~sees, torch.finfo(self.dtype).min)
        positions = torch.from_numpy(layout.depths).to(self.device)
        return {"attention_mask": mask[:, None], "position_ids": positions}
