"""Finished runs, side by side."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pandas import DataFrame, json_normalize

from layermix.commands.outputs import require_new
from layermix.core.errors import InputError
from layermix.core.formats import FORMAT_VERSION
from layermix.reporting.findings import Exhibit, Findings
from layermix.reporting.paper import MARKUP, write_exhibit
from layermix.sources.tables import SUFFIXES

RESULTS, CONFIG = "results.json", "config.yaml"
# These say where a run's files went, and nothing of how it was measured.
INCIDENTAL = ("format_version", "output", "cache_dir", "wandb", "name")

log = logging.getLogger(__name__)


def runs(folders: Sequence[str | Path], /, *, output: str | Path | None = None) -> Findings:
    """Put finished runs side by side, with the options in which they differ.

    Args:
        folders: Run folders of `train`, `evaluate`, `compare` or `study`. Any other folder stands
            for the runs below it.
        output: A new file for the table: LaTeX (.tex), Markdown (.md), CSV or another table format.

    Returns:
        The table `runs`, with a line for each run, or for each of its methods or studies.
    """
    path = Path(output).expanduser() if output else None
    if path:
        require_new(path)
        if path.suffix.lower() not in (suffixes := [*MARKUP, *SUFFIXES]):
            raise InputError(f"--output {path} must end in {', '.join(suffixes)}.")
    found = _finished([folders] if isinstance(folders, str | Path) else folders)
    common = os.path.commonpath([folder.parent for folder in found])
    options = _differing([_options(folder) for folder in found])
    measured = [_lines(folder) for folder in found]
    frame = DataFrame(
        {"run": folder.relative_to(common).as_posix(), **own, **line}
        for folder, own, lines in zip(found, options, measured, strict=True)
        for line in lines
    )
    first = ["run", *dict.fromkeys(name for own in options for name in own)]
    frame = frame[[*first, *(name for name in frame if name not in first)]]
    if "rows" in frame:
        frame = frame.astype({"rows": "Int64"})  # a study has none
    caption = "Finished runs, with the options in which they differ."
    table = Exhibit("runs", caption, frame.dropna(axis="columns", how="all"))
    if path:
        write_exhibit(table, path)
    return Findings("Runs", f"{len(found)} finished run{'s' * (len(found) > 1)}.", [table])


def _finished(folders: Sequence[str | Path]) -> list[Path]:
    if not folders:
        raise InputError("Name at least one run folder, or a folder that holds some.")
    found: list[Path] = []
    for given in folders:
        folder = Path(given).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"{given} is not a folder. Name a run folder, or one that holds some.")
        if not (below := list(_below(folder))):
            raise InputError(
                f"{given} holds no finished run: there is no {RESULTS}. To finish a run that "
                "stopped, repeat its command."
            )
        found += below
    return list(dict.fromkeys(found))


def _below(folder: Path) -> Iterator[Path]:
    if (folder / RESULTS).is_file():
        yield folder
    elif (folder / CONFIG).is_file() and (folder / "unfinished").is_dir():
        log.warning("Leaving out %s, which is unfinished.", folder)
    else:
        for child in sorted(folder.glob("[!.]*/")):
            yield from _below(child)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except ValueError, yaml.YAMLError:
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged, or not from layermix. Leave its folder out.")
    return content


def _lines(folder: Path) -> list[dict[str, Any]]:
    results = _read(folder / RESULTS)
    if (version := results.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        fix = "Upgrade layermix." if version else "Leave its folder out."
        raise InputError(f"{folder / RESULTS} has no format that this layermix reads. {fix}")
    if "studies" in results:
        return [{"study": name, "note": said} for name, said in results["studies"].items()]
    if "methods" in results:
        return [
            {"method": name, "rows": results.get("rows"), "auroc": area}
            for name, area in results["methods"].items()
        ]
    low, high = results.get("auroc_interval") or (None, None)
    line = {"method": results.get("probe"), "rows": results.get("rows")}
    line |= {"auroc": results.get("auroc"), "auroc_low": low, "auroc_high": high}
    line |= {key: results.get(key) for key in ("auprc", "f1", "span_f1")}
    return [line | {f"auroc_{key}": area for key, area in results.get("controls", {}).items()}]


def _options(folder: Path) -> dict[str, Any]:
    """Under the names of their flags."""
    config = _read(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    options = json_normalize({key: value for key, value in config.items() if key not in INCIDENTAL})
    return {name.replace(".init_args", ""): cells.item() for name, cells in options.items()}


def _differing(configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As text, so that none is rounded. An option that a run does not have is no difference."""
    names = dict.fromkeys(name for config in configs for name in config)
    kept = [
        name
        for name in names
        if len({str(config[name]) for config in configs if name in config}) > 1
        and name != "probe.class_path"  # the method's name says it
    ]
    return [
        {f"--{name}": str(config[name]) for name in kept if config.get(name) is not None}
        for config in configs
    ]
