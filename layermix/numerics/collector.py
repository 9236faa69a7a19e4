"""Keeping a few numbers from each of many batches."""

from array import array

import numpy as np
from torch import Tensor


class Collector:
    """Growing columns, one for each of `array`'s type codes in `types`.

    A small tensor kept from each batch would stop the batches' memory being reused, and cost
    gigabytes on many rows.
    """

    def __init__(self, types: str) -> None:
        self._columns = [array(code) for code in types]

    def add(self, *parts: Tensor | np.ndarray) -> None:
        """Extend the first columns, each by its one-dimensional part."""
        for column, part in zip(self._columns, parts, strict=False):
            column.extend(part.tolist())

    def columns(self) -> list[np.ndarray]:
        return [np.array(column) for column in self._columns]
