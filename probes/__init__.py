"""Probes: LightningModules that see hidden states, never text or a language model."""

from layermix.probes.base import Probe, load_checkpoint
from layermix.probes.clap import CLAP
from layermix.probes.ensemble import LayerMix
from layermix.probes.linear import L2LR, SolvedProbe
from layermix.probes.neural import MLP, NeuralProbe
from layermix.probes.node import NODE
from layermix.probes.selection import Selector, TopK

__all__ = [
    "CLAP",
    "L2LR",
    "MLP",
    "NODE",
    "LayerMix",
    "NeuralProbe",
    "Probe",
    "Selector",
    "SolvedProbe",
    "TopK",
    "load_checkpoint",
]
