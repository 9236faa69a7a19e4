"""Files that format version 1 wrote. They are never regenerated: every release must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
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
    checkpoint["layermix"]["format_version"] = 2
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(InputError, match=r"newer.ckpt has format version 2"):
        load_checkpoint("newer.ckpt")


def test_a_newer_cache_is_refused_by_name_and_left_alone(cli):
    (manifest,) = Path("cache").glob("*/layermix-cache.json")
    manifest.write_text(manifest.read_text().replace('version": 1', 'version": 2'))
    assert "format version 2" in cli("--config", "config.yaml", status=2)
    assert list(manifest.parent.glob("*.safetensors"))
