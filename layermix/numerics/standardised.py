"""A matrix as each of many regressions sees it, whether it fits in memory or not.

Shapes: `...` is any number of layers, and the last axis is the problem.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from layermix.numerics.kernels import allocate, bfloat16_pays, centred, product
from layermix.numerics.outliers import distances, wild_beside

PIECE = 2**21
"""So many values of a streamed matrix are in float32 at a time: few enough to stay in a cache."""


class Chunks(Protocol):
    """A (row, width) matrix that is too large to hold.

    Every iteration yields all its rows in order, as (rows, width) tensors of any float type and
    any number of rows, on the device that is to do the work.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    def __iter__(self) -> Iterator[Tensor]: ...


class Standardised:
    """Each problem's standardised matrix, with a column of ones, as a linear operator.

    A problem's mean and scale fold into its weights, so none of them copies the data.

    With `rough`, products may keep only three digits, where that makes them faster.

    Attributes:
        streamed: Whether each product reads the source again.
        weights: (..., row, problem) 1 for a problem's training rows, less any that are wild.
        sample: (..., row, width) the `picked` rows, centred, and zero where they are wild.
    """

    def __init__(
        self,
        source: Tensor | Chunks,
        centre: Tensor,
        labels: Tensor,
        masks: Tensor,
        picked: Tensor,
        rough: bool,
    ) -> None:
        self._source, self.centre, device = source, centre, centre.device
        self.streamed = not isinstance(source, Tensor)
        if isinstance(source, Tensor):
            self._kept = centred(source, centre, allocate(source.shape, torch.float32, device))
        self.weights = masks.float()
        lengths = self._measure(picked)
        if (wild := wild_beside(lengths, labels.to(device), masks)).any():
            self.weights = self.weights * ~wild
            self._measure(picked)
            self.sample *= ~wild[..., picked, :].any(dim=-1, keepdim=True)
        if rough and not self.streamed and bfloat16_pays(self._kept):
            self._kept = self._kept.bfloat16()

    def _pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """One pass: which rows each piece holds, and those rows centred, until the next piece."""
        if isinstance(self._source, Tensor):
            yield slice(0, None), self._kept
            return
        start, (total, width) = 0, self._source.shape
        room = allocate((max(PIECE // width, 256), width), torch.float32, self.centre.device)
        for chunk in self._source:
            for rows in chunk.split(len(room)):
                yield slice(start, start + len(rows)), centred(rows, self.centre, room[: len(rows)])
                start += len(rows)
        if start != total:
            raise ValueError(f"A pass gave {start} of {total} rows. Chunks must be replayable.")

    def _measure(self, picked: Tensor) -> Tensor:
        """Find the moments and the sample. Returns (..., row, 1) distances from the centre."""
        share = self.weights / self.weights.sum(dim=-2, keepdim=True)
        *layers, _, width = self.centre.shape
        mean = self.centre.new_zeros(*layers, width, share.shape[-1])
        # Made beforehand: small pieces that outlive large ones keep freed memory from being reused.
        lengths, square = mean.new_empty(*layers, len(picked), 1), torch.zeros_like(mean)
        self.sample, taken = mean.new_empty(*layers, int(picked.sum()), width), 0
        for rows, x in self._pieces():
            lengths[..., rows, :] = distances(x, rows.start)
            index = picked[rows].nonzero()[:, 0]
            self.sample.narrow(-2, taken, len(index)).copy_(x.index_select(-2, index))
            taken += len(index)
            mean += product(x.mT, share[..., rows, :])
            blocks = x.split(256, dim=-2), share[..., rows, :].split(256, dim=-2)
            for block, part in zip(*blocks, strict=True):
                square += product(block.square().mT, part)
        variance = square - mean.square()
        # A constant column gets scale 1 and weight 0, as in scikit-learn.
        self.mean, self.inverse_scale = mean, variance.rsqrt().where(variance > 1e-5 * square, 0)
        return lengths

    def forward(self, theta: Tensor) -> Tensor:
        """(..., width + 1, problem) parameters to (..., row, problem) logits, in memory."""
        raw, offset = self._raw(theta)
        return product(self._kept, raw.to(self._kept.dtype)).float().add_(offset)

    def backward(self, residual: Tensor) -> Tensor:
        """The transpose of `forward`."""
        raw = torch.zeros_like(self.mean)
        for rows, x in self._pieces():
            raw += product(x.mT, residual[..., rows, :].to(x.dtype))
        return self._standard(raw, residual.sum(dim=-2, keepdim=True))

    def there_and_back(
        self, theta: Tensor, residual: Callable[[slice, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """In one pass, `forward`, and `backward` of the `residual` of each piece's logits."""
        (raw, offset), logits = self._raw(theta), torch.empty_like(self.weights)
        back, total = torch.zeros_like(raw), torch.zeros_like(offset)
        for rows, x in self._pieces():
            logits[rows] = product(x, raw).add_(offset)
            part = residual(rows, logits[rows])
            back += product(x.mT, part)
            total += part.sum(dim=0)
        return logits, self._standard(back, total)

    def average(self, values: Tensor) -> Tensor:
        """Each problem's mean of (..., row, problem) values over its training rows."""
        return dot(self.weights, values) / self.weights.sum(dim=-2, keepdim=True)

    def _raw(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        raw = theta[..., :-1, :] * self.inverse_scale
        return raw, theta[..., -1:, :] - dot(self.mean, raw)

    def _standard(self, raw: Tensor, total: Tensor) -> Tensor:
        return torch.cat([(raw - self.mean * total) * self.inverse_scale, total], dim=-2)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Each problem's inner product."""
    return (a * b).sum(dim=-2, keepdim=True)
