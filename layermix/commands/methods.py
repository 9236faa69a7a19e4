"""Probes and Trainer options, from names, files and flags. Only making one imports torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
lazy from lightning.pytorch import Trainer

from layermix.commands.config_files import BUNDLED, YAML, read_yaml
from layermix.core.errors import InputError, causes
lazy from layermix.probes import Probe
lazy from layermix.probes.classifier import Classifier, estimator_class, is_estimator
lazy from layermix.probes.configured import instantiate

# What a run controls itself, or what would make it evaluate on only some of the rows.
RESERVED: set[str | int] = {
    "barebones",
    "default_root_dir",
    "enable_checkpointing",
    "fast_dev_run",
    "limit_predict_batches",
    "overfit_batches",
    "use_distributed_sampler",
}


def probe_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("probe/*.yaml"))


def read_probe(name: str) -> dict[str, Any]:
    """The class and arguments that a bundled name, a YAML file or an import path stands for."""
    if "." in name:
        return read_yaml(name) if name.endswith(YAML) else {"class_path": name}
    if name.lower() not in probe_names():
        raise InputError(
            f"There is no probe named {name!r}. Choose from {', '.join(probe_names())}, or give "
            "the import path of your own class. Methods that need no training run in `layermix "
            "compare`."
        )
    return read_yaml(BUNDLED / "probe" / f"{name.lower()}.yaml")


def bundled_probe(name: str) -> Probe:
    return instantiate(read_probe(name))


def make_probe(probe: Any, flags: Sequence[str] = ()) -> Probe:
    """From a probe, a name, a YAML file, an import path or a mapping, and `--probe.*` flags."""
    if isinstance(probe, Probe):
        return probe
    if is_estimator(probe) and not isinstance(probe, type):
        return Classifier.like(probe)
    if not isinstance(probe, str | Path | Mapping):
        raise InputError(
            f"`probe` takes a name such as 'layermix_plus' or a probe such as MLP(), not {probe!r}."
        )
    if isinstance(probe, str) and "." not in probe and not flags:
        return bundled_probe(probe)
    if "--probe.help" in flags:  # of the probe that is named after it, or else by --probe
        named: Any = next(iter(flags[flags.index("--probe.help") + 1 :]), probe)
        is_class = isinstance(named, str) and named not in probe_names()
        flags = ["--probe.help", named if is_class else spelled_out(named)["class_path"]]
    parser = ArgumentParser(prog="layermix", exit_on_error=False)
    parser.add_argument("--probe", type=Probe)
    return _parse(parser, {"probe": spelled_out(probe)}, flags)[1].probe


def spelled_out(probe: Any) -> Any:
    """With each name or file replaced by its class and arguments, in a member too."""
    if isinstance(probe, Mapping):
        nested = "init_args", "member"
        return {key: spelled_out(item) if key in nested else item for key, item in probe.items()}
    if not isinstance(probe, str | Path):
        return probe
    if (name := str(probe)).endswith(YAML):
        return spelled_out(read_yaml(name))
    if "." not in name:
        return bundled_probe(name).spec()
    return Classifier(name).spec() if estimator_class(name) else {"class_path": name}


def title_of(given: Any, probe: Probe, name: str | None) -> str:
    """What tables call a probe: its `name`, else as it was `given`, else by its class."""
    kind = type(probe.model if isinstance(probe, Classifier) else probe).__name__
    if not name and isinstance(given, str | Path):
        name = Path(given).stem if str(given).endswith(YAML) else str(given).rpartition(".")[2]
    return name if name and name.lower() != kind.lower() else kind


def trainer_options(
    options: Mapping[str, Any], flags: Sequence[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given Trainer arguments, checked: as plain data, and with their classes made."""
    if not (options or flags):
        return {}, {}
    parser = ArgumentParser(prog="layermix", exit_on_error=False)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip=RESERVED)
    parser.set_defaults({"trainer.devices": 1})
    if "--trainer.help" in flags:
        parser.print_help()
        raise SystemExit(0)
    defaults = parser.get_defaults().trainer.as_dict()
    given, made = _parse(parser, {"trainer": dict(options)}, flags)
    # Only what differs is kept, so that a config outlives Lightning's defaults.
    plain = given.trainer.as_dict()
    changed = [key for key, value in defaults.items() if plain[key] != value]
    return {key: plain[key] for key in changed}, {key: made.trainer[key] for key in changed}


def _parse(parser: ArgumentParser, config: dict[str, Any], flags: Sequence[str]) -> tuple[Any, Any]:
    try:
        given = parser.parse_args(list(flags), namespace=parser.parse_object(config))
        return given, parser.instantiate(given)
    except (ArgumentError, ValueError, TypeError, yaml.YAMLError) as error:
        ours = next((cause for cause in causes(error) if isinstance(cause, InputError)), None)
        hint = "`--probe.help NAME`" if "probe" in config else "`--trainer.help`"
        raise ours or InputError(f"{error}\n{hint} lists the options.") from None
