"""LayerMix: the mean probability of probes on the best layers (the paper's Algorithm 1)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.errors import InputError
from layermix.core.processes import QUIET, alone_on, quietly
from layermix.core.sites import Origin, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch
from layermix.datamodules.module import Supply
from layermix.probes.base import Probe, load_checkpoint, rebuild
from layermix.probes.configured import instantiate
from layermix.probes.layer_scores import Rank
from layermix.probes.linear import L2LR, SolvedProbe
from layermix.probes.selectors import Selector, TopK


class Member(NamedTuple):
    probe: Probe
    sites: list[Site]
    weight: float


class LayerMix(SolvedProbe):
    """An ensemble of independently trained probes, one per chosen layer.

    Args:
        member: The single-layer probe to train on each chosen layer. The default is L2-LR.
        selector: Chooses the layers. The default keeps the best 5 by inner cross-validation.
    """

    weights: Tensor

    def __init__(self, member: Probe | None = None, selector: Selector | None = None) -> None:
        super().__init__()
        # `load_from_checkpoint` passes both in their stored form.
        template = instantiate(member) or L2LR()
        numbered = isinstance(template.layer, int)
        if template.cross_layer or numbered or isinstance(template, LayerMix):
            raise InputError(
                "LayerMix chooses one layer for each member, so its member must be a single-layer "
                "probe with no layer number."
            )
        self.new_member = template.fresh
        self.selector = instantiate(selector) or TopK()
        self.pooling, self.ranking_C = template.pooling, template.ranking_C
        self.members: Any = nn.ModuleList()

    @classmethod
    def from_checkpoints(cls, paths: Sequence[str | Path]) -> Self:
        """Combine trained probes, from one run or from several on the same model and format."""
        return cls().load_members(paths, [1.0] * len(paths))

    def load_members(self, paths: Sequence[str | Path], weights: Sequence[float]) -> Self:
        members = [load_checkpoint(path) for path in paths]
        if not members:
            raise InputError("LayerMix needs at least one checkpoint.")
        first = _provenance(members[0])
        for path, member in zip(paths, members, strict=True):
            for what, value in _provenance(member).items():
                if value != first[what]:
                    raise InputError(
                        f"{path} and {paths[0]} differ in their {what}. Members must read the "
                        "same model in the same text format."
                    )
        self._adopt(members, weights)
        return self.eval()

    def check(self, supply: Supply) -> None:
        self.new_member().check(supply)

    def choose_members(self, data: ActivationDataModule, rank: Rank) -> list[Member]:
        sites = self.candidates(data.activations.sites)
        chosen = self.selector.select(data, sites, lambda: rank(sites, self.ranking_C))
        return [Member(self.new_member(), [site], weight) for site, weight in chosen.items()]

    def settle(self, data: ActivationDataModule, rank: Rank) -> None:
        members = self.choose_members(data, rank)
        for probe, sites, _ in members:
            probe.place(sites, data.activations.width, data.activations.origin)
        self._adopt([member.probe for member in members], [member.weight for member in members])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = [
            member(hidden[:, [self.sites.index(site) for site in member.sites]]).float()
            for member in self.members
        ]
        return self.combine(torch.stack(logits))

    def combine(self, logits: Tensor) -> Tensor:
        """(member, batch) logits to (batch,)."""
        return mix_logits(logits, self.weights)

    @quietly()
    def solve(self, batch: Batch) -> None:
        """Give each member a fit of its own on this device."""
        data, device = self.data, self.device
        for member in self.members:
            trainer = Trainer(**QUIET | alone_on(device), max_epochs=member.epochs)
            own = data.subset(data.train_rows)
            with torch.enable_grad():
                trainer.fit(
                    member, datamodule=own.with_others() if member.learns_from_others else own
                )
        self.members.to(device).eval()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "members": [member.describe() for member in self.members]}

    def restore(self, description: dict[str, Any]) -> None:
        members = [rebuild(member, "A member") for member in description["members"]]
        self._adopt(members, [1.0] * len(members))

    def _adopt(self, members: list[Probe], weights: Sequence[float]) -> None:
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32) / sum(weights))
        self.sites = sorted({site for member in members for site in member.sites})
        self.width, self.origin = members[0].width, members[0].origin


def mix_logits(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    """The logit of the mean probability of (member, row), exact where the sigmoid saturates."""
    bonus = 0 if weights is None else weights.log()[:, None]
    yes, no = ((F.logsigmoid(side) + bonus).logsumexp(dim=0) for side in (logits, -logits))
    return yes - no


def _provenance(probe: Probe) -> dict[str, object]:
    origin: Origin | None = probe.origin
    return {
        "model": (probe.width, origin and origin.weights),
        "text format": origin and (origin.format, origin.template, origin.tokenizer),
    }
