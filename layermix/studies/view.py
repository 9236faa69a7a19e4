"""One dataset at one site, held on the device for the studies of one layer."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.fitting.evaluation import Evaluation
from layermix.fitting.fitter import Fitter
from layermix.numerics.metrics import auroc
from layermix.numerics.scaler import Scaler
from layermix.numerics.solver import fit_logistic
from layermix.probes import Probe
from layermix.probes.base import PAPER_C


class View:
    """One dataset at one site, on the device, with its outer folds."""

    def __init__(self, evaluation: Evaluation, site: Site) -> None:
        self.evaluation, self.site, device = evaluation, site, evaluation.fitter.processes.device
        self.x = evaluation.data.activations.read([site])[:, 0].to(device).float()
        self.labels = evaluation.data.columns["labels"].to(device)
        self.folds = torch.from_numpy(evaluation.outer.folds).to(device)
        self.tests = torch.from_numpy(evaluation.outer.tests).to(device)

    @cached_property
    def trains(self) -> Tensor:
        """(fold, row) the training rows, less any that are wild."""
        return torch.stack([self._tame_among(rows) for rows in self.evaluation.outer.trains])

    @cached_property
    def tame(self) -> Tensor:
        """(row,) all but the wild rows, for what is measured on the whole dataset."""
        return self._tame_among(slice(None))

    @property
    def tame_data(self) -> tuple[Tensor, Tensor]:
        """The states and the labels of the `tame` rows."""
        return self.x[self.tame], self.labels[self.tame]

    def _tame_among(self, rows: np.ndarray | slice) -> Tensor:
        kept = self.evaluation.data.subset(rows).tame_rows([self.site])
        return torch.from_numpy(np.isin(np.arange(len(self.x)), kept)).to(self.x.device)

    def standardised(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each fold, its training mask and all rows scaled by the training rows."""
        for train in self.trains:
            yield train, Scaler.of(self.x[train])(self.x)

    def fold_auroc(self, scores: Tensor) -> np.ndarray:
        """(..., fold) on each fold's test rows, from (..., fold, row) or (row,) scores."""
        return auroc(scores, self.labels, self.tests).cpu().double().numpy()

    def held_out(self, scores: Tensor) -> np.ndarray:
        """(row,) each row's score from the fold that tests it, from (fold, row)."""
        return scores.gather(0, self.folds[None])[0].cpu().numpy()

    def l2lr(self, C: float = PAPER_C) -> Tensor:
        """(fold, row) logits."""
        return fit_logistic(self.x, self.labels, ~self.tests.T, C).logits.T

    @property
    def at(self) -> dict[str, Any]:
        """The arguments that make a probe read this site."""
        return {"layer": self.site.layer, "pooling": self.site.pooling}

    def fitted(self, probe: Probe, masks: Tensor) -> Tensor:
        """A quick probe's logits for all rows, in the shape of (..., row) training masks."""
        fitter, data = Fitter(processes=Processes(self.x.device)), self.evaluation.data
        trains = masks.reshape(-1, len(self.x)).cpu().numpy()
        probes = [fitter.fit(probe, data.subset(train)).to(self.x.device) for train in trains]
        with torch.no_grad():
            return torch.stack([one(self.x[:, None]) for one in probes]).view(masks.shape)

    def draw(self, count: int, draws: int) -> Tensor:
        """(draw, fold, row) masks of `count` training rows: whole groups, and both classes."""
        data, masks = self.evaluation.data, np.zeros((draws, *self.tests.shape), dtype=bool)
        for draw, fold in np.ndindex(masks.shape[:2]):
            random = np.random.default_rng([data.seed, draw, fold])
            rows = random.permutation(np.flatnonzero(self.evaluation.outer.folds != fold))
            turns = random.random(data.groups.max() + 1)[data.groups[rows]]
            rows = rows[turns.argsort(kind="stable")]
            firsts = [rows[data.labels[rows] == label][0] for label in (0, 1)]
            masks[draw, fold, [*firsts, *rows[~np.isin(rows, firsts)][: count - 2]]] = True
        return torch.from_numpy(masks).to(self.x.device)

    def sizes(self, counts: Sequence[int]) -> list[int]:
        """Those of `counts` that every fold's training rows can supply."""
        most = int((~self.tests).sum(dim=1).min())
        return [count for count in counts if count <= most] or [most]


def logits_of(x: Tensor, labels: Tensor, masks: Tensor, C: float = PAPER_C) -> Tensor:
    """L2-LR's logits for all rows, under (..., row) training masks of the same shape."""
    return fit_logistic(x, labels, masks.reshape(-1, len(x)).T, C).logits.T.reshape(masks.shape)


def spread(areas: np.ndarray) -> dict[str, float]:
    """The mean AUROC, and one standard deviation to each side."""
    mean, deviation = float(areas.mean()), float(areas.std())
    return {"auroc": mean, "minus_sd": mean - deviation, "plus_sd": mean + deviation}
