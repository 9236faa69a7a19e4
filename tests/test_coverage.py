"""Intervals and verdicts on real out-of-fold scores, whose folds depend on each other."""

import numpy as np
import pytest
import torch

from layermix.datamodules.folds import CrossValidation
from layermix.fitting.statistics import Measured, bootstrap_auroc
from layermix.numerics.solver import fit_logistic
from layermix.reporting.verdict import verdict

WIDTH = 64
# Each design is every row's group, and how many rows are hallucinated. With None, each group has
# one label.
DESIGNS = {
    "balanced rows": (np.arange(400), 200),
    "8 groups": (np.arange(400) // 50, 200),
    "one shared prompt": (np.zeros(400, dtype=int), 200),
    "10 positives in 1,000": (np.arange(1000), 10),
    "one huge group": (np.maximum(np.arange(1000) - 899, 0), 500),
    # The least data that gets an interval.
    "16 groups": (np.arange(400) // 25, 200),
    "15 positives in 1,000": (np.arange(1000), 15),
    "30 groups of one label each": (np.arange(300) // 10, None),
    "a fifth of the rows in one group": (np.maximum(np.arange(500) - 99, 0), 250),
}


def held_out(x, labels, folds):
    masks = torch.from_numpy(folds[:, None] != np.arange(5))
    logits = fit_logistic(torch.from_numpy(x), torch.from_numpy(labels), masks, 0.001).logits
    return logits.numpy()[np.arange(len(x)), folds]


def on_noise(design, seed):
    (groups, positives), random = DESIGNS[design], np.random.default_rng(seed)
    if positives:
        labels = (random.permutation(len(groups)) < positives).astype(int)
    else:
        labels = random.permutation(groups.max() + 1)[groups] % 2
    # Rows of a group are alike, as answers to one prompt are.
    x = random.normal(size=(len(groups), WIDTH))
    x += random.normal(size=(groups.max() + 1, WIDTH))[groups]
    split = CrossValidation("grouped" if groups.any() else "stratified")
    folds = split.assign(labels, groups, 5, seed)
    scores = {"probe": held_out(x, labels, folds), "length": random.normal(size=len(x))}
    return Measured(scores, labels, groups, folds, seed)


def noise_rates(design, runs):
    """How often an interval is shown, one that is shown misses 0.5, and the probe "beats"."""
    results = [on_noise(design, seed) for seed in range(runs)]
    shown = [result.metrics["probe"] for result in results if not result.no_interval]
    misses = sum(not own.auroc_low <= 0.5 <= own.auroc_high for own in shown)
    beats = sum("It beats" in verdict(result, "probe", "It") for result in results)
    return len(shown) / runs, misses / max(len(shown), 1), beats / runs


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_on_noise_intervals_cover_chance_and_nothing_beats_its_control(design):
    shown, misses, beats = noise_rates(design, 200)
    print(f"{design}: shown {shown:.1%}, misses {misses:.1%}, beats {beats:.1%}")
    assert misses <= 0.1 and beats <= 0.05


def test_on_balanced_noise_an_interval_is_shown_and_covers_chance():
    shown, misses, beats = noise_rates("balanced rows", 60)
    assert shown == 1 and misses <= 0.1 and beats <= 0.05


@pytest.mark.parametrize("design", list(DESIGNS)[1:5])
def test_too_few_groups_get_a_reason_and_no_interval(design):
    measured = on_noise(design, 0)
    own, gap = measured.metrics["probe"], measured.difference("probe", "length")
    assert np.isnan([own.auroc_low, own.auroc_high, *gap[1:]]).all()
    assert not measured.has_skill("probe") and not measured.beats("probe", "length")
    said = verdict(measured, "probe", "It")
    assert "an interval needs 15" in said and "nan" not in said


def test_with_plenty_of_data_an_interval_is_at_most_a_quarter_wider_than_the_plain_bootstrap():
    random, groups = np.random.default_rng(0), np.arange(4115) % 817
    labels = (np.arange(4115) >= 817).astype(int)
    x = random.normal(size=(4115, WIDTH)) + random.normal(size=(817, WIDTH))[groups]
    folds = CrossValidation().assign(labels, groups, 5, 0)
    scores = held_out(x + 0.15 * labels[:, None], labels, folds)
    own = Measured({"": scores}, labels, groups, folds, 0).metrics[""]
    low, high = np.percentile(bootstrap_auroc(scores[None], labels, groups, folds, 0), [2.5, 97.5])
    assert high - low < own.auroc_high - own.auroc_low < 1.25 * (high - low)
