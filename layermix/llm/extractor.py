"""Running the decoder over packed rows and pooling each block's output."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from layermix.core.sites import Site
from layermix.datamodules.activations import require_finite
from layermix.llm.architecture import find_blocks, find_decoder
from layermix.llm.packing import (
    Layout,
    Pack,
    batch_packs,
    lay_out,
    pack_singly,
    pack_trees,
    rows_of,
)
from layermix.llm.tokens import Tokens
from layermix.numerics.kernels import HAS_ONEDNN, product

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
MAX_PACK_TOKENS = 4096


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
        self.packing = (
            packing
            and self.config.model_type in PACKABLE
            and type(model).__module__.startswith("transformers.")
            and self.config._attn_implementation in ("sdpa", "eager")
        )

    def plan(self, tokens: Sequence[Tokens], *families: Sequence[int]) -> list[list[Pack]]:
        """Arrange rows into batches. Rows of different `families` share no tokens.

        The plan depends on the rows' tokens, not on their order.
        """
        # A tree mask replaces the sliding window, so longer rows take the plain path. LongRoPE
        # rescales a whole batch once one row passes its limit, so those rows go apart.
        window = getattr(self.config, "sliding_window", None) or np.inf
        rope = getattr(self.config, "rope_parameters", None) or {}
        rescaled = np.inf
        if rope.get("rope_type") == "longrope":
            rescaled = rope["original_max_position_embeddings"]
        longest = min(window, rescaled) if self.packing else 0

        limit = int(min(MAX_PACK_TOKENS, getattr(self.config, "max_position_embeddings", np.inf)))
        # Attention costs 4·width operations a token pair, and the rest of a block 24·width² a
        # token at about twice the throughput.
        attention_cost, packs = 1 / (3 * self.config.hidden_size), []
        for rows in families:
            short = [row for row in rows if len(tokens[row].ids) <= longest]
            packs += pack_trees(tokens, short, limit, attention_cost)
            packs += pack_singly(tokens, [row for row in rows if len(tokens[row].ids) > longest])

        def kind(pack: Pack) -> tuple[bool, bool]:
            is_tree = len(pack.rows) > 1
            return is_tree, not is_tree and pack.length > rescaled

        return list(batch_packs(packs, self.batch_tokens, kind))

    @torch.inference_mode()
    def run(self, tokens: Sequence[Tokens], batch: Sequence[Pack], sites: Sequence[Site]) -> Tensor:
        """(row, site, width) on the model's device, for the rows of `batch` in `rows_of` order."""
        layout = lay_out(tokens, batch)
        lengths = np.array([len(response) for response in layout.responses])
        response, first, last = (
            torch.from_numpy(index).to(self.device)
            for index in (
                np.concatenate(layout.responses),
                lengths.cumsum() - lengths,
                np.array([response[-1] for response in layout.responses]),
            )
        )
        pooled: dict[Site, Tensor] = {}
        deepest = max(site.layer for site in sites)

        def pool(layer: int, hidden: Tensor) -> None:
            hidden = hidden.flatten(0, 1)
            if Site(layer, "last") in sites:
                pooled[Site(layer, "last")] = hidden.index_select(0, last)
            if Site(layer, "mean") in sites:
                pooled[Site(layer, "mean")] = F.embedding_bag(response, hidden.float(), first)
            if layer == deepest:
                raise _DeepEnough

        with self.watching({site.layer for site in sites}, pool), suppress(_DeepEnough):
            self.decode(layout)
        hidden = torch.stack([pooled[site].to(self.dtype) for site in sites], dim=1)
        fix = "float16 overflows at 65,504: use --llm.dtype bfloat16 or float32."
        if self.dtype != torch.float16:
            fix = "Check the model's weights."
        require_finite(hidden, sites, rows_of(batch), fix)
        return hidden

    def decode(self, layout: Layout) -> Tensor:
        """(pack × token, width) states after the final norm."""
        # Padding on the right needs no mask: a causal model never looks at it.
        with self.fast_products():
            output = self.decoder(
                input_ids=torch.from_numpy(layout.ids).to(self.device),
                use_cache=False,
                **(self._tree_inputs(layout) if layout.is_tree else {}),
            )
        return output.last_hidden_state.flatten(0, 1).to(self.device)

    def fast_products(self) -> AbstractContextManager[Any]:
        applies = HAS_ONEDNN and self.device.type == "cpu" and self.dtype == torch.float32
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
            for layer in layers:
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
