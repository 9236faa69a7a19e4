"""Layer scoring and the subspace methods against scikit-learn, on real layers side by side."""

from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, parallel_config
from scipy.special import expit
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import plain
from benchmarks.harness import options, race
from layermix import DataSettings, LLMSettings, load_data
from layermix.core.sites import Site
from layermix.datamodules import ActivationDataModule
from layermix.fitting.evaluation import Folds
from layermix.fitting.fitter import Fitter
from layermix.probes import LDA, PLS, SVD
from layermix.probes.layer_scores import LayerScorer, Partition

TWINS = {
    LDA: [LinearDiscriminantAnalysis("lsqr", shrinkage="auto")],
    PLS: [PLSRegression(5, scale=False)],
    SVD: [PCA(100, whiten=True, random_state=0), LogisticRegression()],
}


def splits(partitions: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [
        (np.flatnonzero((p >= 0) & (p != k)), np.flatnonzero(p == k))
        for p in partitions
        for k in range(5)
    ]


def on_all_cores(function: Any, jobs: list[tuple[Any, ...]]) -> list[Any]:
    """scikit-learn at its best: single-threaded fits, one process a core."""
    with parallel_config("loky", inner_max_num_threads=1):
        return Parallel(-1)(delayed(function)(*job) for job in jobs)


def scoring(x: np.ndarray, labels: np.ndarray, partitions: list[np.ndarray], rounds: int) -> None:
    data = ActivationDataModule(x[:, None], labels)
    own = [Partition(folds, folds >= 0) for folds in partitions]
    jobs = [(x, labels, *pair) for pair in splits(partitions)]
    contenders = {
        "layermix": lambda: LayerScorer(data, own)([Site(0)], 0.001),
        "scikit-learn, single-threaded on all cores": partial(
            on_all_cores, plain.probabilities, jobs
        ),
    }
    ours, _ = race(f"{len(jobs)} fits at {x.shape[0]} × {x.shape[1]}", contenders, rounds).values()
    train, test = splits(partitions)[0]
    exact = make_pipeline(
        StandardScaler(), LogisticRegression(alpha=1000, solver="newton-cg", tol=1e-8)
    )
    expected = exact.fit(x[train].astype(float), labels[train]).predict_proba(x[test])[:, 1]
    print(
        "  worst error against a converged float64 fit "
        f"{np.abs(expit(ours.logits[0, test]) - expected).max():.1e}"
    )


def solved(kind: type, data: ActivationDataModule) -> float:
    logits = Fitter().predict(Fitter().fit(kind(), data), data).logits
    return roc_auc_score(data.labels[data.predict_rows], logits)


def twin(
    kind: type, x: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> float:
    model = make_pipeline(StandardScaler(), *TWINS[kind]).fit(x[train], labels[train])
    return roc_auc_score(labels[test], getattr(model, "decision_function", model.predict)(x[test]))


def subspace(kind: type, x: np.ndarray, labels: np.ndarray, outer: np.ndarray, rounds: int) -> None:
    jobs = [(kind, x, labels, *pair) for pair in splits([outer])]
    data = ActivationDataModule(x[:, None], labels)
    contenders = {
        "layermix": lambda: [solved(kind, data.subset(*pair)) for pair in splits([outer])],
        "scikit-learn, single-threaded on all cores": partial(on_all_cores, twin, jobs),
    }
    if kind is not LDA:  # minutes, and slower than the above
        contenders["scikit-learn as installed"] = lambda: [twin(*job) for job in jobs]
    areas = race(f"{kind.__name__}, five folds at {x.shape[0]} × {x.shape[1]}", contenders, rounds)
    print(f"  AUROC {', '.join(f'{np.mean(found):.4f}' for found in areas.values())}")


if __name__ == "__main__":
    given = options(__doc__, rounds=3, only="scoring LDA PLS SVD")
    data = load_data(
        DataSettings(source=given.source), LLMSettings(given.model, dtype="float32", format="plain")
    )
    wide = data.activations.read([Site(layer) for layer in range(15, 23)]).flatten(1).numpy()
    folds = Folds.split(data.labels, data.groups, data.cv, 0)
    outer = folds.outer.folds
    if "scoring" in given.only:
        for partitions in ([outer, *(inner.folds for inner in folds.inner)], [outer]):
            scoring(
                wide[:, : 7 * data.activations.width].copy(), data.labels, partitions, given.rounds
            )
    for kind in TWINS:
        if kind.__name__ in given.only:
            rounds = 1 if kind is LDA else given.rounds
            subspace(kind, wide[:4000, :4096].copy(), data.labels[:4000], outer[:4000], rounds)
