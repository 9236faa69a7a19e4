"""Scoring layers by cross-validation (stage 1 of Algorithm 1)."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import States, room_on
from layermix.numerics.metrics import auroc
from layermix.numerics.mixing import block_update
from layermix.numerics.solver import ROUGH, TOLERANCE, fit_path
from layermix.numerics.standardised import Chunks
from layermix.probes.features import Features

MOST_ROWS = 20_000

log = logging.getLogger(__name__)


class Partition(NamedTuple):
    """One cross-validation. Each fold trains on all of `among` that it does not test."""

    folds: np.ndarray
    """(row,) the fold that tests each row, or -1."""
    among: np.ndarray
    """(row,) True for the rows that may be trained on."""

    @classmethod
    def within(cls, data: ActivationDataModule) -> Self:
        """The inner folds of the training rows."""
        return cls(data.inner_folds(), np.isin(np.arange(len(data.labels)), data.train_rows))

    @property
    def tests(self) -> np.ndarray:
        """(fold, row)"""
        return self.folds == np.arange(self.folds.max() + 1)[:, None]

    @property
    def trains(self) -> np.ndarray:
        """(fold, row)"""
        return self.among & ~self.tests


class LayerScores(NamedTuple):
    """L2-LR, cross-validated at each site under one partition."""

    sites: list[Site]
    auroc: np.ndarray
    """(site, fold)"""
    logits: np.ndarray
    """(site, row) out of fold, and NaN for rows that no fold tests."""

    def best(self, count: int) -> list[Site]:
        """The sites with the highest mean AUROC, in the model's order."""
        ranked = np.argsort(-self.auroc.mean(axis=1), kind="stable")
        return [self.sites[index] for index in sorted(ranked[:count])]


class _Job(NamedTuple):
    site: Site
    Cs: tuple[float, ...]
    updates: bool


class _Scored(NamedTuple):
    areas: list[np.ndarray]
    """For each partition, (C, fold) AUROC."""
    logits: np.ndarray
    """(C, partition, row)"""


class LayerScorer:
    """Scores sites under the first of its partitions, or the one that `under` names.

    All partitions are solved together on first use, and remembered.

    Args:
        data: The states and labels.
        partitions: The default is the inner folds of the training rows.
        processes: The sites are dealt out among these.
        most_rows: Beyond this, a sample of whole groups stands for the rows.
        labels: (row,) to use in place of the data's.
    """

    def __init__(
        self,
        data: ActivationDataModule,
        partitions: Sequence[Partition] = (),
        processes: Processes | None = None,
        most_rows: float | None = None,
        labels: np.ndarray | None = None,
    ) -> None:
        self.data, self.processes = data, processes or Processes()
        self.labels = data.labels if labels is None else labels
        self._partitions, self._chosen = list(partitions), 0
        self._most_rows = most_rows or MOST_ROWS
        self._solved: dict[_Job, _Scored] = {}
        self._problems: list[_Problems] = []  # made on first use, and shared by all copies

    def under(self, partition: int) -> Self:
        other = copy.copy(self)
        other._chosen = partition
        return other

    def against(self, labels: np.ndarray, folds: np.ndarray) -> LayerScorer:
        """A scorer for other targets, on the same processes."""
        return LayerScorer(self.data, [Partition(folds, folds >= 0)], self.processes, labels=labels)

    def __call__(self, sites: Sequence[Site], C: float) -> LayerScores:
        return self.grid(sites, [C])[0]

    def grid(
        self, sites: Sequence[Site], Cs: Sequence[float], updates: bool = False
    ) -> list[LayerScores]:
        """Scores at each C. With `updates`, of what each site's block adds, under all poolings."""
        jobs = [_Job(site, tuple(Cs), updates) for site in sites]
        if lacking := [job for job in jobs if job not in self._solved]:
            for share in self.processes.each(partial(self._solve, self.processes.share(lacking))):
                self._solved.update(share)
        found = [self._solved[job] for job in jobs]
        return [
            LayerScores(
                list(sites),
                np.stack([own.areas[self._chosen][index] for own in found]),
                np.stack([own.logits[index, self._chosen] for own in found]),
            )
            for index in range(len(Cs))
        ]

    def _solve(self, jobs: Sequence[_Job]) -> dict[_Job, _Scored]:
        """Of jobs that differ only in their site."""
        if not jobs:
            return {}
        device, Cs = self.processes.device, jobs[0].Cs
        if not self._problems:
            partitions = self._partitions or [Partition.within(self.data)]
            self._problems.append(_Problems(self.labels, self._sampled(partitions), device))
        (problems,), together = self._problems, 1
        # A CPU is fastest with one layer in its cache, a GPU with as many as fit.
        if device.type == "cuda":
            rows, width = self._features(jobs[0]).shape
            floats = rows * (3 * width + 8 * problems.trains.shape[1] * len(Cs))
            together = max(1, min(room_on(device), 2**33) // (4 * floats))

        solved: dict[_Job, _Scored] = {}
        quiet = not self.processes.is_first
        for start in tqdm(range(0, len(jobs), together), "Scoring layers", disable=quiet, delay=3):
            batch = jobs[start : start + together]
            features = list(map(self._features, batch))
            hidden = (
                torch.stack([f.whole() for f in features]) if batch[1:] else features[0].matrix()
            )
            solved |= dict(zip(batch, problems.solve(hidden, Cs), strict=True))
        return solved

    def _features(self, job: _Job) -> Features:
        activations = self.data.activations
        sites = update_sites(job.site.layer, activations.sites) if job.updates else [job.site]
        states = States(activations, sites, self._problems[0].rows, self.processes.device)
        return Features(states, block_update if job.updates else lambda hidden: hidden[:, 0])

    def _sampled(self, partitions: Sequence[Partition]) -> Sequence[Partition]:
        groups, rows = self.data.groups, len(self.labels)
        if rows <= self._most_rows:
            return partitions
        # The draw looks at no label, so that no test row has a say in it.
        order = np.random.default_rng(self.data.seed).permutation(groups.max() + 1)[groups]
        kept = order <= np.sort(order)[int(self._most_rows) - 1]
        sampled = [
            Partition(np.where(kept, folds, -1), among & kept) for folds, among in partitions
        ]
        tests = (test for partition in sampled for test in partition.tests)
        if any(len(np.unique(self.labels[test])) < 2 for test in tests):
            return partitions
        log.info("Layers are chosen on a sample of %d of the %d rows.", kept.sum(), rows)
        return sampled


def update_sites(layer: int, available: Sequence[Site]) -> list[Site]:
    """A block's input under every pooling, then its output."""
    return sorted(site for site in available if site.layer in (layer - 1, layer))


class _Problems:
    """One regression for each fold of each partition, on the `rows` that any of them uses."""

    def __init__(
        self, labels: np.ndarray, partitions: Sequence[Partition], device: torch.device
    ) -> None:
        trains = np.concatenate([partition.trains for partition in partitions])
        tests = np.concatenate([partition.tests for partition in partitions])
        self.count, self.rows = len(labels), np.flatnonzero((trains | tests).any(axis=0))
        counts = [partition.folds.max() + 1 for partition in partitions]
        self.firsts = np.cumsum(counts) - counts
        folds = np.stack([partition.folds[self.rows] for partition in partitions])
        # (partition, row): the problem that tests each row, or -1.
        judges = np.where(folds >= 0, self.firsts[:, None] + folds, -1)
        # Rows outside a partition are an outer fold's test rows, which must not guide its fits.
        visible = np.repeat([partition.among for partition in partitions], counts, axis=0)
        self.labels, self.trains, self.visible, self.judges = (
            torch.from_numpy(part).to(device)
            for part in (labels[self.rows], trains[:, self.rows].T, visible[:, self.rows].T, judges)
        )
        # (problem, most test rows), padded with -1: ranking all rows would cost five times more.
        tested = [torch.from_numpy(np.flatnonzero(test)) for test in tests[:, self.rows]]
        self.tested = pad_sequence(tested, True, -1).to(device)

    def solve(self, hidden: Tensor | Chunks, Cs: Sequence[float]) -> list[_Scored]:
        """Each site's scores, from (site, row, width), or from the matrix of one site."""
        # A grid only serves to choose among fits, and what is chosen is then fitted anew.
        tolerance, areas, held_out = 2 * ROUGH if len(Cs) > 1 else TOLERANCE, [], []
        for fit in fit_path(hidden, self.labels, self.trains, Cs, tolerance, self.visible):
            logits = fit.logits.mT.reshape(-1, *self.trains.T.shape)  # (site, problem, row)
            tested = logits.take_along_dim(self.tested.clamp_min(0)[None], dim=2)
            areas.append(auroc(tested, self.labels[self.tested], self.tested >= 0))
            own = logits.take_along_dim(self.judges.clamp_min(0)[None], dim=1)
            held_out.append(own.masked_fill_(self.judges < 0, torch.nan))
        scored = []
        for area, found in zip(torch.stack(areas, 1), torch.stack(held_out, 1), strict=True):
            placed = np.full((*found.shape[:2], self.count), np.nan, np.float32)
            placed[..., self.rows] = found.cpu().numpy()
            scored.append(
                _Scored(np.split(area.cpu().double().numpy(), self.firsts[1:], 1), placed)
            )
        return scored
