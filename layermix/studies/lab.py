"""What a study works with: datasets on fixed folds, and quick ways to fit on one layer."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.processes import Processes
from layermix.core.sites import Pooling, Site, require_sites
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.evaluation import Evaluation
from layermix.fitting.training import Fitter
from layermix.llm.settings import LLMSettings
from layermix.numerics.metrics import auroc
from layermix.numerics.scaler import Scaler
from layermix.numerics.solver import fit_logistic
from layermix.probes.base import PAPER_C
from layermix.probes.ensemble import mix_logits
from layermix.probes.layer_scores import LayerScores
from layermix.probes.linear import SolvedProbe
from layermix.probes.selectors import Selector
from layermix.sources.examples import Examples


@dataclass(frozen=True)
class StudySettings:
    """Options of the studies.

    Args:
        names: Which to run, or `all`. Usually given as words after `layermix study`.
        layer: The layer of the one-layer studies. The default is the oracle layer, as in the paper.
        pooling: `last` is the last response token, `mean` the mean over the response.
        category_column: transfer: the column by which a dataset is split into halves.
        questions: steering: how many to evaluate. `null` is all.
        alphas: steering: the strengths. Positive ones move away from hallucination.
        units: steering: `shift` measures α in lengths of the mean shift; `unit` is the paper's.
        random_directions: steering: how many controls.
        preamble: steering: text to put before every prompt.
        models: scaling: hub ids or folders.
    """

    names: tuple[str, ...] = ()
    layer: int | None = None
    pooling: Pooling = "last"
    category_column: str = "category"
    questions: int | None = 200
    alphas: tuple[float, ...] = (-2.0, -1.0, 0.0, 1.0, 2.0)
    units: Literal["shift", "unit"] = "shift"
    random_directions: int = 10
    preamble: str = ""
    models: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.random_directions < 0 or (self.questions is not None and self.questions < 2):
            raise InputError(
                "--study.questions must be at least 2, and random_directions at least 0."
            )
        if not any(self.alphas):
            raise InputError("--study.alphas needs a value other than 0.")


@dataclass
class Lab:
    """The main dataset comes first in `names` and `examples`, and the `--others` after it.

    `load` is called on first use, so a study that needs no activations extracts none.
    """

    load: Callable[[], Evaluation]
    fitter: Fitter
    names: Sequence[str]
    examples: Sequence[Examples]
    settings: StudySettings = field(default_factory=StudySettings)
    llm: LLMSettings = field(default_factory=LLMSettings)
    cv: CrossValidation = field(default_factory=CrossValidation)
    cache_dir: str | None = None

    @classmethod
    def of(
        cls,
        data: ActivationDataModule,
        settings: StudySettings | None = None,
        examples: Examples | None = None,
        llm: LLMSettings | None = None,
    ) -> Self:
        """For use from Python, on the CPU. `examples` adds the text that some studies need."""
        work = tempfile.TemporaryDirectory()
        fitter = Fitter({"accelerator": "cpu"}, Processes(), data.seed, Path(work.name, "work"))
        parts = [data, *data.others]
        texts = [Examples(part.labels, list(map(str, part.groups))) for part in parts]
        names = [f"dataset {n}" for n in range(len(parts))]
        texts[0], settings = examples or texts[0], settings or StudySettings()
        lab = cls(
            lambda: Evaluation(data, fitter),
            fitter,
            names,
            texts,
            settings,
            llm or LLMSettings(),
            data.cv,
        )
        vars(lab)["_work"] = work  # the folder lives as long as the lab
        return lab

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.load()

    @property
    def data(self) -> ActivationDataModule:
        return self.evaluation.data

    @cached_property
    def view(self) -> "View":
        """The main dataset at the studied layer."""
        return View(self.evaluation, self.site)

    @cached_property
    def site(self) -> Site:
        if self.settings.layer is None:
            return layer_scores(self.evaluation, self.settings.pooling).best(1)[0]
        require_sites(
            [site := Site(self.settings.layer, self.settings.pooling)], self.data.activations.sites
        )
        return site

    @property
    def where(self) -> str:
        return (
            f"{self.site}"
            if self.settings.layer is not None
            else f"the oracle layer ({self.site.layer})"
        )


def layer_scores(evaluation: Evaluation, pooling: Pooling, fold: int | None = None) -> LayerScores:
    """The paper's L2-LR at each layer: on the outer folds, or within the training rows of one."""
    available = evaluation.data.activations.sites
    require_sites([Site(0, pooling)], available)
    rank = evaluation.rank_all if fold is None else evaluation.rank_within[fold]
    return rank([site for site in available if site.pooling == pooling], PAPER_C)


def mixed(
    evaluation: Evaluation, pooling: Pooling, selector: Selector, nested: bool = True
) -> np.ndarray:
    """(row,) LayerMix's out-of-fold logits. The layer curve has its members' already."""
    curve, outer = layer_scores(evaluation, pooling), evaluation.folds.outer
    logits = np.empty(len(outer))
    for fold in range(outer.max() + 1):
        scores = layer_scores(evaluation, pooling, fold) if nested else curve
        chosen = selector.select(evaluation.data.subset(outer != fold), curve.sites, lambda: scores)  # noqa: B023
        members = curve.logits[[curve.sites.index(site) for site in chosen]][:, outer == fold]
        logits[outer == fold] = mix_logits(
            torch.from_numpy(members), torch.tensor([*chosen.values()])
        )
    return logits


class View:
    """One dataset at one site, on the device, with its outer folds."""

    def __init__(self, evaluation: Evaluation, site: Site) -> None:
        self.evaluation, self.site, device = evaluation, site, evaluation.fitter.processes.device
        self.x = evaluation.data.activations.read([site])[:, 0].to(device).float()
        self.labels = evaluation.data.columns["labels"].to(device)
        self.folds = torch.from_numpy(evaluation.folds.outer).to(device)
        self.tests = self.folds == torch.arange(len(evaluation.rank_within), device=device)[:, None]

    def standardised(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each fold, its training mask and all rows scaled by the training rows."""
        for test in self.tests:
            yield ~test, Scaler.of(self.x[~test])(self.x)

    def fold_auroc(self, scores: Tensor) -> np.ndarray:
        """(..., fold) on each fold's test rows, from (..., fold, row) or (row,) scores."""
        return auroc(scores, self.labels, self.tests).cpu().double().numpy()

    def held_out(self, scores: Tensor) -> np.ndarray:
        """(row,) each row's score from the fold that tests it, from (fold, row)."""
        return scores.gather(0, self.folds[None])[0].cpu().numpy()

    def l2lr(self, C: float = PAPER_C) -> Tensor:
        """(fold, row) logits."""
        return fit_logistic(self.x, self.labels, ~self.tests.T, C).logits.T

    @torch.no_grad()
    def solve(self, probe: SolvedProbe, train: Tensor) -> Tensor:
        """(row,) logits of a one-layer probe, fitted with no Trainer."""
        probe.place([self.site], self.x.shape[1], None)
        probe.to(self.x.device).solve({"hidden": self.x[train, None], "labels": self.labels[train]})
        return probe(self.x[:, None])

    def cross_solve(self, probe: SolvedProbe) -> Tensor:
        """(fold, row) logits."""
        return torch.stack([self.solve(probe.fresh(), ~test) for test in self.tests])

    def draw(self, count: int, draws: int) -> Tensor:
        """(draw, fold, row) masks of `count` training rows: whole groups, and both classes."""
        data, masks = self.evaluation.data, np.zeros((draws, *self.tests.shape), dtype=bool)
        for draw, fold in np.ndindex(masks.shape[:2]):
            random = np.random.default_rng([data.seed, draw, fold])
            rows = random.permutation(np.flatnonzero(self.evaluation.folds.outer != fold))
            rows = rows[
                random.random(data.groups.max() + 1)[data.groups[rows]].argsort(kind="stable")
            ]
            firsts = [rows[data.labels[rows] == label][0] for label in (0, 1)]
            masks[draw, fold, [*firsts, *rows[~np.isin(rows, firsts)][: count - 2]]] = True
        return torch.from_numpy(masks).to(self.x.device)

    def sizes(self, counts: Sequence[int]) -> list[int]:
        """Those of `counts` that every fold's training rows can supply."""
        most = int((~self.tests).sum(dim=1).min())
        return [count for count in counts if count <= most] or [most]


def logits_of(x: Tensor, labels: Tensor, masks: Tensor, C: float = PAPER_C) -> Tensor:
    """L2-LR's logits for all rows, under (..., row) training masks of the same shape."""
    return fit_logistic(x, labels, masks.reshape(-1, len(x)).T, C).logits.T.reshape(masks.shape)


def spread(areas: np.ndarray) -> dict[str, float]:
    """The mean AUROC, and one standard deviation to each side."""
    mean, deviation = float(areas.mean()), float(areas.std())
    return {"auroc": mean, "minus_sd": mean - deviation, "plus_sd": mean + deviation}
