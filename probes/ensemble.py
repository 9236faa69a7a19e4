"""LayerMix: the mean probability of probes on the best layers (the paper's Algorithm 1)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Origin, Site
from layermix.datamodules.batches import Batch
from layermix.datamodules.errors import InputError
from layermix.datamodules.ranks import QUIET, alone_on
from layermix.probes.base import Probe, load_checkpoint, rebuild
from layermix.probes.configured import instantiate
from layermix.probes.linear import L2LR, SolvedProbe
from layermix.probes.selection import LayerScores, Selector, TopK


class LayerMix(SolvedProbe):
    """An ensemble of independently trained probes, one per chosen layer.

    Args:
        member: The single-layer probe to train on each chosen layer. The default is L2-LR.
        selector: Chooses the layers. The default keeps the best 5 by inner cross-validation.
    """

    def __init__(self, member: Probe | None = None, selector: Selector | None = None) -> None:
        super().__init__()
        # `load_from_checkpoint` passes both in their stored form.
        template = instantiate(member) or L2LR()
        if template.cross_layer or template.layer is not None or isinstance(template, LayerMix):
            raise InputError(
                "LayerMix chooses one layer for each member, so its member must be a single-layer "
                "probe with no layer set."
            )
        self.new_member = template.fresh
        self.selector = instantiate(selector) or TopK()
        self.pooling, self.C = template.pooling, template.C
        self.members: Any = nn.ModuleList()

    @classmethod
    def from_checkpoints(cls, paths: Sequence[str | Path]) -> Self:
        """Combine trained probes, from one run or from several on the same model and format."""
        return cls().load_members(paths)

    def load_members(self, paths: Sequence[str | Path]) -> Self:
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
        self._adopt(members)
        return self.eval()

    def choose_sites(self, data: ActivationDataModule, scores: LayerScores | None) -> list[Site]:
        return self.selector.select(scores or self.rank_layers(data))

    def build(self) -> None:
        self.members = nn.ModuleList(self.new_member() for _ in self.sites)
        for member, site in zip(self.members, self.sites, strict=True):
            member.place([site], self.width, self.origin)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = [
            member(hidden[:, [self.sites.index(site) for site in member.sites]]).float()
            for member in self.members
        ]
        return mix_logits(torch.stack(logits))

    def solve(self, batch: Batch) -> None:
        """Give each member a fit of its own on this device."""
        data, device = self.data, self.device
        for member in self.members:
            trainer = Trainer(**QUIET | alone_on(device), max_epochs=member.epochs)
            trainer.fit(member, datamodule=data.subset(data.train_rows))
        self.members.to(device).eval()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "members": [member.describe() for member in self.members]}

    def restore(self, description: dict[str, Any]) -> None:
        self._adopt([rebuild(member, "A member") for member in description["members"]])

    def _adopt(self, members: list[Probe]) -> None:
        self.members = nn.ModuleList(members)
        self.sites = sorted({site for member in members for site in member.sites})
        self.width, self.origin = members[0].width, members[0].origin


def mix_logits(logits: Tensor) -> Tensor:
    """The logit of the mean probability over axis 0, exact where the sigmoid saturates."""
    return F.logsigmoid(logits).logsumexp(dim=0) - F.logsigmoid(-logits).logsumexp(dim=0)


def _provenance(probe: Probe) -> dict[str, object]:
    origin: Origin | None = probe.origin
    return {
        "model": (probe.width, origin and origin.weights),
        "text format": origin and (origin.format, origin.template, origin.tokenizer),
    }
