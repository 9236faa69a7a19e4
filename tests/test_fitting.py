"""What holds for every fit: no leak, no stale state, and the same result however it is run."""

import importlib
import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import layermix
from layermix import Detector, InputError, LLMSettings, load_data
from layermix.commands.methods import bundled_probe, probe_names
from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Block
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.evaluation import Evaluation, Folds
from layermix.fitting.fitter import Fitter
from layermix.probes import L2LR, MLP, SEP, LayerMix, NeuralProbe, features, load_checkpoint
from layermix.probes.configured import instantiate
from layermix.probes.layer_scores import LayerScorer
from tests import tiny
from tests.test_probes import (
    CPU,
    NAMES,
    ORIGIN,
    bundled,
    everywhere,
    fit,
    fit_predict,
    predict,
    supplied,
)
from tests.test_solver import correlated

FEW = CrossValidation(folds=2, inner_folds=2)
CONTEXT = tiny.ROOT / "tests/cases/context.csv"


def brief(name):
    """A bundled probe that trains just long enough to show what it depends on."""
    probe = bundled(name)
    changes = {"ccs": {"steps": 20}, "haloscope": {"passes": 2}}.get(name, {})
    if isinstance(probe, NeuralProbe):
        changes = {"epochs": 2}
    return instantiate(probe.spec() | {"init_args": probe.init_args | changes})


def first_fold(probe, data, folds):
    """The sites and the logits of the first outer fold, as `cross_validate` fits it."""
    evaluation = Evaluation(data, Fitter(), folds)
    part = data.subset(folds.outer.trains[0], folds.outer.tests[0])
    fitted = evaluation.fitter.fit(probe, part, evaluation.scorer.under(1))
    return fitted.sites, evaluation.fitter.predict(fitted, part).logits


@pytest.mark.parametrize("name", [*NAMES, "mix_of_mlps"])
def test_a_test_rows_score_ignores_the_other_test_rows_and_every_test_label(name):
    # Correlated channels make the solver's search long, so that what guides it would show.
    layers = [correlated(240, 40, seed=0)[0] + correlated(240, 40, seed=n)[0] for n in range(4)]
    hidden, labels = np.stack(layers, axis=1), correlated(240, 40, seed=0)[1]
    data = supplied(hidden, labels)
    folds = Folds.split(labels, data.groups, data.cv, 0)
    tested = np.flatnonzero(folds.outer.tests[0])
    changed, flipped = hidden.copy(), labels.copy()
    changed[tested[10:]] = 3 * np.roll(hidden[tested[10:]], 1, axis=2) + 1
    flipped[tested] = 1 - labels[tested]
    sites, logits = first_fold(brief(name), data, folds)
    again, found = first_fold(brief(name), supplied(changed, flipped), folds)
    assert again == sites and not np.allclose(
        found[10:], logits[10:], atol=1e-2 * float(logits.std())
    )
    assert found[:10] == pytest.approx(logits[:10], abs=2e-4 * float(logits.std()))


@pytest.mark.parametrize("name", sorted(set(probe_names()) - set(NAMES)))
def test_a_probe_of_text_ignores_the_other_test_rows_and_every_test_label(name, llama):
    data = load_data({"source": str(CONTEXT), "limit": 40}, LLMSettings(llama, dtype="float32"))
    probe, folds = brief(name), Folds.split(data.labels, data.groups, data.cv, 0)
    _, logits = first_fold(probe, data, folds)

    tested = np.flatnonzero(folds.outer.tests[0])
    held = data.holding(sites := probe.extra_sites(data.supply))
    blocks = [Block(block.sites, block.hidden.clone()) for block in held.blocks]
    for block, start, count in held.places[tested[2:]]:
        blocks[block].hidden[:, start : start + count] *= -3
    data.reader._opened[tuple(sites)] = type(held)(blocks, held.places, sites, held.origin)
    data.labels[tested] = 1 - data.labels[tested]
    data.reader.units.labels[data.reader.units.tokens(tested)] = 1
    _, found = first_fold(probe, data, folds)
    assert not np.allclose(found[2:], logits[2:], atol=1e-2 * float(logits.std()))
    assert found[:2] == pytest.approx(logits[:2], abs=2e-4 * float(logits.std()))


@pytest.mark.parametrize("name", [*NAMES, "mix_of_mlps"])
def test_one_wild_row_spoils_no_probe_and_is_named_once(name, caplog):
    hidden, labels = (part[:240] for part in everywhere())
    wild, others = hidden.copy(), np.delete(np.arange(160), 7)
    wild[7] *= 1e4
    data, found = supplied(wild, labels), []
    for train in (np.arange(160), others):
        part = data.subset(train, np.arange(160, 240))
        # One validation fold for both, since folds are dealt anew for other rows.
        part.validation = np.arange(240) // 40 == 3
        found.append(Fitter().predict(Fitter().fit(brief(name), part), part).logits)
    assert np.corrcoef(*found)[0, 1] > 0.98
    assert caplog.text.count("No probe learns from row 7 ") == 1


def test_a_row_too_large_to_compute_with_is_refused_by_its_own_number():
    hidden, labels = tiny.planted()
    hidden[377] *= 1e30
    with pytest.raises(InputError, match=r"Row 377 .* too large"):
        fit(L2LR(), ActivationDataModule(hidden, labels).subset(np.arange(100, 400)))


def test_a_default_trainer_runs_the_probes_epochs_and_a_seed_settles_the_fit():
    found = []
    for noise, seed in [(0, 0), (1, 0), (1, 1)]:
        torch.manual_seed(noise)
        data = ActivationDataModule(*tiny.planted(), seed=seed)
        trainer, probe = Trainer(devices=1, accelerator="cpu"), MLP(epochs=2)
        trainer.fit(probe, data)
        assert trainer.current_epoch == 2
        found.append(predict(probe, data))
    assert np.array_equal(found[0], found[1]) and not np.allclose(found[1], found[2])


@pytest.mark.parametrize("name", ["l2lr", "layermix", "layermix_plus", "mlp", "mix_of_mlps"])
def test_a_second_fit_owes_nothing_to_the_first(name):
    first, second = (
        ActivationDataModule(*tiny.planted(layers=12, signal=signal))
        for signal in (range(5), range(7, 12))
    )
    fit(used := brief(name), first)
    assert np.array_equal(fit_predict(used, second), fit_predict(brief(name), second))
    assert max(site.layer for site in used.sites) >= 7


def test_a_kept_fold_serves_only_the_probe_and_the_code_that_made_it(monkeypatch):
    data = ActivationDataModule(*tiny.planted(), cv=FEW)
    kept, fresh = Evaluation(data, Fitter(work=Path("run/work"))), Evaluation(data, Fitter())
    for probe in (MLP(epochs=1, layer=3), MLP(epochs=1, layer=3, lr=0.1)):
        assert np.array_equal(kept.cross_validate(probe).logits, fresh.cross_validate(probe).logits)
    assert len(list(Path("run/work").glob("*/done.ckpt"))) == 4

    monkeypatch.syspath_prepend(Path.cwd())
    for activation in ("Tanh", "Identity"):
        Path("edited.py").write_text(
            "from torch import nn\nfrom layermix.probes import NeuralProbe\n"
            "class Own(NeuralProbe):\n    def make_network(self, sites, width):\n"
            f"        return nn.Sequential(nn.Linear(width, 2), nn.{activation}(), nn.Linear(2, 1))"
        )
        importlib.invalidate_caches()
        probe = importlib.import_module("edited").Own(epochs=1, layer=3, lr=0.1)
        assert np.array_equal(kept.cross_validate(probe).logits, fresh.cross_validate(probe).logits)
        del sys.modules["edited"]
    assert len(list(Path("run/work").glob("*/done.ckpt"))) == 8


class Pops(L2LR):
    def __init__(self, **options):
        self.sign = options.pop("sign", 1)
        super().__init__(**options)

    def logits(self, hidden):
        return self.sign * super().logits(hidden)


def test_an_argument_that_a_probe_pops_reaches_every_fit():
    data = ActivationDataModule(*tiny.planted(), cv=FEW)
    found = Evaluation(data, Fitter()).cross_validate(Pops(sign=-1, layer=3))
    assert roc_auc_score(data.labels, found.logits) < 0.05
    Detector(found.probes[0]).save("detector")
    assert Detector.load("detector", "cpu").probe.sign == -1


@pytest.mark.parametrize(
    ("change", "what"), [({"weights": "other"}, "model"), ({"format": "chat"}, "text format")]
)
def test_states_of_another_origin_are_refused(change, what):
    ours, theirs = (ActivationDataModule(*tiny.planted()).subset(np.arange(300)) for _ in range(2))
    ours.activations.origin, theirs.activations.origin = ORIGIN, replace(ORIGIN, **change)
    fit(probe := L2LR(), ours)
    with pytest.raises(InputError, match=f"another {what}"):
        predict(probe, theirs)
    with pytest.raises(InputError, match=f"another {what}"):
        Detector(probe).calibrate(theirs)


@pytest.fixture
def scorers(monkeypatch):
    """The processes on which each scoring of layers ran."""
    seen, solve = [], LayerScorer._solve

    def recorded(scorer, jobs):
        seen.append(scorer.processes)
        return solve(scorer, jobs)

    monkeypatch.setattr(LayerScorer, "_solve", recorded)
    return seen


def test_sep_and_steering_score_layers_on_the_jobs_processes(scorers, llama):
    from layermix.studies import STUDIES, Lab, StudySettings

    job = Processes()
    Evaluation(supplied(*tiny.planted()), Fitter(processes=job)).cross_validate(SEP())
    assert len(scorers) == 5
    data = load_data({"source": "facts", "limit": 30}, LLMSettings(llama))
    lab = Lab.of(data, StudySettings(questions=2, random_directions=0))
    lab.fitter = Fitter(processes=job)
    STUDIES["steering"](lab)
    assert len(scorers) == 7 and all(processes is job for processes in scorers)


@pytest.mark.parametrize("name", ["layermix", "layermix_plus", "lda", "mlp", "mix_of_mlps"])
def test_a_plain_trainer_gives_what_the_command_gives(name):
    source, probe = tiny.save_planted(signal=(2, 3), shift=1.5), brief(name)
    run = layermix.train(source, probe=probe, cv=FEW, output="run", wandb={"mode": "disabled"})
    tested = (run.predictions["fold"] == 0).to_numpy()
    data = load_data(source, cv=FEW).subset(~tested)
    trainer = Trainer(**CPU)
    trainer.fit(probe, data)
    logits = torch.cat(trainer.predict(probe, data)).numpy()
    assert expit(logits) == pytest.approx(run.predictions["score"][tested].to_numpy(), abs=2e-3)

    (test,), (validation,) = trainer.test(probe, data, verbose=False), trainer.validate(probe, data)
    assert test["test_auroc"] == pytest.approx(roc_auc_score(data.labels[tested], logits))
    rows = np.flatnonzero(data.inner_folds() == 0 if probe.batch_size else tested)
    expected = roc_auc_score(data.labels[rows], predict(probe, data.subset([], rows)))
    assert validation["val_auroc"] == pytest.approx(expected)


DDP = """
import numpy as np, torch
from lightning.pytorch import Trainer
from layermix import load_data
from layermix.callbacks import Predictions
from layermix.fitting.launch import QUIET
from layermix.probes import MLP, LayerMix

data, found = load_data("planted.npz").subset(np.arange(299)), {}
for name, probe in {"mix": LayerMix(), "mlp": MLP(epochs=3, batch_size=16)}.items():
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    trainer = Trainer(**QUIET | options, callbacks=[predictions := Predictions()])
    trainer.fit(probe, data)
    trainer.validate(probe, data)
    found[f"{name}_auroc"] = trainer.test(probe, data)[0]["test_auroc"]
    trainer.predict(probe, data)
    found[name] = predictions.logits
    trainer.save_checkpoint(f"{name}.ckpt")
np.savez(f"rank_{trainer.global_rank}.npz", **found)
"""


@pytest.mark.slow
def test_a_users_own_trainer_under_ddp():
    data = load_data(tiny.save_planted(signal=(2, 3), shift=2)).subset(np.arange(299))
    Path("script.py").write_text(DDP + "trainer.strategy.barrier()")
    tiny.python("script.py")
    first, second = np.load("rank_0.npz"), np.load("rank_1.npz")
    assert first["mix"] == pytest.approx(fit_predict(LayerMix(), data), abs=1e-4)
    for name in ("mix", "mlp"):
        assert np.array_equal(first[name], second[name])
        assert first[name] == pytest.approx(
            predict(load_checkpoint(f"{name}.ckpt"), data), abs=1e-5
        )
        area = roc_auc_score(data.labels[299:], first[name])
        assert first[f"{name}_auroc"] == pytest.approx(area) and area > 0.8


def test_the_cached_states_come_out_as_an_array(llama):
    data = load_data({"source": "facts", "limit": 3}, LLMSettings(llama, dtype="float32"))
    assert data.to_numpy().shape == (len(data.labels), tiny.LAYERS, tiny.WIDTH)
    tokens = data.reader.tokens[1]
    plain = tiny.plain_states(tiny.model(), tokens.ids)[:, tokens.start :].numpy()
    assert data.to_numpy()[1] == pytest.approx(plain[:, -1], abs=1e-3)
    for pooling, pool in [("mean", np.mean), ("max", np.max)]:
        found = data.to_numpy([2, 0], pooling)[1]
        assert found == pytest.approx(pool(plain[[2, 0]], axis=1), abs=1e-3)


@pytest.mark.parametrize("name", ["layermix", "layermix_plus", "icr", "mstp"])
def test_features_that_do_not_fit_are_streamed_to_the_same_result(name, monkeypatch):
    hidden, labels = tiny.planted(rows=2500, layers=4, signal=(1, 2), shift=1.5)
    data = ActivationDataModule(torch.from_numpy(hidden).bfloat16(), labels).subset(np.arange(2200))
    held = fit_predict(bundled_probe(name), data)
    monkeypatch.setattr(features, "HOST_BYTES", 0)
    monkeypatch.setattr(features.Features, "whole", lambda _: pytest.fail("It was held whole."))
    streamed = fit_predict(bundled_probe(name), data)
    share = 0.1 if name == "layermix_plus" else 0.02  # its fits are rough
    assert streamed == pytest.approx(held, abs=share * float(held.std()))
    areas = [roc_auc_score(labels[2200:], logits) for logits in (held, streamed)]
    assert areas[0] == pytest.approx(areas[1], abs=0.002)


def test_many_rows_choose_their_layers_on_a_sample_and_say_so(monkeypatch, caplog):
    monkeypatch.setattr("layermix.probes.layer_scores.MOST_ROWS", 150)
    data = ActivationDataModule(*tiny.planted())
    with caplog.at_level(logging.INFO, "layermix"):
        evaluation = Evaluation(data, Fitter())
        found = evaluation.cross_validate(L2LR())
    assert caplog.text.count("a sample of 150 of the 400 rows") == 1
    assert all(probe.sites == [Site(3)] for probe in found.probes)
    assert evaluation.curve([Site(3)], 0.001).logits[0] == pytest.approx(found.logits, abs=2e-3)
