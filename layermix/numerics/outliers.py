"""Wild rows: so far from all others that one of them would decide every mean and variance."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError

FAR = 10
"""A row is wild beyond this many times the reach of the others."""
FEWEST = 20
"""Among fewer rows, none can be called wild."""
LARGEST = 1e15
"""Beyond this distance, sums of squares overflow float32."""
CACHED = 2**18
"""So many values in float32 stay in a CPU's cache."""


def spaced(rows: Tensor, count: int) -> Tensor:
    """At most `count` of (..., row, width) `rows`, evenly spaced."""
    total = rows.shape[-2]
    return rows[..., torch.linspace(0, total - 1, min(count, total), device=rows.device).long(), :]


def centre_of(rows: Tensor) -> Tensor:
    """(..., 1, width) the median of a few of (..., row, width) `rows`, in float32."""
    # `median` itself has no deterministic CUDA kernel.
    ordered = spaced(rows, 15).float().sort(dim=-2).values
    return ordered.narrow(-2, (ordered.shape[-2] - 1) // 2, 1)


def distances(centred: Tensor, first: int = 0) -> Tensor:
    """(..., row, 1) lengths of (..., row, width) rows, of which `first` others came before."""
    lengths = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
    if not (usable := lengths < LARGEST).all():
        row = first + int((~usable).nonzero()[0, -2])
        raise InputError(
            f"Row {row} (counted from 0) has values that are not finite, or too large to "
            f"compute with (over {LARGEST:g}). Remove that row, or extract it again in float32."
        )
    return lengths


def reach(lengths: Tensor, masks: Tensor | None = None) -> Tensor:
    """(..., 1, problem) how far each mask's rows extend, less the furthest one and 1% more.

    `lengths` is (..., row, 1) and `masks` is (row, problem), or None for all rows.
    """
    masks = lengths.new_ones(lengths.shape[-2:], dtype=torch.bool) if masks is None else masks
    counts = masks.sum(dim=0, keepdim=True)
    ranks = (1 + counts // 100).minimum(counts - 1).clamp_min(0)
    furthest = (lengths * masks).topk(int(ranks.max()) + 1, dim=-2).values
    return furthest.gather(-2, ranks.expand_as(furthest[..., :1, :]))


def is_wild(lengths: Tensor, reached: Tensor) -> Tensor:
    """Where the other rows are all alike, there is no scale to be wild on."""
    return (lengths > FAR * reached) & (reached > 0)


def wild_beside(lengths: Tensor, labels: Tensor, masks: Tensor) -> Tensor:
    """(..., row, problem) rows that are wild beside both classes of each mask's rows.

    A rare class that lies far off is thus not wild.
    """
    factual, hallucinated = (reach(lengths, masks & (labels[:, None] == y)) for y in (0, 1))
    return is_wild(lengths, factual.maximum(hallucinated)) & (masks.sum(dim=0) >= FEWEST)


def wild_rows(chunks: Iterable[Tensor], labels: Tensor) -> Tensor:
    """(row,) which rows of (chunk, site, width) pieces are wild at any site."""
    lengths, seen = torch.empty(0), 0
    for chunk in chunks:
        if not seen:
            centre = centre_of(chunk.transpose(0, 1))[:, 0]
            lengths = torch.empty(len(centre), len(labels), 1)
        for rows in chunk.split(max(1, CACHED // centre.numel())):
            centred = rows.to(torch.float32, copy=True).sub_(centre).transpose(0, 1)
            lengths[:, seen : seen + len(rows)] = distances(centred, seen)
            seen += len(rows)
    return wild_beside(lengths, labels, torch.ones(len(labels), 1).bool()).any(dim=0)[:, 0]


def tame(logits: np.ndarray) -> np.ndarray:
    """(..., row) logits clipped to twice their reach, which for a bell curve is five deviations."""
    if logits.shape[-1] < FEWEST:
        return logits
    centre = np.median(logits, axis=-1, keepdims=True)
    lengths = torch.from_numpy(np.abs(logits - centre))[..., None]
    reached = reach(lengths)[..., 0].numpy()
    fence = np.where(reached > 0, 2 * reached, np.inf)
    return logits.clip(centre - fence, centre + fence)
