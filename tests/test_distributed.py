"""Two CPU processes on loopback, against one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from layermix import DataSettings, LLMSettings, load_data
from tests import tiny
from tests.test_cluster import SLURM

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
WATCH = """
import os
import torch
from lightning.pytorch import Callback

class Watch(Callback):
    def on_train_batch_start(self, trainer, probe, batch, index):
        with open(f"trained-{trainer.global_rank}", "a") as file:
            print(*batch["rows"].tolist(), file=file)

    def on_train_end(self, trainer, probe):
        with open(f"weights-{trainer.global_rank}", "a") as file:
            print(sum(p.abs().sum().item() for p in probe.parameters()), file=file)

    def on_fit_start(self, trainer, probe):
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        with open("timeout", "w") as file:
            print(backend.options._timeout.total_seconds(), file=file)

class Fail(Callback):
    def on_train_batch_start(self, trainer, probe, batch, index):
        if trainer.global_rank == 1:
            raise KeyError("the real fault")

class Die(Callback):
    def on_train_epoch_start(self, trainer, probe):
        if trainer.global_rank == int(os.environ["DYING_RANK"]):
            os.kill(os.getpid(), 9)
"""


def two_processes(*args):
    return tiny.train_py("--config", "configs/trainer/cpu_rehearsal.yaml", *args).stdout


def free_port():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return spare.getsockname()[1]


def two_nodes(*args):
    launcher = "-m torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port"
    job = [tiny.ROOT / "train.py", "--trainer.accelerator=cpu", "--trainer.num_nodes=2", *args]
    first = [*launcher.split(), free_port()]
    return together([([*first, f"--node_rank={node}", *job], {}) for node in (0, 1)])


def two_tasks(*args):
    """As `srun --ntasks-per-node=2` starts them."""
    job = [tiny.ROOT / "train.py", "--config=configs/trainer/cpu_rehearsal.yaml", *args]
    shared = SLURM | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    shared["MASTER_PORT"] = str(free_port())
    return together([(job, shared | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"])


def together(commands):
    """What Python prints for each list of arguments, with its variables. All must succeed."""
    nodes = [
        subprocess.Popen(
            [sys.executable, *map(str, args)],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | own,
        )
        for args, own in commands
    ]
    try:
        shown = "".join(node.communicate(timeout=200)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    return shown


@pytest.mark.parametrize("launch", [two_processes, pytest.param(two_nodes, marks=pytest.mark.slow)])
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


@pytest.mark.parametrize(
    "launch",
    [two_tasks, *(pytest.param(one, marks=pytest.mark.slow) for one in (two_processes, two_nodes))],
)
def test_clap_trains_by_ddp_and_predicts_each_row_once(launch):
    Path("watch.py").write_text(WATCH)
    source = tiny.save_planted(rows=243, layers=3, signal=(0, 1, 2))
    options = "--probe", "clap", "--probe.epochs", 6, "--probe.batch_size", 8
    options += "--trainer.callbacks=watch.Watch", "--output=run"
    assert launch("--data.source", source, *FEW, *options).count("Saved to") == 1
    rows = tiny.read_csv("run/predictions.csv")
    assert [int(row["row"]) for row in rows] == list(range(243))
    folds, labels = (np.array([int(row[key]) for row in rows]) for key in ("fold", "label"))
    areas = [roc_auc_score(labels[folds == k], tiny.scores("run")[folds == k]) for k in (0, 1)]
    assert tiny.results("run")["auroc"] == pytest.approx(np.mean(areas)) and min(areas) > 0.85
    assert Path("trained-0").read_text() != Path("trained-1").read_text()
    assert Path("weights-0").read_text() == Path("weights-1").read_text()
    assert float(Path("timeout").read_text()) > 24 * 3600  # one process may work alone for hours


@pytest.mark.slow
def test_a_fault_on_one_rank_of_a_comparison_is_shown_and_ends_the_job():
    Path("watch.py").write_text(WATCH)
    options = "--methods mlp lda --trainer.callbacks=watch.Fail --output=run"
    options += " --config=configs/trainer/cpu_rehearsal.yaml"
    command = [sys.executable, "-m", "layermix", "compare", "--data.source", tiny.save_planted()]
    done = subprocess.run([*command, *options.split()], capture_output=True, timeout=200, text=True)
    assert done.returncode != 0 and "KeyError: 'the real fault'" in done.stderr
    assert "Evaluating lda" not in done.stderr and not Path("run/results.json").exists()


@pytest.mark.slow
def test_two_processes_run_several_seeds_on_a_split():
    hidden, labels = tiny.planted()
    np.savez("x.npz", hidden=hidden, labels=labels, part=np.repeat(["train", "test"], 200))
    options = "--data.source=x.npz", "--data.split_column=part", "--probe=mlp", "--probe.epochs=2"
    assert two_processes(*options, *FEW, "--seeds", 0, 1, "--output=run").count("Saved to") == 1
    areas = [tiny.results(f"run/seed_{seed}")["auroc"] for seed in (0, 1)]
    assert tiny.results("run")["auroc"] == pytest.approx(np.mean(areas))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.slow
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
