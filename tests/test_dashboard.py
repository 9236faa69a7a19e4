"""Offline W&B runs, read back from disk."""

import json
import os
import pty
import struct
from pathlib import Path

import numpy as np
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests import tiny

FEW = ("--cv.folds", 3, "--cv.inner_folds", 2)


class OfflineRun:
    """The one W&B run in a run folder. Its log is protobuf records in LevelDB's framing."""

    def __init__(self, folder):
        (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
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
    scores = tiny.scores("run")
    assert run.table("scores/hallucinated_table")["score"] == pytest.approx(np.sort(scores[1::2]))
    assert run.table("tables/results")["auroc"][0] == run.summary["auroc"] == results["auroc"]
    assert run.table("tables/worst_errors")["row"][0] in 2 * np.argsort(-scores[::2])[:10]
    (artifact,) = (r.artifact for r in run.records if r.artifact.type == "model")
    assert {entry.path for entry in artifact.manifest.contents} == {
        path.name for path in Path("run/detector").iterdir()
    }
    assert not run.holds("private words")

    other = text_run("other", "--wandb.log_text", "true")
    assert other.holds("private words") and other.summary.keys() == run.summary.keys()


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
