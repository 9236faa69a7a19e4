"""Rank statistics. They read raw scores, so no sigmoid can turn large logits into ties."""

import torch
from torch import Tensor


def auroc(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Area under the ROC curve along the last axis, ties counted half; NaN without both classes.

    The arguments broadcast, so one call serves many problems, or many resamples of one.
    """
    if not scores.isfinite().all():
        raise FloatingPointError("A probe returned scores that are not finite.")
    ordered, order = scores.contiguous().sort(dim=-1)
    below = torch.searchsorted(ordered, ordered)
    through = torch.searchsorted(ordered, ordered, right=True)
    weights = torch.ones_like(scores) if weights is None else weights
    labels, weights, order, below, through = torch.broadcast_tensors(
        labels, weights, order, below, through
    )
    weights = weights.gather(-1, order).float()
    positive = weights * labels.gather(-1, order)
    negatives = torch.nn.functional.pad((weights - positive).cumsum(dim=-1), (1, 0))
    beaten = (negatives.gather(-1, below) + negatives.gather(-1, through)) / 2
    wins, positives = (positive * beaten).sum(dim=-1), positive.sum(dim=-1)
    return wins / (positives * negatives[..., -1])


def unit_ranks(scores: Tensor) -> Tensor:
    """(row,) ranks scaled into [0, 1], equal for ties: torchmetrics takes these as they are."""
    return scores.unique(return_inverse=True)[1] / len(scores)
