"""Nested cross-validation of a probe, beside the layer baselines and the controls."""

from dataclasses import dataclass

import numpy as np
import torch

from layermix.controls import length_scores, tfidf_scores
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Site
from layermix.datamodules.examples import Examples, number
from layermix.datamodules.folds import CrossValidation
from layermix.probes import Probe
from layermix.probes.ensemble import mix_logits
from layermix.probes.selection import LayerScores, score_layers
from layermix.statistics import Metrics, measure
from layermix.training import Fitter


@dataclass(frozen=True)
class Folds:
    """The outer folds, and for each of them the inner folds of its training rows."""

    outer: np.ndarray
    inner: list[np.ndarray]

    @classmethod
    def split(cls, examples: Examples, cv: CrossValidation, seed: int) -> "Folds":
        labels, groups = examples.labels, number(examples.groups)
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
    """What nested cross-validation found."""

    logits: np.ndarray
    """(row,) the probe's, out of fold."""
    fold_sites: list[list[Site]]
    curve: LayerScores
    """L2-LR at each layer on the outer folds, by which the final probe chooses its layers."""


def cross_validate(
    probe: Probe, data: ActivationDataModule, folds: Folds, fitter: Fitter
) -> CrossValidated:
    """Choose layers and train on each fold's training rows alone, then predict its test rows."""
    curve, *inner = score_layers(
        data.activations,
        data.labels,
        [folds.outer, *folds.inner],
        probe.candidates(data.activations.sites),
        probe.C,
        fitter.ranks,
        progress=True,
    )
    logits, fold_sites = np.full(len(data.labels), np.nan), []
    for fold, scores in enumerate(inner):
        subset = data.subset(folds.outer != fold)
        fitted = fitter.fit(probe, subset, scores, f"fold_{fold}")
        predictions = fitter.predict(fitted, subset)
        logits[predictions.rows] = predictions.logits
        fold_sites.append(fitted.sites)
    return CrossValidated(logits, fold_sites, curve)


def baseline_sites(curve: LayerScores) -> dict[str, Site]:
    """The single layers to compare with. The oracle is chosen on the test folds: it peeks."""
    return {
        "oracle_layer": curve.best(1)[0],
        "middle_layer": curve.sites[len(curve.sites) // 2],
        "last_layer": curve.sites[-1],
    }


def compare(
    result: CrossValidated, C: float, examples: Examples, data: ActivationDataModule, folds: Folds
) -> dict[str, Metrics]:
    """Metrics of the probe, the layer baselines and the controls, all on the same folds."""
    curve, labels, outer = result.curve, data.labels, folds.outer
    sites = baseline_sites(curve)
    scores = {"probe": result.logits}
    scores |= {name: curve.logits[curve.sites.index(site)] for name, site in sites.items()}
    scores["all_layers"] = mix_logits(torch.from_numpy(curve.logits)).numpy()
    if examples.responses:
        scores["length"] = length_scores(examples.responses, labels, outer)
        scores["tfidf"] = tfidf_scores(examples.responses, labels, outer)
    metrics = measure(scores, labels, data.groups, outer, data.seed)

    # Shuffled within folds, so that each keeps both classes.
    shuffled, random = labels.copy(), np.random.default_rng(data.seed)
    for fold in range(outer.max() + 1):
        shuffled[outer == fold] = random.permutation(labels[outer == fold])
    (noise,) = score_layers(data.activations, shuffled, [outer], [sites["oracle_layer"]], C)
    control = {"shuffled_labels": noise.logits[0]}
    return metrics | measure(control, shuffled, data.groups, outer, data.seed)
