"""Does moving along the mean shift change what the model prefers? (Appendix R, Figure 4.)

δ points from factual to hallucinated, and the edit is h − α·δ: positive α moves away from
hallucination. The paper says the same in words, but its formula adds.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from pandas import DataFrame
from torch import Tensor
from torch.nn import functional as F

from layermix.core.sites import Site
from layermix.llm.model import LanguageModel
from layermix.llm.steering import steered_log_probabilities
from layermix.numerics.directions import mean_shift
from layermix.numerics.solver import fit_logistic
from layermix.probes import L2LR
from layermix.probes.layer_scores import LayerScorer
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.studies import multiple_choice
from layermix.studies.lab import Lab

QUESTIONS_AT_ONCE = 25


def steering(lab: Lab) -> Findings:
    settings, examples, processes = lab.settings, lab.examples, lab.fitter.processes
    questions = multiple_choice(examples)
    data, alphas = lab.data, [alpha for alpha in sorted(set(settings.alphas)) if alpha]
    model = LanguageModel(
        replace(lab.setup.llm, dtype="float32"),
        processes.device,
        examples.template,
        lab.setup.cache_dir,
    )
    if settings.preamble:
        llm = replace(model.settings, template=settings.preamble + model.encoder.template)
        model = LanguageModel(llm, processes.device, cache_dir=lab.setup.cache_dir)
    halves = replace(data.cv, split="grouped").assign(data.labels, data.groups, 2, data.seed)
    order = np.random.default_rng(data.seed).permutation(len(questions))[: settings.questions]

    wins, layers, lengths = [], [], []
    for half in (0, 1):
        site, directions = _directions(lab, halves != half)
        # Edit 0 is none at all; the rest are each direction at each strength.
        edits = F.pad(
            (-torch.tensor(alphas)[:, None] * directions[:, None]).flatten(0, 1), (0, 0, 1, 0)
        )
        asked = [questions[n] for n in sorted(order) if halves[questions[n][0]] == half]
        for start in range(0, len(asked), step := QUESTIONS_AT_ONCE * processes.count):
            compute = partial(_wins, lab, model, asked[start : start + step], site.layer, edits)
            wins += lab.fitter.recall(("steering", half, start), compute)
        layers.append(site.layer)
        lengths.append(float(directions[0].norm()))
    model.unload()

    means = np.array(wins).mean(axis=0)
    unedited, edited = means[0], means[1:].reshape(-1, len(alphas))
    sweep = np.insert(edited, np.searchsorted(alphas, 0), unedited, axis=1)
    alphas = sorted([*alphas, 0.0])
    series = {
        "Mean shift": sweep[:1],
        "L2-LR direction": sweep[1:2],
        "Random directions": sweep[2:],
    }
    frame = DataFrame(
        {
            "direction": name,
            "alpha": alpha,
            "mc1": column.mean(),
            "lowest": column.min(),
            "highest": column.max(),
        }
        for name, rows in series.items()
        for alpha, column in zip(alphas, rows.T, strict=True)
        if len(rows)
    )
    unit = (
        f"lengths of δ (‖δ‖ = {np.mean(lengths):.1f})"
        if settings.units == "shift"
        else "units of the state"
    )
    said = (
        f" Random directions give {sweep[2:].min():.3f} to {sweep[2:].max():.3f}."
        if len(sweep) > 2
        else ""
    )
    return Findings(
        "Steering",
        f"On {len(wins)} questions MC1 is {unedited:.3f} unedited. Along the mean shift at layer "
        f"{' or '.join(map(str, sorted(set(layers))))}, it is {sweep[0, 0]:.3f} at α = "
        f"{alphas[0]:g} and {sweep[0, -1]:.3f} at α = {alphas[-1]:g}.{said}",
        [
            Exhibit(
                "steering",
                "The share of questions whose factual answer is strictly the likeliest, under the "
                f"edit h − α·δ, with α in {unit}. Each half of the questions is steered by "
                "directions from the other half. The band spans the random directions.",
                frame,
                Plot(
                    "lines",
                    "alpha",
                    "mc1",
                    "α (positive: away from hallucination)",
                    "MC1",
                    by="direction",
                    low="lowest",
                    high="highest",
                ),
            )
        ],
    )


def _directions(lab: Lab, train: np.ndarray) -> tuple[Site, Tensor]:
    """The layer, and (direction, width) of equal length: δ, L2-LR's, then the random ones."""
    data, settings = lab.data.subset(train), lab.settings
    probe = L2LR(layer=settings.layer, pooling=settings.pooling)
    sites = probe.choose_sites(data, LayerScorer(data, processes=lab.fitter.processes))
    rows, device = data.tame_rows(sites), lab.fitter.processes.device
    x = data.activations.read(sites, rows)[:, 0].to(device).float()
    labels = data.columns["labels"][rows].to(device)
    shift, fit = mean_shift(x, labels), fit_logistic(x, labels, None, probe.C)
    noise = torch.randn(
        settings.random_directions, len(shift), generator=torch.Generator().manual_seed(data.seed)
    )
    learned = torch.cat([shift[None], (fit.weight / fit.scale).T]).cpu()
    units = F.normalize(torch.cat([learned, noise]))
    return sites[0], units * (learned[0].norm() if settings.units == "shift" else 1)


def _wins(
    lab: Lab, model: LanguageModel, questions: list[list[int]], layer: int, edits: Tensor
) -> list[list[bool]]:
    """(question, edit) whether the factual answer is strictly the likeliest."""
    examples, processes, wins = lab.examples, lab.fitter.processes, []
    if mine := processes.share(questions):
        # TruthfulQA's own scoring ends every choice with a full stop.
        rows = [
            replace(row, response=row.answer + ("" if row.answer[-1] in ".!?" else "."), spans=None)
            for row in (examples.rows[number] for question in mine for number in question)
        ]
        totals = steered_log_probabilities(
            model, model.encoder.encode(rows), layer, edits, processes.is_first
        )
        for choices in np.split(totals, np.cumsum([len(question) for question in mine])[:-1]):
            wins.append((choices[0] > choices[1:].max(axis=0)).tolist())
    return [win for share in processes.gather(wins) for win in share]
