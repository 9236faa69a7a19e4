"""A GPU against the CPU."""

import numpy as np
import pytest
import torch

from layermix import Detector
from layermix.core.processes import Processes
from layermix.datamodules import ActivationDataModule, batches
from layermix.datamodules.activations import Activations
from layermix.llm.extractor import Extractor
from layermix.probes.layer_scores import score_layers
from tests import tiny
from tests.test_extraction import branching_rows, extract, one_by_one
from tests.test_probes import NAMES, bundled, everywhere, held_out_auroc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "bloom"])
def test_extraction_equals_a_plain_pass_on_the_cpu(kind):
    network, tokens = tiny.model(kind), branching_rows(0)
    expected = one_by_one(network, tokens)
    assert tiny.relative_error(extract(Extractor(network.cuda()), tokens), expected) < 1e-4


def test_layers_solved_together_equal_those_solved_one_by_one():
    hidden, labels = tiny.planted(width=200)
    arguments = Activations.from_array(hidden), labels, [np.arange(400) % 5]
    cpu, gpu = (
        score_layers(*arguments, arguments[0].sites, 1e-3, Processes(torch.device(device)))[0]
        for device in ("cpu", "cuda")
    )
    assert gpu.logits == pytest.approx(cpu.logits, abs=2e-3)


@pytest.mark.parametrize("name", NAMES)
def test_every_probe_finds_a_planted_shift(name):
    hidden, labels = everywhere()
    options = {"accelerator": "gpu", "precision": "bf16-mixed"}
    assert held_out_auroc(bundled(name), hidden, labels, **options) > 0.85


@pytest.mark.parametrize("reused", [False, True])
def test_batches_are_pinned_or_resident(reused):
    hidden, labels = tiny.planted()
    data, schedule = ActivationDataModule(hidden, labels), np.split(np.arange(400), 4)
    arguments = data.activations, data.activations.sites, data.columns, data.train_rows
    read = [
        b["hidden"]
        for b in batches.Batches(*arguments, lambda: schedule, torch.device("cuda"), reused)
    ]
    assert all(part.is_cuda if reused else part.is_pinned() for part in read)
    assert np.array_equal(torch.cat(read).cpu(), hidden)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_main_job_equals_the_cpus(devices, cli, llama):
    if torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs")
    options = "--llm.name", llama, "--llm.dtype", "float32", "--data.limit", 30
    cli(*options, "--trainer.accelerator", "cpu", "--cache_dir", "cpu-cache", "--output", "cpu")
    tiny.train_py(
        *options, "--trainer.accelerator", "gpu", "--trainer.devices", devices, "--output", "gpu"
    )
    assert tiny.scores("gpu") == pytest.approx(tiny.scores("cpu"), abs=2e-3)
    cpu, gpu = (Detector.load("cpu", device).score("Who?", "Rome") for device in ("cpu", "cuda"))
    assert gpu == pytest.approx(cpu, abs=1e-3)
