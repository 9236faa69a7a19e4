"""From config files and flags to the arguments of a command."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from layermix.cli.options import REQUIRED, Option
from layermix.commands.config_files import merged, read_yaml
from layermix.commands.job import as_config
from layermix.commands.methods import make_probe, read_probe, spelled_out, title_of, trainer_options
from layermix.core.errors import InputError, check_version
from layermix.core.formats import FORMAT_VERSION
from layermix.sources.hub import HUB_ID
from layermix.sources.settings import as_settings

LATE = ("probe", "trainer")
"""Their options are those of classes that need torch, so they are read after all the others."""


def arguments(command: str, options: Sequence[Option], args: list[str]) -> dict[str, Any]:
    """Only what was given, with a dict for each group of settings."""
    words = list(takewhile(lambda arg: not arg.startswith("-"), args))
    late = [option.name for option in options if option.name in LATE]
    try:
        named, rest = _first_parser("probe" in late).parse_known_args(args[len(words) :])
        configs, flags = list(map(_read_config, named.config)), _by_owner(rest, late)
        layers = {name: [own[name] for own in configs if own.get(name)] for name in late}
        given = _ordinary(options, reduce(merged, configs, {}), flags[""], late)
    except (ArgumentError, argparse.ArgumentError, TypeError, KeyError) as error:
        raise InputError(f"{error}\n`layermix {command} --help` lists the options.") from None
    given |= _words(command, options, words)
    if not named.print_config:
        _check(options, given)

    if "probe" in late:
        if named.probe and not any(flag.startswith("--name") for flag in flags[""]):
            given.pop("name", None)  # a config's name was another probe's
        given |= _probe(options, layers["probe"], named, flags["probe"], given.get("name"))
    if layers.get("trainer") or flags.get("trainer"):
        stacked: dict[str, Any] = reduce(merged, layers["trainer"], {})
        given["trainer"] = trainer_options(stacked, flags["trainer"])[0]
    if named.print_config:
        print(yaml.safe_dump(_with_defaults(options, given), sort_keys=False), end="")
        raise SystemExit(0)
    return given


def _first_parser(has_probe: bool) -> argparse.ArgumentParser:
    """For the options that others build on, wherever on the line they stand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("--print_config", nargs="?", const=True)
    if has_probe:
        parser.add_argument("--probe")
        parser.add_argument("--probe.member", dest="member")
    return parser


def _read_config(name: str) -> dict[str, Any]:
    """Format 2 only adds options, so a config of format 1 is read as it is."""
    config = read_yaml(name)
    check_version(config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, name)
    if _names_class(config.get("probe")):
        config.setdefault("name", None)  # an earlier file's name was another probe's
    return config


def _names_class(probe: Any) -> bool:
    return isinstance(probe, str) or (isinstance(probe, Mapping) and "class_path" in probe)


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
    for option in (option for option in options if not option.word and option.name not in late):
        names.append(flag := f"--{option.name}")
        if option.is_list:
            parser.add_argument(flag, type=option.kind.__args__[0], nargs="*")
        elif option.kind is bool:  # `--all` alone is true
            parser.add_argument(flag, type=bool, nargs="?", const=True)
        else:
            parser.add_argument(flag, type=option.kind)
    for flag in (arg.partition("=")[0] for arg in flags if arg.startswith("--")):
        if not any(flag.rstrip("+") == name or flag.startswith(f"{name}.") for name in names):
            close = difflib.get_close_matches(flag, [*names, *(f"--{name}" for name in late)], 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ArgumentError(None, f"There is no option {flag}.{hint}")
    elsewhere = late if "--name" in names else [*late, "name"]
    own = {key: value for key, value in config.items() if key not in elsewhere}
    stacked = parser.parse_object(own, defaults=False)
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
    if source := given.get("data", {}).get("source"):
        as_settings(source).check()
    for other in given.get("others", ()):
        as_settings(other).check("--others")
    detector = given.get("detector")
    if detector and not (Path(detector).expanduser().is_dir() or re.fullmatch(HUB_ID, detector)):
        raise InputError(f"--detector {detector} is not a folder or a hub id. Check the path.")


def _probe(
    options: Sequence[Option],
    configured: list[Any],
    named: argparse.Namespace,
    flags: list[str],
    name: str | None,
) -> dict[str, Any]:
    """The probe that the default, the configs, `--probe` and its flags make in that order."""
    layers = [*(o.default for o in options if o.name == "probe" and o.default), *configured]
    if named.probe:
        layers.append(yaml.safe_load(named.probe) if named.probe.startswith("{") else named.probe)
    if named.member:
        layers.append({"init_args": {"member": named.member}})
    last = next(filter(_names_class, reversed(layers)), None)
    if isinstance(last, str):
        read_probe(last)  # a wrong name or path is told before torch is imported
    if not flags and (not layers or (isinstance(layers[-1], str) and not named.print_config)):
        return {"probe": last}
    probe = make_probe(reduce(merged, map(spelled_out, layers), {}), flags)
    made: dict[str, Any] = {"probe": probe.spec() if named.print_config else probe}
    if any(option.name == "name" for option in options):
        made["name"] = title_of(last, probe, name)
    return made


def _with_defaults(options: Sequence[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for option in (option for option in options if not option.word):
        group, _, name = option.name.rpartition(".")
        place = defaults.setdefault(group, {}) if group else defaults
        place[name] = None if option.default is REQUIRED else option.default
    flags = {key: value for key, value in given.items() if key in defaults}
    return as_config(**merged(defaults, flags))
