"""The folder of a run. No run overwrites another."""

import itertools
import json
import logging
import platform
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout
from pandas import DataFrame, Series

from layermix.core.files import atomically, digest, remove_abandoned
from layermix.core.formats import FORMAT_VERSION
from layermix.core.processes import Processes
from layermix.core.sites import Origin
from layermix.reporting.dashboard import log_findings, log_summary, wandb_run
from layermix.reporting.findings import Findings
from layermix.reporting.page import write_report
from layermix.reporting.settings import WandbSettings
from layermix.sources.examples import Examples
from layermix.sources.writing import write_table

RESULTS = "results.json"
WORK = "unfinished"
LIBRARIES = ("torch", "lightning", "transformers", "scikit-learn", "layermix")

log = logging.getLogger(__name__)


class RunFolder:
    """Where a command writes, with its W&B run. Only the first process writes."""

    def __init__(self, command: str, path: Path, source: str, logger: Any, log_text: bool) -> None:
        self.command, self.path, self.work = command, path, path / WORK
        self.source, self.logger, self.log_text = source, logger, log_text
        self.timings: dict[str, float] = {}

    @classmethod
    @contextmanager
    def opened(
        cls,
        command: str,
        name: str,
        config: dict[str, Any],
        content: object,
        processes: Processes | None = None,
    ) -> Iterator[Self]:
        """Hold the folder that `config` asks for, resuming a run of the same `content`."""
        source, wandb = Path(config["data"]["source"]), WandbSettings(**config["wandb"])
        if source.name.startswith("<"):  # data in memory
            source = Path("frame")
        default = Path("runs", f"{source.stem.replace(' ', '-')}-{name}".lower())
        identity = digest(({**config, "output": None, "wandb": None}, content))
        logger = None
        with ExitStack() as stack:

            def open_folder() -> Path:
                nonlocal logger
                folder = stack.enter_context(claim(Path(config["output"] or default), identity))
                if (folder / "config.yaml").exists():
                    log.info("Resuming the unfinished run in %s", folder)
                with atomically(folder / "config.yaml") as partial:
                    partial.write_bytes(yaml.safe_dump(config, sort_keys=False, encoding="utf-8"))
                logger = stack.enter_context(wandb_run(wandb, folder, config, job_type=command))
                return folder

            path = (processes or Processes()).on_first(open_folder)
            yield cls(command, path, source.name, logger, wandb.log_text)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - start, 3)

    def write_predictions(self, columns: Mapping[str, Sequence[Any]]) -> DataFrame:
        write_table(self.path / "predictions.csv", columns)
        return DataFrame(
            {name: Series(cells, dtype=object).infer_objects() for name, cells in columns.items()}
        )

    def publish(self, sections: Sequence[Findings], origin: Origin | None) -> None:
        """Write the tables, figures and page, and log them."""
        about = self.source + (f", read by {Path(origin.model).name}" if origin else "")
        command = shlex.join(["layermix", self.command, "--config", str(self.path / "config.yaml")])
        with self.timed("report"):
            write_report(sections, self.path, about, command)
            if self.logger:
                log_findings(self.logger, sections, self.path, self.log_text)

    def finish(
        self, results: dict[str, Any], examples: Examples, origin: Origin | None
    ) -> dict[str, Any]:
        """Write `results.json`, which marks the run as finished, and return its content."""
        results = results | {
            "rows": len(examples),
            "groups": len(set(examples.groups)),
            "left_out": examples.left_out,
        }
        if examples.splits is not None:
            results |= {
                "splits": dict(Counter(examples.splits.tolist())),
                "crossing_groups": examples.crossing_groups,
            }
        if self.logger:
            log_summary(self.logger, results)
        about = {
            "llm": origin
            and {key: value for key, value in asdict(origin).items() if key != "canary"},
            "versions": {
                "python": platform.python_version(),
                **{n: _version(n) for n in LIBRARIES},
            },
            "timings": self.timings,
        }
        text = json.dumps({"format_version": FORMAT_VERSION} | results | about, indent=2)
        with atomically(self.path / RESULTS) as partial:
            partial.write_text(text + "\n")
        return json.loads(text)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # a checkout that is not installed
        return None


@contextmanager
def claim(requested: Path, identity: str) -> Iterator[Path]:
    """Hold `requested`, or its first numbered sibling that is free or can be resumed.

    A folder can be resumed if an unfinished run with the same `identity` left it, and no live one
    holds it. The run's work folder is removed once it has written its results.
    """
    requested = requested.expanduser()
    if requested.name in ("", ".."):
        requested = requested.resolve()
    siblings = (requested.with_name(f"{requested.name}-{n}") for n in itertools.count(2))
    for folder in itertools.chain([requested], siblings):
        marker = folder / WORK / f"{identity}.run"
        if not _is_open(folder, marker):
            continue
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / WORK / "lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            if not _is_open(folder, marker):  # another run came and went before the lock was ours
                continue
            marker.touch()
            remove_abandoned(folder)
            yield folder
        if (folder / RESULTS).exists():
            shutil.rmtree(folder / WORK)
        return


def _is_open(folder: Path, marker: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    if marker.exists():
        return not (folder / RESULTS).exists()
    return all(path in (marker.parent, marker.parent / "lock") for path in folder.rglob("*"))
