"""Two CPU processes on loopback, against one."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from layermix import DataSettings, LLMSettings, load_data
from tests import tiny

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
WATCH = """
import os
from lightning.pytorch import Callback

class Watch(Callback):
    def on_train_batch_start(self, trainer, probe, batch, index):
        with open(f"trained-{trainer.global_rank}", "a") as file:
            print(*batch["rows"].tolist(), file=file)

    def on_train_end(self, trainer, probe):
        with open(f"weights-{trainer.global_rank}", "a") as file:
            print(sum(p.abs().sum().item() for p in probe.parameters()), file=file)

class Die(Callback):
    def on_train_epoch_start(self, trainer, probe):
        if trainer.global_rank == int(os.environ["DYING_RANK"]):
            os.kill(os.getpid(), 9)
"""


def two_processes(*args):
    return tiny.train_py("--config", "configs/trainer/cpu_rehearsal.yaml", *args).stdout


def two_nodes(*args):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    launcher = f"-m torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port {port}"
    job = [tiny.ROOT / "train.py", "--trainer.accelerator=cpu", "--trainer.num_nodes=2", *args]
    commands = [
        [sys.executable, *launcher.split(), f"--node_rank={node}", *map(str, job)]
        for node in (0, 1)
    ]
    nodes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        shown = "".join(node.communicate(timeout=200)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    return shown


@pytest.mark.parametrize("launch", [two_processes, two_nodes])
def test_ranks_give_the_cache_and_scores_of_one_process(launch, cli, llama, no_weights):
    options = "--llm.name", llama, "--llm.dtype", "float32", "--data.limit", 30, *FEW
    options += "--llm.batch_tokens", 128, "--probe.selector.k", 2
    cli(*options, "--trainer.accelerator", "cpu", "--cache_dir", "alone", "--output", "one")
    assert launch(*options, "--cache_dir", "together", "--output", "two").count("Saved to") == 1
    assert len(list(Path("together").glob("*/*.safetensors"))) == 2
    assert tiny.scores("two") == pytest.approx(tiny.scores("one"), abs=2e-3)
    assert not Path("two-2").exists()
    no_weights()
    settings = DataSettings(limit=30), LLMSettings(llama, dtype="float32")
    one, two = (load_data(*settings, cache_dir=name).activations for name in ("alone", "together"))
    assert tiny.relative_error(two.read(two.sites), one.read(one.sites)) < 1e-4


@pytest.mark.parametrize("launch", [two_processes, two_nodes])
def test_clap_trains_by_ddp_and_predicts_each_row_once(launch):
    Path("watch.py").write_text(WATCH)
    source = tiny.save_planted(rows=243, layers=3, signal=(0, 1, 2))
    options = "--probe", "clap", "--probe.epochs", 6, "--probe.batch_size", 8
    launch(
        "--data.source",
        source,
        *FEW,
        *options,
        "--trainer.callbacks",
        "watch.Watch",
        "--output",
        "run",
    )
    rows = tiny.read_csv("run/predictions.csv")
    assert [int(row["row"]) for row in rows] == list(range(243))
    folds, labels = (np.array([int(row[key]) for row in rows]) for key in ("fold", "label"))
    areas = [roc_auc_score(labels[folds == k], tiny.scores("run")[folds == k]) for k in (0, 1)]
    assert tiny.results("run")["auroc"] == pytest.approx(np.mean(areas)) and min(areas) > 0.85
    assert Path("trained-0").read_text() != Path("trained-1").read_text()
    assert Path("weights-0").read_text() == Path("weights-1").read_text()


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_dying_rank_ends_the_job(rank, monkeypatch):
    Path("watch.py").write_text(WATCH)
    monkeypatch.setenv("DYING_RANK", str(rank))
    options = (
        "--probe=mlp --trainer.callbacks=watch.Die --config=configs/trainer/cpu_rehearsal.yaml"
    )
    command = [sys.executable, tiny.ROOT / "train.py", "--data.source", tiny.save_planted()]
    # The pipes close only when every rank has gone.
    done = subprocess.run([*command, *options.split()], capture_output=True, timeout=120)
    assert done.returncode != 0 and not list(Path().glob("runs/*/results.json"))
