"""A W&B sweep's grid, run here with no server."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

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
    run: Callable[[list[str]], object],
    output: str | Path = "runs/sweep",
) -> Findings:
    """Run every point of a grid in turn, and put the runs side by side.

    A sweep that stopped continues when it is repeated.

    Args:
        config: A W&B sweep file with `method: grid`, on disk or bundled.
        options: Flags for every run, such as `["--data.source", "answers.csv"]`.
        run: Runs one command line, as `layermix.cli.main` does.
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
            run([*shared, *point, f"--output={place}"])
    return runs([folder])


def _read(config: str | Path) -> dict[str, Any]:
    bundled = Path(str(resources.files("layermix.configs")), str(config).removeprefix("configs/"))
    path = next((place for place in (Path(config).expanduser(), bundled) if place.is_file()), None)
    if path is None:
        raise InputError(f"{config} is neither a file nor a bundled config. Check the path.")
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{config} is not valid YAML: {error}") from error
    if not isinstance(content, dict) or content.get("method") != "grid":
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
