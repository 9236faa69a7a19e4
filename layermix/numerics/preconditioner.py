"""An approximate inverse Hessian, from the leading correlations in a sample of rows."""

import torch
from torch import Tensor

from layermix.numerics.kernels import product
from layermix.numerics.outliers import spaced
from layermix.numerics.standardised import Standardised

LEAST_RANK, LEAST_SAMPLE = 96, 768
MOST_SAMPLE, MOST_VALUES = 8192, 2**25
ROWS_AN_AXIS = 20


def sample_size(rows: int, width: int) -> int:
    """The more a pass over all rows costs, the more it pays to save passes by a better sample."""
    return max(LEAST_SAMPLE, min(rows // 8, MOST_SAMPLE, MOST_VALUES // width))


def teams(visible: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Deal problems into a few teams, each with up to `size` rows that all its members may see.

    From (row, problem) `visible` to (row, team) samples and (team, problem) members. Two teams do
    for nested folds: the problems within half of the folds may all see the other half. One large
    team would have a single fold to draw on, and need a quarter more steps.
    """
    samples, members = [], []
    views, view = visible.unique(dim=1, return_inverse=True)
    first_half = view < views.shape[1] // 2
    for left in (first_half, ~first_half):
        while left.any():
            team = left & visible[(visible & left).sum(dim=1).argmax()]
            if not team.any():
                raise ValueError("Every problem must be allowed to see its training rows.")
            rows = spaced(visible[:, team].all(dim=1).nonzero(), size)[:, 0]
            samples.append(torch.zeros_like(visible[:, 0]).index_fill_(0, rows, True))
            members.append(team)
            left = left & ~team
    return torch.stack(samples, dim=1), torch.stack(members)


class Preconditioner:
    """It moves no optimum, so a team shares one, whichever rows its problems train on."""

    def __init__(self, data: Standardised, samples: Tensor, members: Tensor, blind: bool) -> None:
        """With `blind`, some rows are hidden from some problems, and so are their scales."""
        self.live, self.teams = data.inverse_scale > 0, []
        for team, rows in zip(members, samples[samples.any(dim=1)].T, strict=True):
            sample = data.sample.index_select(-2, rows.nonzero()[:, 0])
            sample -= sample[..., :1, :].clone()  # so that a constant channel is exactly zero
            sample -= sample.mean(dim=-2, keepdim=True)
            if blind:
                squares = sample.square().sum(dim=-2, keepdim=True)
                sample *= squares.rsqrt().where(squares > 0, 0)
            else:
                sample *= data.inverse_scale.amin(dim=-1)[..., None, :] / sample.shape[-2] ** 0.5
            self.teams.append((team, *_correlations(sample)))

    def __call__(self, gradient: Tensor, penalty: Tensor, curvature: Tensor) -> Tensor:
        """Of a (..., width + 1, problem) gradient, the bias last."""
        weight = result = gradient[..., :-1, :]
        for team, values, basis in self.teams:
            inverse = 1 / (penalty + curvature * values)
            rest = inverse[..., :1, :]
            theirs = weight * rest + basis @ ((inverse - rest) * (basis.mT @ weight))
            result = theirs.where(team, result)
        return torch.cat([result * self.live, gradient[..., -1:, :] / curvature], dim=-2)


def _correlations(sample: Tensor) -> tuple[Tensor, Tensor]:
    """(..., rank, 1) rising eigenvalues and (..., width, rank) axes of a scaled sample."""
    rows, width = sample.shape[-2:]
    rank = min(max(LEAST_RANK, rows // ROWS_AN_AXIS), width)
    sketch = torch.linalg.qr(product(sample, spaced(sample, rank).mT)).Q
    projected = product(sketch.mT, sample)
    values, vectors = torch.linalg.eigh(projected @ projected.mT)
    # The floor keeps the operator positive definite in float32.
    values = values.clamp_min(1e-4 * values[..., -1:] + 1e-12)[..., None]
    return values, projected.mT @ vectors / values.mT.sqrt()
