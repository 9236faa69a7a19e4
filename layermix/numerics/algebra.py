"""Krylov methods. They need only products with a matrix, so no covariance is ever formed."""

from collections.abc import Callable

import torch
from torch import Tensor

from layermix.numerics.kernels import product

Operator = Callable[[Tensor], Tensor]
PCA_STEPS = 4


def conjugate_gradients(apply: Operator, target: Tensor, steps: int) -> Tensor:
    """Solve A x = target within the Krylov space of at most `steps` dimensions."""
    solution, residual, direction = torch.zeros_like(target), target, target
    seen, goal = target[None][:0], 1e-11 * target @ target
    for _ in range(min(steps, len(target))):
        if (size := residual @ residual) <= goal:
            break
        seen, moved = torch.cat([seen, residual[None] / size.sqrt()]), apply(direction)
        length = size / (direction @ moved)
        solution, residual = solution + length * direction, residual - length * moved
        # In float32 the residuals soon stop being orthogonal unless they are made so.
        residual = residual - seen @ residual @ seen
        direction = residual + residual @ residual / size * direction
    return solution


def ritz_pairs(apply: Operator, start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Eigenvalues, descending, and (width, pair) eigenvectors of a symmetric operator.

    Block Lanczos from the (width, block) `start`: the pairs at both ends converge first.
    """
    basis = images = start[:, :0]
    block, width = start, len(start)
    for _ in range(steps):
        block = block[:, : width - basis.shape[1]]
        for _ in range(2):  # once is not enough when the block lies almost inside the basis
            block = torch.linalg.qr(block - product(basis, product(basis.T, block))).Q
        basis, block = torch.cat([basis, block], dim=1), apply(block)
        images = torch.cat([images, block], dim=1)
        if basis.shape[1] == width:
            break
    values, vectors = torch.linalg.eigh(product(basis.T, images))
    return values.flip(0), product(basis, vectors.flip(1))


def random_block(like: Tensor, rows: int, count: int) -> Tensor:
    """The same (rows, count) noise every time, on the device of `like`."""
    return torch.randn(rows, count, generator=torch.Generator().manual_seed(0)).to(like)


def principal_axes(x: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Singular values and (width, axis) right singular vectors of (row, width) `x`.

    At most `count`, largest first, and none that is only rounding noise.
    """
    tall = x if len(x) >= x.shape[1] else x.T  # work on the shorter side
    side = tall.shape[1]
    if count and 2 * PCA_STEPS * (count + 12) < side:
        start = product(tall.T, random_block(x, len(tall), count + 12))
        values, vectors = ritz_pairs(lambda v: product(tall.T, product(tall, v)), start, PCA_STEPS)
    else:
        values, vectors = (part.flip(-1) for part in torch.linalg.eigh(product(tall.T, tall)))
    kept = max(1, min(count or side, int((values > 1e-6 * values[0]).sum())))
    singular, vectors = values[:kept].clamp_min(1e-30).sqrt(), vectors[:, :kept]
    return singular, vectors if tall is x else product(tall, vectors) / singular


def gram_norm_squared(x: Tensor) -> Tensor:
    """‖XᵀX‖², from strips of one triangle of the smaller Gram matrix."""
    x, total = x if len(x) <= x.shape[1] else x.T, x.new_zeros(())
    for start in range(0, len(x), 256):
        strip = product(x[start : start + 256], x[start:].T).square()
        total += 2 * strip.sum() - strip[:, :256].sum()
    return total
