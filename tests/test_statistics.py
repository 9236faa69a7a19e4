import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from torchmetrics.functional.classification import binary_auroc

from layermix.fitting.controls import length_scores, tfidf_scores
from layermix.fitting.statistics import Measured, bootstrap_auroc, holm
from layermix.numerics.metrics import auroc, unit_ranks


def metrics_of(*args):
    return Measured(*args).metrics


@pytest.mark.parametrize("seed", range(10))
def test_auroc_matches_scikit_learn_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    labels, weights = np.arange(60) % 2, random.integers(4, size=(3, 60))
    scores = random.integers(2 + 4 * seed, size=60) + labels * 1.0
    expected = [roc_auc_score(labels, scores, sample_weight=row) for row in weights]
    assert auroc(*map(torch.from_numpy, (scores, labels, weights))).tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("logits", [[-1, 0.9, 1.5, 2], [20, 21, 22, 23], [7, 8, 9, 10]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_sigmoid_turns_logits_into_ties(logits, dtype):
    logits, labels = torch.tensor(logits, dtype=dtype), torch.tensor([0, 0, 1, 1])
    assert auroc(logits, labels) == 1
    assert binary_auroc(unit_ranks(logits), labels) == 1


def test_metrics_are_means_over_folds():
    labels, folds = np.arange(400) % 2, np.arange(400) // 200
    scores = np.random.default_rng(0).normal(size=400) + labels + 10 * folds
    found = metrics_of({"x": scores}, labels, np.arange(400), folds, 0)["x"]
    halves = [(labels[folds == fold], scores[folds == fold]) for fold in (0, 1)]
    assert found.auroc == pytest.approx(np.mean([roc_auc_score(*half) for half in halves]))
    assert found.auprc == pytest.approx(
        np.mean([average_precision_score(*half) for half in halves])
    )
    passed = [(s[y == 0] >= np.sort(s[y == 1])[10]).mean() for y, s in halves]
    assert found.fpr_at_90_recall == pytest.approx(np.mean(passed))


def test_the_interval_has_the_textbook_width_and_copies_in_a_group_do_not_narrow_it():
    labels, groups, folds = np.arange(600) % 2, np.arange(600), np.arange(600) // 200
    scores = np.random.default_rng(0).normal(size=600)
    mann_whitney = 2 * 1.96 * np.sqrt(601 / (12 * 300 * 300))
    for copies in (1, 9):
        x, *rest = (np.repeat(column, copies) for column in (scores, labels, groups, folds))
        found = metrics_of({"x": x}, *rest, 0)["x"]
        assert found.auroc_high - found.auroc_low == pytest.approx(mann_whitney, rel=0.12)
        assert found.auroc_low < found.auroc < found.auroc_high


@pytest.mark.parametrize("longer", [0, 1])
def test_the_length_control_learns_its_sign(longer):
    labels = np.arange(20) % 2
    responses = ["a b c" if label == longer else "a" for label in labels]
    assert roc_auc_score(labels, length_scores(responses, labels, np.arange(20) // 4)) == 1


def test_the_tfidf_control_equals_a_pipeline_fitted_within_each_fold():
    random, labels, folds = np.random.default_rng(0), np.arange(90) % 2, np.arange(90) // 30
    texts = [" ".join(f"w{n}" for n in random.integers(9 * y, 60, size=6)) for y in labels]
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        LogisticRegression(C=10, solver="liblinear"),
    )
    cv = PredefinedSplit(folds)
    expected = cross_val_predict(pipeline, texts, labels, cv=cv, method="decision_function")
    assert tfidf_scores(texts, labels, folds) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_resample_is_scikit_learns_auroc_of_the_drawn_groups(seed):
    random = np.random.default_rng(seed)
    labels, groups, scores = np.arange(60) % 2, np.arange(60) // 3, random.integers(5, size=60)
    found = bootstrap_auroc(scores[None].astype(float), labels, groups, np.zeros(60, int), seed, 8)
    draws = torch.randint(20, (20, 8), generator=torch.Generator().manual_seed(seed)).numpy()
    rows = [np.concatenate([np.flatnonzero(groups == group) for group in draw]) for draw in draws.T]
    assert found[0] == pytest.approx([roc_auc_score(labels[r], scores[r]) for r in rows])


def test_a_paired_difference_is_found_only_where_there_is_one():
    random, labels = np.random.default_rng(0), np.arange(1000) % 2
    shared = random.normal(size=1000) + labels
    scores = {"a": shared, "same": shared, "better": shared + 0.1 * labels}
    measured = Measured(scores, labels, np.arange(1000), np.arange(1000) // 200, 0)
    assert measured.difference("same", "a") == (0, 0, 0, 1)
    assert measured.difference("better", "a").p_value == 2 / 1001
    assert measured.metrics["better"].auroc_low < measured.metrics["a"].auroc


def test_holms_correction_on_a_worked_example():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx([0.03, 0.06, 0.06, 0.02])
