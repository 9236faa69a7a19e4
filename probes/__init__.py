"""Probes: LightningModules that see hidden states, never text or a language model."""

from layermix.probes.base import Probe, load_checkpoint
from layermix.probes.ensemble import LayerMix
from layermix.probes.linear import L2LR, SolvedProbe
from layermix.probes.selection import Selector, TopK

__all__ = ["L2LR", "LayerMix", "Probe", "Selector", "SolvedProbe", "TopK", "load_checkpoint"]
