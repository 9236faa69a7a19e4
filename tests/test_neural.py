import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

import layermix
from layermix import Detector, InputError, LLMSettings
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule, batches
from layermix.datamodules.activations import Activations, Block
from layermix.numerics.scaler import Scaler
from layermix.probes import CLAP, L2LR, MLP, NODE, AttentionPooling, LayerMix
from layermix.probes.base import Member
from layermix.probes.clap import contrastive_loss
from layermix.probes.dropout import Dropout
from layermix.probes.seeds import seeded
from tests import tiny
from tests.test_probes import bundled, fit, fit_predict, held_out_auroc, predict


def placed(probe, layers=5, width=8):
    data = ActivationDataModule(np.zeros((2, layers, width), np.float32), [0, 1])
    probe.follow([Member(probe, data.activations.sites)], data)
    return probe.eval()


def xor(layers, rows=1200):
    """The label is the product of two signs, one in the first layer and one in the last."""
    random = np.random.default_rng(0)
    hidden, signs = random.normal(size=(rows, layers, 8)), random.choice([-1, 1], (2, rows, 1))
    hidden[:, 0, :4] += 3 * signs[0]
    hidden[:, -1, 4:] += 3 * signs[1]
    return hidden, (signs[0] == signs[1])[:, 0].astype(int)


@pytest.mark.parametrize("name", ["mlp", "saplma"])
def test_an_mlp_solves_an_xor_that_l2lr_cannot(name):
    assert held_out_auroc(bundled(name), *xor(layers=1)) > 0.97
    assert held_out_auroc(L2LR(), *xor(layers=1)) < 0.6


@pytest.mark.parametrize(
    "probe",
    [CLAP(epochs=20, batch_size=32), NODE(lr=5e-3, batch_size=32), LayerMix(MLP())],
    ids=["clap", "node", "layermix"],
)
def test_only_cross_layer_probes_find_a_signal_that_exists_only_across_layers(probe):
    area = held_out_auroc(probe, *xor(layers=2), train=600)
    assert area > 0.9 if probe.cross_layer else area < 0.6


def test_clap_has_the_published_size():
    assert sum(p.numel() for p in placed(CLAP(), width=50).parameters()) == 128 * 50 + 668_289


def test_claps_shortcut_equals_torchs_encoder():
    network, hidden = placed(CLAP()).network, torch.randn(3, 5, 8)
    tokens = (
        torch.cat([network.cls.expand(3, 1, -1), network.project(hidden)], 1) + network.sinusoids
    )
    for block in network.blocks:
        tokens = torch.nn.TransformerEncoderLayer.forward(block, tokens)
    assert torch.allclose(network.embed(hidden), F.normalize(tokens[:, 0]), atol=1e-5)


def test_only_the_contrastive_loss_trains_claps_encoder(monkeypatch):
    monkeypatch.setattr("layermix.probes.clap.contrastive_loss", lambda *_: 0)
    probe = placed(CLAP())
    probe.loss({"hidden": torch.randn(6, 5, 8), "labels": torch.arange(6) % 2}).backward()
    trained = {name for name, p in probe.network.named_parameters() if p.grad is not None}
    assert trained == {"classifier.weight", "classifier.bias"}


def test_the_contrastive_loss_has_its_closed_form():
    same = torch.ones(6, 4)
    expected = 0.1 / 0.07 * math.log(5)
    assert contrastive_loss(same, torch.arange(6) % 2, 0.1) == pytest.approx(expected)
    assert contrastive_loss(same, torch.arange(6) // 5, 0.1) == pytest.approx(expected * 5 / 6)
    assert contrastive_loss(same[:1], torch.ones(1), 0.1) == 0


@pytest.mark.parametrize("positions", [False, True])
def test_clap_knows_the_order_of_layers_only_by_positions(positions):
    probe, hidden = placed(CLAP(positions=positions)), torch.randn(4, 5, 8)
    assert torch.allclose(probe(hidden), probe(hidden.flip(1)), atol=1e-6) != positions


def test_nodes_integration_agrees_with_an_adaptive_solver():
    hidden = torch.randn(4, 5, 8, generator=torch.manual_seed(0))
    exact, rk4, euler = (placed(NODE(method=m))(hidden) for m in ("dopri5", "rk4", "euler"))
    assert (rk4 - exact).abs().max() < 2e-3 < (euler - exact).abs().max()


@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
def test_nodes_steps_equal_torchdiffeqs(method, monkeypatch):
    probe, hidden = placed(NODE(method=method)), torch.randn(4, 5, 8)
    ours = probe(hidden)
    monkeypatch.setattr("layermix.probes.node.TABLEAUS", {})
    assert torch.allclose(ours, probe(hidden), atol=1e-5)


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    dropout, ones, found = Dropout(0.1), torch.ones(301, 333), []
    for seed in (0, 0, 1):
        with seeded(torch.device("cpu"), seed):
            found.append(dropout(ones))
    assert (found[0] == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert found[0].mean() == pytest.approx(1, abs=0.005)
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])
    assert torch.equal(dropout.eval()(ones), ones)


def test_training_stops_when_validation_stalls_unless_told_not_to():
    data = ActivationDataModule(*tiny.planted(width=60, shift=1.0))
    stopped, whole = Watch(), Watch()
    fit(MLP(lr=0.01, epochs=15, layer=3, patience=2), data, callbacks=[stopped])
    fit(MLP(lr=0.01, epochs=15, layer=3, patience=None), data, callbacks=[whole])
    assert len(stopped.auroc) == np.argmax(stopped.auroc) + 3 < len(whole.auroc) == 15


class Watch(Callback):
    def __init__(self):
        self.auroc, self.trained, self.validated = [], [], []

    def on_train_batch_start(self, trainer, probe, batch, index):
        self.trained.append(batch)

    def on_validation_batch_start(self, trainer, probe, batch, index):
        self.validated.append(batch)

    def on_train_epoch_end(self, trainer, probe):
        self.auroc.append(float(trainer.callback_metrics["val_auroc"]))


def test_the_best_epoch_is_kept_and_only_training_rows_choose_it():
    data = ActivationDataModule(*tiny.planted(width=60, shift=1.0)).subset(np.arange(300))
    probe, watch = MLP(lr=0.01, epochs=15, layer=3), Watch()
    fit(probe, data, callbacks=[watch])
    trained, validated = (
        {int(row) for batch in part for row in batch["rows"]}
        for part in (watch.trained, watch.validated)
    )
    assert trained | validated == set(range(300)) and not trained & validated
    rows = np.array(sorted(validated))
    kept = roc_auc_score(data.labels[rows], predict(probe, data.subset([], rows)))
    assert kept == pytest.approx(max(watch.auroc)) and kept > watch.auroc[-1] + 0.005


def test_validation_auroc_survives_huge_logits():
    class Confident(MLP):
        def forward(self, hidden):
            return 100 + hidden.sum(dim=(1, 2)) + 0 * super().forward(hidden)

    watch = Watch()
    fit(
        Confident(epochs=1, layer=3),
        ActivationDataModule(*tiny.planted(shift=12)),
        callbacks=[watch],
    )
    assert watch.auroc == [1.0]


def test_a_batch_carries_its_rows_columns():
    hidden, labels = tiny.planted()
    extras = {"entropy": [str(row / 2) for row in range(400)], "domain": ["a", "b"] * 200}
    watch = Watch()
    fit(
        MLP(epochs=1, layer=2),
        ActivationDataModule(hidden, labels, np.arange(400) // 4, extras),
        callbacks=[watch],
    )
    for batch in watch.trained:
        rows = batch["rows"].numpy()
        expected = {"hidden": hidden[rows, 2:3], "labels": labels[rows], "groups": rows // 4}
        for name, column in (expected | {"entropy": rows / 2, "domain": rows % 2}).items():
            assert np.array_equal(batch[name], column)


def test_clap_draws_the_classes_equally():
    watch = Watch()
    fit(
        CLAP(epochs=2),
        ActivationDataModule(tiny.planted()[0], np.arange(400) < 40),
        callbacks=[watch],
    )
    assert torch.cat([batch["labels"] for batch in watch.trained]).float().mean() == pytest.approx(
        0.5, abs=0.07
    )


def test_streaming_trains_the_same_probe_as_a_resident_copy(monkeypatch):
    data = ActivationDataModule(*tiny.planted())
    resident = fit_predict(MLP(epochs=2), data)
    monkeypatch.setattr(batches, "HOST_BYTES", 0)
    assert np.array_equal(fit_predict(MLP(epochs=2), data), resident)


def test_streamed_statistics_match_scikit_learn():
    hidden = tiny.planted(layers=4)[0]
    hidden[..., 0], hidden[..., 1] = 0.1, hidden[..., 1] + 1e5
    scaler = Scaler(4, 12)
    scaler.fit(torch.from_numpy(hidden).split(37))
    expected = StandardScaler().fit(hidden.reshape(400, -1).astype(np.float64))
    assert scaler.mean.flatten().numpy() == pytest.approx(expected.mean_, rel=1e-6, abs=1e-6)
    assert scaler.scale.flatten().numpy() == pytest.approx(expected.scale_, rel=1e-5)


@pytest.mark.parametrize("name", ["l2lr", "mlp", "clap", "node"])
def test_mixed_precision_finds_a_shift_beside_a_huge_channel(name):
    hidden, labels = tiny.planted(rows=400, layers=2, signal=(0, 1), shift=4)
    hidden += 1e4
    options = {"precision": "bf16-mixed", "max_epochs": 4}
    assert held_out_auroc(bundled(name), hidden, labels, train=200, **options) > 0.85


def one_telling_token(rows=600):
    """Responses of 5 to 29 tokens. One token of each stands out, and only it shows the label."""
    random, labels = np.random.default_rng(0), np.arange(rows) % 2
    counts = random.integers(5, 30, rows)
    offsets = np.cumsum([0, *counts])
    tokens = random.normal(size=(offsets[-1], 8)).astype(np.float32)
    telling = offsets[:-1] + random.integers(counts)
    tokens[telling, 0], tokens[telling, 1] = 6, 2 * labels - 1
    sites = [Site(0, "tokens")]
    places = np.stack([0 * counts, offsets[:-1], counts], axis=1)
    held = Activations([Block(sites, torch.from_numpy(tokens)[None])], places, sites)
    units = SimpleNamespace(
        batch=lambda own: {"owners": torch.tensor(np.repeat(np.arange(len(own)), counts[own]))}
    )
    reader = SimpleNamespace(depth=1, units=units, read=lambda _: held)
    means = np.add.reduceat(tokens, offsets[:-1]) / counts[:, None]
    return ActivationDataModule(means[:, None], labels, reader=reader).subset(np.arange(400))


def test_attention_pooling_finds_the_one_token_that_the_mean_drowns():
    data = one_telling_token()
    pooled, mean = (fit_predict(probe, data) for probe in (AttentionPooling(lr=0.05), L2LR()))
    assert roc_auc_score(data.labels[400:], pooled) > 0.97
    assert roc_auc_score(data.labels[400:], mean) < 0.75
    with pytest.raises(InputError, match="sites of its own"):
        fit(LayerMix(AttentionPooling()), data)


def test_attention_pooling_keeps_rows_apart_and_takes_a_long_rows_best_window():
    probe, (a, b, *windows) = placed(AttentionPooling(), layers=1), torch.randn(4, 3, 1, 8)
    torch.nn.init.normal_(probe.network.weight)
    batch = {"hidden": torch.cat([a[:2], b]), "owners": torch.tensor([0, 0, 1, 1, 1])}
    assert torch.allclose(probe.judge(batch)[0], torch.cat([probe(a[:2]), probe(b)]), atol=1e-5)
    found = probe.judge(batch | {"windows": {1: torch.cat(windows)}})[0][1]
    assert torch.allclose(found, min(map(probe, [b, *windows])), atol=1e-5)


def test_a_saved_attention_pooling_detector_scores_text_as_training_did(llama):
    source, llm = tiny.save_grounded(), LLMSettings(llama, dtype="float32")
    probe, cv = AttentionPooling(epochs=2), {"folds": 2, "inner_folds": 2}
    run = layermix.train(source, probe=probe, llm=llm, cv=cv)
    data, detector = layermix.load_data(source, llm), Detector.load(run.folder, "cpu")
    rows = data.reader.rows
    found = detector.score(*zip(*((r.prompt, r.response, r.context) for r in rows), strict=True))
    assert detector.sites == [Site(1, "tokens")] and found.std() > 0
    assert found == pytest.approx(detector.calibration(predict(detector.probe, data)), abs=1e-4)
