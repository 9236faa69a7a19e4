"""A benchmark's own split, and a saved detector on labelled rows."""

from pathlib import Path

import numpy as np
import pytest
from pandas import DataFrame, read_csv
from sklearn.metrics import roc_auc_score

import layermix
from layermix.sources.named import bundled_facts
from tests import tiny

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
SPLIT = ("--data.split_column", "part")
PARTS = np.repeat(["train", "dev", "test"], [200, 80, 120])


def planted(path="planted.npz", rows=slice(None), parts=PARTS, **changed):
    hidden, labels = tiny.planted(signal=(1, 2, 3), shift=1.2)
    arrays = {"hidden": hidden, "labels": labels, "part": parts} | changed
    np.savez(path, **{name: values[rows] for name, values in arrays.items()})
    return "--data.source", path


@pytest.fixture
def facts():
    frame = DataFrame(bundled_facts().columns)[:160]
    return frame.assign(part=np.repeat(["train", "validation", "test"], [80, 32, 48]))


def test_train_evaluate_and_scikit_learn_agree_on_a_fixed_split(cli, llama, facts):
    facts.to_csv("rows.csv", index=False)
    rows = "--data.source", "rows.csv", *SPLIT
    cli(*rows, *FEW, "--llm.name", llama, "--llm.dtype=float32", "--output=run")
    shown = cli("evaluate", *rows, "--detector=run", "--output=judged")
    cli("score", "--detector=run", "--input=rows.csv", "--output=scored.csv")
    scored = read_csv("scored.csv").query("part == 'test'")
    trained, judged = tiny.results("run"), tiny.results("judged")
    expected = roc_auc_score(scored["hallucinated"], scored["score"])
    assert trained["auroc"] == pytest.approx(expected) == judged["auroc"]
    assert trained["splits"] == {"train": 80, "validation": 32, "test": 48}
    for key in ("held_out", "f1", "threshold"):
        assert judged[key] == pytest.approx(trained[key])
    assert judged["controls"]["tfidf"] == trained["controls"]["tfidf"]
    assert judged["rows_seen_in_training"] == 0 and "flatters" not in shown
    for run in ("run", "judged"):
        predictions = read_csv(f"{run}/predictions.csv")
        assert predictions["row"].tolist() == list(range(112, 160))
        assert predictions["probability"].tolist() == pytest.approx(scored["score"], abs=1e-5)
        assert predictions["flagged"].tolist() == scored["flagged"].tolist()
        assert read_csv(f"{run}/tables/worst_errors.csv")["row"].min() >= 112
    assert "trained on 112 of these rows" in cli("evaluate", *rows[:2], "--detector=run")


@pytest.mark.parametrize("probe", ["layermix", "layermix_plus", "mlp"])
@pytest.mark.parametrize("validation", ["dev", "train"])
def test_the_test_rows_touch_nothing(cli, probe, validation):
    hidden, labels = tiny.planted(signal=(1, 2, 3), shift=1.2)
    parts, is_test = np.where(PARTS == "dev", validation, PARTS), PARTS == "test"
    changes = {
        "true": {},
        "flipped": {"labels": np.where(is_test, 1 - labels, labels)},
        "moved": {"hidden": np.where(is_test[:, None, None], 3 * hidden + 1, hidden)},
    }
    options = ["--probe", probe, *(["--probe.epochs", 3] if probe == "mlp" else [])]
    for name, changed in changes.items():
        cli(*planted(parts=parts, **changed), *SPLIT, *FEW, *options, "--output", name)
    assert tiny.results("flipped")["auroc"] == pytest.approx(1 - tiny.results("true")["auroc"])
    assert tiny.scores("flipped") == pytest.approx(tiny.scores("true"), abs=1e-5)
    true, *others = (layermix.Detector.load(name, "cpu") for name in changes)
    for other in others:
        assert other.score_hidden(hidden) == pytest.approx(true.score_hidden(hidden), abs=1e-4)
        assert other.threshold == pytest.approx(true.threshold, abs=1e-4)
        assert other.results == pytest.approx(true.results, abs=1e-3)


def test_compare_tests_the_same_rows_as_train(cli):
    cli(*planted(), *SPLIT, *FEW, "--output=run")
    cli("compare", *planted(), *SPLIT, *FEW, "--methods", "lda", "--output=compared")
    predictions = read_csv("compared/predictions.csv")
    assert predictions["row"].tolist() == list(range(280, 400))
    areas = {m: roc_auc_score(predictions["label"], predictions[m]) for m in ("layermix", "lda")}
    assert {m: tiny.results("compared")["methods"][m] for m in areas} == pytest.approx(areas)
    assert areas["layermix"] == pytest.approx(tiny.results("run")["auroc"])


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [
        ("train", slice(280), "no row as test, only as train and validation"),
        ("train", slice(200, 400), "no row as train"),
        ("compare", slice(200), "no row as test"),
        ("evaluate --detector=any", slice(280), "no row as test"),
        ("train", slice(281), "All test rows are"),
    ],
)
def test_a_split_that_lacks_a_part_is_refused(cli, command, rows, message):
    assert message in cli(*command.split(), *planted(rows=rows), *SPLIT, status=2)
    assert not Path("runs").exists()


def test_groups_that_cross_the_split_are_reported(cli):
    groups = np.arange(400)
    groups[-3:] = 0, 1, 2
    shown = cli(*planted(groups=groups), *SPLIT, *FEW, "--output=run")
    assert tiny.results("run")["crossing_groups"] == 3
    assert "3 groups have rows in more than one split, which flatters" in shown
    assert "3 groups have rows" in Path("run/report.html").read_text("utf-8")


def test_adapt_judges_the_old_detector_only_on_rows_that_it_has_not_seen(cli):
    """With more features than rows, a probe knows its own training rows by heart."""
    hidden, labels = tiny.planted(rows=240, layers=1, width=600, signal=())
    np.savez("old.npz", hidden=hidden[:120], labels=labels[:120])
    np.savez("new.npz", hidden=hidden, labels=labels)
    cli("--data.source=old.npz", "--probe=l2lr", *FEW, "--output=old")
    scores = layermix.Detector.load("old").score_hidden(hidden)
    assert roc_auc_score(labels, scores) > 0.8
    shown = cli("adapt", "--detector=old", "--data.source=new.npz", *FEW, "--output=new")
    before = float(shown.partition("Before adapting, it was ")[2][:5])
    assert "the 120 rows that it had not seen" in shown
    assert before == pytest.approx(roc_auc_score(labels[120:], scores[120:]), abs=0.03)
    assert "before" not in tiny.results("new")["baselines"]
    assert "cannot be judged" in cli("adapt", "--detector=old", "--data.source=old.npz", *FEW)
