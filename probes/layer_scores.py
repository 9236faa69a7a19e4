"""Scoring layers by cross-validation (stage 1 of Algorithm 1)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Activations
from layermix.numerics.metrics import auroc
from layermix.numerics.solver import fit_logistic


class LayerScores(NamedTuple):
    """L2-LR, cross-validated at each site over one set of rows."""

    sites: list[Site]
    auroc: np.ndarray
    """(site, fold)"""
    logits: np.ndarray
    """(site, row) out of fold, and NaN for rows outside the set."""

    def best(self, count: int) -> list[Site]:
        """The sites with the highest mean AUROC, in the model's order."""
        ranked = np.argsort(-self.auroc.mean(axis=1), kind="stable")
        return [self.sites[index] for index in sorted(ranked[:count])]


class Rank(Protocol):
    """Scores sites on the training rows of one fit, as `score_layers` does."""

    def __call__(self, sites: Sequence[Site], C: float, updates: bool = False) -> LayerScores: ...


class LayerScorer:
    """Layer scores under several partitions: solved together on first use, and then remembered."""

    def __init__(
        self,
        data: ActivationDataModule,
        partitions: Callable[[], Sequence[np.ndarray]],
        processes: Processes | None = None,
        progress: bool = False,
    ) -> None:
        self.data, self.partitions, self.processes, self.progress = (
            data,
            partitions,
            processes,
            progress,
        )
        self._solved: dict[object, list[LayerScores]] = {}

    def of(self, partition: int) -> Rank:
        def rank(sites: Sequence[Site], C: float, updates: bool = False) -> LayerScores:
            data, key = self.data, (tuple(sites), C, updates)
            if key not in self._solved:
                self._solved[key] = score_layers(
                    data.activations,
                    data.labels,
                    self.partitions(),
                    sites,
                    C,
                    self.processes,
                    self.progress,
                    updates,
                )
            return self._solved[key][partition]

        return rank


def update_sites(layer: int, available: Sequence[Site]) -> list[Site]:
    """A block's input under every pooling, then its output."""
    return sorted(site for site in available if site.layer in (layer - 1, layer))


def block_update(hidden: Tensor) -> Tensor:
    """(batch, feature) what a block adds, from the (batch, site, width) of its `update_sites`."""
    before, after = hidden.flatten(1).chunk(2, dim=1)
    return after.float() - before


def score_layers(
    activations: Activations,
    labels: np.ndarray,
    partitions: Sequence[np.ndarray],
    sites: Sequence[Site],
    C: float,
    processes: Processes | None = None,
    progress: bool = False,
    updates: bool = False,
) -> list[LayerScores]:
    """Cross-validate under several partitions, with one batched solve per site for all of them.

    Args:
        activations: The states.
        labels: (row,) 0 or 1.
        partitions: Each gives every row's fold, or -1 for a row that it leaves out.
        sites: Where to fit.
        C: The inverse penalty.
        processes: The sites are dealt out among these.
        progress: Show a progress bar.
        updates: Fit on what each site's block adds, all poolings side by side.
    """
    processes = processes or Processes()
    problems, mine = _Problems(labels, partitions, processes.device), processes.share(sites)
    # A CPU is fastest with one layer in its cache, a GPU with as many as fit.
    together, on_gpu = 1, processes.device.type == "cuda"
    if on_gpu:
        room = min(torch.cuda.mem_get_info(processes.device)[0] // 2, 2**33)
        floats = len(activations) * (
            (6 if updates else 3) * activations.width + 8 * problems.trains.shape[1]
        )
        together = max(1, room // (4 * floats))

    areas: dict[Site, np.ndarray] = {}
    logits: dict[Site, np.ndarray] = {}
    quiet = not (progress and processes.is_first)
    for start in tqdm(range(0, len(mine), together), "Scoring layers", disable=quiet, delay=3):
        batch = mine[start : start + together]
        if updates:
            reads = (update_sites(site.layer, activations.sites) for site in batch)
            hidden = torch.stack(
                [block_update(activations.read(r).to(processes.device)) for r in reads]
            )
        else:
            hidden = (
                activations.read(batch, pin=on_gpu)
                .to(processes.device)
                .transpose(0, 1)
                .contiguous()
            )
        for site, area, held_out in zip(batch, *problems.solve(hidden, C), strict=True):
            areas[site], logits[site] = area, held_out
    for their_areas, their_logits in processes.gather((areas, logits)):
        areas |= their_areas
        logits |= their_logits
    return [
        LayerScores(
            list(sites),
            np.stack([areas[site][problems.partition == index] for site in sites]),
            np.stack([logits[site][index] for site in sites]),
        )
        for index in range(len(partitions))
    ]


class _Problems:
    """One regression for each fold of each partition."""

    def __init__(
        self, labels: np.ndarray, partitions: Sequence[np.ndarray], device: torch.device
    ) -> None:
        counts = [folds.max() + 1 for folds in partitions]
        self.partition = np.repeat(np.arange(len(counts)), counts)  # (problem,)
        self.labels = torch.from_numpy(labels).to(device)
        folds = torch.from_numpy(np.stack(partitions)).to(device)
        first = torch.from_numpy(np.cumsum(counts) - counts).to(device)
        # (partition, row): the problem that tests each row, or -1.
        self.judge = torch.where(folds >= 0, first[:, None] + folds, -1)
        judges = self.judge[self.partition]
        tests = judges == torch.arange(len(judges), device=device)[:, None]
        self.trains = ((judges >= 0) & ~tests).T
        # (problem, most test rows), padded with -1: ranking all rows would cost five times more.
        self.tested = pad_sequence([test.nonzero()[:, 0] for test in tests], True, -1)

    def solve(self, hidden: Tensor, C: float) -> tuple[np.ndarray, np.ndarray]:
        """(site, problem) AUROC and (site, partition, row) logits, from (site, row, width)."""
        logits = fit_logistic(hidden, self.labels, self.trains, C).logits.mT
        tested = logits.take_along_dim(self.tested.clamp_min(0)[None], dim=2)
        areas = auroc(tested, self.labels[self.tested], self.tested >= 0)
        held_out = logits.take_along_dim(self.judge.clamp_min(0)[None], dim=1)
        held_out.masked_fill_(self.judge < 0, torch.nan)
        return areas.cpu().double().numpy(), held_out.cpu().numpy()
