"""Token units: flat arrays with row offsets, so that no probe is ragged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from layermix.core.overlap import overlap
from layermix.core.rows import Row
from layermix.core.sentences import sentences


@dataclass(frozen=True)
class Units:
    """Where each token of some rows' responses stands.

    Attributes:
        offsets: (row + 1,) a row's tokens are `offsets[row]` to `offsets[row + 1]`.
        ranges: (token, 2) characters of the response.
        sentences: (token,) the number of its sentence within the row.
        labels: (token,) 1 within a true span, and NaN in a row that nobody marked.
        overlap: (token, feature) how its word stands to the context.
    """

    offsets: np.ndarray
    ranges: np.ndarray
    sentences: np.ndarray
    labels: np.ndarray
    overlap: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Row], ranges: Sequence[np.ndarray]) -> Self:
        numbers, labels = [], []
        for row, own in zip(rows, ranges, strict=True):
            starts = [start for start, _ in sentences(row.response)[1:]]
            numbers.append(np.searchsorted(starts, own[:, 1]))
            spans = np.array(row.spans or (), dtype=np.int64).reshape(-1, 2)
            within = (own[:, :1] < spans[:, 1]) & (own[:, 1:] > spans[:, 0])
            labels.append(np.full(len(own), np.nan) if row.spans is None else within.any(axis=1))
        offsets = np.cumsum([0, *map(len, ranges)])
        overlaps = list(map(overlap, rows, ranges, strict=True))
        return cls(offsets, *map(np.concatenate, (ranges, numbers, labels, overlaps)))

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' tokens."""
        return spread(self.offsets[rows], np.diff(self.offsets)[rows])

    def span(self, row: int) -> slice:
        return slice(self.offsets[row], self.offsets[row + 1])

    def batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Each token's `owners` and `sentences`, numbered within the batch, and its own columns."""
        tokens = self.tokens(rows)
        owners = np.repeat(np.arange(len(rows)), np.diff(self.offsets)[rows])
        opens = np.diff(owners, prepend=0) | np.diff(self.sentences[tokens], prepend=0)
        opens[0] = 0
        return {
            "owners": torch.from_numpy(owners),
            "sentences": torch.from_numpy(np.cumsum(opens != 0)),
            "overlap": torch.from_numpy(self.overlap[tokens]),
            "token_labels": torch.from_numpy(self.labels[tokens]).float(),
        }


def spread(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
