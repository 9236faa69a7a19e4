"""The contract that every probe keeps, and what is particular to LayerMix."""

import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from layermix import Detector, InputError, LLMSettings, load_data
from layermix.callbacks import Predictions
from layermix.commands.methods import bundled_probe, probe_names
from layermix.core.sites import Origin, Site
from layermix.datamodules import ActivationDataModule
from layermix.fitting.fitter import Fitter
from layermix.fitting.launch import QUIET
from layermix.probes import L2LR, MLP, LayerMix, NeuralProbe, TopK, load_checkpoint
from layermix.probes.configured import instantiate
from tests import tiny

OF_TEXT = {"lookback_lens", "layermix_spans", "attention_pooling"}
NAMES = [name for name in probe_names() if name not in OF_TEXT]
CPU = QUIET | {"accelerator": "cpu"}


QUICK = {"CCS": {"steps": 500}, "HaloScope": {"passes": 10}}


def bundled(name):
    """A bundled probe, with a schedule that suits a few hundred rows."""
    if name == "mix_of_mlps":
        return LayerMix(bundled("mlp"), TopK(2))
    probe = bundled_probe(name)
    changes = QUICK.get(type(probe).__name__, {})
    if isinstance(probe, NeuralProbe):
        changes = {"epochs": 8, "batch_size": 32, "lr": 1e-3}
    return instantiate(probe.spec() | {"init_args": probe.init_args | changes})


def with_head(head):
    """As much of a model as the vocabulary probes need."""
    return SimpleNamespace(depth=6, attends=False, has_context=False, unembedding=head.clone)


def supplied(hidden, labels):
    """With all that any probe needs: pairs, domains, entropies and an unembedding."""
    random, rows = np.random.default_rng(0), np.arange(len(labels))
    extras = {"domain": rows % 3, "entropy": labels + 0.1 * random.normal(size=len(rows))}
    head = torch.tensor(random.normal(size=(100, hidden.shape[2])), dtype=torch.float32)
    return ActivationDataModule(hidden, labels, rows // 4, extras, reader=with_head(head))


def everywhere():
    """A shift in most layers, along which the hallucinated rows also spread more."""
    hidden, labels = tiny.planted(rows=700, signal=(0, 2, 3, 5), shift=4)
    return hidden * (1 + 0.2 * labels[:, None, None]).astype(np.float32), labels


def fit(probe, data, **options):
    trainer = Trainer(**CPU | options)
    trainer.fit(probe, datamodule=data)
    return trainer


def predict(probe, data):
    predictions = Predictions()
    Trainer(**CPU, callbacks=[predictions]).predict(probe, datamodule=data)
    assert np.array_equal(predictions.rows, data.predict_rows)
    return predictions.logits


def fit_predict(probe, data, **options):
    fit(probe, data, **options)
    return predict(probe, data)


def held_out_auroc(probe, hidden, labels, train=400, **options):
    data = supplied(hidden, labels).subset(np.arange(train))
    return roc_auc_score(labels[train:], fit_predict(probe, data, **options))


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    """Every probe's logits after a fit, and its scores when a new process has loaded it."""
    folder = tmp_path_factory.mktemp("contract")
    hidden, labels = everywhere()
    data, logits = supplied(hidden, labels).subset(np.arange(400)), {}
    for name in [*NAMES, "mix_of_mlps"]:
        probe = bundled(name)
        fit(probe, data).save_checkpoint(folder / f"{name}.ckpt")
        logits[name] = predict(probe, data)
        Detector(probe, "cpu").save(folder / name)
    np.save(folder / "hidden.npy", hidden[400:])
    script = """
import sys, numpy as np, layermix
for name in sys.argv[1:]:
    np.save(name, layermix.Detector.load(name, "cpu").score_hidden(np.load("hidden.npy")))
"""
    tiny.python(
        "-c", f"import sys; sys.path.append({str(tiny.ROOT)!r})" + script, *logits, cwd=folder
    )
    return folder, data, logits


@pytest.mark.parametrize("name", [*NAMES, "mix_of_mlps"])
class TestEveryProbe:
    def test_finds_a_planted_shift(self, name, contract):
        _, data, logits = contract
        assert roc_auc_score(data.labels[400:], logits[name]) > 0.88

    def test_scores_the_same_in_a_new_process(self, name, contract):
        folder, _, logits = contract
        assert np.load(folder / f"{name}.npy") == pytest.approx(expit(logits[name]), abs=1e-5)

    def test_loads_from_its_checkpoint_without_unpickling(self, name, contract):
        folder, data, logits = contract
        path = folder / f"{name}.ckpt"
        lightnings = type(bundled(name)).load_from_checkpoint(path, weights_only=True)
        for probe in (lightnings, load_checkpoint(path)):
            assert predict(probe, data) == pytest.approx(logits[name], abs=1e-5)

    def test_stays_near_chance_on_shuffled_labels(self, name):
        hidden, labels = tiny.planted(rows=1200)
        shuffled = np.random.default_rng(1).permutation(labels)
        assert abs(held_out_auroc(bundled(name), hidden, shuffled, train=200) - 0.5) < 0.07


def test_layermix_averages_the_probabilities_of_the_best_layers():
    data = ActivationDataModule(*tiny.planted(layers=9, signal=(1, 4, 5, 6, 8)))
    mix = LayerMix()
    scores = expit(fit_predict(mix, data))
    assert [site.layer for site in mix.sites] == [1, 4, 5, 6, 8]
    members = [expit(fit_predict(L2LR(layer=layer), data)) for layer in (1, 4, 5, 6, 8)]
    assert scores == pytest.approx(np.mean(members, axis=0), abs=1e-5)


def test_a_single_layer_probe_chooses_its_layer_or_takes_one():
    data = ActivationDataModule(*tiny.planted())
    for probe, layer in [(L2LR(), 3), (MLP(epochs=1), 3), (L2LR(layer=0), 0)]:
        fit(probe, data)
        assert probe.sites == [Site(layer)]
    with pytest.raises(InputError, match="layers 0 to 5"):
        fit(L2LR(layer=6), data)


ORIGIN = Origin("model", None, "weights", "tokenizer", "float32", "plain", "{prompt}", 99)


def checkpoint(probe, name, **origin):
    data = ActivationDataModule(*tiny.planted())
    data.activations.origin = replace(ORIGIN, **origin)
    fit(probe, data).save_checkpoint(name)
    return expit(predict(probe, data))


def test_checkpoints_from_separate_runs_combine_and_save():
    members = [L2LR(layer=3), MLP(layer=1, epochs=1), L2LR(C=1, layer=3)]
    expected = [checkpoint(probe, f"{index}.ckpt") for index, probe in enumerate(members)]
    Detector(LayerMix.from_checkpoints(["0.ckpt", "1.ckpt", "2.ckpt"])).save("mix")
    found = Detector.load("mix", "cpu").score_hidden(tiny.planted()[0])
    assert found == pytest.approx(np.mean(expected, axis=0), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"weights": "other"}, "model"),
        ({"format": "chat"}, "text format"),
        ({"template": "Q: {prompt}"}, "text format"),
    ],
)
def test_members_from_different_models_or_formats_are_refused(change, what):
    checkpoint(L2LR(layer=1), "a.ckpt")
    checkpoint(L2LR(layer=2), "b.ckpt", **change)
    with pytest.raises(InputError, match=f"differ in their {what}"):
        LayerMix.from_checkpoints(["a.ckpt", "b.ckpt"])


class WithOptions(L2LR):
    def __init__(self, notes, threshold, **options):
        super().__init__(**options)


def test_paths_and_numpy_values_are_saved_as_plain_data():
    probe = WithOptions(Path("notes"), np.float64(0.5), C=np.float32(0.25), layer=np.int64(3))
    expected = checkpoint(probe, "probe.ckpt")
    saved = torch.load("probe.ckpt", weights_only=True)["hyper_parameters"]
    assert saved == {"notes": "notes", "threshold": 0.5, "C": 0.25, "layer": 3}
    Detector(probe).save("detector")
    found = Detector.load("detector", "cpu").score_hidden(tiny.planted()[0])
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_stored_class_path_must_name_a_probe():
    with pytest.raises(InputError, match="not a probe"):
        instantiate({"class_path": "pathlib.Path"})


def test_a_default_trainer_solves_l2lr_in_one_epoch():
    trainer, probe = Trainer(devices=1), L2LR()
    trainer.fit(probe, ActivationDataModule(*tiny.planted()))
    assert trainer.current_epoch == 1 and probe.sites == [Site(3)]


def test_the_documented_python_example_trains_quietly_and_saves_a_detector(
    llama, monkeypatch, caplog
):
    monkeypatch.setattr("layermix.load_data", partial(load_data, llm=LLMSettings(llama)))
    exec(tiny.documented("docs/probes.md", "load_data"), {})
    assert 0 < Detector.load("my-detector").threshold < 1
    assert caplog.text.count("GPU available") <= 1


@pytest.mark.parametrize("call", ["test", "validate", "predict", "fitter"])
def test_no_tensor_is_kept_from_each_batch(call, monkeypatch):
    hidden = np.random.default_rng(0).normal(size=(10_000, 1, 4)).astype(np.float32)
    data = ActivationDataModule(hidden, np.arange(10_000) % 2).subset(np.arange(100))
    fit(probe := L2LR(), data)
    judge, made, alive = probe.judge, [], []

    def watched(batch):
        alive.append(sum(storage() is not None for storage in made))
        logits = judge(batch)
        made.append(weakref.ref(logits[0].untyped_storage()))
        return logits

    monkeypatch.setattr(probe, "judge", watched)
    if call == "fitter":
        Fitter().predict(probe, data)
    elif call == "predict":
        Trainer(**CPU, callbacks=[Predictions()]).predict(probe, data, return_predictions=False)
    else:
        getattr(Trainer(**CPU), call)(probe, data, verbose=False)
    assert len(alive) > 4 and max(alive) <= 2
