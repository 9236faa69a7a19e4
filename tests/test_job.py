"""The main job, through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layermix import Detector
from layermix.core.processes import Processes
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.evaluation import Evaluation, Folds
from layermix.fitting.fitter import Fitter
from layermix.probes import CohensD, LayerMix, LayerMixPlus, TopK
from layermix.probes.layer_scores import Partition
from tests import tiny

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)


@pytest.fixture
def planted():
    return "--data.source", tiny.save_planted(layers=8, signal=(2, 3, 4, 5, 6), shift=1.5)


def test_a_run_equals_algorithm_1_written_with_scikit_learn(cli):
    hidden, labels = tiny.planted(layers=7, signal=(2, 3, 4), shift=1.2)
    np.savez("x.npz", hidden=hidden, labels=labels)
    cli("--data.source=x.npz", "--cv.split=stratified", "--probe.selector.k=3", "--output=run")
    folds, expected, areas = StratifiedKFold(5, shuffle=True, random_state=0), np.zeros(400), []
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=1000, tol=1e-8))
    for train, test in folds.split(hidden, labels):
        x, y = hidden[train], labels[train]
        merit = [
            cross_val_score(model, x[:, k], y, cv=folds, scoring="roc_auc").mean() for k in range(7)
        ]
        for layer in np.argsort(merit)[-3:]:
            expected[test] += model.fit(x[:, layer], y).predict_proba(hidden[test, layer])[:, 1] / 3
        areas.append(roc_auc_score(labels[test], expected[test]))
    assert tiny.scores("run") == pytest.approx(expected, abs=1e-3)
    assert tiny.results("run")["auroc"] == pytest.approx(np.mean(areas), abs=2e-3)


def test_a_run_folder_and_its_table(cli, planted):
    shown = cli(*planted, "--output", "run")
    for row in ("LayerMix", "Oracle layer", "Middle layer", "Last layer", "All-layer", "Shuffled"):
        assert row in shown
    results, predictions = tiny.results("run"), tiny.read_csv("run/predictions.csv")
    assert results["layers"] == [2, 3, 4, 5, 6] and results["rows"] == 400
    assert results["auroc_interval"][0] < results["auroc"] < results["auroc_interval"][1]
    assert abs(results["controls"]["shuffled_labels"] - 0.5) < 0.1
    assert list(predictions[0])[:5] == ["row", "group", "fold", "label", "score"]
    assert [int(row["row"]) for row in predictions] == list(range(400))
    assert Path("run/figures/layers.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("run/unfinished").exists()
    hidden = np.load(planted[1])["hidden"]
    mix = LayerMix.from_checkpoints(sorted(Path("run/checkpoints").iterdir()))
    assert len(mix.members) == 5
    expected = Detector(mix, "cpu").score_hidden(hidden)
    detector = Detector.load("run", "cpu")
    assert detector.score_hidden(hidden) == pytest.approx(detector.calibration(logit(expected)))


@pytest.mark.parametrize(
    "probe", [LayerMix(selector=TopK(2)), LayerMixPlus(3), LayerMix(selector=CohensD(2, True))]
)
def test_a_test_folds_labels_do_not_reach_its_scores(probe, tmp_path):
    hidden, labels = tiny.planted(signal=range(6), shift=0.7)
    cv, groups = CrossValidation(), np.arange(400) // 2
    outer = cv.assign(labels, groups, 5, 0)
    found = []
    for name, targets in [("true", labels), ("flipped", np.where(outer == 0, 1 - labels, labels))]:
        data = ActivationDataModule(hidden, targets, groups)
        fitter = Fitter({"accelerator": "cpu"}, Processes(), tmp_path / name)
        folds = Folds.around(Partition(outer, np.ones(400, bool)), targets, groups, cv, 0)
        found.append(Evaluation(data, fitter, folds).cross_validate(probe).logits)
    change = np.abs(found[0] - found[1])
    assert change[outer == 0].max() < 1e-4 < 1e-2 < change[outer != 0].max()


def test_no_run_overwrites_another_and_its_config_repeats_it(cli, planted, monkeypatch):
    cli(*planted, *FEW, "--probe", "mlp", "--probe.epochs", 2, "--seed", 3, "--output", "run")
    first = Path("run/results.json").read_bytes()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "run-2" in cli("--config", "../run/config.yaml", "--output", "../run")
    assert Path("../run/results.json").read_bytes() == first
    assert np.array_equal(tiny.scores("../run-2"), tiny.scores("../run"))


def test_a_folder_with_the_users_files_is_left_alone(cli, planted):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    cli(*planted, *FEW, "--output", "mine")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]
    assert tiny.results("mine-2")["rows"] == 400


class Interrupt(Callback):
    """Counts epochs, and stops the run at the start of one."""

    epochs, at = 0, None

    def on_train_epoch_start(self, trainer, probe):
        Interrupt.epochs += 1
        if Interrupt.epochs == Interrupt.at:
            raise OSError("interrupted")


@pytest.mark.parametrize("probe", ["mlp", "clap"])
def test_an_interrupted_run_resumes_from_its_folds_and_last_epoch(cli, planted, probe):
    options = *planted, *FEW, "--probe", probe, "--probe.epochs", 4
    options += "--trainer.callbacks", f"{__name__}.Interrupt"
    Interrupt.epochs, Interrupt.at = 0, 7
    cli(*options, "--output", "run", status=1)
    assert not Path("run/results.json").exists()
    Interrupt.epochs, Interrupt.at = 0, None
    assert "Resuming" in cli(*options, "--output", "run")
    assert Interrupt.epochs == 2 + 4
    cli(*options, "--output", "whole")
    assert tiny.scores("run") == pytest.approx(tiny.scores("whole"), abs=1e-6)


def test_an_unfinished_run_of_other_data_is_not_resumed(cli, planted):
    options = *planted, *FEW, "--trainer.callbacks", f"{__name__}.Interrupt", "--output", "run"
    Interrupt.epochs, Interrupt.at = 0, 2
    cli(*options, status=1)
    tiny.save_planted(seed=1)
    assert "run-2" in cli(*options)


def test_text_runs_quietly_and_a_second_run_loads_no_weights(cli, llama, no_weights):
    options = "--llm.name", llama, "--data.limit", 20, *FEW
    done = tiny.train_py(*options, "--output", "run")
    assert "MB of disk" in done.stderr and "TF-IDF" in done.stdout and "Length" in done.stdout
    noises = "GPU available", "Tip", "Warning", "stopped", "leaked"
    assert not [noise for noise in noises if noise in done.stderr], done.stderr
    no_weights()
    cli(*options, "--probe", "l2lr", "--seed", 1, "--output", "again")
    assert tiny.results("again")["rows"] == 80


def test_extract_fills_the_cache_and_remove_empties_it(cli, llama):
    cli("extract", "--llm.name", llama, "--data.limit", 5)
    Path("cache/notes.txt").write_text("mine")
    assert " 20 " in cli("cache", "list")
    assert "no entry" in cli("cache", "remove", "other", status=2)
    cli("cache", "remove", llama)
    assert llama not in cli("cache", "list") and Path("cache/notes.txt").exists()


def test_configs_stack_and_flags_override_them(cli):
    Path("a.yaml").write_text("seed: 1\ncv: {folds: 3}\nprobe: mlp")
    Path("b.yaml").write_text("seed: 2\ndata: {limit: 9}")
    files = "--config", "a.yaml", "--config=b.yaml"
    shown = cli("--data.limit", 7, *files, "--probe.lr", 0.5, "--print_config")
    config = yaml.safe_load(shown)
    assert (config["seed"], config["cv"]["folds"], config["data"]["limit"]) == (2, 3, 7)
    assert config["probe"]["init_args"]["lr"] == 0.5


@pytest.mark.parametrize(
    "path", sorted(str(p.relative_to(tiny.ROOT)) for p in tiny.ROOT.glob("configs/*/*.yaml"))
)
def test_every_bundled_config_parses_from_anywhere(cli, path):
    kind = Path(path).parent.name
    keys = yaml.safe_load((tiny.ROOT / path).read_text())
    command = "study" if "study" in keys else "compare" if "matched_C" in keys else "train"
    flag = "--probe" if kind == "probe" else "--config"
    assert "cache_dir:" in cli(command, flag, path, "--print_config")


def test_the_sweep_config_names_real_options_and_a_real_metric(cli, planted):
    sweep = yaml.safe_load((tiny.ROOT / "configs/sweep.yaml").read_text())
    flags = [
        f"--{name}={p['values'][1 if 'pooling' not in name else 0]}"
        for name, p in sweep["parameters"].items()
    ]
    cli(*sweep["command"][1:-1], *flags, *planted, *FEW, "--wandb.mode=disabled", "--output=run")
    assert (
        sweep["metric"]["name"] in tiny.results("run") and len(tiny.results("run")["layers"]) == 3
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--data.sorce", "x"], "sorce"),
        (["--config", "typo.yaml"], "fold"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--config", "newer.yaml"], "version 99"),
        (["--data.source", "missing.csv"], "missing.csv"),
        (["--data.source", "unclear.json"], "--data.hallucinated_label"),
        (["--data.limit", 3], "Too little data"),
        (["--probe", "clapp"], "clap"),
        (["--probe", "l2lr", "--probe.C", 0], "above 0"),
        (["--probe", "l2lr", "--probe.layer", 3], "layers 0 to 2"),
        (["--trainer.precision", "16-true"], "precision"),
        (["--trainer.accelerator", "tpu"], "--trainer"),
        (["trian"], "not a command"),
    ],
)
def test_a_mistake_is_one_message_before_the_weights_load(cli, llama, no_weights, args, message):
    Path("typo.yaml").write_text("cv: {fold: 3}")
    Path("newer.yaml").write_text("format_version: 99")
    Path("unclear.json").write_text(
        json.dumps([{"text": f"t{i}", "label": i % 2} for i in range(40)])
    )
    no_weights()
    shown = cli(*args, "--llm.name", llama, status=2)
    assert message in shown and "Traceback" not in shown and not Path("runs").exists()


def test_the_documented_probe_class_trains_and_scores(cli, planted):
    Path("my_probe.py").write_text(tiny.documented("docs/probes.md", "NeuralProbe"))
    cli(
        *planted,
        *FEW,
        "--probe=my_probe.Gated",
        "--probe.units=16",
        "--probe.lr=0.02",
        "--output=run",
    )
    assert tiny.results("run")["auroc"] > 0.7
    cli("score", "--detector", "run", "--input", planted[1], "--output", "scored.csv")
    assert (
        roc_auc_score(
            np.load(planted[1])["labels"],
            [float(row["score"]) for row in tiny.read_csv("scored.csv")],
        )
        > 0.7
    )


def test_other_datasets_may_not_hold_the_same_questions_with_other_answers(cli, llama, no_weights):
    for name, answer in [("own", "It is"), ("other", "Surely")]:
        rows = [
            {"question": f"What is {n // 2}?", "answer": f"{answer} {n}", "hallucinated": n % 2}
            for n in range(80)
        ]
        Path(f"{name}.json").write_text(json.dumps(rows))
    no_weights()
    options = "--data.source=own.json", "--others+=other.json", "--probe=daft"
    assert "80 rows whose question" in cli(*options, "--llm.name", llama, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["context.csv", "ragas.jsonl", "deepeval.jsonl", "halueval_qa.jsonl"]
)
def test_files_with_a_context_train_with_no_column_flags(cli, name, record_property):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cli("--data.source", tiny.ROOT / "tests/cases" / name, "--llm.name", model, "--output=run")
    record_property("auroc", tiny.results("run")["auroc"])
    assert tiny.results("run")["auroc"] >= 0.9


@pytest.mark.parametrize(
    "args", ["--probe.help MLP", "--probe.help mlp", "--probe mlp --probe.help"]
)
def test_a_probes_help_is_found_by_its_class_or_its_name(cli, args):
    assert "widths" in cli(*args.split())
