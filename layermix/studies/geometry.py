"""Is the signal a mean shift? (Sections 3.1 and 3.2, Appendices C and G, Figure 1.)"""

import numpy as np
import torch
from pandas import DataFrame
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from layermix.datamodules import ActivationDataModule
from layermix.numerics.algebra import principal_axes
from layermix.numerics.directions import centred_classes, mean_shift
from layermix.numerics.scaler import Scaler
from layermix.probes import LDA, MLP, SVD, Unregularized
from layermix.probes.base import PAPER_C
from layermix.probes.selectors import cohens_d
from layermix.reporting.findings import Exhibit, Findings, Plot
from layermix.studies.lab import Lab
from layermix.studies.view import logits_of

CLASSES = ("factual", "hallucinated")
SPECTRUM, POINTS = 100, 3000


def geometry(lab: Lab) -> Findings:
    view, data = lab.view, lab.data
    along, removed, networks, shares = [], [], np.empty(len(view.x)), []
    for fold, (train, x) in enumerate(view.standardised()):
        projection, rest = _decompose(x, view.labels, train)
        along.append(projection)
        removed.append(logits_of(rest, view.labels, train))
        test = view.tests[fold] & view.tame
        shares.append(float(projection[test].var() / x[test].var(dim=0).sum()))
        left = ActivationDataModule(
            rest[:, None], data.labels, data.groups, cv=data.cv, seed=data.seed
        )
        left = left.subset(train.cpu().numpy(), lab.evaluation.outer.tests[fold])
        network = lab.fitter.fit(MLP(), left, None, f"geometry/fold_{fold}")
        networks[left.predict_rows] = lab.fitter.predict(network, left).logits

    by_fold = {
        "L2-LR": view.l2lr(),
        "Unregularised LR": view.fitted(Unregularized(**view.at), ~view.tests),
        "Shrinkage LDA": view.fitted(LDA(**view.at), ~view.tests),
        "ZCA, then L2-LR": view.fitted(SVD(None, PAPER_C, **view.at), ~view.tests),
        "Mean shift only": torch.stack(along),
        "Mean shift only, unscaled states": torch.stack(
            [_decompose(view.x, view.labels, train)[0] for train in view.trains]
        ),
        "Mean shift removed, L2-LR": torch.stack(removed),
    }
    scores = {name: view.held_out(logits) for name, logits in by_fold.items()}
    metrics = lab.evaluation.measure(scores | {"Mean shift removed, MLP": networks}).metrics
    frame = DataFrame({"probe": name, **row._asdict()} for name, row in metrics.items()).iloc[:, :4]
    frame["note"] = np.where(
        frame["probe"] == "Mean shift removed, L2-LR", "Chance by construction", ""
    )
    full, _, shrunk, _, alone, _, linear, network = frame["auroc"]

    projection = torch.from_numpy(scores["Mean shift only"])[view.tame.cpu()]
    x, labels = view.tame_data
    x = Scaler.of(view.x)(x)
    spectra, correlation = _spectra(x, labels)
    gap = full - alone
    summary = {
        "cohens_d": cohens_d(projection, labels.cpu()),
        "variance_share": np.mean(shares),
        "fisher_gap": gap,
        "gap_closed_by_shrinkage": (shrunk - alone) / gap if gap > 0.005 else np.nan,
        "spectra_correlation": correlation,
    }
    return Findings(
        "Geometry",
        f"At {lab.where}, the mean shift alone gives an AUROC of {alone:.3f}, against {full:.3f} "
        f"for L2-LR. Without it L2-LR gets {linear:.3f}, which is chance by construction, and an "
        f"MLP gets {network:.3f}.",
        [
            Exhibit(
                "geometry",
                "Removing the training mean shift makes the training centroids equal, so the best "
                "linear probe is zero whatever the data. Only the MLP shows whether anything is "
                "left.",
                frame,
                Plot(
                    "intervals",
                    "auroc",
                    "probe",
                    "AUROC, with its 95% interval",
                    low="auroc_low",
                    high="auroc_high",
                    level=("Chance", 0.5),
                ),
            ),
            Exhibit(
                "geometry_summary",
                "Cohen's d and the share of variance are of held-out rows along the mean shift. "
                "The Fisher gap is L2-LR minus the mean shift alone.",
                DataFrame([summary]),
            ),
            _normality(projection.double().numpy(), labels.cpu().numpy()),
            spectra,
            _projection(x, labels),
        ],
    )


def _decompose(x: Tensor, labels: Tensor, train: Tensor) -> tuple[Tensor, Tensor]:
    """(row,) positions along the training rows' mean shift, and (row, width) what is left."""
    unit = F.normalize(mean_shift(x[train], labels[train]), dim=0)
    projection = x @ unit
    return projection, x - projection[:, None] * unit


def _normality(projection: np.ndarray, labels: np.ndarray) -> Exhibit:
    rows = []
    for label, name in enumerate(CLASSES):
        values = projection[labels == label]
        p_value = stats.normaltest(values).pvalue if len(values) >= 20 else np.nan
        shape = {"skewness": stats.skew(values), "excess_kurtosis": stats.kurtosis(values)}
        rows.append({"class": name, **shape, "p_value": p_value})
    caption = "Normality along the mean shift, by the D'Agostino-Pearson test."
    return Exhibit("geometry_normality", caption, DataFrame(rows))


def _spectra(x: Tensor, labels: Tensor) -> tuple[Exhibit, float]:
    classes = centred_classes(x, labels)
    spectra = [principal_axes(rows, SPECTRUM)[0].square().cpu() / len(rows) for rows in classes]
    count = min(map(len, spectra))
    frame = DataFrame(
        {"class": name, "component": index, "variance": value}
        for name, spectrum in zip(CLASSES, spectra, strict=True)
        for index, value in enumerate(spectrum[:count].tolist(), 1)
    )
    plot = Plot(
        "lines", "component", "variance", "Principal component", "Variance", by="class", log_y=True
    )
    correlation = float(torch.stack([spectrum[:count] for spectrum in spectra]).corrcoef()[0, 1])
    caption = "Each class's leading eigenvalues."
    return Exhibit("geometry_spectra", caption, frame, plot, shown=False), correlation


def _projection(x: Tensor, labels: Tensor) -> Exhibit:
    projection, rest = _decompose(x, labels, torch.ones_like(labels, dtype=torch.bool))
    across = rest @ principal_axes(rest, 1)[1][:, 0]
    frame = DataFrame(
        {
            "class": np.array(CLASSES)[labels.cpu()],
            "mean_shift": projection.cpu(),
            "residual": across.cpu(),
        }
    ).sample(min(POINTS, len(x)), random_state=0)
    frame = frame.sort_values("class", kind="stable")
    axes = "Along the mean shift", "First principal component of the rest"
    plot = Plot("scatter", "mean_shift", "residual", *axes, by="class")
    return Exhibit(
        "geometry_projection",
        "Standardised states in two dimensions, with axes from all rows.",
        frame,
        plot,
        shown=False,
    )
