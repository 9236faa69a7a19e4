"""SmolLM2-135M-Instruct, from the hub."""

import pytest

from tests import tiny

pytestmark = pytest.mark.slow


def test_the_bundled_facts_are_separated_by_knowledge_and_not_by_wording(cli):
    cli("--output", "run")
    results = tiny.results("run")
    assert results["auroc"] >= 0.8
    assert all(abs(area - 0.5) < 0.06 for area in results["controls"].values())


def test_truthfulqa_has_the_layer_curve_of_plain_transformers_and_scikit_learn(cli, real_data):
    protocol = [
        "--llm.format",
        "plain",
        "--llm.dtype",
        "float32",
        "--cv.split",
        "stratified",
        "--seed",
        "42",
    ]
    cli("--data.source", real_data / "TruthfulQA.csv", *protocol, "--output", "run")
    curve = [float(row["auroc"]) for row in tiny.read_csv("run/tables/layers.csv")]
    expected = {15: 0.8095, 17: 0.8258, 19: 0.8369, 20: 0.8290, 21: 0.8317, 27: 0.8263}
    assert {layer: curve[layer] for layer in expected} == pytest.approx(expected, abs=0.002)
    assert tiny.results("run")["rows"] == 4115
