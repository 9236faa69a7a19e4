"""Many standardised L2 logistic regressions on one matrix, solved together.

The objective is scikit-learn's: the summed log loss plus ‖w‖²/2C, with a free intercept. A problem
is a mask over the rows, less any that are wild. One L-BFGS step for all problems costs two matrix
products, or one pass over a matrix that comes in chunks.

Shapes: `...` is any number of layers, and the last axis is always the problem.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from layermix.numerics.outliers import centre_of
from layermix.numerics.preconditioner import Preconditioner, sample_size, teams
from layermix.numerics.standardised import Chunks, Standardised, dot

TOLERANCE = 0.04
ROUGH = 2.0
"""A tolerance that leaves logits within a tenth of their spread: enough to choose among fits."""
FEWEST_STEPS = 3  # a first step can be short because it knows no curvature
MAX_STEPS = 10_000  # barely separable rows under a vanishing penalty take thousands
HISTORY = 10
NEAR = 0.7  # how far from its trial length a short streamed step may end, as a share of it
STRAIGHT = 0.3  # the move in the logits over which the gradient changes almost linearly

log = logging.getLogger(__name__)


class Solution(NamedTuple):
    """logits = (hidden - mean) / scale @ weight + bias, for each problem."""

    mean: Tensor  # (..., width, problem)
    scale: Tensor  # (..., width, problem)
    weight: Tensor  # (..., width, problem)
    bias: Tensor  # (..., 1, problem)
    logits: Tensor  # (..., row, problem), for masked-out rows too


def fit_logistic(
    hidden: Tensor | Chunks,
    labels: Tensor,
    masks: Tensor | None,
    C: float | Tensor,
    tolerance: float = TOLERANCE,
    visible: Tensor | None = None,
) -> Solution:
    """Fit one regression per mask.

    Args:
        hidden: (..., row, width), in any float type, or the chunks of one matrix.
        labels: (row,) 0 or 1.
        masks: (row, problem), True for a problem's training rows, which hold both classes.
            None is one problem on all rows.
        C: The inverse penalty, one for all or (problem,).
        tolerance: The default matches scikit-learn. `ROUGH` will do for choosing among fits.
        visible: (row, problem), the rows whose states may guide a problem's search: its training
            rows at least, and all by default. They cannot move the optimum, but they do move a
            rough fit, so hide the test rows of an outer fold from the fits within it.
    """
    return fit_path(hidden, labels, masks, [C], tolerance, visible)[0]


def fit_path(
    hidden: Tensor | Chunks,
    labels: Tensor,
    masks: Tensor | None,
    grid: Sequence[float | Tensor],
    tolerance: float = TOLERANCE,
    visible: Tensor | None = None,
) -> list[Solution]:
    """`fit_logistic` at each C of `grid`.

    The fits share their preparation, and each starts from the one before, so let C rise.
    """
    masks = torch.ones(len(labels), 1, dtype=torch.bool) if masks is None else masks
    count = masks.shape[1]
    # BLAS is up to ten times faster on whole blocks of columns, so spare ones repeat a problem.
    columns = torch.arange(count if count == 1 else count + -count % 16) % count
    # Raw second moments cancel in float32 when a channel is huge. A median centres it, and unlike
    # a mean it is not dragged off by an outlier.
    centre = centre_of(hidden if isinstance(hidden, Tensor) else next(iter(hidden))).detach()
    visible = torch.ones_like(masks) if visible is None else visible
    masks, visible = (mask.to(centre.device, torch.bool)[:, columns] for mask in (masks, visible))
    samples, members = teams(visible, sample_size(len(labels), centre.shape[-1]))
    solutions = []
    with torch.no_grad(), torch.autocast(centre.device.type, enabled=False):
        data = Standardised(
            hidden, centre, labels, masks, samples.any(dim=1), rough=tolerance >= ROUGH
        )
        precondition = Preconditioner(data, samples, members, blind=not visible.all())
        descent = _Descent(data, labels, visible, precondition)
        mean = centre.mT + data.mean
        scale = torch.where(data.inverse_scale > 0, 1 / data.inverse_scale, 1)
        for C in grid:
            descent.minimise(1 / torch.as_tensor(C).to(mean).expand(count)[columns], tolerance)
            weight, bias = descent.theta[..., :-1, :], descent.theta[..., -1:, :]
            parts = mean, scale, weight, bias, descent.logits
            solutions.append(Solution(*(part[..., :count] for part in parts)))
    return solutions


class _Descent:
    """L-BFGS from the base rate, which can go on under another penalty.

    Each problem searches and stops on its own, so no label of another's rows can reach it.

    Attributes:
        theta: (..., width + 1, problem) the weights, and then the bias.
        logits: (..., row, problem) those of `theta`.
        gradient: That of the loss alone at `theta`, if it is known yet.
    """

    def __init__(
        self, data: Standardised, labels: Tensor, visible: Tensor, precondition: Preconditioner
    ) -> None:
        self.data, self.precondition = data, precondition
        self.labels, self.visible = labels.to(data.weights)[:, None], visible.float()
        self.theta = F.pad(torch.zeros_like(data.mean), (0, 0, 0, 1))
        self.theta[..., -1:, :] = data.average(self.labels).logit()
        self.logits = self.theta[..., -1:, :] + torch.zeros_like(data.weights)
        self.gradient: Tensor | None = None
        self.trial = torch.ones_like(self.theta[..., :1, :])

    def minimise(self, penalty: Tensor, tolerance: float) -> None:
        data, history = self.data, deque[_Pair](maxlen=HISTORY)
        ridge = F.pad(penalty.expand(data.mean.shape[-2:]), (0, 0, 0, 1))
        active = torch.ones_like(self.trial, dtype=torch.bool)
        step = previous = torch.zeros_like(self.theta)
        for count in range(1, MAX_STEPS + 1):
            if self.gradient is None:
                self.gradient = data.backward(self._residual(self.logits))
            gradient = self.gradient.addcmul(ridge, self.theta)
            if count > 1:
                bend = dot(step, change := gradient - previous)
                history.append(_Pair(step, change, torch.where(bend > 1e-30, 1 / bend, 0)))
            p = self.logits.sigmoid()
            curvature = dot(p.addcmul_(p, p, value=-1), data.weights).clamp_min(1e-6)
            precondition = partial(self.precondition, penalty=penalty, curvature=curvature)
            direction, previous = _two_loop(-gradient, history, precondition), gradient
            step, moves = self._advance(direction, ridge * direction, active)
            if count < FEWEST_STEPS:
                continue
            # The slower a problem converges, the further it still is from the optimum after a step
            # of a given size.
            moves.abs_().mul_(self.visible).div_(self.logits.abs().clamp_min_(1))
            active &= moves.amax(dim=-2, keepdim=True) * count > tolerance
            if not active.any():
                return
        log.warning("Logistic regression did not converge in %d steps. Lower C.", MAX_STEPS)

    def _advance(self, direction: Tensor, pull: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """Take the best step along `direction`. Returns it, and how it moved the logits."""
        data, ahead = self.data, None
        if data.streamed:
            moves, ahead = data.there_and_back(direction, self._trial_residual)
        else:
            moves = data.forward(direction)
        slope, bend = dot(pull, self.theta), dot(pull, direction)
        length = active * _line_search(self.logits, moves, self.labels, data.weights, slope, bend)
        step = length * direction
        self.theta, self.logits = self.theta + step, self.logits + moves.mul_(length)

        # The best length is known only when a pass is over, so the pass took the gradient at a
        # trial length. If that was near, interpolating spares a second pass, and its error fades.
        ratio, self.trial = length / self.trial, length.where(length > 0, self.trial)
        behind, self.gradient = self.gradient, None
        if ahead is not None and behind is not None:
            size = data.average(moves.square()).sqrt()
            if ((ratio - 1).abs() * (1 + size / STRAIGHT) < NEAR)[active].all():
                self.gradient = behind.lerp(ahead, ratio)
        return step, moves

    def _residual(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return logits.sigmoid().sub_(self.labels[rows]).mul_(self.data.weights[..., rows, :])

    def _trial_residual(self, rows: slice, moves: Tensor) -> Tensor:
        return self._residual(self.logits[rows] + self.trial * moves, rows)


class _Pair(NamedTuple):
    """A step, the change that it made in the gradient, and one over their inner product."""

    step: Tensor
    change: Tensor
    rho: Tensor


def _two_loop(
    vector: Tensor,
    history: deque[_Pair],
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """L-BFGS's inverse Hessian times `vector` (Nocedal and Wright, algorithm 7.4)."""
    factors = []
    for step, change, rho in reversed(history):
        factors.append(rho * dot(step, vector))
        vector.addcmul_(factors[-1], change, value=-1)
    vector = precondition(vector)
    for (step, change, rho), factor in zip(history, reversed(factors), strict=True):
        vector.addcmul_(factor - rho * dot(change, vector), step)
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
    high, settled = torch.full_like(slope, torch.inf), torch.zeros_like(slope, dtype=torch.bool)
    for _ in range(20):
        p = torch.addcmul(logits, length, moves).sigmoid_()
        # In place: a new array of this size costs more than the arithmetic on it.
        second = (1 - p).mul_(p).mul_(squared).sum(dim=-2, keepdim=True) + bend
        first = p.sub_(labels).mul_(weighted).sum(dim=-2, keepdim=True) + slope + length * bend
        low, high = length.where(first < 0, low), length.where(first >= 0, high)
        guess = length - first / second.clamp_min(1e-30)
        guess = guess.where((guess >= low) & (guess <= high), (low + high) / 2)
        close = (guess - length).abs() <= 0.2 * guess
        length, settled = length.where(settled, guess), settled | close
        if settled.all():
            break
    return length
