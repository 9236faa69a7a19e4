"""YAML files, from disk or from the bundled `configs/`."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from layermix.core.errors import InputError

YAML = (".yaml", ".yml")
BUNDLED = Path(str(resources.files("layermix.configs")))


def read_yaml(name: str | Path) -> dict[str, Any]:
    """A file, else the bundled config of that name: `configs/paper/truthfulqa.yaml`."""
    places = Path(name).expanduser(), BUNDLED / str(name).removeprefix("configs/")
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{name} is neither a file nor a bundled config. Check the path.")
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{name} must hold options as `name: value` lines.")
    return content


def merged(earlier: Any, later: Any) -> Any:
    """`later` over `earlier`, key by key. Naming a class starts afresh."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)) or "class_path" in later:
        return later
    return {**earlier, **{key: merged(earlier.get(key), value) for key, value in later.items()}}
