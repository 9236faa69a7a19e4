"""Nested cross-validation of a probe, beside the layer baselines and the controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.datamodules.module import inner_folds
from layermix.detection.calibration import spread
from layermix.fitting.controls import text_controls
from layermix.fitting.fitter import Fitter
from layermix.fitting.statistics import RESAMPLES, Measured, Metrics
from layermix.numerics.mixing import mix_logits
from layermix.probes import LayerMix, Probe, layer_scores
from layermix.probes.base import named_layers
from layermix.probes.layer_scores import LayerScorer, LayerScores, Partition

SPREAD_ROWS = 2000


class Folds(NamedTuple):
    """The outer folds, and for each of them the inner folds of its training rows."""

    outer: Partition
    inner: list[Partition]

    @classmethod
    def split(
        cls,
        labels: np.ndarray,
        groups: np.ndarray,
        cv: CrossValidation,
        seed: int,
        among: np.ndarray | None = None,
    ) -> Self:
        """Cross-validation of all rows, or of those `among` them."""
        among = np.ones(len(labels), bool) if among is None else among
        folds = np.full(len(labels), -1)
        folds[among] = cv.assign(labels[among], groups[among], cv.folds, seed)
        return cls.around(Partition(folds, among), labels, groups, cv, seed)

    @classmethod
    def fixed(
        cls,
        splits: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        cv: CrossValidation,
        seed: int,
    ) -> Self:
        """One fold: a benchmark's own test rows."""
        outer = Partition(np.where(splits == "test", 0, -1), splits != "test")
        return cls.around(outer, labels, groups, cv, seed, splits == "validation")

    @classmethod
    def around(
        cls,
        outer: Partition,
        labels: np.ndarray,
        groups: np.ndarray,
        cv: CrossValidation,
        seed: int,
        validation: np.ndarray | None = None,
    ) -> Self:
        inner = [
            Partition(
                inner_folds(labels, groups, np.flatnonzero(train), cv, seed, validation), train
            )
            for train in outer.trains
        ]
        return cls(outer, inner)


@dataclass(frozen=True)
class HeldOut:
    """A probe's logits on the rows that each fold tests, and NaN for all others."""

    logits: np.ndarray
    standardised: np.ndarray
    """Each fold's logits in units of its own spread, if that was asked for."""
    token_logits: np.ndarray | None
    probes: list[Probe]


class Evaluation:
    """One dataset on fixed folds. All probes share its layer scores."""

    def __init__(
        self, data: ActivationDataModule, fitter: Fitter, folds: Folds | None = None
    ) -> None:
        folds = folds or Folds.split(data.labels, data.groups, data.cv, data.seed)
        self.data, self.fitter, self.outer = data, fitter, folds.outer
        self.scorer = LayerScorer(data, [folds.outer, *folds.inner], fitter.processes)
        """Under the outer folds, and `under(fold + 1)` within the training rows of one."""
        self._whole = LayerScorer(data, [folds.outer], fitter.processes, most_rows=np.inf)
        self._inner = [self.scorer.under(fold + 1) for fold in range(len(folds.inner))]
        if len(folds.inner) == 1:  # solved apart, so that a split's test rows sway no rounding
            self._inner = [LayerScorer(data, folds.inner, fitter.processes)]

    def curve(self, sites: Sequence[Site], C: float, nested: bool = True) -> LayerScores:
        """L2-LR at each site on the outer folds. If `nested`, the inner ones are solved too."""
        is_whole = len(self.data.labels) <= layer_scores.MOST_ROWS
        together = nested and is_whole and len(self._inner) > 1
        return (self.scorer if together else self._whole)(sites, C)

    def cross_validate(self, probe: Probe, name: str = "", standardise: bool = False) -> HeldOut:
        """Choose layers and train on each fold's training rows alone, and predict the rest."""
        (logits, standardised), tokens = np.full((2, len(self.data.labels)), np.nan), None
        probes = []
        for fold, (train, test) in enumerate(zip(self.outer.trains, self.outer.tests, strict=True)):
            data, title = self.data.subset(train, test), f"{name}/fold_{fold}".lstrip("/")
            fitted = self.fitter.fit(probe, data, self._inner[fold], title)
            probes.append(fitted)
            logits[test], found = self.fitter.predict(fitted, data)
            if found is not None and data.reader:
                if tokens is None:
                    tokens = np.full(len(data.reader.units.ranges), np.nan)
                tokens[data.reader.units.tokens(data.predict_rows)] = found
            if standardise:
                mean, deviation = self.spread(fitted, data.train_rows)
                standardised[test] = (logits[test] - mean) / deviation
            fitted.cpu()
        return HeldOut(logits, standardised, tokens, probes)

    def read_off(self, mix: LayerMix, nested: bool = True) -> np.ndarray:
        """The logits of `cross_validate` for a mix of L2-LR, read off the layer curve's fits."""
        curve = self.curve(mix.candidates(self.data.activations.sites), mix.ranking_C)
        logits = np.full(len(self.data.labels), np.nan)
        for fold, (train, test) in enumerate(zip(self.outer.trains, self.outer.tests, strict=True)):
            plan = mix.select(self.data.subset(train), self._inner[fold] if nested else self.scorer)
            members = curve.logits[[curve.sites.index(member.sites[0]) for member in plan]][:, test]
            weights = torch.tensor([member.weight for member in plan])
            logits[test] = mix_logits(torch.from_numpy(members), weights)
        return logits

    def spread(self, fitted: Probe, rows: np.ndarray) -> tuple[float, float]:
        """The mean and standard deviation of a probe's logits over its training `rows`."""
        if fitted.fixed_scale:
            return 0.0, 1.0
        order = np.random.default_rng(self.data.seed).permutation(len(self.data.labels))
        sample = np.sort(order[np.isin(order, rows)][:SPREAD_ROWS])
        return spread(self.fitter.predict(fitted, self.data.subset(rows, sample)).logits)

    def measure(self, scores: dict[str, np.ndarray], resamples: int = RESAMPLES) -> Measured:
        data = self.data
        return Measured(scores, data.labels, data.groups, self.outer.folds, data.seed, resamples)

    def text_controls(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        return text_controls(rows, self.data.labels, self.outer.trains, self.outer.tests)

    def shuffle(self, site: Site, C: float, draw: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Labels shuffled within folds, so that each keeps both classes, and L2-LR's logits."""
        data, folds = self.data, self.outer.folds
        labels, random = data.labels.copy(), np.random.default_rng([data.seed, draw])
        for fold in np.unique(folds):
            labels[folds == fold] = random.permutation(labels[folds == fold])
        alone = Processes(self.fitter.processes.device)  # only the first process reports
        scorer = LayerScorer(data, [self.outer], alone, np.inf, labels)
        return labels, scorer([site], C).logits[0]

    def shuffled_control(self, site: Site, C: float) -> Metrics:
        (labels, logits), data = self.shuffle(site, C), self.data
        return Measured({"": logits}, labels, data.groups, self.outer.folds, data.seed).metrics[""]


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
