"""Noticing inputs that lie far from a detector's training rows."""

import logging
import threading
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from layermix.datamodules.batches import Batch
from layermix.numerics.algebra import principal_axes
from layermix.numerics.scaler import Scaler

AXES = 64
SAMPLE_ROWS = 4000
QUANTILE = 0.99
ALARMING_SHARE, FEWEST_ROWS = 0.2, 20

log = logging.getLogger(__name__)


class Familiarity(nn.Module):
    """How much of a probe's middle site lies outside the training rows' principal axes."""

    axes: Tensor
    limit: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scaler = Scaler(width)
        self.register_buffer("axes", torch.zeros(width, min(AXES, width // 4)))
        self.register_buffer("limit", torch.tensor(torch.inf))

    def fit(self, batches: Iterable[Batch]) -> None:
        """The axes come from half of the groups, and the limit from the other half."""
        parts = [(_summary(batch), batch["groups"]) for batch in batches]
        states, groups = map(torch.cat, zip(*parts, strict=True))
        odd = groups.unique(return_inverse=True)[1] % 2 == 1
        if odd.any():
            self.scaler.fit(states.split(256))
            axes = principal_axes(self.scaler(states[~odd]), AXES)[1][:, : self.axes.shape[1]]
            self.axes[:, : axes.shape[1]] = axes
            self.limit = self._distance(states[odd]).quantile(QUANTILE, interpolation="higher")

    def forward(self, batch: Batch) -> Tensor:
        """(batch,) True where a row lies beyond 99% of the training rows."""
        return self._distance(_summary(batch)) > self.limit

    def _distance(self, states: Tensor) -> Tensor:
        x = self.scaler(states)
        return (x - x @ self.axes @ self.axes.T).norm(dim=1)


def _summary(batch: Batch) -> Tensor:
    """(batch, width) the middle site, or its mean over each row's tokens."""
    states = batch["hidden"][:, batch["hidden"].shape[1] // 2]
    if "owners" not in batch:
        return states.clone()
    counts = batch["owners"].unique_consecutive(return_counts=True)[1].tolist()
    return torch.stack([row.mean(dim=0, dtype=torch.float32) for row in states.split(counts)])


class Watchman:
    """Warns once, when enough rows have been seen and too many of the latest are unfamiliar."""

    def __init__(self) -> None:
        self._far = self._rows = 0
        self._warned, self._lock = False, threading.Lock()

    def note(self, unfamiliar: np.ndarray) -> None:
        with self._lock:
            far, rows = self._far + int(unfamiliar.sum()), self._rows + len(unfamiliar)
            self._far, self._rows = (far, rows) if rows < FEWEST_ROWS else (0, 0)
            if self._warned or rows < FEWEST_ROWS or far <= ALARMING_SHARE * rows:
                return
            self._warned = True
        log.warning(
            "%d of %d rows lie far from what the detector was trained on, where 1%% is usual. Its "
            "scores and threshold may not hold for them: label a few hundred and run `layermix "
            "adapt`.",
            far,
            rows,
        )
