"""Semantic entropy probes (Kossen et al. 2024)."""

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch, States
from layermix.datamodules.module import Supply
from layermix.probes.base import PAPER_C
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.linear import FeatureProbe

BAND = 5


class SEP(FeatureProbe):
    """Logistic regression on the best band of five or more adjacent layers, side by side.

    Args:
        entropy: The column of semantic entropies, as `generate` writes it. The probe learns to
            predict high ones. With `null` it learns the labels: the authors' accuracy probe.
    """

    cross_layer = True

    def __init__(
        self, entropy: str | None = "entropy", C: float = 1.0, pooling: Pooling = "last"
    ) -> None:
        super().__init__(C, None, pooling)
        self.entropy = entropy

    def check(self, supply: Supply) -> None:
        if self.entropy is None:
            return
        if self.entropy not in supply.columns:
            raise NotApplicable(
                f"SEP needs a column {self.entropy!r} of semantic entropies. `layermix generate "
                "--sampling.n 10` writes one. Or use the accuracy probe, `sep_accuracy`."
            )
        column = supply.columns[self.entropy]
        if not (
            column.is_floating_point() and column.isfinite().all() and column.min() < column.max()
        ):
            raise NotApplicable(
                f"SEP needs a number in every row of column {self.entropy!r}, not all equal."
            )

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        sites = self.candidates(data.activations.sites)
        if self.entropy is None:
            scores = scorer(sites, PAPER_C)
        else:
            targets, rows = np.zeros_like(data.labels), data.train_rows
            targets[rows] = binarise(data.columns[self.entropy][rows.tolist()]).numpy()
            try:
                folds = data.cv.inner(targets, data.groups, rows, data.seed)
            except InputError as error:  # its words are about labels
                raise NotApplicable(
                    f"SEP needs more rows of both high and low {self.entropy!r}: "
                    f"{targets.sum()} of {len(rows)} training rows are high."
                ) from error
            scores = scorer.against(targets, folds)(sites, PAPER_C)
        merit, least = scores.auroc.mean(axis=1), min(BAND, len(sites))
        # A band of twice the least length splits into two, of which one is at least as good.
        lengths = range(least, 2 * least)
        bands = [slice(at, at + n) for n in lengths for at in range(len(sites) - n + 1)]
        return sites[max(bands, key=lambda band: merit[band].mean())]

    def solve(self, states: States, batch: Batch) -> None:
        targets = batch["labels"] if self.entropy is None else binarise(batch[self.entropy])
        super().solve(states, {**batch, "labels": targets})


def binarise(entropies: Tensor) -> Tensor:
    """(row,) 1 above the best of 100 even cuts: the one with the least error within both sides."""
    cuts = torch.linspace(0, 1, 101).to(entropies)[:-1, None]
    high = entropies > entropies.min() + cuts * (entropies.max() - entropies.min())
    # The error within the sides is least where the spread between them is greatest.
    count, excess = high.sum(dim=1), high.to(entropies) @ (entropies - entropies.mean())
    return high[(excess.square() / (count * (len(entropies) - count)).clamp_min(1)).argmax()].long()
