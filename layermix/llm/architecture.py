"""Finding the parts of a loaded model, whatever its family."""

import copy
from itertools import chain
from typing import Any

from torch import nn

from layermix.core.errors import InputError


def find_decoder(model: Any) -> Any:
    """The text model without its head: token ids in, `last_hidden_state` out."""
    return model.get_decoder()


def find_blocks(decoder: nn.Module, count: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(
        f"{type(decoder).__name__} has no list of {count} decoder blocks to read. Extract its "
        "activations yourself and pass them to --data.source as an .npz file."
    )


def twin(model: Any) -> Any:
    """The same weights in modules of their own, whose hooks and settings no one else sees."""
    return copy.deepcopy(model, {id(t): t for t in chain(model.parameters(), model.buffers())})
