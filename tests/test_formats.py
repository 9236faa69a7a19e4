"""Files that format version 1 wrote. They are never regenerated: every release must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from layermix import Detector, InputError, ModelSettings
from layermix.probes import LayerMix, load_checkpoint
from tests import tiny

STORED = tiny.ROOT / "tests" / "stored" / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def test_the_config_repeats_its_run_from_the_cache_alone(cli, no_weights):
    no_weights()
    cli("--config", "config.yaml", "--output", "run")
    assert tiny.scores("run") == pytest.approx(EXPECTED["out_of_fold"], abs=1e-3)


@pytest.mark.parametrize("name", ["layermix", "layermix_plus", "mlp"])
def test_a_detector_gives_its_scores_and_threshold(name):
    detector = Detector.load(f"detectors/{name}", "cpu", ModelSettings("model"))
    scores, threshold = EXPECTED[name]
    assert detector.score("Who wrote Emma?", ["Jane Austen", "Rome"]) == pytest.approx(
        scores, abs=1e-4
    )
    assert detector.threshold == threshold


def test_checkpoints_give_their_scores():
    mix = LayerMix.from_checkpoints(sorted(Path("checkpoints").iterdir()))
    hidden = torch.from_numpy(np.sin(np.arange(2 * 2 * 8, dtype=np.float32)).reshape(2, 2, 8))
    assert mix(hidden).tolist() == pytest.approx(EXPECTED["checkpoints"], abs=1e-5)


def test_a_newer_checkpoint_is_refused_by_name():
    checkpoint = torch.load("checkpoints/layer_0.ckpt", weights_only=True)
    checkpoint["layermix"]["format_version"] = 3
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(InputError, match=r"newer.ckpt has format version 3"):
        load_checkpoint("newer.ckpt")


def test_a_newer_cache_is_refused_by_name_and_left_alone(cli):
    (manifest,) = Path("cache").glob("*/layermix-cache.json")
    manifest.write_text(manifest.read_text().replace('version": 1', 'version": 3'))
    assert "format version 3" in cli("--config", "config.yaml", status=2)
    assert list(manifest.parent.glob("*.safetensors"))


def test_a_detector_saved_again_is_of_format_2_and_scores_the_same():
    Detector.load("detectors/layermix_plus").save("again")
    assert json.loads(Path("again/detector.json").read_text())["format_version"] == 2
    again, (scores, threshold) = Detector.load("again"), EXPECTED["layermix_plus"]
    assert again.score("Who wrote Emma?", ["Jane Austen", "Rome"]) == pytest.approx(
        scores, abs=1e-4
    )
    assert again.threshold == threshold


def test_a_context_column_moves_no_score_unless_it_is_named(cli):
    answers = {"answer": ["Jane Austen", "Rome"]}
    frame = pandas.DataFrame({"question": "Who wrote Emma?", "context": "Austen did."} | answers)
    frame.to_csv("new.csv", index=False)
    command = "score", "--detector=detectors/layermix", "--input=new.csv", "--output=out.csv"
    before = pytest.approx(EXPECTED["layermix"][0], abs=1e-4)
    assert cli(*command).count("the context column is not read") == 1
    assert pandas.read_csv("out.csv")["score"].tolist() == before
    detector = Detector.load("detectors/layermix")
    assert detector.score(frame) == before

    assert "is not read" not in cli(*command, "--data.context_column=context")
    named = pandas.read_csv("out.csv")["score"].tolist()
    assert named != before
    assert named == pytest.approx(detector.score(frame, contexts=frame["context"]), abs=1e-6)


def test_evaluate_passes_over_a_context_column_as_score_does(cli):
    frame = pandas.read_json("rows.jsonl", lines=True)
    frame.assign(context=frame["prompt"] + " Nobody knows.").to_csv("new.csv", index=False)
    cli("evaluate", "--detector=detectors/layermix", "--data.source=new.csv", "--output=run")
    assert tiny.scores("run") == pytest.approx(
        Detector.load("detectors/layermix").score(frame), abs=1e-4
    )


def test_crlf_scores_as_it_did_in_a_file():
    """The first release cleaned line breaks in files and in training, and not in Python."""
    detector = Detector.load("detectors/layermix")
    found = detector.score("Who\r\nwrote Emma?", "Jane\r\nAusten")
    assert found == pytest.approx([0.775007], abs=1e-4)
