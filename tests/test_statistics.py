import json

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from torchmetrics.functional.classification import binary_auroc

from layermix import InputError
from layermix.core.rows import Row, number
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.controls import text_controls
from layermix.fitting.statistics import Measured, bootstrap_auroc, holm
from layermix.numerics.metrics import auroc, unit_ranks
from layermix.reporting.verdict import verdict


def metrics_of(*args):
    return Measured(*args).metrics


def controls_of(rows, labels, folds):
    tests = folds == np.arange(folds.max() + 1)[:, None]
    rows = [row if isinstance(row, Row) else Row(response=row) for row in rows]
    return text_controls(rows, labels, ~tests, tests)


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


def test_a_fixed_splits_interval_has_the_textbook_width_and_copies_in_a_group_do_not_narrow_it():
    labels, groups, folds = np.arange(600) % 2, np.arange(600), np.zeros(600, dtype=int)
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
    assert roc_auc_score(labels, controls_of(responses, labels, np.arange(20) // 4)["length"]) == 1


def test_the_tfidf_control_equals_a_pipeline_fitted_within_each_fold():
    random, labels, folds = np.random.default_rng(0), np.arange(90) % 2, np.arange(90) // 30
    texts = [" ".join(f"w{n}" for n in random.integers(9 * y, 60, size=6)) for y in labels]
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        LogisticRegression(alpha=0.1, solver="newton-cg"),
    )
    cv = PredefinedSplit(folds)
    expected = cross_val_predict(pipeline, texts, labels, cv=cv, method="decision_function")
    assert controls_of(texts, labels, folds)["tfidf"] == pytest.approx(expected, abs=1e-3)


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
    assert measured.difference("same", "a") == pytest.approx((0, 0, 0, 1), abs=0.005)
    assert measured.difference("better", "a").p_value < 0.001
    assert measured.beats("better", "a") and not measured.beats("same", "a")
    assert measured.metrics["better"].auroc_low < measured.metrics["a"].auroc


def test_holms_correction_on_a_worked_example():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    with_gaps = holm(np.array([np.nan, 0.04, 0.01]))
    assert with_gaps == pytest.approx([np.nan, 0.04, 0.02], nan_ok=True)


def test_auroc_takes_problems_whose_classes_differ_in_size():
    random = np.random.default_rng(0)
    scores, masks = random.integers(9, size=(2, 3, 80)), random.random((3, 80)) < 0.8
    labels = random.random((3, 80)) < np.array([[0.2], [0.5], [0.8]])
    found = auroc(torch.tensor(scores * 1.0), torch.tensor(labels), torch.tensor(masks))
    for site, problem in np.ndindex(2, 3):
        rows = masks[problem]
        expected = roc_auc_score(labels[problem, rows], scores[site, problem, rows])
        assert found[site, problem] == pytest.approx(expected)
    assert auroc(torch.randn(2, 5), torch.tensor([[0], [1]])).isnan().all()


def test_a_few_easy_rows_in_small_folds_do_not_outvote_a_large_one():
    labels, groups = np.arange(1000) % 2, np.maximum(np.arange(1000) - 899, 0)
    scores = np.random.default_rng(0).normal(size=1000) + 20 * labels * (groups > 0)
    folds = CrossValidation().assign(labels, groups, 5, 0)
    found = metrics_of({"x": scores}, labels, groups, folds, 0)["x"]
    assert found.auroc == pytest.approx(roc_auc_score(labels[:900], scores[:900]), abs=0.01)


def test_rows_of_no_fold_are_not_tested():
    labels, folds = np.arange(300) % 2, np.where(np.arange(300) < 100, -1, 0)
    scores = np.where(folds < 0, np.nan, np.random.default_rng(0).normal(size=300) + labels)
    found = metrics_of({"x": scores}, labels, np.arange(300), folds, 0)["x"]
    assert (
        found == metrics_of({"x": scores[100:]}, labels[100:], np.arange(200), folds[100:], 0)["x"]
    )
    assert found.auroc == pytest.approx(roc_auc_score(labels[100:], scores[100:]))
    with pytest.raises(InputError, match="both factual and hallucinated"):
        Measured({"x": scores}, labels, np.arange(300), np.where(labels, folds, -1), 0)


def test_a_perfect_result_on_few_groups_is_not_certain():
    labels, groups = np.arange(60) % 2, np.arange(60) // 2
    found = metrics_of({"x": labels * 1.0}, labels, groups, groups % 5, 0)["x"]
    assert 0.9 < found.auroc_low < 0.98 and found.auroc == found.auroc_high == 1


@pytest.mark.parametrize(
    ("shifts", "said", "unsaid"),
    [
        ({"probe": 0, "length": 0}, "no better than chance", "wording"),
        ({"probe": 0, "length": -1}, "no better than chance", "beats"),
        ({"probe": -1, "length": -3}, "worse than chance", "beats"),
        ({"probe": 1, "length": 0, "tfidf": 2}, "reading only the wording", "Length"),
        ({"probe": 2, "tfidf": 0, "overlap": 1}, "beats the text-only control (Word ov", "chance"),
    ],
)
def test_a_verdict_holds_a_probe_against_chance_and_the_strongest_control(shifts, said, unsaid):
    random, labels = np.random.default_rng(0), np.arange(500) % 2
    scores = {name: random.normal(size=500) + shift * labels for name, shift in shifts.items()}
    text = verdict(
        Measured(scores, labels, np.arange(500), np.arange(500) // 100, 0), "probe", "It"
    )
    assert said in text and unsaid not in text


@pytest.mark.parametrize(
    "words", [[f"w{n} " for n in range(200)], list(map(chr, range(20000, 20200)))]
)
def test_the_overlap_control_finds_words_that_the_context_lacks(words):
    random, labels, rows = np.random.default_rng(0), np.arange(120) % 2, []
    for label in labels:
        drawn = random.permutation(words)
        response = [*drawn[:5], drawn[50 if label else 5], *drawn[6:9]]
        rows.append(Row("", "".join(response), "".join(drawn[:30])))
    found = controls_of(rows, labels, np.arange(120) // 30 - 1)
    assert all(np.isnan(scores[:30]).all() for scores in found.values())
    areas = {name: roc_auc_score(labels[30:], scores[30:]) for name, scores in found.items()}
    assert areas["overlap"] == 1 and areas["tfidf"] < 0.7
    assert "overlap" not in controls_of([row.response for row in rows], labels, np.arange(120) % 3)


@pytest.mark.slow
def test_the_overlap_control_is_strong_on_ragtruths_questions(real_data):
    def read(name):
        return list(map(json.loads, (real_data / "ragtruth" / name).read_bytes().splitlines()))

    sources = read("source_info.jsonl")
    asked = {s["source_id"]: s["source_info"] for s in sources if s["task_type"] == "QA"}
    found = [(r, asked[r["source_id"]]) for r in read("response.jsonl") if r["source_id"] in asked]
    rows = [Row(info["question"], r["response"], info["passages"]) for r, info in found]
    labels = np.array([int(bool(r["labels"])) for r, _ in found])
    folds = CrossValidation().assign(labels, number([row.context for row in rows]), 5, 0)
    assert roc_auc_score(labels, controls_of(rows, labels, folds)["overlap"]) > 0.81
