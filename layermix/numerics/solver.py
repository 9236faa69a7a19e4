"""Many standardised L2 logistic regressions on one matrix, solved together.

The objective is scikit-learn's: the summed log loss plus ‖w‖²/2C, with a free intercept. A problem
is a mask over the rows. Its own mean and scale fold into its weights, so no fold copies the data,
and one L-BFGS step for all problems costs two matrix products.

Shapes: `...` is any number of layers, and the last axis is always the problem.
"""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from layermix.numerics.kernels import allocate, product

TOLERANCE = 0.04
MAX_STEPS = 10_000  # barely separable rows under a vanishing penalty take thousands
HISTORY = 10
RANK = 96

log = logging.getLogger(__name__)


class Solution(NamedTuple):
    """logits = (hidden - mean) / scale @ weight + bias, for each problem."""

    mean: Tensor  # (..., width, problem)
    scale: Tensor  # (..., width, problem)
    weight: Tensor  # (..., width, problem)
    bias: Tensor  # (..., 1, problem)
    logits: Tensor  # (..., row, problem), for masked-out rows too


def fit_logistic(
    hidden: Tensor, labels: Tensor, masks: Tensor | None, C: float | Tensor
) -> Solution:
    """Fit one regression per mask.

    Args:
        hidden: (..., row, width), in any float type.
        labels: (row,) 0 or 1.
        masks: (row, problem), True for a problem's training rows, which hold both classes.
            None is one problem on all rows.
        C: The inverse penalty, one for all or (problem,).
    """
    masks = torch.ones(len(labels), 1, dtype=torch.bool) if masks is None else masks
    count = masks.shape[1]
    # BLAS is up to ten times faster on whole blocks of columns, so spare ones repeat a problem.
    padded = count if count == 1 else count + -count % 16
    columns = torch.arange(padded, device=hidden.device) % count
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        weights = masks.to(hidden.device, torch.float32)[:, columns]
        penalty = 1 / torch.as_tensor(C).to(weights).expand(count)[columns]
        data = _Standardised(hidden, weights)
        theta, logits = _minimise(data, labels.to(weights)[:, None], weights, penalty)
    scale = torch.where(data.inverse_scale > 0, 1 / data.inverse_scale, 1)
    parts = data.centre + data.mean, scale, theta[..., :-1, :], theta[..., -1:, :], logits
    return Solution(*(part[..., :count] for part in parts))


class _Standardised:
    """Each problem's standardised matrix, with a column of ones, as a linear operator."""

    def __init__(self, hidden: Tensor, weights: Tensor) -> None:
        # Raw second moments cancel in float32 when a channel is huge. A median centres it, and
        # unlike a mean it is not dragged off by an outlier that some problems never see.
        centre = _spread(hidden, 33).float().median(dim=-2, keepdim=True).values
        self.x, self.centre = allocate(hidden.shape, torch.float32, hidden.device), centre.mT
        torch.sub(hidden, centre, out=self.x)
        share = weights / weights.sum(dim=0)
        self.mean = product(self.x.mT, share)
        square = torch.zeros_like(self.mean)
        for rows, part in zip(self.x.split(256, dim=-2), share.split(256), strict=True):
            square += product(rows.square().mT, part)
        variance = square - self.mean.square()
        # A constant column gets scale 1 and weight 0, as in scikit-learn.
        self.inverse_scale = torch.where(variance > 1e-5 * square, variance.rsqrt(), 0)

    def forward(self, theta: Tensor) -> Tensor:
        """(..., width + 1, problem) parameters to (..., row, problem) logits."""
        raw = theta[..., :-1, :] * self.inverse_scale
        return product(self.x, raw).add_(theta[..., -1:, :] - _dot(self.mean, raw))

    def backward(self, residual: Tensor) -> Tensor:
        """The transpose of `forward`."""
        total = residual.sum(dim=-2, keepdim=True)
        raw = product(self.x.mT, residual) - self.mean * total
        return torch.cat([raw * self.inverse_scale, total], dim=-2)


class _Preconditioner:
    """An approximate inverse Hessian, from the leading correlations in a sample of rows.

    It moves no optimum, so all problems share it, whichever rows they train on.
    """

    def __init__(self, data: _Standardised, penalty: Tensor) -> None:
        sample = _spread(data.x, 8 * RANK)
        sample -= sample.mean(dim=-2, keepdim=True)
        sample *= data.inverse_scale.amin(dim=-1)[..., None, :] / sample.shape[-2] ** 0.5
        sketch = torch.linalg.qr(product(sample, _spread(sample, min(RANK, sample.shape[-1])).mT)).Q
        projected = product(sketch.mT, sample)
        values, vectors = torch.linalg.eigh(projected @ projected.mT)
        # The floor keeps the operator positive definite in float32.
        self.values = values.clamp_min(1e-4 * values[..., -1:] + 1e-12)[..., None]
        self.basis = projected.mT @ vectors / self.values.mT.sqrt()
        self.penalty, self.live = penalty, data.inverse_scale > 0

    def __call__(self, gradient: Tensor, curvature: Tensor) -> Tensor:
        inverse = 1 / (self.penalty + curvature * self.values)
        rest, weight = inverse[..., :1, :], gradient[..., :-1, :]
        weight = weight * rest + self.basis @ ((inverse - rest) * (self.basis.mT @ weight))
        return torch.cat([weight * self.live, gradient[..., -1:, :] / curvature], dim=-2)


def _minimise(
    data: _Standardised, labels: Tensor, weights: Tensor, penalty: Tensor
) -> tuple[Tensor, Tensor]:
    """L-BFGS from the base rate. Returns the parameters and their logits."""
    precondition = _Preconditioner(data, penalty)
    ridge = F.pad(penalty.expand(data.mean.shape[-2:]), (0, 0, 0, 1))
    theta = F.pad(torch.zeros_like(data.mean), (0, 0, 0, 1))
    theta[..., -1:, :] = (_dot(weights, labels) / weights.sum(dim=0)).logit()
    logits = theta[..., -1:, :] + torch.zeros_like(weights)

    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY)
    step = previous = torch.zeros_like(theta)
    active = torch.ones_like(theta[..., :1, :], dtype=torch.bool)
    for count in range(1, MAX_STEPS + 1):
        p = logits.sigmoid()
        gradient = data.backward((p - labels) * weights).addcmul_(ridge, theta)
        if count > 1:
            change = gradient - previous
            bend = _dot(step, change)
            history.append((step, change, torch.where(bend > 1e-30, 1 / bend, 0)))
        curvature = _dot(p * (1 - p), weights).clamp_min(1e-6)
        direction = _two_loop(-gradient, history, partial(precondition, curvature=curvature))

        moves, pull = data.forward(direction), ridge * direction
        length = active * _line_search(
            logits, moves, labels, weights, _dot(pull, theta), _dot(pull, direction)
        )
        step, previous, moves = length * direction, gradient, length * moves
        theta, logits = theta + step, logits + moves
        # The slower a problem converges, the further it still is from the optimum after a step
        # of a given size. Each stops on its own, so no fold's result depends on another's.
        largest = (moves.abs() / logits.abs().clamp_min(1)).amax(dim=-2, keepdim=True)
        active &= largest * count > TOLERANCE
        if not active.any():
            break
    else:
        log.warning("Logistic regression did not converge in %d steps. Lower C.", MAX_STEPS)
    return theta, logits


def _two_loop(
    vector: Tensor,
    history: deque[tuple[Tensor, Tensor, Tensor]],
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """L-BFGS's inverse Hessian times `vector` (Nocedal and Wright, algorithm 7.4)."""
    factors = []
    for step, change, rho in reversed(history):
        factors.append(rho * _dot(step, vector))
        vector.addcmul_(factors[-1], change, value=-1)
    vector = precondition(vector)
    for (step, change, rho), factor in zip(history, reversed(factors), strict=True):
        vector.addcmul_(factor - rho * _dot(change, vector), step)
    return vector


def _line_search(
    logits: Tensor, moves: Tensor, labels: Tensor, weights: Tensor, slope: Tensor, bend: Tensor
) -> Tensor:
    """The best step length, by bracketed Newton. `slope` and `bend` are the penalty's.

    The logits move in a straight line, so this needs no pass over the data.
    """
    weighted = weights * moves
    squared = weighted * moves
    length = low = torch.zeros_like(slope)
    high = torch.full_like(slope, torch.inf)
    for _ in range(20):
        p = torch.addcmul(logits, length, moves).sigmoid_()
        # In place: a new array of this size costs more than the arithmetic on it.
        second = (1 - p).mul_(p).mul_(squared).sum(dim=-2, keepdim=True) + bend
        first = p.sub_(labels).mul_(weighted).sum(dim=-2, keepdim=True) + slope + length * bend
        low, high = length.where(first < 0, low), length.where(first >= 0, high)
        guess = length - first / second.clamp_min(1e-30)
        guess = guess.where((guess >= low) & (guess <= high), (low + high) / 2)
        settled = (guess - length).abs() <= 0.2 * guess
        length = guess
        if settled.all():
            break
    return length


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-2, keepdim=True)


def _spread(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows, evenly spaced."""
    total = rows.shape[-2]
    return rows[..., torch.linspace(0, total - 1, min(count, total), device=rows.device).long(), :]
