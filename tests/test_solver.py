import runpy
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.overrides import TorchFunctionMode

from layermix import InputError
from layermix.datamodules import ActivationDataModule
from layermix.numerics import algebra, directions, kernels
from layermix.numerics.kernels import allocate, product
from layermix.numerics.metrics import auroc, unit_ranks
from layermix.numerics.outliers import wild_rows
from layermix.numerics.scaler import Scaler
from layermix.numerics.solver import ROUGH, fit_logistic, fit_path
from layermix.probes.layer_scores import LayerScorer, Partition
from tests import tiny


def reference(C):
    model = LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-10)
    return make_pipeline(StandardScaler(), model)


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
    assert worst_gap(x, labels, np.arange(len(x))[:, None] % 4 > 0, C) < 2e-3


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
    masks = np.stack([np.arange(200) > 0, np.arange(200) % 3 > 0], axis=1)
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
    data, rows = ActivationDataModule(hidden, labels), np.arange(400)
    partitions = [rows % 5, np.where(rows % 5 > 0, rows % 3, -1)]
    scorer = LayerScorer(data, [Partition(folds, folds >= 0) for folds in partitions])
    for number, folds in enumerate(partitions):
        scores, used = scorer.under(number)(data.activations.sites, 1e-3), folds >= 0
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


def folded(rows, width, folds=3):
    x, labels = map(torch.from_numpy, correlated(rows, width))
    return x, labels, torch.arange(rows)[:, None] % folds != torch.arange(folds)


class Chunked:
    def __init__(self, x, rows):
        self.x, self.rows, self.shape, self.passes = x, rows, x.shape, 0

    def __iter__(self):
        yield from self.x.split(self.rows)
        self.passes += 1


def test_many_rows_get_a_larger_sample_which_saves_passes_and_moves_no_optimum(monkeypatch):
    x, labels = correlated(40_000, 600)
    x, labels = torch.from_numpy(x), torch.from_numpy(labels)
    larger = fit_logistic(first := Chunked(x, 4000), labels, None, 0.01)
    monkeypatch.setattr("layermix.numerics.preconditioner.MOST_SAMPLE", 0)
    least = fit_logistic(second := Chunked(x, 4000), labels, None, 0.01)
    assert first.passes < second.passes
    assert torch.allclose(larger.logits, least.logits, atol=0.01)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("factor", [1e2, 1e4, 1e10])
@pytest.mark.parametrize("row", [0, 133])
def test_a_fit_with_a_wild_row_is_the_fit_without_it(row, factor, streamed):
    x, labels, _ = folded(400, 20)
    others = np.arange(400) != row
    model = reference(0.01).fit(x[others].double().numpy(), labels[others].numpy())
    x[row] *= factor
    found = fit_logistic(Chunked(x, 64) if streamed else x, labels, None, 0.01).logits[others, 0]
    expected = model.decision_function(x[others].double().numpy())
    assert found.numpy() == pytest.approx(expected, abs=5e-3)
    assert wild_rows(x[:, None].split(64), labels).nonzero().tolist() == [[row]]


def test_a_rare_class_that_lies_far_off_is_not_wild():
    x, labels = correlated(1000, 5, rate=0.004)
    x[labels == 1] += 1000
    assert worst_gap(x, labels, np.ones((1000, 1), dtype=bool), 0.01) < 2e-3


@pytest.mark.parametrize("row", [0, 200, 512])
def test_a_wild_row_does_not_move_the_scaler(row):
    x = folded(513, 20)[0]
    expected = StandardScaler().fit(np.delete(x.double().numpy(), row, axis=0))
    x[row] *= 1e4
    scaler = Scaler.of(x)
    assert scaler.mean.numpy() == pytest.approx(expected.mean_, abs=1e-4)
    assert scaler.scale.numpy() == pytest.approx(expected.scale_, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_scaler_works_in_float32_and_leaves_its_input(dtype):
    x = folded(513, 20)[0].to(dtype)
    given = x.double().numpy().copy()
    scaled = Scaler.of(x)(x)
    assert scaled.dtype == torch.float32 and np.array_equal(x.double(), given)
    assert scaled.numpy() == pytest.approx(StandardScaler().fit_transform(given), abs=1e-4)


@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_values_that_cannot_be_used_are_refused_with_their_row(value):
    x, labels, masks = folded(400, 20)
    x[399, 3] = value
    for source in (x, x[None], Chunked(x, 64)):
        with pytest.raises(InputError, match="Row 399 "):
            fit_logistic(source, labels, masks, 0.01)
    with pytest.raises(InputError, match="Row 399 "):
        Scaler.of(x)


@pytest.mark.parametrize("C", [1e-3, 1.0, 100.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("folds", [1, 3])
def test_chunks_give_the_answer_of_the_whole_matrix(folds, dtype, C):
    x, labels, masks = folded(900, 60)
    order, masks = labels.argsort(), masks[:, :folds]  # so that a chunk holds one class
    x, labels = x[order].to(dtype), labels[order]
    whole, chunked = (fit_logistic(source, labels, masks, C) for source in (x, Chunked(x, 250)))
    assert (whole.logits.sigmoid() - chunked.logits.sigmoid()).abs().max() < 2e-3
    again = ((x.float()[..., None] - chunked.mean) / chunked.scale * chunked.weight).sum(dim=1)
    assert torch.allclose(again + chunked.bias, chunked.logits, atol=1e-3)


class Calls(TorchFunctionMode):
    """Records each function's name, arguments and result."""

    def __enter__(self):
        self.seen = []
        return super().__enter__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.append((function.__name__, args, result))
        return result


def test_chunks_take_about_one_pass_a_step_and_are_never_held_whole():
    x, labels, _ = folded(20_000, 200)
    with Calls() as calls:
        fit_logistic(x, labels, None, 0.001)
    steps = sum(name == "matmul" and args[0].shape == x.shape for name, args, _ in calls.seen)
    source = Chunked(x.bfloat16(), 1000)
    with Calls() as calls:
        fit_logistic(source, labels, None, 0.001)
    assert 3 < steps < source.passes <= steps + 4
    made = [result.numel() for *_, result in calls.seen if isinstance(result, torch.Tensor)]
    assert max(made) < x.numel()


def test_chunks_that_cannot_be_replayed_are_refused():
    x, labels, _ = folded(100, 5)
    source = Chunked(x[:90], 30)
    source.shape = x.shape
    with pytest.raises(ValueError, match="90 of 100 rows"):
        fit_logistic(source, labels, None, 1)


def test_a_path_gives_each_fit_and_a_rough_one_comes_close():
    (x, labels, masks), grid = folded(2000, 600), [0.001, 0.005, 0.025]
    paths = fit_path(x, labels, masks, grid), fit_path(x, labels, masks, grid, ROUGH)
    for C, exact, rough in zip(grid, *paths, strict=True):
        alone = fit_logistic(x, labels, masks, C).logits
        assert (exact.logits.sigmoid() - alone.sigmoid()).abs().max() < 2e-3
        assert (rough.logits - alone).std() < 0.1 * alone.std()


def test_even_a_rough_fit_is_untouched_by_the_labels_of_other_rows():
    x, labels, masks = folded(600, 300)
    flipped = labels.where(masks[:, 0], 1 - labels)
    first, second = (fit_path(x, y, masks, [0.001, 0.025], ROUGH)[1] for y in (labels, flipped))
    assert torch.equal(first.logits[:, 0], second.logits[:, 0])
    assert not torch.allclose(first.logits[:, 1], second.logits[:, 1], atol=0.1)


def test_no_operator_is_used_that_deterministic_cuda_refuses():
    x, labels, masks = folded(300, 40)
    x[5] *= 1e4
    with Calls() as calls:
        for source in (x, Chunked(x, 100)):
            fit = fit_logistic(source, labels, masks, 0.01)
        auroc(fit.logits.T, labels, masks.T)
        unit_ranks(x[:, 0])
        z = Scaler.of(x)(x)[~wild_rows([x[:, None]], labels)][6:]
        algebra.principal_axes(z, 2)
        directions.fisher(z, labels[7:])
        for direction in ("partial_least_squares", "contrast", "generalised_contrast"):
            getattr(directions, direction)(z, labels[7:], 2)
    # From the documentation of `torch.use_deterministic_algorithms`.
    refused = {"median", "nanmedian", "kthvalue", "histc", "bincount", "put", "scatter_reduce"}
    assert not refused & {name.rstrip("_") for name, *_ in calls.seen}
    sums = [result for name, _, result in calls.seen if name.startswith("cumsum")]
    assert sums and not any(result.is_floating_point() for result in sums)


def test_the_private_operator_is_there_and_products_do_without_it(monkeypatch):
    a, b = torch.randn(700, 600), torch.randn(600, 48)
    if torch.backends.mkldnn.is_available():
        assert torch.allclose(kernels._onednn(a, b), a @ b, atol=1e-3)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    without = runpy.run_path(kernels.__file__)
    assert not without["HAS_ONEDNN"] and torch.equal(without["product"](a, b), a @ b)


@pytest.mark.skipif(not kernels.HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(("width", "calls"), [(2048, 1), (2000, 0)])
def test_with_avx2_only_the_transposes_that_stall_mkl_go_to_onednn(width, calls, monkeypatch):
    x, residual, seen, onednn = torch.randn(600, width), torch.randn(600, 16), [], kernels._onednn
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", False)
    monkeypatch.setattr(kernels, "_onednn", lambda *pair: seen.append(pair) or onednn(*pair))
    assert torch.allclose(kernels.product(x.T, residual), x.T @ residual, atol=1e-3)
    assert len(seen) == calls


def test_allocated_memory_is_given_back():
    tracemalloc.start()
    allocate((2**22,), torch.float32)
    held, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**20 < 2**24 <= most


def test_even_a_rough_fit_is_untouched_by_the_states_of_rows_that_are_hidden_from_it():
    x, labels, visible = folded(900, 300)
    masks = visible & (torch.arange(900)[:, None] % 5 > 0)
    for fold in range(3):
        changed = x.where(visible[:, [fold]], 3 * x.roll(1, dims=1))
        first, second = (
            fit_path(states, labels, masks, [0.001, 0.025], ROUGH, visible)[1].weight[:, fold]
            for states in (x, changed)
        )
        assert (first - second).norm() < 1e-4 * first.norm()
