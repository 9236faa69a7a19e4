"""A linear probe as plain weights, which need nothing of the training stack."""

from typing import Any

import torch
from torch import Tensor, nn

from layermix.core.sites import Site
from layermix.datamodules.batches import Batch, across_windows
from layermix.numerics.mixing import mix_logits

_PREFIX = "layermix.probes."
_ENSEMBLES = {"LayerMix": False, "LayerMixPlus": True}  # whether they average logits
_LINEAR = {"L2LR", "Unregularized", "BlockUpdate", "Concat", "CCS", "MeanShift", "LDA", "PLS"}
_LINEAR |= {"SVD", "ContrastivePCA", "SparseNeurons", "CLDP", "SEP"}


class LinearScorer(nn.Module):
    """The weighted mean probability of linear members: `(hidden - centre) · weight + bias` each.

    Args:
        sites: What it reads.
        tensors: `centre` (site, width), `weight` (member, site, width), and the (member,) `bias`
            and `shares`.
    """

    centre: Tensor
    weight: Tensor
    bias: Tensor
    shares: Tensor

    def __init__(self, sites: list[Site], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.sites = sites
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.weight.flatten(1) @ (hidden - self.centre).flatten(1).to(self.weight).T
        return mix_logits(logits + self.bias[:, None], self.shares)

    def judge(self, batch: Batch) -> tuple[Tensor, ...]:
        return (across_windows(self, batch),)


def plain_weights(
    description: dict[str, Any], state: dict[str, Tensor]
) -> dict[str, Tensor] | None:
    """The tensors of a `LinearScorer` for a stored probe, or None if that is not linear."""
    is_mix = _kind(description) in _ENSEMBLES
    members = description["members"] if is_mix else [description]
    if not all(_kind(member) in _LINEAR for member in members):
        return None
    sites = [Site(*site) for site in description["sites"]]
    # Sums are taken in float64, around a centre, because a few channels are huge.
    centre = torch.zeros(len(sites), description["width"], dtype=torch.float64)
    weight, bias = centre.repeat(len(members), 1, 1), centre.new_zeros(len(members))
    for index, member in enumerate(members):
        head = f"members.{index}.head" if is_mix else "head"
        mean, scale, own, offset = (
            state[f"{head}.{name}"].cpu().double().flatten()
            for name in ("scaler.mean", "scaler.scale", "linear.weight", "linear.bias")
        )
        own, columns = own / scale, [sites.index(Site(*site)) for site in member["sites"]]
        bias[index] = offset[0] - own @ mean
        if _kind(member) == "BlockUpdate":
            own = torch.cat([-own, own])
        else:
            centre[columns] = mean.view(len(columns), -1)
        weight[index, columns] = own.view(len(columns), -1)
    bias += weight.flatten(1) @ centre.flatten()
    shares = state["weights"].cpu().double() if is_mix else torch.ones(1)
    if _ENSEMBLES.get(_kind(description)):
        weight = torch.tensordot(shares, weight, 1)[None]
        bias = (shares @ bias)[None]
        shares = torch.ones(1)
    parts = {"centre": centre, "weight": weight, "bias": bias, "shares": shares}
    return {name: tensor.float() for name, tensor in parts.items()}


def _kind(description: dict[str, Any]) -> str:
    """The name of one of our own classes, or "" for any other."""
    path = description["probe"]["class_path"]
    return path.removeprefix(_PREFIX) if path.startswith(_PREFIX) else ""
