"""Rank statistics. They read raw scores, so no sigmoid can turn large logits into ties."""

import torch
from torch import Tensor


class Order:
    """(row, ...) scores sorted once, so that each weighting of the rows costs one running sum.

    Attributes:
        factual: (slot, ...) the factual rows, by rising score.
        hallucinated: (slot, ...) the other rows. A problem with fewer rows of a class than another
            fills its slots with rows of the wrong class, which must then be given no weight.
    """

    def __init__(self, scores: Tensor, labels: Tensor) -> None:
        if not scores.isfinite().all():
            raise FloatingPointError("A probe returned scores that are not finite.")
        scores, positive = scores.movedim(0, -1), labels.movedim(0, -1).bool()
        # The hallucinated rows sort last, so each class is one end of the order.
        ordered, rows = torch.where(positive, torch.inf, scores).contiguous().sort()
        factual = (~positive).sum(dim=-1)
        last = rows[..., int(factual.min()) :]
        self.factual = rows[..., : int(factual.max())].movedim(-1, 0)
        self.hallucinated = last.movedim(-1, 0)
        self._below, self._through = (
            torch.searchsorted(ordered, scores.gather(-1, last), side=side).movedim(-1, 0)
            for side in ("left", "right")
        )

    def auroc(self, factual: Tensor, hallucinated: Tensor) -> Tensor:
        """(...) from how many times the row in each (slot, ...) counts, in int32."""
        # Integers sum exactly, and CUDA has no deterministic running sum of floats.
        running = factual.new_zeros(len(factual) + 1, *factual.shape[1:])
        torch.cumsum(factual, dim=0, dtype=torch.int32, out=running[1:])
        beaten = _take(running, self._below).add_(_take(running, self._through))
        weights = hallucinated.float()
        return beaten.float().mul_(weights).sum(dim=0) / (2 * weights.sum(dim=0) * running[-1])


def auroc(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Area under the ROC curve along the last axis, ties counted half; NaN without both classes.

    `weights` is a mask, or how many times each row counts. The arguments broadcast, so one call
    serves many problems, or many subsets of one.
    """
    weights = torch.ones_like(labels) if weights is None else weights
    if (weights.int() != weights).any():
        raise ValueError("The weights of an AUROC must be whole numbers.")
    together = torch.broadcast_tensors(scores, labels.bool(), weights.int())
    scores, positive, counts = (part.movedim(-1, 0) for part in together)
    order = Order(scores, positive)
    return order.auroc(
        _take(counts * ~positive, order.factual), _take(counts * positive, order.hallucinated)
    )


def _take(values: Tensor, index: Tensor) -> Tensor:
    """Along the first axis. An index that all columns share copies whole rows, which is faster."""
    return values.index_select(0, index) if index.ndim == 1 else values.gather(0, index)


def unit_ranks(scores: Tensor) -> Tensor:
    """(row,) ranks scaled into [0, 1], equal for ties: torchmetrics takes these as they are."""
    return scores.unique(return_inverse=True)[1] / len(scores)
