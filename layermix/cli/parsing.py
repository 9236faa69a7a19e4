"""From config files and flags to the arguments of a command."""

import argparse
import difflib
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from layermix.cli.options import REQUIRED, Option
from layermix.commands.config_files import merged, read_yaml
from layermix.commands.job import as_config
from layermix.core.errors import InputError, check_version
from layermix.core.formats import FORMAT_VERSION
from layermix.sources.settings import as_settings

LATE = ("probe", "trainer")
"""Their options are those of classes that need torch, so they are read after all the others."""


def arguments(command: str, options: Sequence[Option], args: list[str]) -> dict[str, Any]:
    """Only what was given, with a dict for each group of settings."""
    words = list(takewhile(lambda arg: not arg.startswith("-"), args))
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    first.add_argument("--config", action="append", default=[])
    first.add_argument("--print_config", nargs="?", const=True)
    late_names = [option.name for option in options if option.name in LATE]
    if "probe" in late_names:
        first.add_argument("--probe")
        first.add_argument("--probe.member", dest="member")
    try:
        named, rest = first.parse_known_args(args[len(words) :])
        configs = list(map(_read_config, named.config))
        late = {name: [c.pop(name) for c in configs if c.get(name)] for name in late_names}
        flags = _by_owner(rest, late_names)
        given = _ordinary(options, reduce(merged, configs, {}), flags[""], late_names)
    except (ArgumentError, argparse.ArgumentError, TypeError, KeyError) as error:
        raise InputError(f"{error}\n`layermix {command} --help` lists the options.") from None
    given |= _words(command, options, words)
    if not named.print_config:
        _check(options, given)

    if late.get("trainer") or flags.get("trainer"):
        from layermix.commands.methods import trainer_options

        given["trainer"] = trainer_options(reduce(merged, late["trainer"], {}), flags["trainer"])[0]
    if "probe" in late_names:
        given |= _probe(
            options,
            given,
            late["probe"],
            named,
            flags["probe"],
            any(f.startswith("--name") for f in flags[""]),
        )
    if named.print_config:
        print(yaml.safe_dump(_with_defaults(options, given), sort_keys=False), end="")
        raise SystemExit(0)
    return given


def _read_config(name: str) -> dict[str, Any]:
    """Format 2 only adds options, so a config of format 1 is read as it is."""
    config = read_yaml(name)
    check_version(config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, name)
    if isinstance(probe := config.get("probe"), str) or "class_path" in (probe or ()):
        config.setdefault("name", None)  # an earlier file's name was another probe's
    return config


def _by_owner(args: list[str], late: Sequence[str]) -> dict[str, list[str]]:
    """The flags of each late option with their values, and under "" all the others."""
    found, owner = {name: list[str]() for name in ("", *late)}, ""
    for arg in args:
        if arg.startswith("--"):
            owner = arg[2:].replace("=", ".").split(".")[0]
        found[owner if owner in found else ""].append(arg)
    return found


def _ordinary(
    options: Sequence[Option], config: dict[str, Any], flags: list[str], late: Sequence[str]
) -> dict[str, Any]:
    parser, names = ArgumentParser(exit_on_error=False, add_help=False), []
    for option in options:
        if not option.word and option.name not in late:
            names.append(f"--{option.name}")
            if option.is_list:
                parser.add_argument(names[-1], type=option.kind.__args__[0], nargs="*")
            elif option.kind is bool:  # `--all` alone is true
                parser.add_argument(names[-1], type=bool, nargs="?", const=True)
            else:
                parser.add_argument(names[-1], type=option.kind)
    for flag in (arg.partition("=")[0] for arg in flags if arg.startswith("--")):
        if not any(flag.rstrip("+") == name or flag.startswith(f"{name}.") for name in names):
            close = difflib.get_close_matches(flag, names, 1)
            raise ArgumentError(
                None,
                f"There is no option {flag}." + "".join(f" Did you mean {name}?" for name in close),
            )
    for name in late:
        config.pop(name, None)
    if "--name" not in names:
        config.pop("name", None)
    stacked = parser.parse_object(config, defaults=False)
    return parser.parse_args(flags, namespace=stacked, defaults=False).as_dict()


def _words(command: str, options: Sequence[Option], words: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for option in (option for option in options if option.word and words):
        given[option.name], words = (words, []) if option.is_list else (words[0], words[1:])
    if words:
        raise InputError(f"`layermix {command}` takes no {words[0]!r}. Options start with --.")
    return given


def _check(options: Sequence[Option], given: dict[str, Any]) -> None:
    for option in options:
        group, _, name = option.name.rpartition(".")
        if option.default is REQUIRED and name not in (given.get(group, {}) if group else given):
            raise InputError(f"{name.upper() if option.word else f'--{option.name}'} is required.")
    for source in [given.get("data", {}).get("source"), *given.get("others", ())]:
        if source:
            as_settings(source).check()


def _probe(
    options: Sequence[Option],
    given: dict[str, Any],
    layers: list[Any],
    named: Any,
    flags: list[str],
    renamed: bool,
) -> dict[str, Any]:
    """The probe that the configs, `--probe` and its flags make in that order, and its name."""
    layers = [*(o.default for o in options if o.name == "probe" and o.default), *layers]
    own = {}
    if named.probe:
        layers.append(yaml.safe_load(named.probe) if named.probe.startswith("{") else named.probe)
        own = {"name": None} if "name" in given and not renamed else {}
    if not layers and not flags:
        return {}
    if layers and isinstance(layers[-1], str) and not (flags or named.member or named.print_config):
        return own | {"probe": layers[-1]}

    from layermix.commands.methods import make_probe, spelled_out, title_of

    member = [{"init_args": {"member": named.member}}] if named.member else []
    probe = make_probe(reduce(merged, map(spelled_out, [*layers, *member]), {}), flags)
    last = next((one for one in layers[::-1] if isinstance(one, str) or "class_path" in one), None)
    if any(option.name == "name" for option in options):
        own = {"name": title_of(last, probe, (given | own).get("name"))}
    return own | {"probe": probe.spec() if named.print_config else probe}


def _with_defaults(options: Sequence[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for option in (option for option in options if not option.word):
        group, _, name = option.name.rpartition(".")
        place = defaults.setdefault(group, {}) if group else defaults
        place[name] = None if option.default is REQUIRED else option.default
    flags = {key: value for key, value in given.items() if key in defaults}
    return as_config(**merged(defaults, flags))
