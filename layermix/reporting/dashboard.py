"""The W&B run of a job: offline unless the user asks, and free of their text unless they ask."""

import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers import WandbLogger
from pandas import DataFrame
lazy import wandb

from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.detection.stored import LOCATION
from layermix.numerics.metrics import auroc
from layermix.reporting.detector import curves
from layermix.reporting.findings import PRIVATE, Findings
from layermix.reporting.settings import WandbSettings

MAX_POINTS = 2000
_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+""")
_ENVIRONMENT = threading.Lock()


@contextmanager
def wandb_run(
    settings: WandbSettings,
    folder: Path,
    config: dict[str, Any],
    run_id: str | None = None,
    job_type: str | None = None,
) -> Iterator[WandbLogger | None]:
    """A logger whose run lies in `folder` and ends with the block, or None if disabled.

    The same `run_id` continues the same run. By default it is one that the folder keeps.
    """
    mode = settings.chosen_mode
    if mode == "disabled":
        yield None
        return
    # The console may show users' text. The metadata holds the command line and local paths.
    discreet = wandb.Settings(
        console="off",
        disable_git=True,
        disable_job_creation=True,
        program="layermix",
        save_code=False,
        x_disable_meta=True,
        silent=mode == "offline",
    )
    try:
        with _environment(**{"WANDB_ERROR_REPORTING": "false"} if mode == "offline" else {}):
            run = wandb.init(
                id=run_id or _kept_id(folder),
                resume="allow",
                reinit="create_new",  # the caller may have a run of their own
                name=folder.name,
                group=settings.group_for(folder),
                job_type=job_type,
                dir=folder.resolve(),
                project=settings.project or os.environ.get("WANDB_PROJECT", "layermix"),
                entity=settings.entity,
                mode="online" if mode == "online" else "offline",
                config=_without_folders(config),
                settings=discreet,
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
        _log_table(logger, f"tables/{table.name}", frame)
        if table.plot:
            logger.log_image(
                f"figures/{table.name}", [str(folder / "figures" / f"{table.name}.png")]
            )


def log_summary(logger: WandbLogger, results: dict[str, Any]) -> None:
    """One level of nesting becomes `section/name`, so that runs line up in W&B's tables."""
    for key, value in _without_folders(results).items():
        nested = {f"{key}/{k}": v for k, v in value.items()} if isinstance(value, dict) else None
        logger.experiment.summary.update(nested or {key: value})


def log_folds(
    logger: WandbLogger, scores: Mapping[str, np.ndarray], labels: np.ndarray, folds: np.ndarray
) -> None:
    """Each method's AUROC against the fold. W&B can average these over the runs of a group."""
    run = logger.experiment
    run.define_metric("fold", hidden=True, summary="none")
    run.define_metric("auroc_by_fold/*", step_metric="fold", summary="none")
    stacked = torch.tensor(np.stack(list(scores.values())))
    for fold in np.unique(folds[folds >= 0]).tolist():
        areas = auroc(stacked[:, folds == fold], torch.tensor(labels[folds == fold])).tolist()
        run.log(
            {"fold": fold} | {f"auroc_by_fold/{k}": a for k, a in zip(scores, areas, strict=True)}
        )


def log_detector(
    logger: WandbLogger,
    layers: DataFrame | None,
    labels: np.ndarray,
    scores: np.ndarray,
    detector: Path | None,
) -> None:
    """Interactive panels of a probe's held-out scores, and its detector as an artifact."""
    if layers is not None:
        _log_table(
            logger, "curves/layers", layers, "line", "layer", "auroc", title="AUROC by layer"
        )
    for exhibit in curves(scores, labels):
        roc = exhibit.frame[["false_positive_rate", "recall"]]
        pr = exhibit.frame[["recall", "precision"]].dropna()
        _log_table(logger, "curves/roc", roc, "line", *roc, title="ROC")
        _log_table(logger, "curves/pr", pr, "line", *pr, title="Precision and recall")
    for label, name in enumerate(("factual", "hallucinated")):
        sample = DataFrame({"score": _thin(np.sort(scores[labels == label]))})
        _log_table(logger, f"scores/{name}", sample, "histogram", "score", title=f"Scores: {name}")
    if detector:
        _log_artifact(logger.experiment, detector)


def _log_table(
    logger: WandbLogger, key: str, frame: DataFrame, chart: str = "", *axes: str, title: str = ""
) -> None:
    """As a table, or as the `chart` of `wandb.plot` over the columns `axes`."""
    run = logger.experiment
    cells = frame.astype(object).where(frame.notna(), None)
    for name in cells.columns.difference(PRIVATE):
        cells[name] = np.fromiter(map(_without_folders, cells[name]), object)
    rows = [[json.dumps(c) if isinstance(c, list) else c for c in row] for row in cells.to_numpy()]
    table = wandb.Table(list(frame), rows)
    # Unless it is a file of the run already, it becomes an artifact, at an absolute path.
    table.bind_to_run(run, key, run.step)
    run.log({key: getattr(wandb.plot, chart)(table, *axes, title=title) if chart else table})


def _log_artifact(run: Any, detector: Path) -> None:
    """Its paths are uploaded, so they are relative: offline, to the run folder, which may move."""
    artifact = wandb.Artifact("detector", type="model")
    local = shutil.ignore_patterns(LOCATION)
    copy = shutil.copytree(detector, Path(run.dir, "detector"), ignore=local, dirs_exist_ok=True)
    for file in sorted(copy.iterdir()):
        entry = artifact.add_file(str(file), skip_cache=True, policy="immutable")
        entry.local_path = os.path.relpath(file, run.settings.root_dir if run.offline else None)
        # An upload from another folder skips the artifact, but finds the run's own files.
        run.save(file, base_path=run.dir, policy="end", glob=False)
    with _environment(WANDB_DATA_DIR=run.settings.sync_dir):  # the default may not be writable
        run.log_artifact(artifact)


def _kept_id(folder: Path) -> str:
    path = folder / "wandb" / "run_id"
    if not path.exists():
        with atomically(path) as partial:
            partial.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    return path.read_text()


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """W&B takes some settings only from the environment, and leaves its own address there."""
    with _ENVIRONMENT:
        before = {name: os.environ.get(name) for name in [*variables, "WANDB_SERVICE"]}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def _without_folders(value: Any) -> Any:
    """`value` with each absolute path cut to its last name."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str | Path):
        return value
    path = Path(value)
    # A template may start with a slash too, as in "/no_think {prompt}".
    if path.is_absolute() and (len(path.parts) > 2 or os.access(path, os.F_OK)):
        return path.name
    return _FOLDERS.sub("", str(value))


def _thin(values: np.ndarray) -> list[float]:
    """Evenly spaced values, the first and last among them."""
    picks = np.linspace(0, len(values) - 1, min(len(values), MAX_POINTS)).round().astype(int)
    return values[picks].tolist()
