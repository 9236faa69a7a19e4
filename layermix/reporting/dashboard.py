"""The W&B run of a job: offline unless the user asks, and free of their text unless they ask."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from pandas import DataFrame
from sklearn.metrics import precision_recall_curve, roc_curve

from layermix.core.errors import InputError
from layermix.reporting.findings import PRIVATE, Findings
from layermix.reporting.settings import WandbSettings

MAX_POINTS = 2000


@contextmanager
def wandb_run(
    settings: WandbSettings,
    folder: Path,
    config: dict[str, Any],
    run_id: str | None = None,
    job_type: str | None = None,
) -> Iterator[WandbLogger | None]:
    """A logger whose run lies in `folder` and ends with the block, or None if disabled."""
    mode = settings.chosen_mode
    if mode == "disabled":
        yield None
        return
    if mode == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    try:
        run = wandb.init(
            name=folder.name,
            dir=folder.resolve(),
            project=settings.project or os.environ.get("WANDB_PROJECT", "layermix"),
            entity=settings.entity,
            mode="online" if mode == "online" else "offline",
            config=config,
            # The console may show users' text, and their git repository is none of W&B's business.
            settings=wandb.Settings(
                console="off", disable_git=True, save_code=False, silent=mode == "offline"
            ),
        )
    except wandb.Error as error:
        raise InputError(f"W&B did not start: {error} Or pass --wandb.mode offline.") from error
    with run:
        yield WandbLogger(experiment=run)


def log_findings(
    logger: WandbLogger, sections: Sequence[Findings], folder: Path, log_text: bool
) -> None:
    """Every table, and every figure as `folder` has it."""
    for table in (table for section in sections for table in section.tables):
        frame = table.frame if log_text else table.frame.drop(columns=PRIVATE, errors="ignore")
        logger.log_metrics({f"tables/{table.name}": _table(frame)})
        if table.plot:
            logger.log_image(
                f"figures/{table.name}", [str(folder / "figures" / f"{table.name}.png")]
            )


def log_summary(logger: WandbLogger, results: dict[str, Any]) -> None:
    """One level of nesting becomes `section/name`, so that runs line up in W&B's tables."""
    for key, value in results.items():
        nested = {f"{key}/{k}": v for k, v in value.items()} if isinstance(value, dict) else None
        logger.experiment.summary.update(nested or {key: value})


def log_detector(
    logger: WandbLogger, layers: DataFrame, labels: np.ndarray, scores: np.ndarray, detector: Path
) -> None:
    """Interactive panels of a probe's out-of-fold scores, and its detector as an artifact."""
    import wandb

    fpr, tpr, _ = roc_curve(labels, scores)
    precision, recall, _ = precision_recall_curve(labels, scores)
    lines = {
        "layers": ("AUROC by layer", layers),
        "roc": ("ROC", {"false-positive rate": _thin(fpr), "recall": _thin(tpr)}),
        "pr": ("Precision and recall", {"recall": _thin(recall), "precision": _thin(precision)}),
    }
    panels: dict[str, Any] = {}
    for name, (title, columns) in lines.items():
        x, y, *_ = columns
        panels[f"curves/{name}"] = wandb.plot.line(_table(DataFrame(columns)), x, y, title=title)
    for label, name in enumerate(("factual", "hallucinated")):
        sample = _table(DataFrame({"score": _thin(np.sort(scores[labels == label]))}))
        panels[f"scores/{name}"] = wandb.plot.histogram(sample, "score", title=f"Scores: {name}")
    logger.log_metrics(panels)
    artifact = wandb.Artifact("detector", type="model")
    for file in sorted(detector.iterdir()):
        artifact.add_file(str(file))
    logger.experiment.log_artifact(artifact)


def _table(frame: DataFrame) -> Any:
    import wandb

    return wandb.Table(
        list(frame), frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    )


def _thin(values: np.ndarray) -> list[float]:
    """Evenly spaced values, the first and last among them."""
    picks = np.linspace(0, len(values) - 1, min(len(values), MAX_POINTS)).round().astype(int)
    return values[picks].tolist()
