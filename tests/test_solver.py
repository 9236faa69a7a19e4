import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Activations
from layermix.numerics.kernels import product
from layermix.numerics.solver import fit_logistic
from layermix.probes import L2LR
from layermix.probes.layer_scores import score_layers
from tests import tiny
from tests.test_probes import fit_predict


def reference(C):
    return make_pipeline(StandardScaler(), LogisticRegression(C=C, solver="newton-cg", tol=1e-10))


def correlated(rows, width, rate=0.5, seed=0):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(rows) < rate * rows).astype(np.int64)
    x = random.normal(size=(rows, 8)) @ random.normal(size=(8, width))
    x += random.normal(size=(rows, width)) + 0.4 * labels[:, None] * random.normal(size=width)
    return (x * random.lognormal(size=width)).astype(np.float32), labels


def worst_gap(x, labels, masks, C):
    fit = fit_logistic(*map(torch.from_numpy, (x, labels, masks)), C)
    gaps = []
    for problem, mask in enumerate(masks.T):
        model = reference(C).fit(x[mask].astype(np.float64), labels[mask])
        expected = model.predict_proba(x.astype(np.float64))[:, 1]
        gaps.append(np.abs(expit(fit.logits[:, problem].numpy()) - expected).max())
    return max(gaps)


@pytest.mark.parametrize("C", [1e-3, 1.0])
@pytest.mark.parametrize("shape", [(600, 40), (120, 700)])
@pytest.mark.parametrize("case", ["plain", "constant", "huge", "unbalanced"])
def test_l2lr_matches_scikit_learn(case, shape, C):
    x, labels = correlated(*shape, rate=0.06 if case == "unbalanced" else 0.5)
    if case == "constant":
        x[:, :3] = [0, 0.1, -7e4]
    if case == "huge":
        x[:, 0] += 1e5
        x[:, 1] *= 1e5
    train = np.arange(len(x)) % 4 > 0
    data = ActivationDataModule(x[:, None], labels).subset(train, np.arange(len(x)))
    model = reference(C).fit(x[train].astype(np.float64), labels[train])
    expected = model.predict_proba(x.astype(np.float64))[:, 1]
    assert np.abs(expit(fit_predict(L2LR(C), data)) - expected).max() < 2e-3


def test_barely_separable_rows_converge_under_a_vanishing_penalty(caplog):
    random, labels = np.random.default_rng(1), np.arange(1200) % 2
    x = random.normal(size=(1200, 600)) / np.arange(1, 601) ** 0.7 @ random.normal(size=(600, 600))
    fit = fit_logistic(torch.from_numpy(x).float(), torch.from_numpy(labels), None, 1e4)
    model = reference(1e4).set_params(logisticregression__solver="newton-cholesky").fit(x, labels)
    assert np.abs(expit(fit.logits[:, 0].numpy()) - model.predict_proba(x)[:, 1]).max() < 2e-3
    assert "converge" not in caplog.text


@pytest.mark.parametrize("seed", range(25))
def test_random_batches_of_problems_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    rows, width = random.integers(12, 300), int(2 ** random.uniform(0, 8.5))
    x, labels = correlated(rows, width, random.uniform(0.2, 0.8), seed)
    masks = random.random((rows, random.integers(1, 5))) < 0.7
    masks[[labels.argmin(), labels.argmax()]] = True
    assert worst_gap(x, labels, masks, 10 ** random.uniform(-5, 1)) < 2e-3


def test_a_wild_test_row_changes_no_other_score():
    x, labels = correlated(200, 20)
    x[:, 0] = 3.0
    x[0, :2] = 1e6
    masks = np.stack([np.arange(200) > 0, np.arange(200) % 3 != 1], axis=1)
    assert worst_gap(x, labels, masks, 0.01) < 2e-3


@pytest.mark.parametrize("x", [np.zeros((40, 5)), np.tile(np.eye(20), (2, 1))])
def test_equal_centroids_give_the_base_rate(x):
    fit = fit_logistic(torch.tensor(x), torch.arange(40) // 20, torch.ones(40, 1).bool(), 1e-3)
    assert fit.logits.abs().max() < 1e-5


def test_layers_and_penalties_batch_without_mixing():
    hidden, labels = map(torch.from_numpy, tiny.planted(layers=3, signal=(1,)))
    masks, penalties = torch.rand(400, 2, generator=torch.manual_seed(0)) < 0.8, [1e-3, 1.0]
    together = fit_logistic(hidden.transpose(0, 1), labels, masks, torch.tensor(penalties)).logits
    for layer in range(3):
        for problem, C in enumerate(penalties):
            alone = fit_logistic(hidden[:, layer], labels, masks[:, [problem]], C).logits[:, 0]
            assert (together[layer, :, problem].sigmoid() - alone.sigmoid()).abs().max() < 1e-3


def test_layer_scores_match_scikit_learn_under_each_partition():
    hidden, labels = tiny.planted(shift=1.5)
    activations, rows = Activations.from_array(hidden), np.arange(400)
    partitions = [rows % 5, np.where(rows % 5 > 0, rows % 3, -1)]
    found = score_layers(activations, labels, partitions, activations.sites, 1e-3)
    for folds, scores in zip(partitions, found, strict=True):
        used = folds >= 0
        assert np.array_equal(np.isfinite(scores.logits).all(axis=0), used)
        assert scores.best(1)[0].layer == 3
        for layer in (0, 3):
            x, cv = hidden[used, layer].astype(np.float64), PredefinedSplit(folds[used])
            expected = cross_val_score(reference(1e-3), x, labels[used], cv=cv, scoring="roc_auc")
            assert scores.auroc[layer] == pytest.approx(expected, abs=2e-3)
            again = roc_auc_score(labels[folds == 1], scores.logits[layer, folds == 1])
            assert scores.auroc[layer, 1] == pytest.approx(again)


@pytest.mark.parametrize("layout", range(9))
@pytest.mark.parametrize("lead", [(), (1,), (2,)])
def test_a_fast_product_equals_torchs_in_any_layout(layout, lead):
    def matrix(rows, columns, kind):
        full = torch.randn(*lead, rows, 2 * columns)[..., ::2]
        return [full.contiguous(), full.mT.contiguous().mT, full][kind]

    a, b = matrix(700, 600, layout // 3), matrix(600, 48, layout % 3)
    assert torch.allclose(product(a, b), (a.double() @ b.double()).float(), atol=1e-3)


def test_a_large_batch_of_problems_matches_scikit_learn():
    x, labels = correlated(1500, 800)
    assert worst_gap(x, labels, np.arange(1500)[:, None] % 3 != np.arange(3), 0.001) < 2e-3
