"""Likelihoods of answers while a vector is added to one block's output (Appendix R)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layermix.llm.extractor import Extractor
from layermix.llm.head import Predicted
from layermix.llm.model import LanguageModel
from layermix.llm.packing import Pack, lay_out
from layermix.llm.passes import in_batches
from layermix.llm.tokens import Tokens


def steered_log_probabilities(
    model: LanguageModel,
    tokens: Sequence[Tokens],
    layer: int,
    edits: Tensor,
    progress: bool = False,
) -> np.ndarray:
    """(row, edit) summed log-probability of each response under each of (edit, width) `edits`.

    An edit is added to the output of block `layer`, from the last prompt token onward.
    """
    # Packed by prompt, so that no token is edited for one row and unedited for another.
    families = defaultdict(list)
    for row, (ids, start, *_) in enumerate(tokens):
        families[ids[:start].tobytes()].append(row)
    batches = model.extractor.plan(tokens, *families.values(), by_row=False)
    compute = partial(_sweep, model.extractor, tokens, layer, edits)
    totals = np.empty((len(tokens), len(edits)))
    with model.extractor.lock:  # no other thread may meet the edited blocks
        for rows, values in in_batches(compute, tokens, batches, "Steering" if progress else None):
            totals[rows] = values.cpu().numpy()
    return totals


@torch.inference_mode()
def _sweep(
    extractor: Extractor, tokens: Sequence[Tokens], layer: int, edits: Tensor, batch: Sequence[Pack]
) -> Tensor:
    layout = lay_out(tokens, batch)
    predicted, outputs = Predicted(layout, extractor.device), []
    with extractor.blocks[layer].register_forward_hook(lambda _, __, out: outputs.append(out)):
        extractor.decode(layout)
    (output,), totals = outputs, []
    states = output if isinstance(output, Tensor) else output[0]
    # Only positions that predict a response token can change its likelihood.
    edited = states.new_zeros(layout.ids.size)
    edited.index_fill_(0, predicted.sources.to(states.device), 1)
    for edit in edits.to(states):
        steered = states + edited.view(*layout.ids.shape, 1) * edit
        replayed = steered if isinstance(output, Tensor) else (steered, *output[1:])
        with _replaying(extractor.blocks[: layer + 1], replayed):
            final = extractor.decode(layout)
        chunks = predicted.log_probabilities(extractor, final)
        totals.append(predicted.total([log_q.gather(1, ids) for _, ids, log_q in chunks]))
    return torch.stack(totals, dim=1)


@contextmanager
def _replaying(blocks: nn.Module, output: Any) -> Iterator[None]:
    """Make `blocks` return `output` at no cost: the edit changes nothing below it."""
    forwards = {block: block.forward for block in blocks.children()}
    try:
        for block in forwards:
            block.forward = lambda *args, **kwargs: output
        yield
    finally:
        for block, forward in forwards.items():
            block.forward = forward
