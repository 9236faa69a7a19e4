"""The W&B run of a job: offline unless the user asks, and free of their text unless they ask."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from sklearn.metrics import precision_recall_curve, roc_curve

from layermix.datamodules.errors import InputError
from layermix.report import Report

MAX_POINTS = 2000


@dataclass(frozen=True)
class WandbSettings:
    """Logging to Weights & Biases.

    Args:
        mode: The default is $WANDB_MODE, else `offline`, which uploads nothing.
        project: The default is $WANDB_PROJECT, else `layermix`.
        entity: The user or team that owns the project.
        log_text: Include the prompts and responses of the worst errors.
    """

    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    log_text: bool = False

    @property
    def chosen_mode(self) -> str:
        mode = self.mode or os.environ.get("WANDB_MODE") or "offline"
        return {"dryrun": "offline", "run": "online"}.get(mode, mode)

    def check(self) -> None:
        """W&B would prompt, or fail, only when the run first logs."""
        if self.chosen_mode not in ("online", "offline", "disabled"):
            raise InputError("WANDB_MODE must be online, offline or disabled.")
        if self.chosen_mode == "online":
            import wandb

            if not wandb.login(prompt=False, verify=False):
                raise InputError(
                    "W&B is set to online, but you are not logged in. Run `wandb login`, set "
                    "WANDB_API_KEY, or pass --wandb.mode offline."
                )


@contextmanager
def wandb_run(
    settings: WandbSettings, folder: Path, config: dict[str, Any]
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
            dir=folder,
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


def log_tables(logger: WandbLogger, tables: dict[str, dict[str, list[Any]]], folder: Path) -> None:
    """Log `tables`, and every figure of the run in `folder`."""
    for name, columns in tables.items():
        logger.log_metrics({f"tables/{name}": _table(columns)})
    for figure in sorted(folder.glob("figures/*.png")):
        logger.log_image(f"figures/{figure.stem}", [str(figure)])


def log_report(logger: WandbLogger, report: Report, folder: Path, log_text: bool) -> None:
    """Fill the dashboard from a finished run whose files lie in `folder`."""
    import wandb

    tables, labels, scores = report.tables(), report.examples.labels, report.scores
    log_tables(logger, tables | {"worst_errors": report.worst_errors(log_text)}, folder)

    fpr, tpr, _ = roc_curve(labels, scores)
    precision, recall, _ = precision_recall_curve(labels, scores)
    lines = {
        "layers": ("AUROC by layer", tables["layers"]),
        "roc": ("ROC", {"false-positive rate": _thin(fpr), "recall": _thin(tpr)}),
        "pr": ("Precision and recall", {"recall": _thin(recall), "precision": _thin(precision)}),
    }
    panels: dict[str, Any] = {}
    for name, (title, columns) in lines.items():
        x, y, *_ = columns
        panels[f"curves/{name}"] = wandb.plot.line(_table(columns), x, y, title=title)
    for label, name in enumerate(("factual", "hallucinated")):
        sample = _table({"score": _thin(np.sort(scores[labels == label]))})
        panels[f"scores/{name}"] = wandb.plot.histogram(sample, "score", title=f"Scores: {name}")

    summary = report.summary()
    summary["auroc_low"], summary["auroc_high"] = summary.pop("auroc_interval")
    for section in ("baselines", "controls"):
        summary |= {f"{section}/{key}": value for key, value in summary.pop(section).items()}
    logger.log_metrics(panels)
    logger.experiment.summary.update(summary)
    artifact = wandb.Artifact("detector", type="model")
    for file in sorted((folder / "detector").iterdir()):
        artifact.add_file(str(file))
    logger.experiment.log_artifact(artifact)


def _table(columns: dict[str, list[Any]]) -> Any:
    import wandb

    return wandb.Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _thin(values: np.ndarray) -> list[float]:
    """Evenly spaced values, the first and last among them."""
    picks = np.linspace(0, len(values) - 1, min(len(values), MAX_POINTS)).round().astype(int)
    return values[picks].tolist()
