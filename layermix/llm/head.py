"""The model's output head, applied to chosen tokens only."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import NotApplicable
from layermix.llm.extractor import Extractor
from layermix.llm.packing import Layout

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
CHUNK_TOKENS = 512


class Predicted:
    """The distinct response tokens of a batch, each with the position that predicts it.

    A row's first token has no such position, and is left out.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        slots = np.concatenate(layout.responses)
        rows = np.repeat(np.arange(len(layout.responses)), list(map(len, layout.responses)))
        kept = layout.parents[slots] >= 0
        distinct, tokens = np.unique(slots[kept], return_inverse=True)
        self.sources, self.ids, self._tokens, self._rows, self.counts = (
            torch.from_numpy(index).to(device)
            for index in (
                layout.parents[distinct],
                layout.ids.flatten()[distinct],
                tokens,
                rows[kept],
                np.bincount(rows[kept], minlength=len(layout.responses)),
            )
        )

    def log_probabilities(
        self, extractor: Extractor, final: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Chunks of sources, (token, 1) ids and (token, vocabulary) float32 log-probabilities."""
        chunks = self.sources.split(CHUNK_TOKENS), self.ids.split(CHUNK_TOKENS)
        for sources, ids in zip(*chunks, strict=True):
            logits = _logits(extractor, final[sources])
            yield sources, ids[:, None], logits.log_softmax(dim=1, dtype=torch.float32)

    def total(self, chunks: list[Tensor]) -> Tensor:
        """(row,) sums of a value per token."""
        values = torch.cat(chunks).flatten()[self._tokens]
        return values.new_zeros(len(self.counts)).index_add_(0, self._rows, values)


def _logits(extractor: Extractor, final: Tensor) -> Tensor:
    # Many models cap or scale their logits after the head. Swapping our states into a one-token
    # pass applies whatever this one does.
    head, token = extractor.model.get_output_embeddings(), final.new_zeros(1, 1, dtype=torch.long)
    with (
        extractor.lock,
        head.register_forward_pre_hook(lambda _, inputs: (final[None].to(inputs[0].device),)),
        extractor.fast_products(),
    ):
        return extractor.model(input_ids=token, use_cache=False).logits[0].to(final.device)


def bare_head(extractor: Extractor) -> Any:
    """The head, checked to take a block's output as it is."""
    head = extractor.model.get_output_embeddings()
    if head.weight.shape[1] != extractor.config.hidden_size or head.weight.is_meta:
        raise NotApplicable("It needs an output head in memory that is as wide as the layers.")
    return head


@torch.no_grad()
def unembedding(extractor: Extractor) -> Tensor:
    """(vocabulary, width) on the CPU: maps a state of unit RMS to logits, with the norm's gain."""
    matrix = bare_head(extractor).weight.cpu().float()
    norms = (getattr(extractor.decoder, name, None) for name in FINAL_NORMS)
    norm = next((norm for norm in norms if norm is not None), torch.nn.Identity())
    # Alternating signs have zero mean and unit RMS, so any norm only multiplies them by its gain.
    signs = (1 - torch.arange(matrix.shape[1]) % 2 * 2).to(extractor.device, extractor.dtype)
    up, down = norm(torch.stack([signs, -signs])).cpu().float()
    return matrix * ((up - down) / 2 * signs.cpu())
