"""Probes: LightningModules that see hidden states, never text or a language model."""

from layermix.probes.attention_pooling import AttentionPooling
from layermix.probes.base import Probe
from layermix.probes.ccs import CCS
from layermix.probes.checkpoints import load_checkpoint
from layermix.probes.clap import CLAP
from layermix.probes.classifier import Classifier
from layermix.probes.covariance import CovFisher
from layermix.probes.daft import DAFT
from layermix.probes.depth import CLDP, ICR, MSTP, RESIDE, Concat, Trajectory
from layermix.probes.ensemble import LayerMix
from layermix.probes.linear import L2LR, FeatureProbe, SolvedProbe, Unregularized
from layermix.probes.lookback import LookbackLens
from layermix.probes.neural import MLP, NeuralProbe
from layermix.probes.node import NODE
from layermix.probes.plus import BlockUpdate, LayerMixPlus
from layermix.probes.selectors import AllLayers, CohensD, Selector, TopK
from layermix.probes.semi_supervised import TSV, HaloScope
from layermix.probes.sep import SEP
from layermix.probes.spans import LayerMixSpans
from layermix.probes.subspace import (
    LDA,
    PLS,
    SVD,
    ContrastivePCA,
    MeanShift,
    ProjectedProbe,
    SparseNeurons,
)
from layermix.probes.vocabulary import LogitFlow, VocabBridge

__all__ = [
    "CCS",
    "CLAP",
    "CLDP",
    "DAFT",
    "ICR",
    "L2LR",
    "LDA",
    "MLP",
    "MSTP",
    "NODE",
    "PLS",
    "RESIDE",
    "SEP",
    "SVD",
    "TSV",
    "AllLayers",
    "AttentionPooling",
    "BlockUpdate",
    "Classifier",
    "CohensD",
    "Concat",
    "ContrastivePCA",
    "CovFisher",
    "FeatureProbe",
    "HaloScope",
    "LayerMix",
    "LayerMixPlus",
    "LayerMixSpans",
    "LogitFlow",
    "LookbackLens",
    "MeanShift",
    "NeuralProbe",
    "Probe",
    "ProjectedProbe",
    "Selector",
    "SolvedProbe",
    "SparseNeurons",
    "TopK",
    "Trajectory",
    "Unregularized",
    "VocabBridge",
    "load_checkpoint",
]
