"""Noticing inputs that lie far from a detector's training rows."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.numerics.algebra import principal_axes
from layermix.numerics.scaler import Scaler

AXES = 64
SAMPLE_ROWS = 4000
QUANTILE = 0.99
ALARMING_SHARE = 0.2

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

    def fit(self, data: ActivationDataModule, sites: list[Site]) -> None:
        """The axes come from half of the groups, and the limit from the other half."""
        rows = np.random.default_rng(0).permutation(data.train_rows)[:SAMPLE_ROWS]
        states = data.activations.read([sites[len(sites) // 2]], rows)
        odd = np.unique(data.groups[rows], return_inverse=True)[1] % 2 == 1
        if odd.any():
            self.scaler.fit(states[:, 0].split(256))
            x = self.scaler(states[~odd, 0])
            axes = principal_axes(x, AXES)[1][:, : self.axes.shape[1]]
            self.axes[:, : axes.shape[1]] = axes
            self.limit = self._distance(states[odd]).quantile(QUANTILE, interpolation="higher")

    def forward(self, hidden: Tensor) -> Tensor:
        """(batch,) True where (batch, site, width) lies beyond 99% of the training rows."""
        return self._distance(hidden) > self.limit

    def _distance(self, hidden: Tensor) -> Tensor:
        x = self.scaler(hidden[:, hidden.shape[1] // 2])
        return (x - x @ self.axes @ self.axes.T).norm(dim=1)


def warn_if_unfamiliar(far: int, rows: int) -> None:
    if far > ALARMING_SHARE * rows:
        log.warning(
            "%d of %d rows lie far from what the detector was trained on, where 1%% is usual. Its "
            "scores and threshold may not hold for them: label a few hundred and run `layermix "
            "adapt`.",
            far,
            rows,
        )
