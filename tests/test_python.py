"""The commands as Python functions, the examples, and what the first release documented."""

import ast
import functools
import inspect
import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from lightning.pytorch import Callback
from pandas import DataFrame, read_csv
from pandas.testing import assert_frame_equal

import layermix
from layermix import InputError
from layermix.probes import MLP
from layermix.sources.named import bundled_facts
from tests import tiny
from tests.test_reporting import Page

FEW = {"folds": 2, "inner_folds": 2}
RELEASED = tiny.ROOT / "tests/stored/usage_v1"


@pytest.fixture
def frame():
    return DataFrame(bundled_facts().columns)[:64]


def test_every_form_of_the_data_gives_what_the_command_line_gives(cli, llama, frame):
    frame.to_csv("rows.csv", index=False)
    Dataset.from_pandas(frame).save_to_disk("saved")
    few = "--cv.folds=2", "--cv.inner_folds=2"
    cli("--data.source=rows.csv", "--llm.name", llama, *few, "--output=typed")
    expected = layermix.load_data("rows.csv", llama).to_numpy()
    for data in (Path("rows.csv"), Dataset.from_pandas(frame), "saved", frame):
        assert np.array_equal(layermix.load_data(data, llama).to_numpy(), expected)

    run = layermix.train(frame, llm=llama, cv=FEW, output=Path("called"))
    assert run.results == tiny.results("called") and run.report.is_file()
    assert run.results["auroc"] == tiny.results("typed")["auroc"]
    assert run.predictions["score"].tolist() == tiny.scores("typed").tolist()
    assert "input_group" not in run.predictions and "group" in frame
    assert_frame_equal(run["results"], read_csv("typed/tables/results.csv"))
    compared = layermix.compare(Dataset.from_pandas(frame), llm=llama, cv=FEW, methods=["lda"])
    assert compared.results["methods"]["layermix"] == pytest.approx(run.results["auroc"])
    judged = layermix.evaluate("saved", detector=run.detector)
    assert judged.predictions["score"].tolist() == pytest.approx(run.detector.score(frame))
    for outcome in (run, compared, judged):
        cells = Page(outcome._repr_html_()).within("table", "td")
        assert f"{outcome.results['auroc']:.3f}" in cells


def test_a_probe_and_callbacks_may_be_objects():
    class Count(Callback):
        epochs = 0

        def on_train_epoch_start(self, trainer, probe):
            Count.epochs += 1

    probe, trainer = MLP(epochs=2), {"callbacks": [Count()]}
    run = layermix.train(tiny.save_planted(), probe=probe, cv=FEW, trainer=trainer)
    assert Count.epochs == 3 * 2 and run.results["probe"] == "MLP" and not probe.sites


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("train", {"data": np.zeros((4, 4))}, "a pandas DataFrame"),
        ("compare", {"data": [("question", "answer", 1)]}, "a pandas DataFrame"),
        ("load_data", {"data": 5}, "a pandas DataFrame"),
        ("evaluate", {"data": {"prompt": ["a"]}, "detector": "."}, "as a pandas DataFrame"),
        ("evaluate", {"detector": 5}, "folder or hub id"),
        ("train", {"probe": MLP}, r"such as MLP\(\)"),
        ("train", {"llm": 5}, "LLMSettings"),
        ("train", {"llm": {"max_length": "long"}}, "max_length"),
        ("train", {"cv": {"fold": 3}}, "Choose from split, folds"),
        ("train", {"cv": {"split": "random"}}, "grouped"),
        ("train", {"threshold": 0.5}, "Target"),
        ("train", {"trainer": {"device": 2}}, "device"),
        ("train", {"ouput": "run"}, "no option 'ouput'"),
        ("train", {"output": 5}, "output"),
        ("train", {"slices": 5}, "list of names"),
        ("train", {"seeds": 3}, "takes a list"),
        ("train", {"seeds": [1, 1]}, "twice"),
        ("train", {"seeds": [0, 1], "seed": 2}, "--cv.seed"),
    ],
)
def test_a_wrong_argument_says_what_to_pass(command, options, message, no_weights):
    no_weights()
    with pytest.raises(InputError, match=message):
        getattr(layermix, command)(**{"data": tiny.save_planted()} | options)
    assert not Path("runs").exists()


def test_the_first_script_runs(llama, capsys):
    path = tiny.ROOT / "examples/first_detector.py"
    tiny.stand_in(llama)
    made = runpy.run_path(str(path))
    assert len(path.read_text().splitlines()) < 40 and made["run"].report.is_file()
    assert (
        tiny.results("runs/first")["rows"] == 200 and "overlap" in made["run"].results["controls"]
    )
    assert f"{made['scores'][1]:.2f}" in capsys.readouterr().out.splitlines()[-1]


def test_the_first_notebook_runs_and_each_cell_ends_in_a_table(llama):
    cells = json.loads((tiny.ROOT / "examples/first_detector.ipynb").read_text())["cells"]
    assert sum(len(cell["source"]) for cell in cells) < 40
    tiny.stand_in(llama)
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        *statements, last = map(ast.unparse, ast.parse("".join(cell["source"])).body)
        exec("\n".join(statements), names)
        shown = eval(last, names)
        assert "<table" in shown._repr_html_()
    assert names["run"].report.is_file() and shown["score"].between(0, 1).all()


@pytest.mark.parametrize("line", (RELEASED / "commands.txt").read_text().splitlines())
def test_a_command_line_of_the_first_release_reaches_its_function(line, cli, monkeypatch):
    for word in (words := shlex.split(line)[1:]):
        if word.endswith((".csv", ".jsonl")):
            Path(word).touch()
        elif word.endswith("/detector"):
            Path(word).mkdir(parents=True)
    Path("my_probe.py").write_text(tiny.documented("docs/probes.md", "class Gated"))
    command = "train" if words[0].startswith("-") else words[0]
    function = getattr(layermix, command)

    @functools.wraps(function)
    def note(*args, **options):
        return f"reached with {inspect.signature(function).bind(*args, **options)}"

    monkeypatch.setattr(f"layermix.commands.{command}.{command}", note)
    shown = cli(*words)
    assert shown.startswith("reached with")
    assert all(word in shown for word in words if word.endswith((".csv", ".jsonl", "Instruct")))


def test_the_run_configs_of_the_first_release_run(cli):
    tiny.save_planted()
    for command in ("train", "compare", "study", "adapt"):
        cli(command, "--config", shutil.copy(RELEASED / f"{command}.yaml", "."))
    assert len(tiny.results("train")["layers"]) == 2
    assert layermix.Detector.load("adapt").target.recall == 0.8
    assert {"layermix", "lda", "mlp"} <= set(tiny.results("compare")["methods"])
    assert list(tiny.results("study")["studies"]) == ["layers"]
    assert "gradient_clip_val: 1" in Path("train/config.yaml").read_text()
