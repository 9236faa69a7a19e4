"""Scoring layers by cross-validation, and choosing among them (stages 1 and 2 of Algorithm 1)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from layermix.datamodules.activations import Activations, Site
from layermix.datamodules.ranks import Ranks
from layermix.probes.configured import Configured, require_positive
from layermix.probes.metrics import auroc
from layermix.probes.solver import fit_logistic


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


def score_layers(
    activations: Activations,
    labels: np.ndarray,
    partitions: Sequence[np.ndarray],
    sites: Sequence[Site],
    C: float,
    ranks: Ranks | None = None,
    progress: bool = False,
) -> list[LayerScores]:
    """Cross-validate under several partitions, with one batched solve per site for all of them.

    Args:
        activations: The states.
        labels: (row,) 0 or 1.
        partitions: Each gives every row's fold, or -1 for a row that it leaves out.
        sites: Where to fit.
        C: The inverse penalty.
        ranks: The sites are dealt out among these.
        progress: Show a progress bar.
    """
    ranks = ranks or Ranks()
    device, counts = ranks.device, [int(folds.max()) + 1 for folds in partitions]
    folds = torch.from_numpy(np.stack(partitions)).to(device)  # (partition, row)
    tests = torch.stack([row == k for row, n in zip(folds, counts, strict=True) for k in range(n)])
    trains = (folds >= 0).repeat_interleave(torch.tensor(counts, device=device), dim=0) & ~tests
    # Only test rows are ranked: (problem, longest test fold), padded with -1.
    tested = pad_sequence([test.nonzero()[:, 0] for test in tests], True, -1)
    first_problem = torch.tensor([0, *np.cumsum(counts[:-1])], device=device)
    judge = (first_problem[:, None] + folds.clamp_min(0)).long()  # the problem that tests a row
    targets = torch.from_numpy(labels).to(device)

    # A CPU is fastest with one layer in its cache, a GPU with as many as fit.
    together = 1
    if device.type == "cuda":
        layer_bytes = 4 * len(activations) * (3 * activations.width + 8 * len(tests))
        together = max(1, min(torch.cuda.mem_get_info(device)[0] // 2, 2**33) // layer_bytes)
    mine, results = ranks.share(sites), {}
    quiet = not (progress and ranks.is_first)
    for start in tqdm(range(0, len(mine), together), "Scoring layers", disable=quiet, delay=3):
        batch = mine[start : start + together]
        hidden = activations.read(batch, pin=device.type == "cuda").to(device)
        hidden = hidden.transpose(0, 1).contiguous()  # (site, row, width)
        logits = fit_logistic(hidden, targets, trains.T, C).logits.mT  # (site, problem, row)
        areas = auroc(
            logits.take_along_dim(tested.clamp_min(0)[None], 2), targets[tested], tested >= 0
        )
        held_out = logits.take_along_dim(judge[None], 1).masked_fill(folds < 0, torch.nan)
        results |= zip(
            batch, zip(areas.cpu().numpy(), held_out.cpu().numpy(), strict=True), strict=True
        )

    for share in ranks.gather(results):
        results |= share
    all_areas, all_logits = (np.stack(part) for part in zip(*map(results.get, sites), strict=True))
    by_partition = np.split(all_areas.astype(np.float64), np.cumsum(counts[:-1], dtype=int), axis=1)
    return [
        LayerScores(list(sites), areas, all_logits[:, index])
        for index, areas in enumerate(by_partition)
    ]


class Selector(Configured, ABC):
    """Chooses an ensemble's sites. It is shown scores from the training rows only."""

    @abstractmethod
    def select(self, scores: LayerScores) -> list[Site]: ...


class TopK(Selector):
    """The `k` sites with the best cross-validated AUROC, or all if there are fewer.

    Args:
        k: How many to keep. The paper keeps 5.
    """

    def __init__(self, k: int = 5) -> None:
        super().__init__()
        require_positive(k=k)
        self.k = k

    def select(self, scores: LayerScores) -> list[Site]:
        return scores.best(self.k)
