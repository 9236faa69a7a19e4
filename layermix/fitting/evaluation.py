"""Nested cross-validation of a probe, beside the layer baselines and the controls."""

from dataclasses import dataclass

import numpy as np
import torch

from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.controls import length_scores, tfidf_scores
from layermix.fitting.statistics import RESAMPLES, Measured, Metrics
from layermix.fitting.training import Fitter
from layermix.probes import Probe
from layermix.probes.base import named_layers
from layermix.probes.ensemble import mix_logits
from layermix.probes.layer_scores import LayerScorer, LayerScores, Rank, score_layers

SPREAD_ROWS = 2000


@dataclass(frozen=True)
class Folds:
    """The outer folds, and for each of them the inner folds of its training rows."""

    outer: np.ndarray
    inner: list[np.ndarray]

    @classmethod
    def split(
        cls, labels: np.ndarray, groups: np.ndarray, cv: CrossValidation, seed: int
    ) -> "Folds":
        return cls.around(cv.assign(labels, groups, cv.folds, seed), labels, groups, cv, seed)

    @classmethod
    def around(
        cls,
        outer: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        cv: CrossValidation,
        seed: int,
    ) -> "Folds":
        trains = [np.flatnonzero(outer != fold) for fold in range(outer.max() + 1)]
        return cls(outer, [cv.inner(labels, groups, rows, seed) for rows in trains])


@dataclass(frozen=True)
class CrossValidated:
    """A probe's (row,) out-of-fold logits, and the sites that it read in each fold."""

    logits: np.ndarray
    fold_sites: list[list[Site]]
    standardised: np.ndarray
    """Each fold's logits in units of its own spread, if that was asked for."""


class Evaluation:
    """One dataset on fixed folds. All probes share its layer scores."""

    def __init__(
        self, data: ActivationDataModule, fitter: Fitter, folds: Folds | None = None
    ) -> None:
        self.data, self.fitter = data, fitter
        self.folds = folds or Folds.split(data.labels, data.groups, data.cv, data.seed)
        partitions = [self.folds.outer, *self.folds.inner]
        ranking = LayerScorer(data, lambda: partitions, fitter.processes, progress=True)
        self.rank_all: Rank = ranking.of(0)
        self.rank_within: list[Rank] = [ranking.of(n) for n in range(1, len(partitions))]

    def cross_validate(
        self, probe: Probe, name: str = "", standardise: bool = False
    ) -> CrossValidated:
        """Choose layers and train on each fold's training rows alone, then predict the rest."""
        logits, standardised = np.full((2, len(self.data.labels)), np.nan)
        fold_sites = []
        for fold, rank in enumerate(self.rank_within):
            subset = self.data.subset(self.folds.outer != fold)
            fitted = self.fitter.fit(probe, subset, rank, f"{name}/fold_{fold}".lstrip("/"))
            rows = subset.predict_rows
            logits[rows] = self.fitter.predict(fitted, subset).logits
            if not np.isfinite(logits[rows]).all():
                raise FloatingPointError("The probe returned scores that are not finite.")
            if standardise:
                mean, deviation = self.spread(fitted, subset.train_rows)
                standardised[rows] = (logits[rows] - mean) / deviation
            fold_sites.append(fitted.sites)
        return CrossValidated(logits, fold_sites, standardised)

    def spread(self, fitted: Probe, rows: np.ndarray) -> tuple[float, float]:
        """The mean and standard deviation of a probe's logits over its training `rows`."""
        order = np.random.default_rng(self.data.seed).permutation(len(self.data.labels))
        sample = np.sort(order[np.isin(order, rows)][:SPREAD_ROWS])
        logits = self.fitter.predict(fitted, self.data.subset(rows, sample)).logits
        return float(logits.mean()), max(float(logits.std()), 1e-9)

    def measure(self, scores: dict[str, np.ndarray], resamples: int = RESAMPLES) -> Measured:
        data = self.data
        return Measured(scores, data.labels, data.groups, self.folds.outer, data.seed, resamples)

    def text_controls(self, responses: list[str]) -> dict[str, np.ndarray]:
        controls = {"length": length_scores, "tfidf": tfidf_scores} if responses else {}
        return {
            name: f(responses, self.data.labels, self.folds.outer) for name, f in controls.items()
        }

    def shuffle(self, site: Site, C: float, draw: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Labels shuffled within folds, so that each keeps both classes, and L2-LR's logits."""
        data, outer = self.data, self.folds.outer
        labels, random = data.labels.copy(), np.random.default_rng([data.seed, draw])
        for fold in range(outer.max() + 1):
            labels[outer == fold] = random.permutation(labels[outer == fold])
        return labels, score_layers(data.activations, labels, [outer], [site], C)[0].logits[0]

    def shuffled_control(self, site: Site, C: float) -> Metrics:
        (labels, logits), data = self.shuffle(site, C), self.data
        return Measured({"": logits}, labels, data.groups, self.folds.outer, data.seed).metrics[""]


def baseline_sites(curve: LayerScores) -> dict[str, Site]:
    """The single layers to compare with. The oracle is chosen on the test folds: it peeks."""
    named = named_layers(curve.sites)
    return {
        "oracle_layer": curve.best(1)[0],
        "middle_layer": named["middle"],
        "last_layer": named["last"],
    }


def baseline_scores(curve: LayerScores) -> dict[str, np.ndarray]:
    sites = baseline_sites(curve)
    scores = {name: curve.logits[curve.sites.index(site)] for name, site in sites.items()}
    return scores | {"all_layers": mix_logits(torch.from_numpy(curve.logits)).numpy()}
