"""Hidden states of many rows, read by row and site from memory or from mapped files."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.sites import Origin, Site
from layermix.numerics.kernels import allocate

CHUNK_BYTES = 2**24
RUN_BYTES = 2**16


class Block(NamedTuple):
    """Some rows' states: `hidden` is (site, row, width), dense, with `width` innermost."""

    sites: Sequence[Site]
    hidden: Tensor


class Activations:
    """A (row, site, width) array that is spread over blocks and never copied whole.

    Args:
        blocks: Where the states lie.
        places: (row, 2): each row's block, and its position in that block.
        sites: The sites that every block holds.
        origin: None for activations made elsewhere.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        places: np.ndarray,
        sites: Sequence[Site],
        origin: Origin | None = None,
    ) -> None:
        self.blocks, self.places, self.sites, self.origin = blocks, places, list(sites), origin
        self.width, self.dtype = blocks[0].hidden.shape[-1], blocks[0].hidden.dtype
        self._column = {site: column for column, site in enumerate(sites)}
        self._block = places[:, 0]

        # Seen as a plain list of vectors, a block yields any rows and sites in one index_select.
        self._vectors = [
            hidden.as_strided((hidden.numel() // self.width, self.width), (self.width, 1))
            for _, hidden in blocks
        ]
        strides = np.array([hidden.stride()[:2] for _, hidden in blocks]) // self.width
        positions = np.array([[list(held).index(site) for site in sites] for held, _ in blocks])
        self._site_start = positions * strides[:, :1]  # (block, site)
        self._row_start = places[:, 1] * strides[self._block, 1]  # (row,)

    @classmethod
    def from_array(cls, hidden: Tensor | np.ndarray) -> Self:
        """Wrap a (row, layer, width) array. Its states count as `last`-pooled."""
        hidden = torch.as_tensor(hidden)
        if hidden.ndim != 3 or not hidden.is_floating_point() or not hidden.numel():
            raise InputError(
                "`hidden` must hold floats in the shape (rows, layers, width), but it is "
                f"{hidden.dtype} {tuple(hidden.shape)}. For one layer, use hidden[:, None]."
            )
        hidden = hidden.detach().cpu().contiguous()
        sites = [Site(layer) for layer in range(hidden.shape[1])]
        require_finite(hidden, sites, range(len(hidden)), "Remove the row or extract it again.")
        places = np.stack([np.zeros(len(hidden), int), np.arange(len(hidden))], axis=1)
        return cls([Block(sites, hidden.transpose(0, 1))], places, sites)

    def followed_by(self, other: "Activations") -> "Activations":
        """These rows and then the other's, with nothing copied."""
        if (other.sites, other.width, other.dtype) != (self.sites, self.width, self.dtype):
            raise InputError("The datasets' activations differ in their layers, width or dtype.")
        places = np.concatenate([self.places, np.add(other.places, (len(self.blocks), 0))])
        return Activations([*self.blocks, *other.blocks], places, self.sites, self.origin)

    def __len__(self) -> int:
        return len(self._block)

    @property
    def layers(self) -> list[int]:
        return sorted({site.layer for site in self.sites})

    def row_bytes(self, sites: Sequence[Site]) -> int:
        return len(sites) * self.width * self.dtype.itemsize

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
        """Copy out (row, site, width) in the stored precision, into pinned memory if `pin`."""
        rows = np.arange(len(self)) if rows is None else rows
        blocks, shape = self._block[rows], (len(rows), len(sites), self.width)
        starts = self._site_start[:, [self._column[site] for site in sites]]
        vectors = torch.from_numpy(starts[blocks] + self._row_start[rows, None])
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


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive pieces of at most `size`."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def require_finite(hidden: Tensor, sites: Sequence[Site], rows: Sequence[int], fix: str) -> None:
    """Raise at the first layer of (row, site, width) `hidden` that holds an inf or a NaN."""
    # The extremes carry any inf or NaN, and need no second array of the same size.
    bad = ~(hidden.amax(dim=-1).isfinite() & hidden.amin(dim=-1).isfinite())
    if bad.any():
        site, row = min((sites[column], rows[row]) for row, column in bad.nonzero().tolist())
        raise InputError(f"Row {row} (counted from 0) is not finite at layer {site.layer}. {fix}")
