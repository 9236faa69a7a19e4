"""LayerMix: the mean probability of probes on the best layers (the paper's Algorithm 1)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from layermix.core.errors import InputError
from layermix.core.sites import difference
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch, States
from layermix.datamodules.module import Supply
from layermix.numerics.mixing import mix_logits
from layermix.probes.base import Member, Plan, Probe, rebuild
from layermix.probes.checkpoints import load_checkpoint
from layermix.probes.configured import instantiate
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.learning import Learner
from layermix.probes.linear import L2LR, SolvedProbe
from layermix.probes.selectors import Selector, TopK

INHERITED = (
    "pooling",
    "ranking_C",
    "epochs",
    "batch_size",
    "balanced",
    "validates",
    "storable",
    "learns_from_others",
    "automatic_optimization",
)


class LayerMix(Learner, SolvedProbe):
    """An ensemble of independently trained probes, one per chosen layer.

    Minibatch members learn side by side from the same batches, and each keeps its own best epoch.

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
        self.new_member, self.selector = template.fresh, instantiate(selector) or TopK()
        for name in INHERITED:
            setattr(self, name, getattr(template, name))
        self.members: Any = nn.ModuleList()

    @property
    def template(self) -> Probe:
        return self.new_member()

    @classmethod
    def from_checkpoints(cls, paths: Sequence[str | Path]) -> Self:
        """Combine trained probes, from one run or from several on the same model and format."""
        members = [load_checkpoint(path) for path in paths]
        if not members:
            raise InputError("LayerMix needs at least one checkpoint.")
        first = members[0]
        for path, member in zip(paths, members, strict=True):
            if what := difference(member.origin, member.width, first.origin, first.width):
                raise InputError(
                    f"{path} and {paths[0]} differ in their {what}. Members must read the same "
                    "model in the same text format."
                )
        mix = cls()
        mix._adopt(members, [1.0] * len(members))
        return mix.eval()

    def check(self, supply: Supply) -> None:
        template = self.template
        template.check(supply)
        if template.extra_sites(supply):
            raise InputError(
                f"{type(template).__name__} reads sites of its own, so LayerMix cannot give it a "
                "layer. Use it alone."
            )

    def select(self, data: ActivationDataModule, scorer: LayerScorer) -> Plan:
        self.check(data.supply)
        sites = self.candidates(data.activations.sites)
        chosen = self.selector.select(data, sites, scorer, self.ranking_C)
        return [Member(self.new_member(), [site], weight) for site, weight in chosen.items()]

    def follow(self, plan: Plan, data: ActivationDataModule) -> None:
        for member in plan:
            member.probe.follow([member], data)
        self._adopt([member.probe for member in plan], [member.weight for member in plan])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = [member(self._part(hidden, member)).float() for member in self.members]
        return self.combine(torch.stack(logits))

    def combine(self, logits: Tensor) -> Tensor:
        """(member, batch) logits to (batch,)."""
        return mix_logits(logits, self.weights)

    def solve(self, states: States, batch: Batch) -> None:
        for member in self.members:
            member.solve(states.at(member.sites), batch)

    def learners(self) -> Any:
        return self.members if self.batch_size else []

    def share_of(self, learner: Probe, batch: Batch) -> Batch:
        return {**batch, "hidden": self._part(batch["hidden"], learner), "windows": {}}

    def training_step(self, batch: Batch, index: int) -> Any:
        return (Learner if self.batch_size else SolvedProbe).training_step(self, batch, index)

    def configure_optimizers(self) -> Any:
        """The member's own recipe, over the parameters of all members."""
        carrier = self.template
        carrier.members, carrier.trainer = self.members, self.trainer
        return carrier.configure_optimizers()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "members": [member.describe() for member in self.members]}

    def restore(self, description: dict[str, Any]) -> None:
        members = [rebuild(member, "A member") for member in description["members"]]
        self._adopt(members, [1.0] * len(members))

    def _part(self, hidden: Tensor, member: Probe) -> Tensor:
        return hidden[:, [self.sites.index(site) for site in member.sites]]

    def _adopt(self, members: list[Probe], weights: Sequence[float]) -> None:
        self.members, first = nn.ModuleList(members), members[0]
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32) / sum(weights))
        self.sites = sorted({site for member in members for site in member.sites})
        self.width, self.depth, self.origin = first.width, first.depth, first.origin
        self.trained_on = first.trained_on
        for member in members:
            member.trainer = self._trainer
