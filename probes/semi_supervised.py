"""HaloScope and TSV, which see the labels of a few training rows only."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.devices import fastest_dtype
from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch, States
from layermix.numerics.algebra import principal_axes
from layermix.numerics.metrics import auroc
from layermix.numerics.scaler import Scaler
from layermix.probes.base import Layer
from layermix.probes.configured import require_positive
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.linear import SolvedProbe

QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


def split_labelled(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A fixed random `count` of the rows, more if a class is missing, and the others.

    A stratified draw would depend on every row's label.
    """
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels))).to(labels.device)
    both = int((labels[order] != labels[order[0]]).int().argmax()) + 1
    count = max(both, min(count, len(labels) // 2))
    return order[:count], order[count:]


class HaloScope(SolvedProbe):
    """Pseudo-labels from membership of a principal subspace, learned by an MLP (Du et al. 2024).

    The labelled rows choose the layer, the rank, the sign and the quantile; the official code
    chooses the quantile on test data.

    Args:
        labelled: Training rows whose labels it may see.
        passes: Epochs of the MLP, which is trained once for each of five quantiles.
        half_precision: Train it in bfloat16 where the hardware has that.
    """

    def __init__(
        self,
        labelled: int = 100,
        passes: int = 50,
        layer: Layer = None,
        pooling: Pooling = "last",
        half_precision: bool = True,
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(labelled=labelled, passes=passes)
        self.labelled, self.passes, self.half_precision = labelled, passes, half_precision

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        if self.layer is not None:
            return super().choose_sites(data, scorer)
        labels, sites = data.columns["labels"], self.candidates(data.activations.sites)
        rows = data.tame_rows(sites)
        rows = rows[split_labelled(labels[rows], self.labelled)[0].numpy()]

        def merit(site: Site) -> float:
            x = data.activations.read([site], rows)[:, 0].float()
            return float((auroc(memberships(x, x), labels[rows]) - 0.5).abs().max())

        return [max(sites, key=merit)]

    def build(self) -> None:
        self.scaler, self.network = Scaler(1, self.width), self._new_network()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network(self.scaler(hidden)[:, 0])[:, 0]

    def solve(self, states: States, batch: Batch) -> None:
        known, rest = split_labelled(batch["labels"], self.labelled)
        x, labels = states.whole()[:, 0].float(), batch["labels"][known]
        k = int((auroc(memberships(x[known], x[known]), labels) - 0.5).abs().argmax())
        membership = memberships(x[rest], x)[: k + 1][-1]
        membership *= 1 if auroc(membership[known], labels) >= 0.5 else -1
        self.scaler.fit(x.split(256))
        x, membership = self.scaler(x), membership[rest]
        networks = [self._learn(x[rest], membership > membership.quantile(q)) for q in QUANTILES]
        best = max(networks, key=lambda network: float(auroc(network(x[known])[:, 0], labels)))
        self.network.load_state_dict(best.state_dict())

    def _new_network(self) -> nn.Module:
        return nn.Sequential(nn.Linear(self.width, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 1))

    @torch.enable_grad()
    def _learn(self, x: Tensor, targets: Tensor) -> nn.Module:
        network = self._new_network().to(x.device)
        optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9, weight_decay=3e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.passes, 0.008 * 0.05)
        half = self.half_precision and fastest_dtype(x.device) == "bfloat16"
        x = x.bfloat16() if half else x
        # Within another autocast, even a disabled one, cached weights would outlive their step.
        in_half = partial(torch.autocast, x.device.type, torch.bfloat16, cache_enabled=False)
        for _ in range(self.passes):
            for rows in torch.randperm(len(x)).split(512):
                optimizer.zero_grad()
                with in_half() if half else nullcontext():
                    logits = network(x.index_select(0, rows.to(x.device)))[:, 0].float()
                F.binary_cross_entropy_with_logits(logits, targets[rows].float()).backward()
                optimizer.step()
            schedule.step()
        return network


def memberships(reference: Tensor, x: Tensor) -> Tensor:
    """(rank, row) |mean of σⱼ x·vⱼ| over the first 1 to 10 principal axes of `reference`."""
    singular, axes = principal_axes(reference - reference.mean(dim=0), 10)
    # The sum depends on each axis's sign, so it is fixed as scikit-learn fixes it.
    axes = axes * axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()
    ranks = torch.arange(1, len(singular) + 1, device=x.device)
    # A product, since `cumsum` of floats has no deterministic CUDA kernel.
    running_mean = ((ranks[:, None] <= ranks) / ranks).to(x.dtype)
    return ((x @ axes * singular) @ running_mean).abs().T


class TSV(SolvedProbe):
    """TSV (Park et al. 2025) offline: its vector is added to a cached state, not inside the model.

    Args:
        exemplars: Training rows whose labels it may see.
        selected: Confidently pseudo-labelled rows that join them in the second phase.
    """

    prototypes: Tensor

    def __init__(
        self,
        exemplars: int = 32,
        selected: int = 128,
        layer: Layer = "middle",
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(layer, pooling)
        require_positive(exemplars=exemplars, selected=selected)
        self.exemplars, self.selected = exemplars, selected

    def build(self) -> None:
        self.scaler, self.vector = Scaler(1, self.width), nn.Parameter(torch.zeros(self.width))
        self.register_buffer("prototypes", torch.zeros(2, self.width))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._similarities(self._embed(hidden)).diff(dim=1)[:, 0]

    def solve(self, states: States, batch: Batch) -> None:
        hidden, (known, rest) = states.whole(), split_labelled(batch["labels"], self.exemplars)
        targets = F.one_hot(batch["labels"][known], 2).float()
        self.scaler.fit(hidden.split(256))
        self.vector.zero_()
        # Random prototypes would barely move in twenty updates.
        self.prototypes = F.normalize(targets.T @ self._embed(hidden[known]))
        self._learn(hidden[known], targets)

        shares = targets.mean(dim=0)
        log_p = self._similarities(self._embed(hidden[rest])).log_softmax(dim=1)
        assigned = sinkhorn(log_p, shares)
        order = (-(assigned * log_p).sum(dim=1)).argsort()
        quotas = (self.selected * shares).round().long()
        kept = torch.cat([order[assigned[order].argmax(dim=1) == c][: quotas[c]] for c in (0, 1)])
        kept = kept if len(kept) == quotas.sum() else order[: self.selected]
        self._learn(hidden[torch.cat([known, rest[kept]])], torch.cat([targets, assigned[kept]]))

    def _embed(self, hidden: Tensor) -> Tensor:
        return F.normalize(self.scaler(hidden)[:, 0] + 5 * self.vector)

    def _similarities(self, embedded: Tensor) -> Tensor:
        return embedded @ self.prototypes.T / 0.1

    @torch.enable_grad()
    def _learn(self, hidden: Tensor, targets: Tensor) -> None:
        optimizer = torch.optim.AdamW([self.vector], lr=5e-3)
        for _ in range(20):
            for rows in torch.randperm(len(hidden)).split(128):
                optimizer.zero_grad()
                embedded = self._embed(hidden[rows])
                F.cross_entropy(self._similarities(embedded), targets[rows]).backward()
                optimizer.step()
                means = F.normalize(targets[rows], p=1, dim=0).T @ embedded.detach()
                self.prototypes = F.normalize(0.99 * self.prototypes + 0.01 * means)


def sinkhorn(log_p: Tensor, shares: Tensor) -> Tensor:
    """(row, class) soft labels near the sharpened `log_p`, with class totals near `shares`."""
    log_q = log_p / 0.05
    for _ in range(3):
        log_q = (log_q.log_softmax(dim=0) + shares.log()).log_softmax(dim=1)
    return log_q.exp()
