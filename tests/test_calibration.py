import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_score

from layermix import InputError, Target
from layermix.detection.calibration import (
    Calibration,
    best_f1_threshold,
    cross_calibrate,
    cross_flags,
    rates,
    spread,
)
from tests import tiny


def shifted(rows, shift, seed=0):
    labels = np.arange(rows) % 2
    return np.random.default_rng(seed).normal(size=rows) + shift * labels, labels


@pytest.mark.parametrize("target", [Target(), Target(recall=0.9)])
def test_classes_that_lie_apart_get_a_threshold_between_them(target):
    calibration = Calibration.fit(*shifted(400, 20))
    assert calibration.factual.max() < 0.4 < calibration.threshold(target) < 0.6
    assert calibration.hallucinated.min() > 0.6


@pytest.mark.parametrize("seed", range(40))
def test_a_threshold_keeps_its_bound_and_no_other_is_better_on_both_counts(seed):
    random = np.random.default_rng(seed)
    levels, rate = random.choice([4, 20, 1000]), random.uniform(0.06, 0.5)
    factual, hallucinated = (
        np.sort((random.beta(*shape, 30) * levels).round() / levels) for shape in ((1, 2), (2, 1))
    )

    def flags(threshold):
        return (factual > threshold).mean(), (hallucinated > threshold).mean()

    calibration = Calibration(1, 0, factual, hallucinated)
    bounded = [flags(calibration.threshold(t)) for t in (Target(rate), Target(recall=1 - rate))]
    assert bounded[0][0] <= rate and bounded[1][1] >= 1 - rate
    others = [flags(value) for value in (-1, *factual, *hallucinated)]
    for own in bounded:
        assert all(other == own or other[0] > own[0] or other[1] < own[1] for other in others)


def test_a_target_that_the_rows_cannot_show_is_refused_or_reported():
    logits, labels = shifted(200, 1)
    calibration = Calibration.fit(logits, labels)
    for target in (Target(0.0001), Target(recall=0.9999)):
        assert "9,999" in calibration.shortfall(target)
        with pytest.raises(InputError, match="there are 100"):
            target.check(labels)
    for target in (Target(0.01), Target(recall=0.99)):
        assert calibration.shortfall(target) is None
        target.check(labels[:198])
    Target().check(labels[:10])  # nobody asked for the default
    assert "9 factual rows" in Calibration.fit(logits[:10], labels[:10]).shortfall(Target())


@pytest.mark.parametrize("factor", [1e4, -1e4, 1e30])
def test_a_wild_logit_spoils_neither_the_probabilities_nor_the_threshold(factor):
    (logits, labels), (fresh, fresh_labels) = shifted(400, 1.5), shifted(4000, 1.5, seed=1)
    clean, before = Calibration.fit(logits, labels), spread(logits)
    logits[0] *= factor
    found = Calibration.fit(logits, labels)
    assert found(fresh) == pytest.approx(clean(fresh), abs=0.05)
    flagged = found(fresh[fresh_labels == 0]) > found.threshold(Target())
    assert flagged.mean() == pytest.approx(0.1, abs=0.03)
    assert spread(logits) == pytest.approx(before, abs=0.05)


def test_a_logit_that_is_not_finite_is_refused_with_its_row():
    logits, labels = shifted(40, 1)
    logits[7] = np.inf
    with pytest.raises(InputError, match="row 7 "):
        Calibration.fit(logits, labels)


def test_rows_of_no_fold_count_nowhere():
    (logits, labels), folds = shifted(400, 1.5), np.arange(400) // 100 - 1
    logits[:100] = np.nan
    probabilities, flagged = cross_calibrate(logits, labels, folds, Target())
    alone = cross_calibrate(logits[100:], labels[100:], folds[100:], Target())
    assert np.isnan(probabilities[:100]).all() and not flagged[:100].any()
    reached = rates(probabilities, flagged, labels)
    assert reached == rates(*alone, labels[100:])
    assert reached["precision"] == pytest.approx(precision_score(labels[100:], flagged[100:]))
    best = cross_flags(logits, labels, folds)
    assert not best[:100].any()
    assert np.array_equal(best[100:], cross_flags(logits[100:], labels[100:], folds[100:]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_the_best_f1_threshold_is_the_best_of_all(seed, dtype):
    scores, labels = shifted(30, seed - 2, seed)
    scores, weights = scores.round(1).astype(dtype), np.random.default_rng(seed).integers(1, 9, 30)
    best = max(f1_score(labels, scores >= s, sample_weight=weights) for s in set(scores))
    flagged = scores > best_f1_threshold(scores, labels, weights)
    assert f1_score(labels, flagged, sample_weight=weights) == pytest.approx(best)


def test_cross_flags_take_each_folds_threshold_from_the_others():
    labels, folds = np.arange(40) % 2, np.arange(40) // 20
    assert f1_score(labels, cross_flags(labels * 1.0, labels, folds)) == 1
    # The first fold's threshold flags all of the second, and the second's none of the first.
    assert np.array_equal(cross_flags(labels + 10.0 * folds, labels, folds), folds == 1)


def test_targets_folds_and_calibration_import_only_what_they_need():
    tiny.python(
        "-c",
        "import sys, layermix.detection.target, layermix.datamodules.folds;"
        "assert not {'torch', 'scipy', 'sklearn'} & set(sys.modules);"
        "import layermix.detection.calibration; assert 'lightning' not in sys.modules",
    )
