"""A W&B sweep's grid, run here with no server."""

import argparse
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layermix.cli import main
from layermix.commands.config_files import read_yaml
from layermix.commands.runs import RESULTS, runs
from layermix.core.errors import InputError
from layermix.core.files import atomically
from layermix.reporting.findings import Findings

PLAN = "sweep.json"

log = logging.getLogger(__name__)


def sweep(
    config: str | Path = "configs/sweep.yaml",
    options: Sequence[str] = (),
    *,
    output: str | Path = "runs/sweep",
) -> Findings:
    """Run every point of a grid in turn, and put the runs side by side.

    A sweep that stopped continues when it is repeated.

    Args:
        config: A W&B sweep file with `method: grid`, on disk or bundled.
        options: Flags for every run, such as `["--data.source", "answers.csv"]`.
        output: The folder that gets a run folder for each point. It names their W&B group.
    """
    content, folder = _read(config), Path(output).expanduser()
    grid = _grid(content, config)
    shared = [*_command(content), *map(str, options)]
    given = {arg.partition("=")[0] for arg in shared}
    if clash := sorted(given & {"--output", *(f"--{name}" for name in grid)}):
        raise InputError(f"The sweep sets {clash[0]} for each run. Drop it from the options.")
    points = [
        [f"--{name}={_flag_value(value)}" for name, value in zip(grid, values, strict=True)]
        for values in itertools.product(*grid.values())
    ]
    _claim(folder, {"options": shared, "points": points})
    if "--wandb.group" not in given:
        shared.append(f"--wandb.group={folder.resolve().name}")
    places = [folder / str(n).zfill(len(str(len(points)))) for n in range(1, len(points) + 1)]
    for point, place in zip(points, places, strict=True):
        if not (place / RESULTS).exists():
            log.info("Run %s of %d: %s", place.name, len(points), " ".join(point))
            main([*shared, *point, f"--output={place}"])
    return runs([folder])


def from_arguments(args: list[str]) -> Findings:
    parser = argparse.ArgumentParser("layermix sweep", description=__doc__, allow_abbrev=False)
    parser.epilog = "The first word may name a sweep file. Other options go to every run."
    parser.add_argument("--output", default="runs/sweep", help="Gets a run folder for each point.")
    config = args.pop(0) if args and not args[0].startswith("-") else "configs/sweep.yaml"
    own, options = parser.parse_known_args(args)
    return sweep(config, options, output=own.output)


def _read(config: str | Path) -> dict[str, Any]:
    content = read_yaml(config)
    if content.get("method") != "grid":
        raise InputError(f"{config} must say `method: grid`. Other searches need `wandb agent`.")
    return content


def _grid(content: dict[str, Any], config: str | Path) -> dict[str, list[Any]]:
    grid = {}
    parameters = content.get("parameters")
    if not parameters or not isinstance(parameters, dict):
        raise InputError(f"{config} has no `parameters`. List the options to vary under that key.")
    for name, given in parameters.items():
        match given:
            case {"values": [_, *_] as values}:
                grid[name] = values
            case {"value": value}:
                grid[name] = [value]
            case _:
                raise InputError(f"{config}: give {name} a list of `values`, or one `value`.")
    return grid


def _command(content: dict[str, Any]) -> list[str]:
    """The file's own arguments, without the macros that an agent fills in."""
    args = [str(arg) for arg in content.get("command", [])]
    return [arg for arg in args if not arg.startswith("${")]


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _claim(folder: Path, plan: dict[str, Any]) -> None:
    """A folder with runs in it belongs to the sweep that made them."""
    path, text = folder / PLAN, json.dumps(plan, indent=2)
    if path.is_file() and path.read_text() == text:
        return
    if folder.exists() and (not folder.is_dir() or any(p != path for p in folder.iterdir())):
        raise InputError(f"--output {folder} holds something else. Name a new folder.")
    with atomically(path) as partial:
        partial.write_text(text)
