"""The two formulas that an ensemble shares with its plain, stored form."""

from torch import Tensor
from torch.nn import functional as F


def mix_logits(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    """The logit of the mean probability of (member, row), exact where the sigmoid saturates."""
    bonus = 0 if weights is None else weights.log()[:, None]
    yes, no = ((F.logsigmoid(side) + bonus).logsumexp(dim=0) for side in (logits, -logits))
    return yes - no


def block_update(hidden: Tensor) -> Tensor:
    """(batch, feature) what a block adds, from (batch, site, width): its inputs, then outputs."""
    before, after = hidden.flatten(1).chunk(2, dim=1)
    return after.float() - before
