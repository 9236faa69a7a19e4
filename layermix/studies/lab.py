"""What a study works with: datasets on fixed folds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from layermix.core.sites import Pooling, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.evaluation import Evaluation
from layermix.fitting.fitter import Fitter
from layermix.fitting.preparation import TextReader
from layermix.llm.settings import LLMSettings
from layermix.probes import L2LR, LayerMix, Probe
from layermix.probes.base import PAPER_C
from layermix.probes.layer_scores import LayerScores
from layermix.probes.selectors import Selector
from layermix.sources.examples import Examples
from layermix.studies.settings import StudySettings
from layermix.studies.view import View


class Setup(NamedTuple):
    """How the main dataset was read and split, for the studies that read more."""

    llm: LLMSettings
    cv: CrossValidation
    seed: int
    cache_dir: str | None


@dataclass
class Lab:
    """What a study is given.

    Attributes:
        load: Is called on first use, so that a study that needs no activations extracts none.
        datasets: By name: the main one, and then the `--others`.
        probe: The user's own, for the studies that take one.
    """

    load: Callable[[], Evaluation]
    fitter: Fitter
    datasets: dict[str, Examples]
    settings: StudySettings
    setup: Setup
    probe: Probe | None = None

    @classmethod
    def of(
        cls,
        data: ActivationDataModule,
        settings: StudySettings | None = None,
        examples: Examples | None = None,
        llm: LLMSettings | None = None,
        probe: Probe | None = None,
    ) -> Self:
        """For use from Python, on the CPU. Data from `load_data` brings its own text and model."""
        datasets, cache_dir = {}, None
        for index, part in enumerate([data, *data.others]):
            if isinstance(part.reader, TextReader):
                datasets[f"dataset {index}"] = part.reader.examples
            else:
                datasets[f"dataset {index}"] = Examples(part.labels, list(map(str, part.groups)))
        if examples:
            datasets["dataset 0"] = examples
        if isinstance(data.reader, TextReader):
            llm, cache_dir = llm or data.reader.model.settings, str(data.reader.root)
        setup, fitter = Setup(llm or LLMSettings(), data.cv, data.seed, cache_dir), Fitter()
        return cls(
            lambda: Evaluation(data, fitter),
            fitter,
            datasets,
            settings or StudySettings(),
            setup,
            probe,
        )

    @property
    def examples(self) -> Examples:
        return next(iter(self.datasets.values()))

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.load()

    @property
    def data(self) -> ActivationDataModule:
        return self.evaluation.data

    @cached_property
    def view(self) -> View:
        """The main dataset at the studied layer."""
        return View(self.evaluation, self.site)

    @cached_property
    def site(self) -> Site:
        if self.settings.layer is None:
            return layer_scores(self.evaluation, self.settings.pooling).best(1)[0]
        probe = L2LR(layer=self.settings.layer, pooling=self.settings.pooling)
        return probe.choose_sites(self.data, self.evaluation.scorer)[0]

    @property
    def where(self) -> str:
        is_oracle = self.settings.layer is None
        return f"the oracle layer ({self.site.layer})" if is_oracle else str(self.site)


def layer_scores(evaluation: Evaluation, pooling: Pooling) -> LayerScores:
    """The paper's L2-LR at each layer, on the outer folds."""
    sites = L2LR(pooling=pooling).candidates(evaluation.data.activations.sites)
    return evaluation.curve(sites, PAPER_C)


def mixed(
    evaluation: Evaluation, pooling: Pooling, selector: Selector, nested: bool = True
) -> np.ndarray:
    """(row,) LayerMix's out-of-fold logits."""
    return evaluation.read_off(LayerMix(L2LR(pooling=pooling), selector), nested)
