"""States from another engine, in the forms that `Detector.score_hidden` takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.sites import Site
from layermix.datamodules.activations import require_usable

_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "last": lambda tokens: tokens[-1],
    "mean": lambda tokens: tokens.float().mean(0),
    "max": lambda tokens: tokens.amax(0),
}


def at_sites(hidden: Any, sites: Sequence[Site], width: int, depth: int | None) -> Tensor:
    """(row, site, width), from pooled arrays or from each row's (token, layer, width)."""
    poolings = sorted({site.pooling for site in sites})
    if sites[0].signal in ("lookback", "evidence") or "tokens" in poolings:
        raise InputError("This detector reads the model's attention or each token: give it text.")
    if isinstance(hidden, Mapping):
        pooled = {name: _array(states) for name, states in hidden.items()}
    elif _is_by_token(hidden):
        rows = [_array(row) for row in hidden]
        if len({row.shape[1:] for row in rows}) > 1:
            raise InputError("Every response's states must have the same layers and width.")
        known = _POOLINGS.keys() & poolings
        pooled = {name: torch.stack(list(map(_POOLINGS[name], rows))) for name in known}
    else:
        pooled = {poolings[0] if poolings == ["prompt"] else "last": _array(hidden)}
    if lacking := [name for name in poolings if name not in pooled]:
        raise InputError(
            f"The detector reads {lacking[0]}-pooled states. Give each response's (token, layer, "
            f"width), or a dict with (row, layer, width) under each of {', '.join(poolings)}."
        )
    layers = sorted({site.layer for site in sites})
    for states in pooled.values():
        count = states.shape[1]
        if states.shape[2] != width:
            raise InputError(
                f"The detector reads states of width {width}, not {states.shape[2]}. Use "
                "activations from the model that it was trained on."
            )
        # A detector of format 1 does not know how deep its model is.
        if count != len(layers) and (count != depth if depth else count <= layers[-1]):
            raise InputError(
                f"The states have {count} layers. Give all {depth or 'the'} blocks' outputs, "
                f"without the embeddings that `hidden_states` begins with, or layers {layers} "
                "alone."
            )

    def read(site: Site) -> Tensor:
        states = pooled[site.pooling]
        return states[:, layers.index(site.layer) if states.shape[1] == len(layers) else site.layer]

    return torch.stack([read(site).float() for site in sites], dim=1)


def _is_by_token(hidden: Any) -> bool:
    if isinstance(hidden, list | tuple) and hidden:
        return getattr(hidden[0], "ndim", 0) == 3
    return getattr(hidden, "ndim", 0) == 4


def _array(states: Any) -> Tensor:
    try:
        array = torch.as_tensor(states).detach()
    except TypeError, ValueError, RuntimeError:
        raise InputError(
            f"`hidden` must hold arrays of floats, not a {type(states).__name__}."
        ) from None
    require_usable(array)
    return array
