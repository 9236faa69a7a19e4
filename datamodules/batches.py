"""Batches read by index: from a copy on the device if it fits, else from the mapped cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules.activations import Activations
from layermix.datamodules.units import Units
from layermix.numerics.kernels import allocate

Batch = dict[str, Any]
HOST_BYTES = 2**29


@dataclass(frozen=True)
class States:
    """The (row, site, width) states of some rows, which are read only when they are asked for."""

    activations: Activations
    sites: Sequence[Site]
    rows: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, sites: Sequence[Site]) -> States:
        return replace(self, sites=sites)

    def chunks(self) -> Iterator[Tensor]:
        return (chunk.to(self.device) for chunk in self.activations.chunks(self.sites, self.rows))

    def whole(self) -> Tensor:
        if self.device.type == "cpu":
            return self.activations.read(self.sites, self.rows)
        shape = len(self.rows), len(self.sites), self.activations.width
        copy = allocate(shape, self.activations.dtype, self.device)
        parts = copy.split(self.activations.chunk_rows(self.sites))
        for part, chunk in zip(parts, self.chunks(), strict=True):
            part.copy_(chunk)
        return copy


def room_on(device: torch.device) -> int:
    """Bytes that one array may take there."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else HOST_BYTES


class Batches:
    """An iterable that Lightning takes in place of a DataLoader.

    Args:
        states: What goes into `hidden`, (batch, site, width).
        columns: (row,) arrays that each batch carries by name.
        schedule: Returns one epoch: for each batch, positions in `states.rows`.
        units: The tokens, if the sites keep every one. `hidden` is then (token, site, width).
        reused: Whether there will be several epochs, so that a copy can pay for itself.
    """

    def __init__(
        self,
        states: States,
        columns: Mapping[str, Tensor],
        schedule: Callable[[], Sequence[np.ndarray]],
        units: Units | None = None,
        reused: bool = False,
    ) -> None:
        self.states, self.columns, self.schedule, self.units = states, columns, schedule, units
        self.length = len(schedule())
        fits = len(states) * states.activations.row_bytes(states.sites) <= room_on(states.device)
        self.resident = states.whole() if reused and fits and not units else None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        if self.resident is not None or self.states.device.type == "cpu":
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
        activations, sites, device = self.states.activations, self.states.sites, self.states.device
        batch = columns_of(self.columns, rows := self.states.rows[positions])
        if self.resident is None:
            batch["hidden"] = activations.read(sites, rows, pin=device.type == "cuda")
        else:
            batch["hidden"] = self.resident.index_select(0, torch.from_numpy(positions).to(device))
        if self.units:
            batch |= self.units.batch(rows)
        if more := activations.windows:
            batch["windows"] = {at: more[r].read(sites) for at, r in enumerate(rows) if r in more}
        return batch


class OneBatch:
    """A loader of one batch. Lightning would take a list for a list of loaders."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Batch]:
        yield self.batch


def columns_of(columns: Mapping[str, Tensor], rows: np.ndarray) -> Batch:
    index = torch.from_numpy(rows)
    return {name: cells.index_select(0, index) for name, cells in columns.items()} | {"rows": index}


def across_windows(forward: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """(batch,) logits. A row read in several windows is as sound as the best of them shows."""
    logits = forward(batch["hidden"]).float()
    for position, hidden in batch.get("windows", {}).items():
        logits[position] = logits[position].minimum(forward(hidden).min())
    return logits
