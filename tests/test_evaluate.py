"""A benchmark's own split, and a saved detector on labelled rows."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, DatasetDict
from pandas import DataFrame, read_csv
from sklearn.metrics import f1_score, roc_auc_score

import layermix
from layermix import DataSettings, InputError
from layermix.commands.folder import RunFolder
from layermix.sources.labelled import load_examples
from layermix.sources.named import bundled_facts
from tests import tiny
from tests.test_dashboard import OfflineRun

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


@pytest.mark.parametrize(
    ("probe", "validation"), [("layermix", "dev"), ("layermix_plus", "train"), ("mlp", "dev")]
)
def test_the_test_rows_touch_nothing(cli, probe, validation):
    """The detector's JSON holds the checksum of its weights."""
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
    assert np.array_equal(tiny.scores("flipped"), tiny.scores("true"))
    assert len({Path(name, "detector/detector.json").read_text() for name in changes}) == 1


def test_train_and_evaluate_mark_the_same_spans_of_a_split(llama):
    places = ["Rome", "Oslo", "Paris", "Lima", "Cairo"]
    frame = DataFrame(
        {
            "prompt": f"Where is item {n}?",
            "context": f"Item {n} lies in {places[n % 5]}.",
            "response": f"It is in {'Mars' if wrong else places[n % 5]}. That is all.",
            "hallucinated_spans": [[9, 13]] * wrong,
            "split": "train" if n < 24 else "test",
        }
        for n in range(32)
        for wrong in (0, 1)
    )
    data, llm = DataSettings(frame, split_column="split"), {"name": llama, "dtype": "float32"}
    run = layermix.train(data, probe="layermix_spans", llm=llm, cv={"folds": 2, "inner_folds": 2})
    judged = layermix.evaluate(data, detector=run.folder / "detector")
    ours, theirs = (
        [[(span["start"], span["end"]) for span in own] for own in one.predictions["spans"]]
        for one in (run, judged)
    )
    assert ours == theirs and len(ours) == 16
    marked = [any(start <= at < end for start, end in own) for own in ours for at in range(40)]
    true = [wrong and 9 <= at < 13 for wrong in [False, True] * 8 for at in range(40)]
    assert run.results["span_f1"] == pytest.approx(f1_score(true, marked))
    assert judged.results["span_f1"] == run.results["span_f1"] > 0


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
        ("evaluate --detector=.", slice(280), "no row as test"),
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


def test_separate_sources_are_a_split_column(cli, llama, facts, monkeypatch):
    facts = facts.drop(columns="group", errors="ignore")
    facts.to_csv("rows.csv", index=False)
    for part, rows in facts.groupby("part"):
        rows.drop(columns="part").to_json(f"{part}.jsonl", orient="records", lines=True)
    model = "--llm.name", llama, *FEW
    sources = "--data.validation_source=validation.jsonl", "--data.test_source=test.jsonl"
    cli(*model, "--data.source=rows.csv", *SPLIT, "--output=column")
    cli(*model, "--data.source=train.jsonl", *sources, "--output=files")
    assert tiny.scores("files") == pytest.approx(tiny.scores("column"))
    assert tiny.results("files")["splits"] == tiny.results("column")["splits"]
    assert read_csv("files/predictions.csv")["row"].tolist() == list(range(48))
    monkeypatch.chdir("files")
    cli("--config=config.yaml", "--output=again")
    assert tiny.scores("again") == pytest.approx(tiny.scores("."))


def test_a_split_may_be_a_frame_another_split_or_activations(facts):
    train, test = facts[:80].drop(columns="part"), facts[72:120].drop(columns="part")
    splits = {"train": Dataset.from_pandas(train), "held": Dataset.from_pandas(test)}
    DatasetDict(splits).save_to_disk("saved")
    for settings in (
        DataSettings(train, test_source=test),
        DataSettings(DatasetDict(splits), test_source="held"),
        DataSettings("saved", test_source="held"),
    ):
        examples = load_examples(settings)
        assert examples.responses == [*train["response"], *test["response"]]
        assert examples.splits.tolist() == ["train"] * 80 + ["test"] * 48
        assert examples.crossing_groups == len(set(examples.groups[72:80])) > 0
    planted("a.npz", slice(300))
    planted("b.npz", slice(295, 400))
    examples = load_examples(DataSettings("a.npz", test_source="b.npz"))
    assert len(examples.hidden) == 405 and examples.crossing_groups == 5
    for options, message in [
        ({"test_source": "a.npz"}, "all be text"),
        ({"test_source": test.assign(context="A passage")}, "only one kind has a context"),
        ({"test_source": "tset.csv"}, "--data.test_source tset.csv is not a file"),
        ({"validation_source": test}, "needs --data.test_source"),
        ({"test_source": test, "split_column": "part"}, "Drop one"),
    ]:
        with pytest.raises(InputError, match=message):
            load_examples(DataSettings(train, **options))


@pytest.mark.parametrize(
    ("column", "cells", "said"),
    [
        ("split", ["a", "b"], "--data.split_column split"),
        ("split", ["test", "test"], "'test' in every row"),
        ("subset", ["train", "test"], "--data.split_column subset"),
    ],
)
@pytest.mark.parametrize("named", [None, "part"])
def test_a_split_that_is_not_used_is_never_passed_over(facts, caplog, column, cells, said, named):
    load_examples(DataSettings(facts.assign(**{column: cells * 80}), split_column=named))
    assert any(said in r.getMessage() and r.levelname == "WARNING" for r in caplog.records)


def test_slices_may_name_the_group_column(cli):
    source = planted(topic=np.arange(400) % 8)
    cli(*source, *FEW, "--data.group_column=topic", "--slices", "topic", "--output=run")
    frame, predictions = read_csv("run/tables/slices.csv"), read_csv("run/predictions.csv")
    own = predictions.query("topic == 3")
    expected = roc_auc_score(own["label"], own["probability"])
    assert frame.set_index("value")["auroc"]["3"] == pytest.approx(expected)


def test_the_folds_seed_and_the_probes_are_apart(cli):
    def run(name, *seeds):
        cli(*planted(), *FEW, "--probe=mlp", "--probe.epochs=1", *seeds, "--output", name)
        return read_csv(f"{name}/predictions.csv")

    zero, one, mixed = run("zero"), run("one", "--seed=1"), run("mixed", "--seed=1", "--cv.seed=0")
    assert mixed["fold"].equals(zero["fold"]) and not one["fold"].equals(zero["fold"])
    assert not np.allclose(mixed["score"], zero["score"], atol=1e-3)


def test_several_seeds_are_the_single_runs_with_their_mean_and_spread(cli, llama):
    options = "--llm.name", llama, "--data.limit=20", *FEW
    shown = cli(*options, "--seeds", 3, 4, 5, "--wandb.mode=offline", "--output=run")
    assert shown.count("Extracting 80 rows") == 1
    cli(*options, "--seed=4", "--output=alone")
    assert np.array_equal(tiny.scores("run/seed_4"), tiny.scores("alone"))
    areas = [tiny.results(f"run/seed_{seed}")["auroc"] for seed in (3, 4, 5)]
    mean, spread, results = np.mean(areas), np.std(areas, ddof=1), tiny.results("run")
    assert (results["auroc"], results["auroc_sd"]) == pytest.approx((mean, spread)) and spread > 0
    cell = f"{mean:.3f} ± {spread:.3f}"
    assert cell in shown and f"| LayerMix | {cell} |" in Path("run/tables/seeds.md").read_text()
    assert cell.replace("±", r"$\pm$") in Path("run/tables/seeds.tex").read_text()
    logged = [OfflineRun(folder).run for folder in ["run", *Path("run").glob("seed_*")]]
    assert [run.run_group for run in logged] == ["run"] * 4
    assert len({run.run_id for run in logged}) == 4
    assert "seeds:\n- 3\n- 4\n- 5" in cli("--config=run/config.yaml", "--print_config")


def test_several_seeds_go_on_where_they_stopped(monkeypatch):
    options = {"seeds": [0, 1], "output": "run", "cv": {"folds": 2, "inner_folds": 2}}
    source, finish = planted()[1], RunFolder.finish

    def fail_late(run, *args):
        return 1 / 0 if run.path.name == "seed_1" else finish(run, *args)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "finish", fail_late)
        layermix.train(source, **options)
    done = layermix.train(source, **options)
    assert sorted(path.name for path in Path().glob("run*/seed*")) == ["seed_0", "seed_1"]
    assert done.results["seeds"] == [0, 1] and done["seeds"]["seeds"][0] == 2
    assert done.detector.digest() == layermix.Detector.load("run/seed_0").digest()


def test_the_page_for_a_paper_gives_its_table(cli, llama, facts):
    """Every block of the page, with a tiny model under the name that it gives."""
    page = (tiny.ROOT / "docs/paper.md").read_text("utf-8")
    probe = tiny.documented("docs/paper.md", "NeuralProbe")
    assert len(probe.splitlines()) <= 20
    Path("paper_probe.py").write_text(probe)
    tiny.stand_in(llama)
    for part, rows in facts.groupby("part"):
        rows.drop(columns="part").to_csv(f"{part}.csv", index=False)
    for block in re.findall(r"```yaml\n(.*?)```", page, flags=re.DOTALL):
        Path("paper.yaml").write_text(block)
    for block in re.findall(r"```sh\n(.*?)```", page, flags=re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            cli(*shlex.split(line, comments=True)[1:])
    (table,) = re.findall(r"\\input\{(.*?)\}", page)
    lines = Path(table).read_text("utf-8").splitlines()
    assert "test rows are the same" in lines[0] and r"\toprule" in lines
    runs = [read_csv(f"runs/paper/seed_{seed}/predictions.csv") for seed in range(3)]
    assert all(len(run) == 48 for run in runs)
    for method in ("gated", "layermix", "l2lr", "mean_shift", "perplexity", "tfidf"):
        areas = [roc_auc_score(run["label"], run[method]) for run in runs]
        cell = rf"{np.mean(areas):.3f} $\pm$ {np.std(areas, ddof=1):.3f}"
        assert method.replace("_", r"\_") + rf" & {cell} & 3 \\" in lines
    assert tiny.results("runs/paper")["reference"] == "gated"
    assert tiny.results("runs/paper")["auroc_sd"] > 0
