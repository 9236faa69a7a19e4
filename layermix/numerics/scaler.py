"""Standardisation as a module, so that it is saved with the probe."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from layermix.numerics.kernels import allocate, centred
from layermix.numerics.outliers import FEWEST, centre_of, distances, is_wild, reach


class Scaler(nn.Module):
    """Centres and scales each channel of a row of this shape, in float32."""

    mean: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """Fitted to `rows`, on their device."""
        scaler = cls(*rows.shape[1:]).to(rows.device)
        scaler.fit(rows.split(256))
        return scaler

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.requires_grad:
            return ((hidden - self.mean) / self.scale).to(self.mean.dtype)
        out = allocate(hidden.shape, self.mean.dtype, hidden.device)
        return centred(hidden, self.mean, out).div_(self.scale)

    def fit(self, chunks: Iterable[Tensor]) -> None:
        """One pass over (chunk, site, width) pieces, merged by Chan's formula.

        Wild rows do not count, or one of them would squeeze all others into a point.
        """
        count, mean, squares = 0, torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        seen, reached = 0, self.mean.new_zeros(())
        for chunk in chunks:
            if not seen:  # measured from a median, a constant channel is exactly zero
                self.mean.copy_(centre_of(chunk.reshape(len(chunk), -1)).view_as(self.mean))
            chunk = chunk.to(self.mean.device).sub(self.mean).to(self.mean.dtype)
            lengths = distances(chunk.reshape(len(chunk), -1), seen)
            seen += len(chunk)
            if len(chunk) >= FEWEST:
                reached = reached.maximum(reach(lengths))
            if (wild := is_wild(lengths, reached)[:, 0]).any():
                chunk = chunk[~wild]
            if not (size := len(chunk)):
                continue
            chunk_mean = chunk.mean(dim=0)
            shift = chunk_mean - mean
            squares += chunk.sub_(chunk_mean).square_().sum(dim=0)
            squares += shift.square() * (count * size / (count + size))
            count += size
            mean += shift * (size / count)
        self.mean += mean
        self.scale.copy_((squares / count).sqrt().where(squares > 0, 1))
