"""Directions in standardised (row, width) `x` that may separate (row,) `labels`."""

import numpy as np
import torch
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression

from layermix.numerics.algebra import (
    conjugate_gradients,
    gram_norm_squared,
    principal_axes,
    random_block,
    ritz_pairs,
)

CONTRAST_RANK = 1000


def mean_shift(x: Tensor, labels: Tensor) -> Tensor:
    """(width,) δ, from the factual centroid to the hallucinated one."""
    positive = labels.to(x)
    return (positive / positive.sum() - (1 - positive) / (1 - positive).sum()) @ x


def centred_classes(x: Tensor, labels: Tensor) -> list[Tensor]:
    """The factual rows and the hallucinated rows, each about its own mean."""
    return [rows.sub_(rows.mean(dim=0)) for rows in (x[labels == 0], x[labels == 1])]


def fisher(x: Tensor, labels: Tensor) -> Tensor:
    """(width,) Σ⁻¹δ, with each class's covariance shrunk by Ledoit and Wolf as in scikit-learn."""
    parts, diagonal = [], torch.zeros_like(x[0])
    for rows in centred_classes(x, labels):
        variance = rows.square().mean(dim=0)
        variance = variance.where(variance > 1e-10, 1)
        shrinkage, level = _ledoit_wolf(rows * variance.rsqrt())
        diagonal += len(rows) / len(x) * shrinkage * level * variance
        parts.append(rows.mul_(((1 - shrinkage) / len(x)).sqrt()))

    def covariance(v: Tensor) -> Tensor:
        return (diagonal + 1e-7) * v + sum(rows @ v @ rows for rows in parts)

    return conjugate_gradients(covariance, mean_shift(x, labels), steps=1000)


def _ledoit_wolf(z: Tensor) -> tuple[Tensor, Tensor]:
    """How far to shrink the covariance of centred `z`, and towards what multiple of I."""
    (rows, width), lengths = z.shape, z.square().sum(dim=1)
    level, norm = lengths.mean() / width, gram_norm_squared(z) / rows**2
    noise, distance = (lengths.square().mean() - norm) / rows, norm - width * level**2
    return (noise / distance.clamp_min(1e-30)).clamp(0, 1), level


def partial_least_squares(x: Tensor, labels: Tensor, k: int) -> Tensor:
    """(width,) PLS regression weights. With one target, k components are k conjugate steps."""
    return conjugate_gradients(lambda v: x @ v @ x, mean_shift(x, labels), k)


def contrast(x: Tensor, labels: Tensor, k: int, alpha: float = 1.0) -> tuple[Tensor, Tensor]:
    """Eigenpairs of C₁ − αC₀, descending, of which the `k` at each end have converged."""
    factual, hallucinated = centred_classes(x, labels)

    def difference(v: Tensor) -> Tensor:
        first, second = (rows.T @ (rows @ v) / len(rows) for rows in (hallucinated, factual))
        return first - alpha * second

    return ritz_pairs(difference, random_block(x, x.shape[1], k + 6), steps=16)


def generalised_contrast(x: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The leading `k` solutions of (C₁ − C₀)w = λ(C₁ + C₀)w, within the leading axes of the sum."""
    factual, hallucinated = (rows / len(rows) ** 0.5 for rows in centred_classes(x, labels))
    singular, axes = principal_axes(torch.cat([factual, hallucinated]), CONTRAST_RANK)
    whiten = axes / (singular.square() + 1e-6 * singular.square().mean()).sqrt()
    factual, hallucinated = factual @ whiten, hallucinated @ whiten
    values, vectors = torch.linalg.eigh(hallucinated.T @ hallucinated - factual.T @ factual)
    return values.flip(0)[:k], whiten @ vectors.flip(1)[:, :k]


def rank_neurons(x: Tensor, labels: Tensor, C: float) -> Tensor:
    """(width,) neurons by their absolute weight under an L1 penalty, largest first (Appendix H).

    Those with no weight follow in the order in which a weaker penalty would admit them.
    """
    features, targets = x.cpu().numpy(), labels.cpu().numpy()
    model = LogisticRegression(alpha=1 / C, l1_ratio=1)
    residuals = model.fit(features, targets).predict_proba(features)[:, 1] - targets
    pull = np.abs(residuals.astype(features.dtype) @ features)
    return torch.from_numpy(np.lexsort((-pull, -np.abs(model.coef_[0])))).to(x.device)
