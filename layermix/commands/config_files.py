"""Config files and probe names, from disk or from the bundled `configs/`."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from layermix.core.errors import InputError, check_version
from layermix.probes import Probe
from layermix.probes.configured import instantiate

FORMAT_VERSION = 1
YAML = (".yaml", ".yml")
PROBE_FLAGS = ("--probe", "--probe.member")
BUNDLED = Path(str(resources.files("layermix.configs")))


def expand(args: list[str]) -> list[str]:
    """Put in the content of named configs and probes, in the order in which they take effect.

    Config files come first, so that flags override them, and a probe's name before its options.
    """
    configs, probes, rest = [], [], []
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag not in ("--config", *PROBE_FLAGS):
            rest.append(arg)
        elif not (value := value if equals else next(remaining, "")):
            raise InputError(f"{flag} needs a value.")
        elif flag == "--config":
            configs.append(f"--config={json.dumps(_read_config(value), default=str)}")
        else:
            probe = _expand_probe(value)
            probes.append(f"{flag}={probe if isinstance(probe, str) else json.dumps(probe)}")
            if flag == "--probe":
                probes.append(f"--name={_name(value)}")
    return configs + sorted(probes, key=lambda arg: arg.index("=")) + rest


def _read_config(name: str) -> dict[str, Any]:
    config = _read_yaml(name)
    check_version(config.get("format_version", FORMAT_VERSION), FORMAT_VERSION, name)
    if isinstance(probe := config.get("probe"), str | dict):
        if title := _name(probe if isinstance(probe, str) else probe.get("class_path", "")):
            config.setdefault("name", title)
        config["probe"] = _expand_probe(probe)
    return config


def _name(probe: str) -> str:
    """What to call the probe that a name, a file or an import path stands for."""
    return Path(probe).stem if probe.endswith(YAML) else probe.rpartition(".")[2]


def _expand_probe(value: Any) -> Any:
    """Replace a probe's name or file by its class and arguments, in a member too."""
    if isinstance(value, dict):
        nested = ("init_args", "member")
        return {key: _expand_probe(item) if key in nested else item for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value.endswith(YAML):
        return _expand_probe(_read_yaml(value))
    if "." in value:  # an import path
        return value
    # With every argument spelled out, nothing is inherited from the probe that it replaces.
    return bundled_probe(value).spec()


def probe_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("probe/*.yaml"))


def bundled_probe(name: str) -> Probe:
    if name.lower() not in probe_names():
        raise InputError(
            f"There is no probe named {name!r}. Choose from {', '.join(probe_names())}, or give "
            "the import path of your own class. Methods that need no training run in `layermix "
            "compare`."
        )
    return instantiate(_read_yaml(str(BUNDLED / "probe" / f"{name.lower()}.yaml")))


def _read_yaml(name: str) -> dict[str, Any]:
    """A file, else the bundled config of that name: `configs/paper/truthfulqa.yaml`."""
    places = Path(name).expanduser(), BUNDLED / name.removeprefix("configs/")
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
