"""Hidden states of many rows, read by row and site from memory or from mapped files."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.sites import Origin, Site
from layermix.datamodules.units import spread
from layermix.numerics.kernels import allocate
from layermix.numerics.outliers import LARGEST

CHUNK_BYTES = 2**24
RUN_BYTES = 2**16


class Block(NamedTuple):
    """Some rows' states: `hidden` is (site, unit, width), dense, with `width` innermost."""

    sites: Sequence[Site]
    hidden: Tensor
    verify: Callable[[Site], bool] | None = None
    """Whether a site is as it was written."""


class Activations:
    """A (row, site, width) array that is spread over blocks and never copied whole.

    Sites that keep every token have several units a row, and read as (token, site, width).

    Args:
        blocks: Where the states lie.
        places: (row, 3): each row's block, its first unit there, and its count of units.
        sites: The sites that every block holds.
        origin: None for activations made elsewhere.
        repair: Gives the same rows anew, after a block has failed its check.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        places: np.ndarray,
        sites: Sequence[Site],
        origin: Origin | None = None,
        repair: Callable[[], Activations] | None = None,
    ) -> None:
        self.blocks, self.places, self.sites, self.origin = blocks, places, list(sites), origin
        self.width, self.dtype = blocks[0].hidden.shape[-1], blocks[0].hidden.dtype
        self.windows: dict[int, Activations] = {}
        """For a row whose context did not fit at once, its states under the other windows."""
        self._repair, self._lock = repair, threading.Lock()
        self._repaired: Activations | None = None
        self._column = {site: column for column, site in enumerate(sites)}
        self._sound: set[Site] = set()

        # Seen as a plain list of vectors, a block yields any rows and sites in one index_select.
        self._vectors = [
            block.hidden.as_strided(
                (block.hidden.numel() // self.width, self.width), (self.width, 1)
            )
            for block in blocks
        ]
        strides = np.array([block.hidden.stride()[:2] for block in blocks]) // self.width
        positions = np.array([[list(block.sites).index(s) for s in sites] for block in blocks])
        self._site_start, self._unit_stride = positions * strides[:, :1], strides[:, 1]

    @classmethod
    def from_array(cls, hidden: Tensor | np.ndarray) -> Self:
        """Wrap a (row, layer, width) array. Its states count as `last`-pooled."""
        hidden = torch.as_tensor(hidden)
        hidden = hidden.detach().cpu().contiguous()
        require_usable(hidden)
        sites, rows = [Site(layer) for layer in range(hidden.shape[1])], np.arange(len(hidden))
        places = np.stack([np.zeros_like(rows), rows, np.ones_like(rows)], axis=1)
        return cls([Block(sites, hidden.transpose(0, 1))], places, sites)

    def take(self, rows: np.ndarray) -> Activations:
        """Some of the rows, with nothing copied."""
        used, numbers = np.unique(self.places[rows, 0], return_inverse=True)
        places, blocks = np.c_[numbers, self.places[rows, 1:]], [self.blocks[n] for n in used]
        return Activations(
            blocks, places, self.sites, self.origin, lambda: self._checked(self.sites).take(rows)
        )

    def followed_by(self, other: Activations) -> Activations:
        """These rows and then the other's, with nothing copied."""
        if (other.sites, other.width, other.dtype) != (self.sites, self.width, self.dtype):
            raise InputError("The datasets' activations differ in their layers, width or dtype.")
        first, second = self._checked(self.sites), other._checked(self.sites)
        places = np.concatenate([first.places, np.add(second.places, (len(first.blocks), 0, 0))])
        return Activations([*first.blocks, *second.blocks], places, self.sites, self.origin)

    def __len__(self) -> int:
        return len(self.places)

    def __getstate__(self) -> dict[str, object]:
        """For the processes that Lightning spawns."""
        sound = self._checked(self.sites)
        blocks = [Block(block.sites, block.hidden) for block in sound.blocks]
        return {"arguments": (blocks, sound.places, self.sites, self.origin), "more": self.windows}

    def __setstate__(self, state: dict) -> None:
        Activations.__init__(self, *state["arguments"])
        self.windows = state["more"]

    @property
    def layers(self) -> list[int]:
        return sorted({site.layer for site in self.sites})

    def row_bytes(self, sites: Sequence[Site]) -> int:
        return int(self.places[:, 2].mean() * len(sites) * self.width * self.dtype.itemsize)

    def chunk_rows(self, sites: Sequence[Site]) -> int:
        """How many rows to read at a time when passing over all of them."""
        return min(1024, max(1, CHUNK_BYTES // self.row_bytes(sites)))

    def chunks(self, sites: Sequence[Site], rows: np.ndarray | None = None) -> Iterator[Tensor]:
        """One pass over `rows`, as (chunk, site, width) pieces of bounded size."""
        for chunk in cut(np.arange(len(self)) if rows is None else rows, self.chunk_rows(sites)):
            yield self.read(sites, chunk)

    def read(
        self, sites: Sequence[Site], rows: np.ndarray | None = None, *, pin: bool = False
    ) -> Tensor:
        """Copy out (unit, site, width) in the stored precision, into pinned memory if `pin`."""
        if (sound := self._checked(sites)) is not self:
            return sound.read(sites, rows, pin=pin)
        blocks, units, counts = (self.places if rows is None else self.places[rows]).T
        if sites[0].pooling == "tokens":
            blocks, units = np.repeat(blocks, counts), spread(units, counts)
        starts = self._site_start[:, [self._column[site] for site in sites]]
        vectors = torch.from_numpy(starts[blocks] + (units * self._unit_stride[blocks])[:, None])
        shape = len(units), len(sites), self.width
        out = (
            torch.empty(shape, dtype=self.dtype, pin_memory=True)
            if pin
            else allocate(shape, self.dtype)
        )

        # Long runs of rows from one block are copied once, straight into place.
        edges = np.flatnonzero(np.diff(blocks, prepend=-1, append=-1)).tolist()
        if len(edges) <= 2 + out.nbytes // RUN_BYTES:
            for start, stop in pairwise(edges):
                source, place = self._vectors[blocks[start]], out[start:stop].view(-1, self.width)
                torch.index_select(source, 0, vectors[start:stop].flatten(), out=place)
            return out
        for block in np.unique(blocks):
            targets = torch.from_numpy(np.flatnonzero(blocks == block))
            states = self._vectors[block].index_select(0, vectors[targets].flatten())
            out.index_copy_(0, targets, states.view(-1, *shape[1:]))
        return out

    def _checked(self, sites: Sequence[Site]) -> Activations:
        """These activations or, if a first look at `sites` finds damage, their replacement."""
        with self._lock:
            if self._repaired is None and self._repair and not self._sound.issuperset(sites):
                # A list, so that every damaged block is found before any is replaced.
                checks = [b.verify(site) for b in self.blocks if b.verify for site in sites]
                if all(checks):
                    self._sound.update(sites)
                else:
                    self._repaired = self._repair()
        return self if self._repaired is None else self._repaired._checked(sites)


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive pieces of at most `size`."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def require_usable(hidden: Tensor) -> None:
    """Raise unless `hidden` is (row, layer, width) and finite."""
    if hidden.ndim != 3 or not hidden.is_floating_point() or not hidden.numel():
        raise InputError(
            "`hidden` must hold floats in the shape (rows, layers, width), but it is "
            f"{hidden.dtype} {tuple(hidden.shape)}. For one layer, use hidden[:, None]."
        )
    # The extremes carry any inf or NaN, and need no second array of the same size.
    extremes = hidden.amax(dim=-1).maximum(-hidden.amin(dim=-1)).float()
    if (bad := ~(extremes < LARGEST)).any():
        layer, row = bad.T.nonzero()[0].tolist()
        fault = f"too large (over {LARGEST:g})" if extremes[row, layer].isfinite() else "not finite"
        raise InputError(
            f"Row {row} (counted from 0) is {fault} at layer {layer}. Remove the row or "
            "extract it again."
        )
