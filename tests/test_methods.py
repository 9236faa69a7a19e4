"""What is particular to each trained method. All keep the contract of test_probes."""

import numpy as np
import pytest
import scipy.linalg
import torch
from lightning.pytorch import Callback
from scipy.special import expit
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils._python_dispatch import TorchDispatchMode

from layermix import probes
from layermix.core.errors import NotApplicable
from layermix.datamodules import ActivationDataModule
from layermix.numerics import directions
from layermix.numerics.algebra import principal_axes
from layermix.probes.ccs import consistency_loss, contrast_pairs
from layermix.probes.daft import reverse_gradient
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.plus import stack
from layermix.probes.semi_supervised import sinkhorn, split_labelled
from layermix.probes.sep import binarise
from tests import tiny
from tests.test_neural import placed
from tests.test_probes import (
    bundled,
    everywhere,
    fit,
    fit_predict,
    held_out_auroc,
    supplied,
    with_head,
)
from tests.test_solver import correlated, reference

SHAPES = [(500, 40), (90, 300)]


def ours(probe, x, labels):
    return fit_predict(probe, ActivationDataModule(x[:, None], labels))


def planned(probe, data):
    probe.follow(probe.select(data, LayerScorer(data)), data)
    return probe


def standardised(*shape, **options):
    x, labels = correlated(*shape, **options)
    return StandardScaler().fit_transform(x.astype(np.float64)), labels


def tensors(x, labels):
    return torch.tensor(x).float(), torch.tensor(labels)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["mean_shift", "lda", "pls_1", "pls_2", "pls_12"])
def test_a_direction_equals_scikit_learns(name, shape):
    x, labels = correlated(*shape, rate=0.3)
    x[:, 0] += 1e3
    x[:, 1] = 5
    z = StandardScaler().fit_transform(x.astype(np.float64))
    if name == "mean_shift":
        probe, expected = probes.MeanShift(), z @ (z[labels == 1].mean(0) - z[labels == 0].mean(0))
    elif name == "lda":
        twin = LinearDiscriminantAnalysis("lsqr", shrinkage="auto")
        probe, expected = probes.LDA(), twin.fit(z, labels).decision_function(z)
    else:
        k = int(name[4:])
        probe, expected = probes.PLS(k), PLSRegression(k).fit(z, labels).predict(z)
    assert np.corrcoef(ours(probe, x, labels), expected)[0, 1] > 1 - 1e-5


@pytest.mark.parametrize("shape", [*SHAPES, (400, 300), (300, 400)])
def test_svd_then_lr_equals_scikit_learns(shape):
    x, labels = correlated(*shape)
    twin = make_pipeline(StandardScaler(), PCA(8, svd_solver="full"), reference(1.0))
    expected = twin.fit(x.astype(np.float64), labels).predict_proba(x)[:, 1]
    assert expit(ours(probes.SVD(8), x, labels)) == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("seed", range(8))
def test_principal_axes_survive_any_rank(seed):
    random = np.random.default_rng(seed)
    rows, width, rank = random.integers(1, 250), random.integers(1, 250), random.integers(1, 9)
    x = random.normal(size=(rows, rank)) @ random.normal(size=(rank, width))
    singular, axes = principal_axes(torch.tensor(x).float(), 10)
    expected = np.linalg.svd(x, compute_uv=False)[: min(rank, rows, width)]
    assert singular.numpy() == pytest.approx(expected, rel=1e-3)
    assert torch.allclose(axes.T @ axes, torch.eye(len(expected)), atol=1e-3)


def test_zca_equals_explicit_whitening():
    z, labels = standardised(500, 40)
    white = z @ np.linalg.inv(scipy.linalg.sqrtm(z.T @ z / len(z)))
    expected = (
        LogisticRegression(alpha=1000, tol=1e-9).fit(white, labels).predict_proba(white)[:, 1]
    )
    assert expit(ours(bundled("zca"), z, labels)) == pytest.approx(expected, abs=1e-3)


def test_unregularized_equals_scikit_learn_without_a_penalty():
    z, labels = standardised(600, 10)
    expected = reference(np.inf).fit(z, labels).predict_proba(z)[:, 1]
    assert expit(ours(probes.Unregularized(), z, labels)) == pytest.approx(expected, abs=2e-3)


def test_l1_neurons_are_those_of_another_solver():
    z, labels = standardised(500, 40)
    sparse = LogisticRegression(alpha=5, l1_ratio=1, solver="saga", random_state=0).fit(z, labels)
    kept = np.argsort(-np.abs(sparse.coef_[0]))[:5]
    expected = reference(0.001).fit(z[:, kept], labels).predict_proba(z[:, kept])[:, 1]
    assert expit(ours(probes.SparseNeurons(5, 0.2), z, labels)) == pytest.approx(expected, abs=1e-3)


def covariances(z, labels):
    return [np.cov(z[labels == label].T, bias=True) for label in (0, 1)]


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_contrastive_axes_are_the_eigenvectors_of_the_difference(alpha):
    z, labels = standardised(500, 300)
    factual, hallucinated = covariances(z, labels)
    expected = np.linalg.eigh(hallucinated - alpha * factual)[1][:, ::-1][:, :3]
    found = directions.contrast(*tensors(z, labels), 3, alpha)[1][:, :3].numpy()
    assert np.abs((found * expected).sum(axis=0)) == pytest.approx(1, abs=1e-3)


def test_gcpca_solves_the_generalised_problem():
    z, labels = standardised(500, 40)
    factual, hallucinated = covariances(z, labels)
    expected = scipy.linalg.eigvalsh(hallucinated - factual, hallucinated + factual)[::-1]
    values = directions.generalised_contrast(*tensors(z, labels), 40)[0].numpy()
    assert values == pytest.approx(expected, abs=1e-3) and np.abs(values).max() <= 1


class Largest(TorchDispatchMode):
    """The largest square matrix that any operation returns."""

    side = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim >= 2:
            self.side = max(self.side, min(result.shape[-2:]))
        return result


@pytest.mark.parametrize(
    "name", ["lda", "pls", "svd", "cpca", "gcpca", "zca", "covfisher", "l1_neurons"]
)
def test_no_width_by_width_matrix_is_built(name):
    x, labels = tensors(*correlated(100, 600))
    with Largest() as largest:
        fit(bundled(name), ActivationDataModule(x[:, None], labels))
    assert 0 < largest.side < 600


def test_covfisher_sees_a_difference_in_spread_that_l2lr_cannot():
    hidden, labels = tiny.planted(rows=800, layers=1, signal=())
    hidden[labels == 1, :, :3] *= 4
    assert held_out_auroc(probes.CovFisher(), hidden, labels) > 0.9
    assert held_out_auroc(probes.L2LR(), hidden, labels) < 0.6


def test_icr_has_four_features_a_pair_that_no_rotation_or_scale_changes():
    probe, hidden = placed(probes.ICR()), torch.randn(6, 5, 8)
    turned = 7 * hidden @ torch.linalg.qr(torch.randn(8, 8)).Q
    assert probe.features(hidden).shape == (6, 16)
    assert torch.allclose(probe.features(turned), probe.features(hidden), atol=1e-4)
    assert probe.features(0 * hidden).abs().max() == 0
    before, parts = hidden[:, :-1], (hidden[:, 1:], hidden.diff(dim=1))
    ratios = [part.norm(dim=2) / before.norm(dim=2) for part in parts]
    cosines = [torch.cosine_similarity(part, before, dim=2) for part in parts]
    assert torch.allclose(probe.features(hidden), torch.cat(ratios + cosines, dim=1), atol=1e-5)


def test_trajectory_recovers_a_cubic():
    depth = torch.linspace(-1, 1, 5)
    hidden = (0.5 * depth**3 - depth**2 + 2).exp()[None, :, None] * torch.eye(8)[0]
    features = placed(probes.Trajectory()).features(hidden)[0]
    assert len(features) == 12 and features[:4].tolist() == pytest.approx([0.5, -1, 0, 2], abs=1e-5)
    assert features[8:].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("first_layer", [0]),
        ("middle_layer", [15]),
        ("last_layer", [29]),
        ("concat", [7, 15, 22]),
        ("cldp", list(range(1, 30, 2))),
        ("reside", [17, 18, 19, 20, 21, 22]),
        ("sep_accuracy", [18, 19, 20, 21, 22]),
        ("cohens_d", [18, 19, 20, 21, 22]),
        ("all_layers", list(range(30))),
    ],
)
def test_a_method_reads_its_layers(name, layers):
    hidden, labels = tiny.planted(layers=30, signal=range(18, 23), shift=1.5)
    hidden[:, 20] += 0.5 * labels[:, None]
    probe = planned(bundled(name), ActivationDataModule(hidden, labels))
    assert [site.layer for site in probe.sites] == layers


def test_reside_is_blind_to_what_all_layers_share():
    hidden, labels = tiny.planted(rows=800, signal=range(6))
    assert held_out_auroc(probes.RESIDE(), hidden, labels) < 0.6
    assert held_out_auroc(probes.Concat(), hidden, labels) > 0.99


def test_mstp_averages_the_whole_depth_its_halves_and_its_quarters():
    features = placed(probes.MSTP(), layers=8, width=1).features(torch.arange(8.0).view(1, 8, 1))
    assert features.tolist() == [[3.5, 1.5, 5.5, 0.5, 2.5, 4.5, 6.5]]


def test_cldp_is_a_regression_on_each_layers_lda():
    hidden, labels = tiny.planted(layers=3, signal=(0, 2), shift=1)
    lda = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", shrinkage="auto"))
    x = np.stack([lda.fit(h, labels).decision_function(h) for h in hidden.swapaxes(0, 1)], axis=1)
    found = fit_predict(probes.CLDP(), ActivationDataModule(hidden, labels))
    assert found == pytest.approx(reference(0.001).fit(x, labels).decision_function(x), abs=2e-3)


def test_cohens_d_weights_are_the_effect_sizes():
    hidden, labels = tiny.planted(rows=4000, layers=2, signal=(0, 1), shift=1)
    hidden[:, 1] += 2 * labels[:, None] / 12**0.5
    mix = planned(bundled("cohens_d_weighted"), ActivationDataModule(hidden, labels))
    assert mix.weights.tolist() == pytest.approx([0.25, 0.75], abs=0.02)


@pytest.mark.parametrize("name", ["vocab_bridge", "logit_flow"])
def test_a_vocabulary_probe_sees_only_what_the_unembedding_does(name):
    hidden, labels = tiny.planted(rows=800, layers=2, signal=())
    hidden[..., 0] += 3 * (2 * labels[:, None] - 1)
    areas = []
    for gain in (1, 0):
        head = torch.randn(50, 12, generator=torch.manual_seed(0))
        head[:, 0] *= gain
        data = ActivationDataModule(hidden, labels, reader=with_head(head)).subset(np.arange(400))
        areas.append(roc_auc_score(labels[400:], fit_predict(bundled(name), data)))
    assert areas[0] > 0.99 and areas[1] < 0.6


def test_sep_learns_its_entropies_and_not_the_labels():
    assert binarise(torch.tensor([0, 0.1, 2, 2.1])).tolist() == [0, 0, 1, 1]
    hidden, labels = tiny.planted()
    data = ActivationDataModule(hidden, labels, extras={"entropy": 2.0 - labels})
    assert roc_auc_score(labels, fit_predict(probes.SEP(), data)) < 0.05


def test_ccs_pairs_within_groups_and_has_its_published_loss():
    assert consistency_loss(torch.tensor([[0.5, 1]]), torch.tensor([[0.5, 0]])).tolist() == [
        0.25,
        0,
    ]
    pairs = contrast_pairs(torch.tensor([0, 1, 1, 1, 1, 0]), torch.tensor([7, 7, 7, 3, 5, 5]))
    assert sorted(pairs.T.tolist()) == [[1, 0], [2, 0], [4, 5]]


@pytest.mark.parametrize("name", ["haloscope", "tsv"])
def test_a_semi_supervised_probe_ignores_all_other_labels(name):
    hidden, labels = everywhere()
    changed = labels.copy()
    rest = split_labelled(torch.tensor(labels), 100 if name == "haloscope" else 32)[1]
    changed[rest] = 1 - changed[rest]
    first, second = (
        fit_predict(bundled(name), ActivationDataModule(hidden, y)) for y in (labels, changed)
    )
    assert np.array_equal(first, second)


def test_haloscope_learns_the_same_in_half_precision(monkeypatch):
    monkeypatch.setattr("layermix.probes.semi_supervised.fastest_dtype", lambda _: "bfloat16")
    data = ActivationDataModule(*everywhere()).subset(np.arange(250))
    half, full = (
        fit_predict(probes.HaloScope(passes=20, half_precision=half), data)
        for half in (True, False)
    )
    assert 0 < (half - full).std() < 0.05 * full.std()


def test_sinkhorn_gives_rows_that_sum_to_one_in_the_exemplars_proportions():
    log_p = (0.05 * torch.randn(500, 2, generator=torch.manual_seed(0))).log_softmax(dim=1)
    assigned = sinkhorn(log_p, torch.tensor([0.2, 0.8]))
    assert torch.allclose(assigned.sum(dim=1), torch.ones(500))
    assert assigned.mean(dim=0).tolist() == pytest.approx([0.2, 0.8], abs=0.02)


def test_daft_reverses_the_gradient_and_trains_on_the_other_datasets():
    x = torch.ones(2, requires_grad=True)
    reverse_gradient(x, 0.5).sum().backward()
    assert x.grad.tolist() == [-0.5, -0.5] and torch.equal(reverse_gradient(x, 0.5), x)

    class Rows(Callback):
        def on_train_batch_start(self, trainer, probe, batch, index):
            seen.update(
                zip(batch["rows"].tolist(), probe._domains[batch["rows"]].tolist(), strict=True)
            )

    seen, other = {}, ActivationDataModule(*tiny.planted(seed=1))
    data = ActivationDataModule(*tiny.planted(), others=[other]).subset(np.arange(300))
    fit(probes.DAFT(epochs=1, layer=3), data, callbacks=[Rows()])
    assert all(row < 300 if domain == 0 else row >= 400 for row, domain in seen.items())
    assert set(seen.values()) == {0, 1}


@pytest.mark.parametrize(
    ("name", "lack"),
    [("ccs", "groups"), ("sep", "entropy"), ("daft", "--others"), ("logit_flow", "unembedding")],
)
def test_a_method_says_what_it_lacks(name, lack):
    with pytest.raises(NotApplicable, match=lack):
        planned(bundled(name), ActivationDataModule(*tiny.planted()))


def test_layermix_plus_finds_an_update_that_each_layer_hides():
    hidden, labels = tiny.planted(rows=800, signal=(3, 4, 5), shift=3)
    hidden += 20 * np.random.default_rng(1).normal(size=(800, 1, 12)).astype(np.float32)
    assert held_out_auroc(probes.LayerMixPlus(), hidden, labels) > 0.88
    assert held_out_auroc(probes.LayerMix(), hidden, labels) < 0.65


def test_layermix_plus_is_one_linear_function():
    probe, (hidden, labels) = probes.LayerMixPlus(), everywhere()
    fit(probe, supplied(hidden, labels))
    a, b = torch.randn(2, 5, len(probe.sites), 12)
    assert torch.allclose(probe((a + b) / 2), (probe(a) + probe(b)) / 2, atol=1e-5)


def test_stacking_weighs_by_reliability_and_never_negatively():
    random, labels = np.random.default_rng(0), np.arange(4000) % 2
    noise = random.normal(size=(4, 4000)) * [[1], [2], [1], [1]]
    weights = stack(noise + np.outer([1, 1, 0, -1], labels), labels, 2)
    assert weights[0] / weights[1] == pytest.approx(4, rel=0.25) and not weights[2:].any()
    assert stack(-np.tile(labels, (2, 1)).astype(float), labels, 2).sum() == 1
