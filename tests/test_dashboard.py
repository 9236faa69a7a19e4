"""Offline W&B runs, read back from disk."""

import json
import os
import pty
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import wandb
from pandas import DataFrame
from sklearn.metrics import roc_auc_score
from wandb.proto.wandb_internal_pb2 import Record

from layermix import Detector
from layermix.core.rows import Row, Span
from layermix.reporting import dashboard
from layermix.reporting.detector import marked_answers
from layermix.reporting.findings import Exhibit, Findings
from layermix.reporting.review import Marked
from layermix.reporting.settings import WandbSettings
from tests import tiny

OFFLINE = WandbSettings("offline")
FEW = ("--cv.folds", 3, "--cv.inner_folds", 2)


class OfflineRun:
    """The latest W&B run in a run folder. Its log is protobuf records in LevelDB's framing."""

    def __init__(self, folder):
        (path,) = Path(folder).glob("wandb/latest-run/*.wandb")
        self.files = path.parent / "files"
        data = path.read_bytes()
        at = 7
        self.records = []
        piece = b""
        while at < len(data):
            if -at % 32768 < 7:
                at += -at % 32768
            _, size, kind = struct.unpack_from("<IHB", data, at)
            piece, at = piece + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                self.records.append(Record.FromString(piece))
                piece = b""
        self.run = next(r.run for r in self.records if r.HasField("run"))
        self.history = [self._items(r.history.item) for r in self.records if r.HasField("history")]
        self.logged = {key: value for step in self.history for key, value in step.items()}
        self.summary = self._items(item for r in self.records for item in r.summary.update)
        self.config = self._items(item for r in self.records for item in r.run.config.update)

    @staticmethod
    def _items(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    def table(self, key):
        content = json.loads((self.files / self.logged[f"{key}.path"]).read_text())
        return dict(zip(content["columns"], zip(*content["data"], strict=True), strict=True))

    def holds(self, text):
        files = [*self.files.parent.rglob("*"), *Path("wandb-data").rglob("*")]
        return any(text.encode() in path.read_bytes() for path in files if path.is_file())


@pytest.fixture
def text_run(cli, llama, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    rows = [{"text": f"private words {i}", "hallucinated": i % 2} for i in range(60)]
    Path("rows.json").write_text(json.dumps(rows))

    def run(output, *options):
        cli("--data.source", "rows.json", "--llm.name", llama, *FEW, *options, "--output", output)
        return OfflineRun(output)

    return run


def test_every_panel_has_its_data_and_none_has_the_users_text(text_run):
    run, results = text_run("run", "--probe", "mlp", "--probe.epochs", 4), tiny.results("run")
    assert run.config["probe"]["init_args"]["epochs"] == 4
    for fit in ("fold_0", "fold_1", "fold_2", "final"):
        for metric in ("train_loss", "val_auroc"):
            steps = [step[f"{fit}/epoch"] for step in run.history if f"{fit}/{metric}" in step]
            assert steps == [0, 1, 2, 3]
    layers = run.table("curves/layers_table")
    assert (
        layers["layer"] == (0, 1, 2)
        and np.flatnonzero(layers["chosen"]).tolist() == results["layers"]
    )
    assert (
        (run.files / run.logged["figures/layers.filenames"][0]).read_bytes().startswith(b"\x89PNG")
    )
    roc, pr = run.table("curves/roc_table"), run.table("curves/pr_table")
    assert (roc["recall"][0], roc["recall"][-1], max(pr["precision"])) == (0, 1, 1)
    scores = np.array([float(row["probability"]) for row in tiny.read_csv("run/predictions.csv")])
    assert run.table("scores/hallucinated_table")["score"] == pytest.approx(np.sort(scores[1::2]))
    assert run.table("tables/results")["auroc"][0] == run.summary["auroc"] == results["auroc"]
    assert run.table("tables/worst_errors")["row"][0] in 2 * np.argsort(-scores[::2])[:10]
    (artifact,) = (r.artifact for r in run.records if r.artifact.type == "model")
    saved = {path.name for path in Path("run/detector").iterdir()}
    assert {entry.path for entry in artifact.manifest.contents} == saved - {"model_folder.txt"}
    assert not run.holds("private words")

    other = text_run("other", "--wandb.log_text", "true")
    assert other.holds("private words") and other.summary.keys() == run.summary.keys()


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [False, True])
def test_with_no_key_and_an_empty_home_a_run_ends_offline(terminal, tmp_path):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("WANDB_MODE", "WANDB_SERVICE")
    } | {"HOME": str(tmp_path)}
    ends = pty.openpty() if terminal else os.pipe()[::-1]
    source = tiny.save_planted()
    tiny.train_py("--data.source", source, *FEW, "--output", "run", env=environment, stdin=ends[1])
    for end in ends:
        os.close(end)
    assert OfflineRun("run").summary["auroc"] > 0.9


def test_a_missing_login_is_reported_before_extraction(
    cli, llama, no_weights, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "online")
    no_weights()
    assert "wandb login" in cli("--llm.name", llama, status=2)


def test_a_run_stages_nothing_outside_its_folder(cli, monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("a-file/unwritable").resolve()))
    cli("--data.source", tiny.save_planted(), *FEW, "--wandb.mode=offline", "--output=run")
    assert OfflineRun("run").summary["auroc"] > 0.9


def test_a_moved_run_folder_is_whole_and_names_no_local_path(text_run, llama, tmp_path):
    text_run("run")
    run = OfflineRun(shutil.move("run", "elsewhere"))
    entries = [entry for r in run.records for entry in r.artifact.manifest.contents]
    named = [run.files / file.path for r in run.records for file in r.files.files]
    sent = [*named, *(Path("elsewhere", entry.local_path) for entry in entries)]
    assert entries and run.files / "detector/detector.json" in named
    assert all(path.resolve(strict=True).is_relative_to(tmp_path / "elsewhere") for path in sent)
    content = b"".join([*(r.SerializeToString() for r in run.records), *map(Path.read_bytes, sent)])
    for folder in (tmp_path, Path(llama).parent, tiny.ROOT):
        assert str(folder).encode() not in content
    assert run.config["data"]["source"] == "rows.json"
    assert Detector.load(run.files / "detector").origin.model == Path(llama).name


def test_a_resumed_folder_continues_its_run_and_another_folder_does_not():
    def started(folder, **options):
        Path(folder).mkdir(exist_ok=True)
        with dashboard.wandb_run(OFFLINE, Path(folder), {}, **options):
            pass
        return OfflineRun(folder).run

    first, again, other = started("a", job_type="train"), started("a"), started("b")
    assert first.run_id == again.run_id != other.run_id
    assert (first.run_group, first.job_type) == ("a", "train")
    assert started("c", run_id="given").run_id == "given"


def test_the_environment_and_the_callers_own_run_are_left_alone(monkeypatch):
    wandb.teardown()
    before = dict(os.environ)
    with dashboard.wandb_run(OFFLINE, Path.cwd(), {}):
        assert dict(os.environ) == before
    with wandb.init(mode="offline") as own:
        with dashboard.wandb_run(OFFLINE, Path.cwd(), {}) as logger:
            assert logger.experiment.id != own.id
        own.log({"still": 1})
        assert wandb.run is own


@pytest.mark.parametrize("log_text", [False, True])
def test_absent_values_folds_and_marked_answers_are_logged(log_text):
    row = Row("secret question", "secret \ud83d answer", "secret passage", (Span(0, 6),))
    answers = marked_answers([Marked(row, 0.9, True, [(0, 6, "secret", 0.8)], 3)], checked=True)
    notes = DataFrame({"auroc_low": [np.nan], "note": ["Cannot read /home/ada/x.csv, and/or y."]})
    labels, folds = np.arange(40) % 2, np.arange(40) // 20
    scores = {name: np.random.default_rng(seed).random(40) for seed, name in enumerate("ab")}
    settings = WandbSettings("offline", group="seeds")
    config = {"cache": "/home/ada lovelace/cache", "template": "/no_think {prompt}", "hub": "a/b"}
    with dashboard.wandb_run(settings, Path.cwd(), config) as logger:
        sections = [Findings("", "", [answers, Exhibit("notes", "", notes)])]
        dashboard.log_findings(logger, sections, Path.cwd(), log_text)
        dashboard.log_summary(logger, {"auroc_interval": None, "controls": {"overlap": None}})
        dashboard.log_folds(logger, scores, labels, folds)
    run = OfflineRun(".")
    assert run.run.run_group == "seeds"
    assert run.config.items() >= (config | {"cache": "cache"}).items()
    assert run.summary["auroc_interval"] is run.summary["controls/overlap"] is None
    assert run.table("tables/notes") == {
        "auroc_low": (None,),
        "note": ("Cannot read x.csv, and/or y.",),
    }
    assert run.table("tables/marked_answers")["row"] == (3,)
    assert run.holds("secret") == log_text
    logged = [step["auroc_by_fold/b"] for step in run.history if "fold" in step]
    expected = [roc_auc_score(labels[folds == k], scores["b"][folds == k]) for k in (0, 1)]
    assert logged == pytest.approx(expected)
