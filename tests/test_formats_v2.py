"""Files that format version 2 wrote, for version 1's model. Every later release must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix import Detector
from layermix.probes import LayerMix
from tests import tiny

STORED = tiny.ROOT / "tests" / "stored"
EXPECTED = json.loads((STORED / "v2" / "expected.json").read_text())
ASKED = EXPECTED["asked"]


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(STORED / "v2", ".", dirs_exist_ok=True)
    shutil.copytree(STORED / "v1" / "model", "model")


def test_the_config_repeats_its_run_from_the_cache_alone(cli, no_weights):
    no_weights()
    cli("--config", "config.yaml", "--output", "run")
    assert tiny.scores("run") == pytest.approx(EXPECTED["out_of_fold"], abs=1e-4)


@pytest.mark.parametrize("name", ["layermix", "layermix_plus", "mlp", "layermix_spans"])
def test_a_detector_gives_its_scores_and_threshold(name):
    detector, (scores, threshold) = Detector.load(f"detectors/{name}", "cpu"), EXPECTED[name]
    assert detector.score(**ASKED) == pytest.approx(scores, abs=1e-5)
    assert detector.threshold == threshold
    assert sorted(detector.origin.fields) == ["context", "prompt"]
    assert detector.results["rows"] == 24 and len(detector.fingerprints) == 12


def test_a_span_detector_gives_its_spans():
    detector = Detector.load("detectors/layermix_spans", "cpu")
    for response, spans in zip(ASKED["responses"], EXPECTED["spans"], strict=True):
        found = detector.locate(ASKED["prompts"], response, ASKED["contexts"])
        assert found == [(*span[:3], pytest.approx(span[3], abs=1e-4)) for span in spans]


def test_checkpoints_give_their_scores():
    mix = LayerMix.from_checkpoints(sorted(Path("checkpoints").iterdir()))
    hidden = torch.from_numpy(np.sin(np.arange(2 * 2 * 8, dtype=np.float32)).reshape(2, 2, 8))
    assert mix(hidden).tolist() == pytest.approx(EXPECTED["checkpoints"], abs=1e-5)
