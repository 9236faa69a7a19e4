"""Scoring, calibration and adapting."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from layermix import Detector, InputError, ModelSettings, Target
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import Calibration, rates
from layermix.jobs import score
from layermix.probes import L2LR
from layermix.sources.reading import read_table
from tests import tiny
from tests.test_probes import WithOptions, fit

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
ROWS = [
    {"id": f"00{i}", "question": f"What is {i // 2}?", "answer": f"It is {i}", "score": "=x"}
    for i in range(7)
]


def write_rows(rows=ROWS, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def test_scores_equal_the_probe_on_a_plain_pass(trained):
    detector, network, tokenizer = Detector.load(trained, "cpu"), tiny.model(), tiny.tokenizer()
    expected = []
    for row in ROWS:
        lead = f"Q: {row['question']}\nA:"
        states = tiny.plain_states(network, tokenizer(f"{lead} {row['answer']}")["input_ids"])
        pooled = {
            "last": states[:, -1],
            "mean": states[:, len(tokenizer(lead)["input_ids"]) :].mean(1),
        }
        hidden = torch.stack([pooled[how][layer] for layer, how in detector.probe.sites])
        expected.append(detector.probe(hidden[None]).item())
    found = detector.score([row["question"] for row in ROWS], [row["answer"] for row in ROWS])
    assert found == pytest.approx(detector.calibration(np.array(expected)), abs=1e-5)
    assert {site.pooling for site in detector.probe.sites} == {"last", "mean"} and np.ptp(
        found
    ) > 1e-4


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "xlsx", "csv"])
def test_a_file_is_scored_in_pieces_and_keeps_its_columns_and_order(
    cli, trained, suffix, monkeypatch
):
    monkeypatch.setattr(score, "PIECE_ROWS", 3)
    rows = [*ROWS[:-1], ROWS[-1] | {"late": "x"}]
    cli("score", "--detector", trained, "--input", write_rows(rows), "--output", f"out.{suffix}")
    found, detector = read_table(Path(f"out.{suffix}")).columns, Detector.load(trained)
    assert list(found) == ["id", "question", "answer", "input_score", "late", "score", "flagged"]
    assert found["id"] == [row["id"] for row in ROWS] and found["late"][-1] == "x"
    assert found["input_score"][0] == ("'=x" if suffix == "csv" else "=x")
    expected = detector.score(found["question"], found["answer"])
    assert np.array(found["score"], float) == pytest.approx(expected, abs=1e-5)
    assert list(map(str, found["flagged"])) == list(map(str, expected > detector.threshold))
    assert not list(Path().glob(".*"))


def test_a_late_fault_in_the_file_is_found_before_the_model_loads(
    cli, trained, no_weights, monkeypatch
):
    monkeypatch.setattr(score, "PIECE_ROWS", 3)
    no_weights()
    source = write_rows([*ROWS, {"question": "Who?"}])
    assert "line 8" in cli(
        "score", "--detector", trained, "--input", source, "--output", "out.csv", status=2
    )


def test_an_interrupted_file_resumes(cli, trained, monkeypatch):
    monkeypatch.setattr(score, "PIECE_ROWS", 3)
    calls, assess = [], Detector.assess

    def failing(self, prompts, responses):
        calls.append(len(prompts))
        if len(calls) == 3:
            raise OSError("interrupted")
        return assess(self, prompts, responses)

    monkeypatch.setattr(Detector, "assess", failing)
    command = "score", "--detector", trained, "--input", write_rows(), "--output", "out.csv"
    cli(*command, status=1)
    assert not Path("out.csv").exists()
    cli(*command)
    assert calls == [3, 3, 1, 1] and len(tiny.read_csv("out.csv")) == 7


def test_the_model_runs_only_as_deep_as_the_detector_reads(cli, llama):
    cli("--llm.name", llama, "--data.limit", 10, *FEW, "--probe", "first_layer", "--output", "run")
    detector = Detector.load("run")
    detector.model.extractor.blocks[1].register_forward_pre_hook(lambda *_: pytest.fail("too deep"))
    assert 0 < detector.score("Who?", "Me")[0] < 1


def test_another_model_is_refused_and_a_moved_copy_is_not(trained, llama, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.model(seed=1))
    with pytest.raises(InputError, match="does not have the weights"):
        Detector.load(trained, llm=ModelSettings(other)).score("Who?", "Me")
    moved = Detector.load(trained, llm=ModelSettings(str(shutil.copytree(llama, "moved"))))
    assert moved.score("Who?", "Me") == Detector.load(trained).score("Who?", "Me")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("weights.safetensors", lambda data: data[:100], "damaged"),
        ("detector.json", lambda data: data[:100], "damaged"),
        ("detector.json", lambda data: data.replace(b'"slope": ', b'"slope": 1'), "damaged"),
        ("detector.json", lambda data: data.replace(b'version": 1', b'version": 2'), "version 2"),
    ],
)
def test_a_damaged_or_newer_detector_is_named(trained, file, change, message):
    path = Path(shutil.copytree(trained, "copy"), file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Detector.load("copy")


def test_a_hub_detector_loads_without_unpickling_or_foreign_imports(trained, monkeypatch):
    fit(own := WithOptions("", 0), ActivationDataModule(*tiny.planted()))
    Detector(own).save("own")
    folders = {"team/ours": trained, "team/foreign": "own"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: folders[name])
    for loader in ("torch.load", "pickle.load", "pickle.loads"):
        monkeypatch.setattr(loader, lambda *_, **__: pytest.fail("unpickled"))
    assert Detector.load("team/ours").digest() == Detector.load(trained).digest()
    with pytest.raises(InputError, match="would import"):
        Detector.load("team/foreign")
    assert (
        Detector.load("team/foreign", llm=ModelSettings(trust_remote_code=True)).probe.sites
        == own.sites
    )


@pytest.mark.parametrize("probe", ["layermix", "layermix_plus", "mlp"])
def test_calibration_and_threshold_hold_on_new_rows(cli, probe):
    hidden, labels = tiny.planted(rows=9000, signal=(2, 3), shift=1.2)
    kept = (labels == 1) | (np.arange(9000) % 3 > 0)
    hidden, labels = hidden[kept], labels[kept]
    np.savez("train.npz", hidden=hidden[:1500], labels=labels[:1500])
    cli("--data.source", "train.npz", "--probe", probe, "--output", "run")
    detector = Detector.load("run")
    scores, labels = detector.score_hidden(hidden[1500:]), labels[1500:]
    reached = rates(scores, scores > detector.threshold, labels)
    assert (
        reached["calibration_error"] < 0.04
        and reached["brier"] < 0.8 * reached["brier_of_base_rate"]
    )
    assert reached["false_positive_rate"] == pytest.approx(0.1, abs=0.03)
    assert tiny.results("run")["held_out"] == pytest.approx(reached, abs=0.04)
    detector.target = Target(recall=0.95)
    assert (scores[labels == 1] > detector.threshold).mean() == pytest.approx(0.95, abs=0.02)


def test_platt_recovers_a_known_curve_and_never_reverses_the_order():
    random = np.random.default_rng(0)
    logits = 0.01 * random.normal(size=20000)
    labels = (random.random(20000) < expit(150 * logits - 1)).astype(int)
    found = Calibration.fit(logits, labels)
    assert (found.slope, found.intercept) == pytest.approx((150, -1), rel=0.05)
    assert Calibration.fit(-logits, labels).slope > 0


def test_a_detector_made_in_python_is_calibrated_on_held_out_rows():
    hidden, labels = tiny.planted(rows=1000, shift=2)
    data = ActivationDataModule(hidden, labels)
    fit(probe := L2LR(), data.subset(np.arange(500)))
    with pytest.raises(InputError, match="held-out"):
        Detector(probe).calibrate(data)
    detector = Detector(probe).calibrate(data.subset(np.arange(500)))
    flagged = detector.score_hidden(hidden[500:]) > detector.threshold
    assert 0.09 < flagged[labels[500:] == 0].mean() <= 0.1


def test_far_inputs_are_noticed_and_near_ones_are_not(cli, caplog):
    cli("--data.source", tiny.save_planted(), *FEW, "--output", "run")
    np.savez("near.npz", hidden=tiny.planted(seed=1)[0])
    np.savez("far.npz", hidden=tiny.planted(seed=1)[0] + 3 * (-1) ** np.arange(12))
    for name in ("near", "far"):
        shown = cli("score", "--detector", "run", "--input", f"{name}.npz", "--output", "out.csv")
        assert ("lie far from" in shown) == (name == "far")


def test_adapt_reports_before_and_after_and_keeps_the_target(cli):
    cli(
        "--data.source",
        tiny.save_planted(signal=(0,)),
        "--probe=l2lr",
        "--threshold.recall=0.8",
        "--output=old",
    )
    new = tiny.save_planted("new.npz", rows=300, signal=(4,), seed=1)
    assert "Before adapting" in cli(
        "adapt", "--detector", "old/detector", "--data.source", new, "--output", "new"
    )
    results, (hidden, labels) = tiny.results("new"), tiny.planted(signal=(4,), seed=2)
    assert abs(results["baselines"]["before"] - 0.5) < 0.1 and results["auroc"] > 0.95
    adapted = Detector.load("new")
    assert (
        roc_auc_score(labels, adapted.score_hidden(hidden)) > 0.95 and adapted.target.recall == 0.8
    )


def test_adapt_reads_text_as_the_detector_does_and_refuses_another_model(cli, trained, tmp_path):
    rows = write_rows(
        [{"prompt": f"Q{i // 2}", "response": f"A{i}", "hallucinated": i % 2} for i in range(40)]
    )
    command = "adapt", "--detector", trained, "--data.source", rows, *FEW
    cli(*command, "--output", "new")
    assert Detector.load("new").origin == Detector.load(trained).origin
    other = tiny.save(tmp_path / "other", tiny.model(seed=1))
    assert "does not have the weights" in cli(*command, "--llm.name", other, status=2)
