"""Batches read by index: from a copy on the device if it fits, else from the mapped cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules.activations import Activations
from layermix.numerics.kernels import allocate

Batch = dict[str, Tensor]
HOST_BYTES = 2**29


class Batches:
    """An iterable that Lightning takes in place of a DataLoader.

    Args:
        activations: The states.
        sites: Which of them go into `hidden`, (batch, site, width).
        columns: (row,) arrays that each batch carries by name.
        rows: The rows that the batches draw on.
        schedule: Returns one epoch: for each batch, positions in `rows`.
        device: Where the batches are used.
        reused: Whether there will be several epochs, so that a copy can pay for itself.
    """

    def __init__(
        self,
        activations: Activations,
        sites: Sequence[Site],
        columns: Mapping[str, Tensor],
        rows: np.ndarray,
        schedule: Callable[[], Sequence[np.ndarray]],
        device: torch.device,
        reused: bool = False,
    ) -> None:
        self.activations, self.sites, self.columns = activations, sites, columns
        self.rows, self.schedule, self.device = rows, schedule, device
        self.length = len(schedule())
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else HOST_BYTES
        fits = len(rows) * activations.row_bytes(sites) <= room
        self.resident = self._copy_to_device() if reused and fits else None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        if self.resident is not None or self.device.type == "cpu":
            yield from map(self._read, self.schedule())
            return
        # A thread reads the next batch into pinned memory while the device works on this one.
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for positions in self.schedule():
                ready, ahead = ahead, reader.submit(self._read, positions)
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()

    def _read(self, positions: np.ndarray) -> Batch:
        rows = self.rows[positions]
        if self.resident is None:
            hidden = self.activations.read(self.sites, rows, pin=self.device.type == "cuda")
        else:
            hidden = self.resident.index_select(0, torch.from_numpy(positions).to(self.device))
        index = torch.from_numpy(rows)
        columns = {name: column.index_select(0, index) for name, column in self.columns.items()}
        return {**columns, "rows": index, "hidden": hidden}

    def _copy_to_device(self) -> Tensor:
        shape = len(self.rows), len(self.sites), self.activations.width
        copy = allocate(shape, self.activations.dtype, self.device)
        parts = copy.split(self.activations.chunk_rows(self.sites))
        for part, chunk in zip(parts, self.activations.chunks(self.sites, self.rows), strict=True):
            part.copy_(chunk)
        return copy
