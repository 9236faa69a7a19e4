"""Finding the parts of a loaded model, whatever its family."""

import copy
from itertools import chain
from typing import Any

import transformers
from torch import nn

from layermix.core.errors import InputError


def find_decoder(model: Any) -> Any:
    """The text model without its head: token ids in, `last_hidden_state` out."""
    decoder = model.get_decoder()
    inner = [part for part in decoder.children() if isinstance(part, transformers.PreTrainedModel)]
    # Some families answer with a model that still has its head.
    return inner[0] if inner and isinstance(decoder, transformers.GenerationMixin) else decoder


def find_blocks(decoder: nn.Module, count: int) -> nn.ModuleList:
    """For each layer, the block that outputs its state."""
    lists = (part for part in decoder.modules() if isinstance(part, nn.ModuleList))
    blocks = next((blocks for blocks in lists if len(blocks) == count), None)
    if blocks is None:
        raise InputError(
            f"{type(decoder).__name__} has no list of {count} decoder blocks to read. Extract its "
            "activations yourself and pass them to --data.source as an .npz file."
        )
    # A block that attends to images is skipped on text, so the state stays that of the one before.
    found = list(blocks)
    for layer in sorted(getattr(decoder, "cross_attention_layers", ())):
        found[layer] = found[layer - 1]
    return nn.ModuleList(found)


def rescaled_after(config: Any) -> float:
    """The length past which LongRoPE rescales every position of a whole batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long else float("inf")


def twin(model: Any) -> Any:
    """The same weights in modules of their own, whose hooks and settings no one else sees."""
    return copy.deepcopy(model, {id(t): t for t in chain(model.parameters(), model.buffers())})
