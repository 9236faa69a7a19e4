"""From the tokens of a response to its logit, for `layermix_spans`."""

import torch
from torch import Tensor, nn

from layermix.numerics.solver import fit_logistic
from layermix.probes.base import PAPER_C
from layermix.probes.linear import Logistic

FEWEST_ROWS = 10  # of each class


class ResponseHead(nn.Module):
    """Weighs the worst token against L2-LR on the response's mean features.

    The worst token says most of an answer to passages, and the mean of one to a record. Until it
    is fitted, a response's logit is that of its worst token.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.whole, self.stack = nn.Linear(features, 1), Logistic(6)
        self.requires_grad_(False).reset()

    def reset(self) -> None:
        self.stack.scaler.mean.zero_()
        self.stack.scaler.scale.fill_(1)
        self.stack.linear.weight.copy_(torch.eye(1, 6))
        self.stack.linear.bias.zero_()

    def forward(self, tokens: Tensor, means: Tensor) -> Tensor:
        """(row,) from (row, 3) `tokens`, their highest logit, mean logit and log count."""
        return self.stack(_terms(tokens, self.whole(means)))

    def fit(self, tokens: Tensor, means: Tensor, labels: Tensor, unseen: Tensor) -> None:
        """`tokens` are by the member that did not learn from a row, which (row,) `unseen` names."""
        names, folds = unseen.unique(return_inverse=True)
        trains = unseen[:, None] != names
        is_learnable = all(trains[labels == label].any(dim=0).all() for label in (0, 1))
        if not is_learnable or min(labels.sum(), (1 - labels).sum()) < FEWEST_ROWS:
            return
        fit = fit_logistic(means, labels, trains, PAPER_C)
        weight = fit.weight / fit.scale
        self.whole.weight.copy_(weight.mean(dim=1))
        self.whole.bias.copy_((fit.bias - (weight * fit.mean).sum(dim=0)).mean())
        self.stack.fit(_terms(tokens, fit.logits.gather(1, folds[:, None])), labels, 1.0)


def _terms(tokens: Tensor, whole: Tensor) -> Tensor:
    return torch.cat([tokens, whole, whole.relu(), whole * tokens[:, :1]], dim=1)
