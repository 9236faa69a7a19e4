"""Each study on planted data whose answer is known."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score

import layermix
from layermix import DataSettings, LLMSettings, load_data
from layermix.core.rows import Row
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.llm.model import LanguageModel
from layermix.llm.steering import steered_log_probabilities
from layermix.probes import MLP
from layermix.sources.examples import Examples
from layermix.sources.labelled import load_examples
from layermix.studies import STUDIES, Lab, StudySettings
from layermix.studies.transfer import procrustes
from tests import tiny
from tests.test_dashboard import OfflineRun
from tests.test_neural import xor
from tests.test_solver import correlated, reference

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)


def study(name, hidden, labels, groups=None, examples=None, others=(), **settings):
    data = ActivationDataModule(hidden, labels, groups, others=others)
    return STUDIES[name](Lab.of(data, StudySettings(**settings), examples))


def areas(frame, by):
    return frame.set_index(by)["auroc"]


def test_geometry_of_a_pure_shift():
    found = study("geometry", *tiny.planted(rows=1500, shift=2))
    auroc, summary = areas(found["geometry"], "probe"), found["geometry_summary"].iloc[0]
    assert auroc[:"Mean shift only"].tolist() == pytest.approx([norm.cdf(2 / 2**0.5)] * 5, abs=0.02)
    assert auroc["Mean shift removed, L2-LR":].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    assert summary.cohens_d == pytest.approx(2, abs=0.15)
    assert summary.variance_share == pytest.approx(2 / 13, abs=0.02)
    assert found["geometry_normality"]["p_value"].min() > 0.01
    points = found["geometry_projection"]
    assert roc_auc_score(points["class"] == "hallucinated", points["mean_shift"]) > 0.9
    assert "oracle layer (3)" in found.headline and "by construction" in found.headline


def test_a_loud_channel_drowns_the_mean_shift_of_unscaled_states_only():
    hidden, labels = tiny.planted(rows=1500, shift=2)
    hidden[..., -1] = 1e3 * np.random.default_rng(1).normal(size=(1500, 1))
    auroc = areas(study("geometry", hidden, labels)["geometry"], "probe")
    assert auroc["Mean shift only"] > 0.85 and auroc["Mean shift only, unscaled states"] < 0.6


def test_geometry_finds_a_fisher_gap_and_what_only_an_mlp_sees():
    hidden, labels = tiny.planted(rows=1500, layers=1, signal=())
    hidden[..., :8] += 4 * np.random.default_rng(1).normal(size=(1500, 1, 1))
    hidden[..., :2] += 2.5 * labels[:, None, None]
    hidden[labels == 1, :, 9:] *= 4
    found = study("geometry", hidden, labels)
    assert areas(found["geometry"], "probe")["Mean shift removed, MLP"] > 0.85
    assert found["geometry_summary"].iloc[0].gap_closed_by_shrinkage > 0.9


def test_layers_finds_a_band_and_that_its_members_add_up():
    found = study("layers", *tiny.planted(rows=800, layers=12, signal=(1, 2, 3), shift=1))
    rules, counts = found["layer_rules"].set_index("rule"), areas(found["layer_counts"], "k")
    assert set(areas(found["layers"], "layer").nlargest(3).index) == {1, 2, 3}
    assert (counts[1], counts[3]) == pytest.approx(norm.cdf(np.sqrt([1 / 2, 3 / 2])), abs=0.04)
    last = rules.loc["Last layer"]
    assert 0 < last.p_bonferroni == pytest.approx(8 * last.p_value, abs=0) and last.p_value < 1e-3


def test_regularization_is_scikit_learns_sweep():
    x, labels = correlated(300, 30)
    lab = Lab.of(ActivationDataModule(x[:, None], labels))
    found = areas(STUDIES["regularization"](lab)["regularization"], "C")
    folds = PredefinedSplit(lab.evaluation.outer.folds)
    for C in (1e-5, 1e-3, 1.0):
        expected = cross_val_score(reference(C), x, labels, cv=folds, scoring="roc_auc").mean()
        assert found[C] == pytest.approx(expected, abs=2e-3)


def test_sparsity_finds_the_twenty_neurons_that_carry_the_signal():
    hidden, labels = tiny.planted(rows=1000, layers=1, width=300, signal=())
    hidden[..., 100:120] += 0.6 * labels[:, None, None]
    found = study("sparsity", hidden, labels)
    auroc = areas(found["sparsity"], ["choice", "neurons"])
    assert auroc["Top by L1 weight", 20] > 0.95 and auroc["Random", 20] < 0.75
    assert found["sparsity_overlap"].iloc[0].in_every_fold >= 19


@pytest.mark.parametrize(
    ("data", "gain"), [(xor(1), 0.5), (tiny.planted(rows=1200, layers=1, signal=(0,)), 0)]
)
def test_linearity_tells_an_xor_from_a_shift(data, gain):
    auroc = areas(study("linearity", *data)["linearity"], "probe")
    assert auroc["MLP"] - auroc["L2-LR"] == pytest.approx(gain, abs=0.06)


def test_label_efficiency_follows_the_error_of_an_estimated_mean():
    found = study(
        "label_efficiency", *tiny.planted(rows=1400, layers=1, width=100, signal=(0,), shift=2)
    )
    for count, auroc in areas(found["label_efficiency"], ["probe", "labels"])["L2-LR"].items():
        assert auroc == pytest.approx(norm.cdf(4 / np.sqrt(2 * (4 + 400 / count))), abs=0.04)


def test_controls_expose_a_probe_that_reads_length():
    hidden, labels = tiny.planted(rows=600, layers=2, signal=())
    words = np.random.default_rng(1).integers(1, 9, 600) + 5 * labels
    hidden[:, 1] += words[:, None]
    examples = Examples(labels, [], rows=[Row(response="word " * count) for count in words])
    found = study("controls", hidden, labels, examples=examples)
    auroc = areas(found["controls"], "check")
    assert min(auroc["L2-LR"], auroc["Length alone"]) > 0.88 and "does not beat" in found.headline
    assert auroc[["L2-LR, length regressed out", "Random labels"]].tolist() == pytest.approx(
        [0.5, 0.5], abs=0.07
    )


def test_controls_expose_a_leak_through_groups_and_through_layer_choice():
    hidden, labels = tiny.planted(rows=100, layers=30, width=60, signal=())
    found = study("controls", hidden.repeat(4, axis=0), labels.repeat(4), np.arange(400) // 4)
    grouped, stratified = found["controls_protocol"].itertuples()
    assert grouped.nested < 0.62 < grouped.plain and stratified.nested > 0.9


def shifted(channels, seed):
    hidden, labels = tiny.planted(rows=700, layers=1, signal=(), seed=seed)
    hidden[..., channels] += 1.5 * labels[:, None, None]
    return hidden, labels


def test_transfer_follows_the_angle_between_shifts():
    hidden, labels = shifted([0, 1], 0)
    examples = Examples(labels, [], extras={"Category": list(np.arange(700) % 6)})
    others = [ActivationDataModule(*shifted(*args)) for args in [([0, 1], 1), ([2, 3], 2)]]
    found = study("transfer", hidden, labels, examples=examples, others=others)
    alike, unlike = found["transfer"].iloc[0], found["transfer"].iloc[1]
    assert (alike.cosine, unlike.cosine) == pytest.approx((1, 0), abs=0.15)
    assert (alike.l2lr, unlike.l2lr) == pytest.approx((alike.in_domain, 0.5), abs=0.08)
    assert found["transfer_cosines"].iloc[-1].cosine > 0.9
    adapted = found["transfer_adaptation"].query("pair == 'dataset 0 → dataset 2'")
    assert (
        adapted.with_the_source.is_monotonic_increasing and adapted.target_rows_alone.min() > 0.85
    )
    pooled = found["transfer_pooled"].set_index("target")
    assert pooled.loc["dataset 0"].min() > 0.75 and pooled.loc["dataset 2"].max() < 0.62


@pytest.mark.parametrize("name", ["geometry", "sparsity", "transfer"])
def test_one_wild_row_moves_no_figure_of_a_study(name):
    def figures(factor):
        datasets = [shifted([0, 1], seed) for seed in range(3)]
        for hidden, _ in datasets:
            hidden[5] *= factor
        examples = Examples(datasets[0][1], [], extras={"Category": list(np.arange(700) % 6)})
        others = [ActivationDataModule(*own) for own in datasets[1:]]
        found = study(name, *datasets[0], examples=examples, others=others)
        left_out = ["p_value", "gap_closed_by_shrinkage"]  # ratios, which any one row moves
        return [
            table.frame.select_dtypes(float).drop(columns=left_out, errors="ignore").to_numpy()
            for table in found.tables
            if table.shown
        ]

    for usual, wild in zip(figures(1), figures(1e4), strict=True):
        assert wild == pytest.approx(usual, abs=0.06, nan_ok=True)


def test_procrustes_undoes_a_tilt_of_the_principal_plane():
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    latent = random.normal(size=(2, 600, 2)) + np.outer(2 * labels, [1, 0])
    axes = np.sign(random.normal(size=(2, 400)))
    tilted = axes * np.where(np.arange(400) < 120, -1, 1)
    source, target = (
        torch.tensor(z @ a + random.normal(size=(600, 400))).float()
        for z, a in zip(latent, (axes, tilted), strict=True)
    )
    found = procrustes(source, torch.tensor(labels), target, k=2)
    assert roc_auc_score(labels, found) == pytest.approx(
        roc_auc_score(labels, latent[1, :, 0]), abs=0.02
    )


@torch.no_grad()
def hooked(network, row, layer, edit):
    def add(block, inputs, output):
        (output if isinstance(output, torch.Tensor) else output[0])[:, row.start - 1 :] += edit

    decoder, ids = network.get_decoder(), torch.tensor(row.ids[None]).long()
    with (decoder.layers if hasattr(decoder, "layers") else decoder.h)[layer].register_forward_hook(
        add
    ):
        log_q = network(ids).logits[0, row.start - 1 : -1].log_softmax(-1)
    return float(log_q.gather(1, ids[0, row.start :, None]).sum())


@pytest.mark.parametrize(
    ("kind", "layer"), [("llama", 1), ("llama", 2), ("gpt2", 0), ("gemma2", 1), ("bloom", 1)]
)
def test_steering_equals_a_plain_hooked_pass(kind, layer, tmp_path):
    network = tiny.model(kind)
    model = LanguageModel(
        LLMSettings(tiny.save(tmp_path / "m", network), dtype="float32"), torch.device("cpu")
    )
    # The last prompt is the first row's whole text, so the same tokens are edited in one row only.
    rows = model.encoder.encode(
        [Row("Who is it", "in Rome"), Row("Who is it", "in Paris"), Row("Who is it in Rome", "now")]
    )
    edits = torch.tensor([[0.0], [1], [-2]]) * torch.randn(tiny.WIDTH)
    found = steered_log_probabilities(model, rows, layer, edits)
    expected = [[hooked(network, row, layer, edit) for edit in edits] for row in rows]
    assert found == pytest.approx(np.array(expected), rel=1e-4)
    assert np.abs(found[:, 1] - found[:, 0]).min() > 1e-2


def test_steering_away_from_hallucination_favours_the_factual_answer(tmp_path):
    """Blocks that add nothing and a tied head: the shift is `b` minus `a`, and so is its effect."""
    network = tiny.model(tie_word_embeddings=True)
    for block in network.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
        block.mlp.down_proj.weight.data.zero_()
    rows = [
        {"prompt": f"Question {i // 2}", "response": "!?"[i % 2], "hallucinated": i % 2}
        for i in range(40)
    ]
    Path("rows.json").write_text(json.dumps(rows))
    source, llm = DataSettings(source="rows.json"), LLMSettings(tiny.save(tmp_path / "m", network))
    lab = Lab.of(
        load_data(source, llm),
        StudySettings(layer=1, random_directions=2),
        load_examples(source),
        llm,
    )
    mc1 = STUDIES["steering"](lab)["steering"].set_index(["direction", "alpha"])["mc1"]
    assert (mc1["Mean shift", -2], mc1["Mean shift", 2]) == (0, 1)
    assert mc1[:, 0].nunique() == 1


def test_scaling_equals_a_run_of_each_cell_and_resumes(cli, tmp_path, monkeypatch):
    networks = {
        "big": tiny.model(hidden_size=64),
        "small": tiny.model(),
        "small-Instruct": tiny.model(seed=1),
    }
    models = [tiny.save(tmp_path / name, network) for name, network in networks.items()]
    command = (
        "study",
        "scaling",
        "--study.models",
        json.dumps(models),
        "--data.limit",
        20,
        *FEW,
        "--output",
        "run",
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            "layermix.commands.folder.write_report", lambda *args: Path("nowhere/x").touch()
        )
        cli(*command, status=1)
    cli("cache", "remove", "--all")
    assert "Extracting" not in cli(*command)
    grid = tiny.read_csv("run/tables/scaling_grid.csv")
    assert [int(row["parameters"]) for row in grid] == [
        n.num_parameters() for n in networks.values()
    ]
    cli("--llm.name", models[0], "--data.limit", 20, *FEW, "--output", "alone")
    alone = tiny.results("alone")
    assert float(grid[0]["layermix"]) == pytest.approx(alone["auroc"], abs=2e-3)
    assert float(grid[0]["oracle"]) == pytest.approx(alone["baselines"]["oracle_layer"])
    (pair,) = tiny.read_csv("run/tables/scaling_instruct.csv")
    assert (pair["base"], pair["instruct"]) == (grid[1]["layermix"], grid[2]["layermix"])


def test_all_writes_one_page_that_stands_alone_and_keeps_text_as_text(cli, llama, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    hostile = "=1+1 <script>alert(1)</script> {{ 7 * 7 }}"
    rows = [
        {"prompt": f"Q{i // 2}", "response": f"{hostile} {i}", "hallucinated": i % 2}
        for i in range(48)
    ]
    Path("<b>$x^$.json").write_text(json.dumps(rows))
    options = (
        "--data.source",
        "<b>$x^$.json",
        "--others+",
        '{"source": "facts", "limit": 12}',
        "--llm.name",
        llama,
    )
    cli("study", "all", *options, *FEW, "--study.random_directions", 1, "--output", "run")
    results, page = tiny.results("run"), Path("run/report.html").read_text()
    assert (
        set(results["studies"]) == set(STUDIES) - {"scaling"}
        and "scaling" in results["not_applicable"]
    )
    assert (
        "<script" not in page
        and "<b>" not in page
        and "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
    )
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page)
    )
    assert "layermix study --config run/config.yaml" in page
    assert tiny.read_csv("run/tables/worst_errors.csv")[0]["response"].startswith("'=1+1")
    figures, logged = sorted(Path("run/figures").glob("*.png")), OfflineRun("run")
    assert page.count("<img") == len(figures) == 11
    for figure in figures:
        assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert logged.logged[f"figures/{figure.stem}.filenames"]
    assert not logged.holds("alert(1)")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a study"),
        (["geometri"], "geometry"),
        (["transfer"], "--others"),
        (["steering", "--llm.signal", "heads"], "a block's output"),
        (["layers", "--study.layer", 0, "--llm.layers", "[1,2]"], "1 to 2"),
        (["layers", "--study.layer", 9], "0 to 2"),
    ],
)
def test_a_mistake_is_reported_first(cli, llama, no_weights, args, message):
    no_weights()
    assert message in cli("study", *args, "--llm.name", llama, status=2)


def test_the_documented_python_example_runs(llama, monkeypatch, capsys):
    monkeypatch.setattr("layermix.load_data", partial(load_data, llm=LLMSettings(llama)))
    exec(tiny.documented("docs/studies.md", "Lab.of"), {})
    assert "Oracle layer" in capsys.readouterr().out


def test_a_users_probe_joins_transfer_and_label_efficiency():
    """An MLP solves an XOR, so its figures cannot be those of a linear probe."""
    hidden, labels = xor(1, rows=700)
    other = ActivationDataModule(hidden[400:], labels[400:])
    data = ActivationDataModule(
        hidden[:400], labels[:400], cv=CrossValidation(folds=2), others=[other]
    )
    lab = Lab.of(data, probe=MLP(lr=0.02, epochs=4, batch_size=32))
    found = STUDIES["transfer"](lab)
    assert found["transfer"]["your_probe"].min() > 0.95 and found["transfer"]["l2lr"].max() < 0.6
    (plot,) = (table.plot for table in found.tables if table.name == "transfer_adaptation")
    assert (plot.y, plot.beside.y) == ("target_rows_alone", "with_the_source")
    curve = areas(STUDIES["label_efficiency"](lab)["label_efficiency"], ["probe", "labels"])
    assert curve["Your MLP", 200] > 0.95 and curve["L2-LR", 200] < 0.6


def test_the_head_map_is_each_heads_own_regression(llama):
    llm = LLMSettings(llama, dtype="float32", signal="heads")
    run = layermix.study(["layers"], {"source": "facts", "limit": 40}, llm=llm)
    found, data = (
        areas(run["heads"], ["layer", "head"]),
        load_data({"source": "facts", "limit": 40}, llm),
    )
    assert len(found) == tiny.LAYERS * 4 and (run.folder / "figures/heads.png").exists()
    folds = PredefinedSplit(Lab.of(data).evaluation.outer.folds)
    for layer, head in [(0, 3), (2, 1)]:
        x = data.to_numpy()[:, layer, 8 * head : 8 * head + 8]
        expected = cross_val_score(reference(1e-3), x, data.labels, cv=folds, scoring="roc_auc")
        assert found[layer, head] == pytest.approx(expected.mean(), abs=5e-3)


@pytest.mark.parametrize("unit", ["response", "sentence"])
def test_the_studies_carry_a_context_and_controls_shows_the_probe_without_it(llama, unit):
    source = {"source": tiny.save_grounded(), "unit": unit}
    options = {"llm": LLMSettings(llama, dtype="float32"), "cv": {"folds": 2, "inner_folds": 2}}
    settings = {"layer": 2, "random_directions": 0, "questions": 2}
    run = layermix.study(["all"], source, probe="mean_shift", study=settings, **options)
    assert set(run.results["not_applicable"]) - {"transfer", "scaling"} == (
        {"steering"} if unit == "sentence" else set()
    )
    rows = [json.loads(line) for line in Path(source["source"]).read_text().splitlines()]
    Path("blind.json").write_text(json.dumps([row | {"context": ""} for row in rows]))
    blind = layermix.study(
        ["controls"], source | {"source": "blind.json"}, study=settings, **options
    )
    checks, alone = areas(run["controls"], "check"), areas(blind["controls"], "check")
    assert checks["L2-LR without the context"] == pytest.approx(alone["L2-LR"], abs=5e-3)
    assert abs(checks["L2-LR"] - alone["L2-LR"]) > 5e-3
    assert {"Your MeanShift without the context", "Word overlap with the context"} < set(
        checks.index
    )
