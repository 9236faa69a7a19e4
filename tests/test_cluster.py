"""Jobs under SLURM's variables: signals, requeues, task counts and damaged checkpoints."""

import functools
import itertools
import multiprocessing
import os
import pkgutil
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from layermix.cli import main
from tests import tiny
from tests.test_job import FEW, Interrupt

SLURM = {
    "SLURM_JOB_ID": "4711",
    "SLURM_JOB_NAME": "layermix",
    "SLURM_STEP_ID": "0",
    "SLURM_NODELIST": "127.0.0.1",
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_NNODES", "SLURM_NTASKS_PER_NODE"], "1"),
    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
}
# A function of each stage, and the call to it in which the signal arrives.
STAGES = {
    "extraction": ("layermix.llm.extractor:Extractor", "run", 2),
    "layer scoring": ("layermix.probes.layer_scores:LayerScorer", "_solve", 1),
    "an epoch": ("layermix.probes:MLP", "training_step", 6),
    "validation": ("layermix.probes:MLP", "validation_step", 5),
    "the end of a fit": ("layermix.callbacks:EpochProgress", "on_train_end", 2),
    "prediction": ("layermix.fitting.fitter:Fitter", "predict", 3),
    "saving": ("layermix.commands.detectors", "save_checkpoint", 1),
    "the report": ("layermix.reporting.page", "write_page", 1),
    "the results": ("layermix.commands.folder:RunFolder", "finish", 1),
}
QUICK = {("an epoch", signal.SIGUSR1), ("an epoch", signal.SIGTERM)}


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)


def job(llama, output):
    options = "--data.limit=20 --llm.dtype=float32 --llm.batch_tokens=128 --probe=mlp"
    options += f" --probe.epochs=3 --probe.batch_size=8 --output={output}"
    return [*options.split(), "--llm.name", llama, *map(str, FEW)]


def signalled(args, stage, number, environment):
    """In a child process: the job, which sends itself the signal at that stage."""
    os.environ.update(environment)
    place, name, at = STAGES[stage]
    owner, calls = pkgutil.resolve_name(place), iter(range(1, 10**6))
    work = getattr(owner, name)

    @functools.wraps(work)
    def interrupted(*args, **options):
        if next(calls) == at:
            os.kill(os.getpid(), number)
        return work(*args, **options)

    setattr(owner, name, interrupted)
    main(args)


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(STAGES, (signal.SIGUSR1, signal.SIGTERM))
    ],
)
def test_a_signal_and_a_rerun_give_the_results_of_an_unbroken_run(cli, llama, stage, number):
    context = multiprocessing.get_context("forkserver")  # so that torch is imported only once
    context.set_forkserver_preload([__name__, "layermix.commands.detectors"])
    args = job(llama, "run")
    child = context.Process(target=signalled, args=(args, stage, number, dict(os.environ)))
    child.start()
    child.join(200)
    assert child.exitcode in (-number, 128 + number)
    assert not Path("run/results.json").exists() and not list(Path().rglob("hpc_ckpt*"))
    assert "Resuming" in cli(*args)
    cli(*job(llama, "whole"), "--cache_dir=other")
    assert tiny.scores("run") == pytest.approx(tiny.scores("whole"), abs=1e-5)
    for key in ("auroc", "threshold", "layers"):
        assert tiny.results("run")[key] == pytest.approx(tiny.results("whole")[key], abs=1e-5)


def test_a_checkpoint_that_a_requeue_left_behind_reaches_no_fold(cli):
    """It was trained on every row, so any fold that loaded it would beat chance on noise."""
    source = tiny.save_planted(rows=120, layers=1, width=400, signal=())
    options = "--data.source", source, "--probe=l2lr", *FEW
    cli(*options, "--output=clean")
    shutil.copy("clean/checkpoints/layer_0.ckpt", "hpc_ckpt_1.ckpt")
    cli(*options, "--output=later")
    assert np.array_equal(tiny.scores("later"), tiny.scores("clean"))
    assert tiny.results("later")["auroc"] < 0.65


@pytest.mark.parametrize(
    ("variables", "options", "line"),
    [
        ({}, "--trainer.devices=4", "--nodes=1 --ntasks-per-node=4"),
        ({"SLURM_NTASKS": "4"}, "--trainer.devices=1", "--nodes=1 --ntasks-per-node=1"),
        (
            {"SLURM_NTASKS": "4"},
            "--trainer.devices=4 --trainer.num_nodes=2",
            "--nodes=2 --ntasks-per-node=4",
        ),
        (  # a batch script that lacks `srun`
            {"SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH", "SLURM_STEP_ID": None},
            "--trainer.devices=2",
            "--nodes=1 --ntasks-per-node=2",
        ),
    ],
)
def test_a_wrong_task_count_is_refused_with_the_srun_line(
    cli, llama, no_weights, monkeypatch, variables, options, line
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    no_weights()
    shown = cli("--llm.name", llama, "--trainer.accelerator=cpu", *options.split(), status=2)
    assert f"`srun {line} python train.py" in shown and not Path("runs").exists()


def test_the_documented_batch_script_asks_for_what_its_command_uses(cli):
    page = (tiny.ROOT / "docs/running.md").read_text("utf-8")
    reserved = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", page, flags=re.MULTILINE))
    (command,) = re.findall(r"^srun layermix (.*)", page.replace("\\\n", ""), flags=re.MULTILINE)
    trainer = yaml.safe_load(cli(*shlex.split(command), "--print_config"))["trainer"]
    assert reserved["nodes"] == str(trainer["num_nodes"])
    assert reserved["ntasks-per-node"] == reserved["gpus-per-node"] == str(trainer["devices"])


@pytest.mark.parametrize("damage", ["flipped", "truncated"])
def test_a_damaged_checkpoint_is_trained_again(cli, damage):
    options = "--data.source", tiny.save_planted(), *FEW, "--probe=mlp", "--probe.epochs=4"
    options += "--trainer.callbacks", "tests.test_job.Interrupt"
    Interrupt.epochs, Interrupt.at = 0, 7
    cli(*options, "--output=run", status=1)
    kept = list(Path("run/unfinished").rglob("*.ckpt"))
    assert len({path.name for path in kept}) == 2  # of a finished fit, and of an epoch
    for path in kept:
        content, middle = bytearray(path.read_bytes()), path.stat().st_size // 2
        content[middle : middle + 400] = bytes(400)
        path.write_bytes(content[:middle] if damage == "truncated" else content)
    Interrupt.epochs, Interrupt.at = 0, None
    assert "Resuming" in cli(*options, "--output=run")
    assert Interrupt.epochs == 3 * 4
    cli(*options, "--output=whole")
    assert np.array_equal(tiny.scores("run"), tiny.scores("whole"))


class AsOnCuda(TorchDispatchMode):
    """Refuses what torch refuses on CUDA when it is asked to be deterministic."""

    strict_calls = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.are_deterministic_algorithms_enabled():
            self.strict_calls += 1
            name = str(operation).removeprefix("aten.")
            assert not name.startswith(("median.dim", "nanmedian.dim", "kthvalue", "histc")), name
            assert not (name.startswith("cumsum") and args[0].is_floating_point()), name
        return operation(*args, **kwargs or {})


def test_a_deterministic_trainer_meets_no_operation_that_cuda_would_refuse(cli, monkeypatch):
    # This one metric is always given tensors on the CPU.
    monkeypatch.setattr("layermix.probes.base.binary_average_precision", lambda *_: 0.5)
    source = tiny.save_planted(rows=120, layers=4, signal=(2,))
    methods = "layermix_plus", "mlp", "haloscope", "covfisher", "icr"
    brief = "{mlp: {epochs: 1}, haloscope: {passes: 1}}"
    options = "--methods", *methods, "--method_args", brief, "--trainer.deterministic=true"
    with AsOnCuda() as mode:
        cli("compare", "--data.source", source, *FEW, *options, "--output=run")
    assert mode.strict_calls and not torch.are_deterministic_algorithms_enabled()
    assert set(methods) <= set(tiny.results("run")["methods"])
