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
from layermix.datamodules.batches import room_on
from layermix.numerics.metrics import auroc
from layermix.numerics.mixing import block_update
from layermix.numerics.solver import ROUGH, TOLERANCE, fit_path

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
        self._partitions, self._chosen, self._most_rows = (
            list(partitions),
            0,
            most_rows or MOST_ROWS,
        )
        self._solved: dict[tuple[Site, float, bool, bool], tuple[list[np.ndarray], np.ndarray]] = {}
        self._problems: list[_Problems] = []

    def under(self, partition: int) -> Self:
        other = copy.copy(self)
        other._chosen = partition
        return other

    def against(self, labels: np.ndarray, folds: np.ndarray) -> "LayerScorer":
        """A scorer for other targets, on the same processes."""
        return LayerScorer(self.data, [Partition(folds, folds >= 0)], self.processes, labels=labels)

    def __call__(self, sites: Sequence[Site], C: float) -> LayerScores:
        return self.grid(sites, [C])[0]

    def grid(
        self, sites: Sequence[Site], Cs: Sequence[float], updates: bool = False
    ) -> list[LayerScores]:
        """Scores at each C. With `updates`, of what each site's block adds, under all poolings."""
        if lacking := [
            s for s in sites if any((s, C, updates, len(Cs) > 1) not in self._solved for C in Cs)
        ]:
            solve = partial(self._solve, self.processes.share(lacking), Cs, updates)
            for share in self.processes.each(solve):
                self._solved.update(share)
        found = [[self._solved[site, C, updates, len(Cs) > 1] for site in sites] for C in Cs]
        return [
            LayerScores(
                list(sites),
                np.stack([areas[self._chosen] for areas, _ in own]),
                np.stack([logits[self._chosen] for _, logits in own]),
            )
            for own in found
        ]

    def _solve(self, sites: Sequence[Site], Cs: Sequence[float], updates: bool) -> dict:
        data, device, solved = self.data, self.processes.device, {}
        if not self._problems:
            partitions = self._partitions or [Partition.within(data)]
            self._problems.append(_Problems(self.labels, self._sampled(partitions), device))
        (problems,), activations = self._problems, data.activations
        # A CPU is fastest with one layer in its cache, a GPU with as many as fit.
        floats = (6 if updates else 3) * activations.width + 8 * problems.trains.shape[1] * len(Cs)
        together = min(room_on(device), 2**33) // (4 * len(problems.rows) * floats)
        together = max(1, together) if device.type == "cuda" else 1

        def read(site: Site) -> Tensor:
            reads = update_sites(site.layer, activations.sites) if updates else [site]
            hidden = activations.read(reads, problems.rows, pin=device.type == "cuda").to(device)
            return block_update(hidden) if updates else hidden[:, 0]

        quiet = not self.processes.is_first
        for start in tqdm(range(0, len(sites), together), "Scoring layers", disable=quiet, delay=3):
            batch = sites[start : start + together]
            hidden = torch.stack(list(map(read, batch))) if len(batch) > 1 else read(batch[0])[None]
            for C, (areas, logits) in zip(Cs, problems.solve(hidden, Cs), strict=True):
                for site, area, held_out in zip(batch, areas, logits, strict=True):
                    solved[site, C, updates, len(Cs) > 1] = (
                        np.split(area, problems.firsts[1:]),
                        held_out,
                    )
        return solved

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
        if any(
            np.ptp(self.labels[test]) == 0 if test.any() else True
            for p in sampled
            for test in p.tests
        ):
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
        self.labels, self.trains, self.judges = (
            torch.from_numpy(part).to(device)
            for part in (labels[self.rows], trains[:, self.rows].T, judges)
        )
        # (problem, most test rows), padded with -1: ranking all rows would cost five times more.
        tested = [torch.from_numpy(np.flatnonzero(test)) for test in tests[:, self.rows]]
        self.tested = pad_sequence(tested, True, -1).to(device)

    def solve(self, hidden: Tensor, Cs: Sequence[float]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each C, (site, problem) AUROC and (site, partition, row) logits, from (site, row, width)."""
        found = []
        # A grid only serves to choose among fits, and what is chosen is then fitted anew.
        for fit in fit_path(
            hidden, self.labels, self.trains, Cs, ROUGH if len(Cs) > 1 else TOLERANCE
        ):
            logits = fit.logits.mT
            tested = logits.take_along_dim(self.tested.clamp_min(0)[None], dim=2)
            areas = auroc(tested, self.labels[self.tested], self.tested >= 0)
            own = logits.take_along_dim(self.judges.clamp_min(0)[None], dim=1)
            held_out = np.full((*own.shape[:2], self.count), np.nan, np.float32)
            held_out[..., self.rows] = own.masked_fill_(self.judges < 0, torch.nan).cpu().numpy()
            found.append((areas.cpu().double().numpy(), held_out))
        return found
