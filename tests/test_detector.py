"""Scoring, calibration and adapting."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from layermix import Detector, InputError, ModelSettings, Target
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import Calibration, rates
from layermix.detection.linear import LinearScorer
from layermix.llm.tokens import TextEncoder
from layermix.probes import L2LR, LayerMix, TopK
from layermix.sources import unlabelled
from layermix.sources.reading import read_table
from tests import tiny
from tests.test_probes import WithOptions, bundled, fit, supplied

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
ROWS = [
    {"id": f"00{i}", "question": f"What is {i // 2}?", "answer": f"It is {i}", "score": "=x"}
    for i in range(7)
]


def write_rows(rows=ROWS, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def plain_tokens(network, tokenizer):
    """For each of `ROWS`, its response's (token, layer, width) states."""
    found = []
    for row in ROWS:
        lead = f"Q: {row['question']}\nA:"
        states = tiny.plain_states(network, tokenizer(f"{lead} {row['answer']}")["input_ids"])
        found.append(states[:, len(tokenizer(lead)["input_ids"]) :].transpose(0, 1))
    return found


def test_scores_equal_the_probe_on_a_plain_pass(trained):
    detector, network, tokenizer = Detector.load(trained, "cpu"), tiny.model(), tiny.tokenizer()
    found = detector.score([row["question"] for row in ROWS], [row["answer"] for row in ROWS])
    tokens = plain_tokens(network, tokenizer)
    pooled = {
        "last": torch.stack([states[-1] for states in tokens]),
        "mean": torch.stack([states.mean(0) for states in tokens]),
    }
    hidden = torch.stack([pooled[site.pooling][:, site.layer] for site in detector.sites], dim=1)
    assert found == pytest.approx(detector.calibration(detector.probe(hidden).numpy()), abs=1e-5)
    assert np.ptp(found) > 1e-4
    assert {site.pooling for site in detector.sites} == {"last", "mean"}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "xlsx", "csv"])
def test_a_file_is_scored_in_pieces_and_keeps_its_columns_and_order(
    cli, trained, suffix, monkeypatch
):
    monkeypatch.setattr(unlabelled, "PIECE_ROWS", 3)
    rows = [*ROWS[:-1], ROWS[-1] | {"late": "x"}]
    cli("score", "--detector", trained, "--input", write_rows(rows), "--output", f"out.{suffix}")
    found, detector = read_table(Path(f"out.{suffix}")).columns, Detector.load(trained)
    assert list(found) == ["id", "question", "answer", "input_score", "late", "score", "flagged"]
    assert found["id"] == [row["id"] for row in ROWS] and found["late"][-1] == "x"
    assert found["input_score"][0] == "=x"
    assert suffix != "csv" or tiny.read_csv("out.csv")[0]["input_score"] == "'=x"
    expected = detector.score(found["question"], found["answer"])
    assert np.array(found["score"], float) == pytest.approx(expected, abs=1e-5)
    assert list(map(str, found["flagged"])) == list(map(str, expected > detector.threshold))
    assert not list(Path().glob(".*"))


def test_a_late_fault_in_the_file_is_found_before_the_model_loads(
    cli, trained, no_weights, monkeypatch
):
    monkeypatch.setattr(unlabelled, "PIECE_ROWS", 3)
    no_weights()
    source = write_rows([*ROWS, {"question": "Who?", "answer": ["Me"]}])
    assert "line 8" in cli(
        "score", "--detector", trained, "--input", source, "--output", "out.csv", status=2
    )


def test_an_interrupted_file_resumes(cli, trained, monkeypatch):
    monkeypatch.setattr(unlabelled, "PIECE_ROWS", 3)
    calls, assess = [], Detector.assess

    def failing(self, rows):
        calls.append(len(rows))
        if len(calls) == 3:
            raise OSError("interrupted")
        return assess(self, rows)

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
        ("detector.json", lambda data: data.replace(b'version": 2', b'version": 3'), "version 3"),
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


def test_rows_that_lack_a_trained_field_are_refused_before_the_model_loads(
    cli, trained, no_weights
):
    no_weights()
    source = write_rows([{"user_prompt": "Who?", "response": "Me"}])
    command = "score", "--detector", trained, "--input", source, "--output", "out.csv"
    assert "--data.prompt_column" in cli(*command, status=2)
    assert not list(Path().glob("*out.csv*"))
    with pytest.raises(InputError, match=r"Row 1 .* has no prompt"):
        Detector.load(trained).score(["Who?", ""], ["Me", "You"])


def test_long_rows_keep_their_question_and_are_marked_in_the_output(cli, trained):
    notes = "The river crosses a wide plain. " * 60
    rows = [
        {"question": "Who?", "context": "Short.", "answer": "Me"},
        {"question": "Who wrote Emma?", "context": notes, "answer": "Me"},
        {"question": "Where is Lima?", "context": notes, "answer": "Me"},
        {"question": "Who?", "context": "Short.", "answer": notes},
    ]
    shown = cli("score", "--detector", trained, "--input", write_rows(rows), "--output=out.parquet")
    found = read_table(Path("out.parquet")).columns
    assert found["windowed"] == [False, True, True, False]
    assert found["truncated"] == [False, False, False, True]
    assert abs(found["score"][1] - found["score"][2]) > 1e-5
    assert shown.count("2 rows are over 256 tokens") == shown.count("1 truncated") == 1


def test_frames_and_chats_score_as_their_text(trained):
    detector = Detector.load(trained)
    expected = detector.score([row["question"] for row in ROWS], [row["answer"] for row in ROWS])
    chats = [
        [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        for row in ROWS
    ]
    for given in (pandas.DataFrame(ROWS), ROWS, chats):
        assert detector.score(given) == pytest.approx(expected, abs=1e-6)
    assert detector.score(chats[0]) == pytest.approx(expected[:1], abs=1e-5)
    with pytest.raises(InputError, match="Pass text"):
        detector.score(7)


def test_states_of_another_engine_score_as_the_text(trained):
    detector, tokens = Detector.load(trained), plain_tokens(tiny.model(), tiny.tokenizer())
    expected = pytest.approx(detector.score(ROWS), abs=1e-5)
    pooled = {
        "last": np.stack([states[-1] for states in tokens]),
        "mean": np.stack([states.mean(0) for states in tokens]),
    }
    assert detector.score_hidden(tokens) == expected and detector.score_hidden(pooled) == expected
    with pytest.raises(InputError, match="mean-pooled"):
        detector.score_hidden(pooled["last"])
    for wrong in (None, "text", [], [tokens[0], tokens[1][:, :2]], pooled["last"][0]):
        with pytest.raises(InputError):
            detector.score_hidden(wrong)


def test_states_come_with_every_layer_or_the_detectors_own_and_never_the_embeddings():
    hidden, labels = tiny.planted(signal=(1, 4))
    fit(probe := LayerMix(selector=TopK(2)), ActivationDataModule(hidden, labels))
    Detector(probe).save("saved")
    detector = Detector.load("saved")
    expected = pytest.approx(detector.score_hidden(hidden), abs=1e-6)
    assert detector.layers == [1, 4] and roc_auc_score(labels, expected.expected) > 0.95
    assert detector.score_hidden(hidden[:, [1, 4]]) == expected
    by_token = [np.stack([-row[[1, 4]], row[[1, 4]]]) for row in hidden]
    assert detector.score_hidden(by_token) == expected
    with pytest.raises(InputError, match=r"7 layers.*without the embeddings"):
        detector.score_hidden(np.concatenate([hidden[:, :1], hidden], axis=1))


LINEAR = "l2lr unregularized concat ccs mean_shift lda pls svd cpca l1_neurons cldp sep_accuracy"


@pytest.mark.parametrize(
    "name", [*LINEAR.split(), "layermix", "layermix_plus", "cohens_d_weighted"]
)
def test_plain_weights_give_the_probes_own_logits(name):
    hidden, labels = tiny.planted(rows=120, signal=(1, 3), shift=2)
    hidden[:, :, 0] += 300  # as real states have a few huge channels
    fit(probe := bundled(name), supplied(hidden, labels))
    Detector(probe).save("saved")
    plain = Detector.load("saved").probe
    states = torch.from_numpy(hidden[:, [site.layer for site in probe.sites]])
    assert isinstance(plain, LinearScorer)
    torch.testing.assert_close(plain(states), probe(states).detach(), atol=1e-4, rtol=1e-4)


def test_a_linear_detector_scores_without_the_training_stack(trained):
    stored = tiny.ROOT / "tests/stored/v1"
    script = f"""
import sys
from layermix import Detector
print(Detector.load({str(trained)!r}).score("Who?", "Me")[0])
Detector.load("{stored}/detectors/layermix", llm="{stored}/model").score("Who?", "Me")
heavy = "lightning", "pytorch_lightning", "torchmetrics", "matplotlib", "wandb", "torchdiffeq"
assert not sys.modules.keys() & heavy, sys.modules.keys() & heavy
"""
    found = float(tiny.python("-c", script).stdout)
    assert found == pytest.approx(Detector.load(trained).score("Who?", "Me")[0])


def test_threads_get_their_serial_results_beside_the_users_own_generation(trained, llama):
    network = transformers.AutoModelForCausalLM.from_pretrained(llama)
    detector = Detector.load(trained, model=network)
    notes = "The river crosses a wide plain. " * 30

    def call(n):
        if n % 4 == 0:
            ids = network.generate(torch.tensor([[0, 20 + n, 7]]), max_new_tokens=6)
            return ids.tolist(), []
        if n % 4 == 1:
            answers = detector.generate([f"Who is {n}?", "Why?"], max_new_tokens=6)
            return [(one.text, one.flagged) for one in answers], [one.score for one in answers]
        context = notes if n % 4 == 2 else None
        return None, detector.score(f"Who is {n}?", ["Me", f"Number {n}"], context).tolist()

    # The threads come first, so that they also race to load the model.
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(call, range(48)))
    for n, (exact, scores) in enumerate(found):
        serial = call(n)
        assert exact == serial[0] and scores == pytest.approx(serial[1], abs=1e-6, nan_ok=True)
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("shift", [0, 3])
def test_a_detector_keeps_its_results_and_says_once_if_it_has_no_skill(cli, caplog, shift):
    cli("--data.source", tiny.save_planted(shift=shift), *FEW, "--probe=l2lr", "--output", "run")
    detector = Detector.load("run")
    assert detector.results["auroc"] == pytest.approx(tiny.results("run")["auroc"], abs=1e-4)
    caplog.clear()
    for _ in range(3):
        detector.score_hidden(tiny.planted(rows=4)[0])
    assert caplog.text.count("not shown to be better than chance") == (shift == 0)


def test_a_target_that_the_rows_cannot_show_is_refused_and_the_default_is_owned_up_to(caplog):
    data = ActivationDataModule(*tiny.planted(rows=110)).subset(np.arange(100))
    fit(probe := L2LR(), data)
    detector = Detector(probe).calibrate(data)
    assert 0 < detector.threshold < 1 and "does not keep its target" in caplog.text
    detector.target = Target(false_positive_rate=0.01)
    with pytest.raises(InputError, match="It takes 99 factual rows"):
        detector.flags(np.zeros(1))


def test_one_far_row_raises_no_alarm_and_many_raise_one(caplog):
    hidden, labels = tiny.planted(rows=1000)
    data = ActivationDataModule(hidden, labels).subset(np.arange(500))
    fit(probe := L2LR(), data)
    detector, far = Detector(probe).calibrate(data), hidden + 3 * (-1) ** np.arange(12)
    assert detector.assess_hidden(far[:1]).unfamiliar.all() and "lie far" not in caplog.text
    for row in far[:60]:
        detector.score_hidden(row[None])
    assert caplog.text.count("lie far") == 1


def test_what_is_shared_of_a_detector_names_no_local_path(trained, llama):
    for name in ("detector.json", "weights.safetensors"):
        assert str(Path(llama).parent).encode() not in (trained / name).read_bytes()
    shutil.copytree(trained, "shared", ignore=shutil.ignore_patterns("*.txt"))
    shared = Detector.load("shared", llm=llama)
    assert shared.score("Who?", "Me") == Detector.load(trained).score("Who?", "Me")


def test_score_replaces_only_its_own_unchanged_output(cli, trained):
    detector, source = shutil.copytree(trained, "detector"), write_rows()
    Path("labelled.csv").write_text("answer,hallucinated\nMe,1\n")
    command = "score", "--detector", detector, "--input", source, "--output"
    for name in ("labelled.csv", "detector/detector.json", source):
        before = Path(name).read_bytes()
        assert "another file" in cli(*command, name, status=2)
        assert Path(name).read_bytes() == before
    cli(*command, "out.csv")
    cli(*command, "out.csv")
    Path("out.csv").write_text(edited := Path("out.csv").read_text().replace("=x", "checked"))
    assert "exists already" in cli(*command, "out.csv", status=2)
    assert Path("out.csv").read_text() == edited


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "xlsx", "csv"])
def test_an_empty_response_gets_a_flag_and_no_score(cli, trained, suffix):
    source = write_rows([ROWS[0], ROWS[1] | {"answer": " "}, {"question": "Who?"}])
    shown = cli("score", "--detector", trained, "--input", source, "--output", f"out.{suffix}")
    found = read_table(Path(f"out.{suffix}")).columns
    assert [bool(score) for score in found["score"]] == [True, False, False]
    assert list(map(str, found["flagged"][1:])) == ["True", "True"]
    assert shown.count("2 rows have an empty response") == 1
    assert np.isnan(Detector.load(trained).score("Who?", ["Me", ""])).tolist() == [False, True]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_awkward_cells_are_written_and_the_output_scores_the_same_again(cli, trained, suffix):
    awkward = {"id": 1234567890123456789, "note": "a\x01b", "empty": {}, "half": "\ud83d"}
    source = write_rows([awkward | {"question": "=1+1?", "answer": a} for a in ("=2", "-3 or so")])
    cli("score", "--detector", trained, "--input", source, "--output", f"out.{suffix}")
    cli("score", "--detector", trained, "--input", f"out.{suffix}", "--output", "again.jsonl")
    found = read_table(Path("again.jsonl")).columns
    assert found["answer"] == ["=2", "-3 or so"] and found["note"][0] == "a\x01b"
    assert str(found["id"][0]) == "1234567890123456789"
    assert found["score"] == pytest.approx(np.array(found["input_score"], float), abs=1e-9)


def test_an_input_that_is_shortened_meanwhile_is_no_success(cli, trained, monkeypatch):
    monkeypatch.setattr(Detector, "digest", lambda _: write_rows(ROWS[:3]))
    command = "score", "--detector", trained, "--input", write_rows(), "--output", "out.csv"
    assert "changed while" in cli(*command, status=2) and not Path("out.csv").exists()


def test_the_context_travels_as_in_training(cli, llama, monkeypatch):
    seen, encode = [], TextEncoder.encode

    def spy(self, rows):
        seen.extend(found := encode(self, rows))
        return found

    monkeypatch.setattr(TextEncoder, "encode", spy)
    source = tiny.ROOT / "tests/cases/context.csv"
    options = "--llm.name", llama, "--llm.dtype=float32", "--probe=last_layer", *FEW
    cli("--data.source", source, *options, "--output", "run")
    detector, row, trained_on = Detector.load("run"), tiny.read_csv(source)[0], seen[0]
    prompt, context = row["question"], row["context"]
    assert context in tiny.decode(trained_on.ids)

    states = tiny.plain_states(tiny.model(), trained_on.ids)[None, :, -1]
    expected = pytest.approx(detector.score_hidden(states)[0], abs=1e-5)
    assert detector.score(prompt, row["answer"], contexts=context)[0] == expected
    cli("score", "--detector", "run", "--input", source, "--output", "out.csv")
    assert float(tiny.read_csv("out.csv")[0]["score"]) == expected

    lead = trained_on.ids[: trained_on.start]
    written = tiny.greedy(tiny.model(), lead, 5)
    states = tiny.plain_states(tiny.model(), [*lead, *written])[None, :, -1]
    (answer,) = detector.generate(prompt, contexts=context, max_new_tokens=5)
    assert answer.text == tiny.decode(written)
    assert answer.score == pytest.approx(detector.score_hidden(states)[0], abs=1e-5)
    best = detector.best_of(prompt, 2, context=[context], max_new_tokens=5, temperature=0)
    assert best.text == answer.text
    for call in (detector.generate, detector.best_of, partial(detector.score, responses="Lima")):
        with pytest.raises(InputError, match="has no context"):
            call(prompt)


def test_spans_reach_the_table_and_the_page_as_text(cli):
    stored = tiny.ROOT / "tests" / "stored"
    folder, model = stored / "v2/detectors/layermix_spans", str(stored / "v1/model")
    row = {
        "prompt": "Who?",
        "context": "Eli lives in Lima.",
        "response": " Eli <i>lives</i> in Rome.",
    }
    command = "score", "--detector", folder, "--llm.name", model, "--input"
    for output in ("out.csv", "out.html"):
        cli(*command, write_rows([row, row | {"response": ""}]), "--output", output)
    expected = Detector.load(folder, llm=model).locate(**row)
    found, empty = (json.loads(one["spans"]) for one in tiny.read_csv("out.csv"))
    assert expected and found == [span._asdict() for span in expected] and empty == []
    page = Path("out.html").read_text()
    assert page.count("<article") == 2 and "Rome</mark>" in page and "<i>" not in page


def test_the_python_examples_of_the_first_release_run(trained, capsys):
    for run in ("mine", "own"):
        shutil.copytree(trained, f"runs/{run}/detector")
    exec((tiny.ROOT / "tests/stored/v1/examples.txt").read_text(), scope := {})
    assert scope["flagged"].shape == (2,) and isinstance(scope["safest"].text, str)
    assert str(scope["answer"].score) in capsys.readouterr().out
