"""A regression's matrix: held if it fits, and else read from the cache again for each pass."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from layermix.datamodules.batches import States, room_on
from layermix.numerics.kernels import allocate

HOST_BYTES = 2**31
"""What a fit may hold on a CPU: its matrix, and the solver's centred copy."""


class Features:
    """`compute` of some states, from (chunk, site, width) to (chunk, feature), as `Chunks`."""

    def __init__(self, states: States, compute: Callable[[Tensor], Tensor]) -> None:
        self.states, self.compute = states, compute
        first = states.activations.read(states.sites, states.rows[:1])
        sample = compute(first.to(states.device))
        self.shape, self.dtype = (len(states), sample.shape[1]), sample.dtype

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.compute, self.states.chunks())

    @property
    def fits(self) -> bool:
        device = self.states.device
        room = room_on(device) if device.type == "cuda" else HOST_BYTES
        return (
            self.shape[0] * self.shape[1] * (self.dtype.itemsize + torch.float32.itemsize) <= room
        )

    def whole(self) -> Tensor:
        if len(self.states) <= self.states.activations.chunk_rows(self.states.sites):
            return next(iter(self))
        matrix, start = allocate(self.shape, self.dtype, self.states.device), 0
        for chunk in self:
            matrix[start : start + len(chunk)] = chunk
            start += len(chunk)
        return matrix

    def matrix(self) -> Tensor | Features:
        """What the solver is best given."""
        return self.whole() if self.fits else self
