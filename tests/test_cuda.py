"""Every command, probe and study on a GPU, against the CPU. Without one, a GPU's rules apply."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix import Detector
from layermix.commands.methods import probe_names
from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.fitting.fitter import Fitter
from layermix.llm.attention import Prefixes
from layermix.llm.extractor import Extractor
from layermix.llm.training_free import TRAINING_FREE
from layermix.numerics.metrics import auroc
from layermix.probes.layer_scores import LayerScorer
from layermix.studies import STUDIES
from tests import tiny
from tests.pretend_gpu import CPU, CUDA, pretend_gpu
from tests.test_extraction import read
from tests.test_probes import NAMES, bundled, everywhere, supplied
from tests.test_sampling import classifier
from tests.test_signals import POOLINGS, grounded_rows

CARDS = torch.cuda.device_count()
FEW = "--cv.folds", 2, "--cv.inner_folds", 2


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if CARDS else pretend_gpu():
        yield


@pytest.fixture
def job(llama):
    """Options for a few grounded rows, whose wrong word is marked."""
    places = ["Rome", "Oslo", "Paris", "Lima", "Cairo"]
    records = [
        {
            "prompt": f"Where is item {n}?",
            "context": f"Item {n} lies in {places[n % 5]}.",
            "response": f"It is in {places[(n + wrong) % 5]}. That is all.",
            "hallucinated_spans": [[9, 13]] * wrong,
            "category": n % 4,
            "samples": [places[n % 5], places[n % 3], f"In {places[wrong]}"],
        }
        for n in range(24)
        for wrong in (0, 1)
    ]
    Path("rows.json").write_text(json.dumps(records))
    return "--llm.name", llama, "--llm.dtype", "float32", "--data.source", "rows.json", *FEW


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: (x @ x.T).numpy(),
        lambda x: np.asarray(x[0]),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(3)[x[0].long()],
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_a_device_mistake_fails(mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.ones(2, 3).to(CUDA))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "bloom"])
def test_every_signal_equals_the_cpus(kind):
    tokens, cpu, gpu = grounded_rows(), *(Extractor(tiny.model(kind).to(d)) for d in (CPU, CUDA))
    states = [Site(1, pool, signal) for pool in POOLINGS for signal in ("output", "heads", "mlp")]
    attention = [Site(2, "tokens", "evidence"), Site(1, "mean", "lookback")]
    kept = [(attention, Prefixes(np.inf))] * 2 if gpu.attends else []
    for sites, prefixes in [(states, None), *kept]:
        expected, found = read(cpu, tokens, sites), read(gpu, tokens, sites, prefixes=prefixes)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


def test_layers_solved_together_equal_those_solved_one_by_one():
    data = ActivationDataModule(*tiny.planted(width=200))
    cpu, gpu = (
        LayerScorer(data, processes=Processes(device))(data.activations.sites, 1e-3)
        for device in (CPU, CUDA)
    )
    assert gpu.logits == pytest.approx(cpu.logits, abs=2e-3)


@pytest.mark.parametrize("name", [*NAMES, "mix_of_mlps"])
def test_every_probe_finds_a_planted_shift(name):
    (hidden, labels), fitter = everywhere(), Fitter(processes=Processes(CUDA))
    data = supplied(hidden, labels).subset(np.arange(400))
    logits = fitter.predict(fitter.fit(bundled(name), data), data).logits
    assert auroc(torch.from_numpy(logits), torch.from_numpy(labels[400:])) > 0.85


def test_a_probe_trains_in_the_trainers_half_precision():
    (hidden, labels), fitter = everywhere(), Fitter({"precision": "bf16-mixed"}, Processes(CUDA))
    data = supplied(hidden, labels).subset(np.arange(400))
    logits = fitter.predict(fitter.fit(bundled("mlp"), data), data).logits
    assert auroc(torch.from_numpy(logits), torch.from_numpy(labels[400:])) > 0.85


@pytest.mark.parametrize("reused", [False, True])
def test_batches_are_pinned_or_resident(reused):
    hidden, labels = tiny.planted()
    data, schedule = ActivationDataModule(hidden, labels), np.split(np.arange(400), 4)
    batches = data.batches(data.activations.sites, data.train_rows, CUDA, schedule.copy, reused)
    parts = [batch["hidden"] for batch in batches]
    assert all(part.is_cuda == reused for part in parts)
    if CARDS and not reused:
        assert all(part.is_pinned() for part in parts)
    assert np.array_equal(torch.cat(parts).cpu(), hidden)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_main_job_equals_the_cpus(devices, cli, job):
    if devices > max(CARDS, 1):
        pytest.skip("needs two GPUs")
    cli(*job, "--trainer.accelerator", "cpu", "--cache_dir", "cpu-cache", "--output", "cpu")
    train = cli if devices == 1 else tiny.train_py
    train(*job, "--trainer.accelerator", "gpu", "--trainer.devices", devices, "--output", "gpu")
    assert tiny.scores("gpu") == pytest.approx(tiny.scores("cpu"), abs=2e-3)


@pytest.mark.parametrize(
    "probe", ["layermix_plus", "mlp", *sorted(set(probe_names()) - set(NAMES))]
)
def test_a_detector_from_the_gpu_answers_as_it_does_on_the_cpu(probe, cli, job):
    assert "cuda" in cli(*job, "--probe", probe, "--output", "run")
    prompt, response, context = "Where is it?", "It is in Oslo. Or in Rome.", "It lies in Lima."
    scores = []
    for device in ("cpu", "cuda"):
        detector = Detector.load("run", device)
        stream = detector.watch(prompt, context)
        for word in response.partition("Or"):
            stream.feed(word)
        long = detector.score(prompt, response, context * 40)[0]
        (answer,) = detector.generate(prompt, contexts=context, max_new_tokens=4)
        whole = detector.score(prompt, response, context)[0]
        scores.append([whole, stream.finish().score, long, answer.score])
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_the_commands_of_a_saved_detector_equal_the_cpus(cli, job, trained):
    given = "--detector", trained
    for device in ("cpu", "cuda"):
        cli(
            "score", "--input", "rows.json", *given, "--device", device, "--output", f"{device}.csv"
        )
        rows = "--data.source", "rows.json"
        cli("evaluate", *given, *rows, "--device", device, "--output", f"evaluated/{device}")
        own = "--trainer.accelerator", device, "--cache_dir", f"{device}-cache"
        assert f"({device}" in cli("extract", *job, *own)
        assert " 48 " in cli("cache", "list", *own[2:])
        cli("adapt", *given, *job, *own, "--output", f"adapted/{device}")
    cpu, gpu = ([float(r["score"]) for r in tiny.read_csv(f"{d}.csv")] for d in ("cpu", "cuda"))
    assert gpu == pytest.approx(cpu, abs=1e-3)
    for folder in ("evaluated", "adapted"):
        assert tiny.scores(f"{folder}/cuda") == pytest.approx(
            tiny.scores(f"{folder}/cpu"), abs=2e-3
        )
        assert "cuda" in cli("runs", folder)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_generate_gives_the_cpus_answers(temperature, cli, llama):
    questions = [{"question": f"Who is number {n * 99}?", "answer": "Ann"} for n in range(6)]
    Path("questions.json").write_text(json.dumps(questions))
    options = f"--generation.max_new_tokens 6 --generation.temperature {temperature}".split()
    options += "--llm.name", llama, "--llm.dtype", "float32", "--data.source", "questions.json"
    answers = []
    for device in ("cpu", "cuda"):
        cli("generate", *options, "--device", device, "--output", f"{device}/answers.csv")
        rows = [row for file in sorted(Path(device).glob("*.csv")) for row in tiny.read_csv(file)]
        answers.append([row["response"] for row in rows])
    assert len(answers[0]) == len(questions) and answers[0] == answers[1]


def test_methods_that_need_no_training_give_the_cpus_results(cli, job, monkeypatch):
    monkeypatch.setattr("layermix.llm.entailment.fastest_dtype", lambda device: "float32")
    judge = classifier("judge")
    judges = {name: {"model": judge} for name in ("semantic_entropy", "selfcheck")}
    methods, tables = (
        ("--methods", ",".join(TRAINING_FREE), "--method_args", json.dumps(judges)),
        [],
    )
    for device in ("cpu", "cuda"):
        own = "--trainer.accelerator", device, "--cache_dir", f"{device}-cache", "--output", device
        cli("compare", *job, *own, *methods)
        rows = tiny.read_csv(f"{device}/tables/methods.csv")
        tables.append({row["method"]: float(row["auroc"]) for row in rows})
    assert len(tables[0]) > len(TRAINING_FREE) and tables[1] == pytest.approx(tables[0], abs=0.02)


@pytest.mark.parametrize("name", STUDIES)
def test_every_study_runs(name, cli, job, llama):
    options = {
        "transfer": ["--others+", "{source: facts, limit: 20}"],
        "steering": ["--study.random_directions", 1],
        "scaling": ["--study.models", f"[{llama}]"],
    }
    assert "cuda" in cli("study", name, *job, *options.get(name, []), "--output", "run")
    assert tiny.results("run")["studies"][name]
