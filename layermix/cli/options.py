"""A command's options, read from its function's signature and docstring."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import docstring_parser

from layermix.commands.job import Job

REQUIRED = inspect.Parameter.empty
WIDTH, INDENT = 120, 32


class Option(NamedTuple):
    """`name` is dotted within a group of settings. A `word` is given without a flag."""

    name: str
    kind: Any
    default: Any
    help: str
    word: bool = False

    @property
    def is_list(self) -> bool:
        """Whether its values follow one another, as in `--slices task model`."""
        return get_origin(self.kind) is Sequence


def options_of(function: Callable[..., Any], prefix: str = "") -> Iterator[Option]:
    """Of a function or a settings class. `**options` stands for the fields of `Job`."""
    is_class, hints = (
        isinstance(function, type),
        get_type_hints(function, localns={"Probe": object, "Detector": object}),
    )
    documented = function.__mro__[::-1] if isinstance(function, type) else [function]
    helps = {
        entry.arg_name: " ".join((entry.description or "").split())
        for owner in documented
        for entry in docstring_parser.parse(owner.__doc__ or "").params
    }
    factories = (
        {f.name: f.default_factory for f in dataclasses.fields(function)} if is_class else {}
    )  # type: ignore[arg-type]
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from options_of(Job)
            continue
        kinds = get_args(hints[name]) if _is_union(hints[name]) else (hints[name],)
        if settings := next(filter(dataclasses.is_dataclass, kinds), None):
            yield from options_of(settings, f"{name}.")  # type: ignore[arg-type]
            continue
        # What only Python can give, such as a Path or a function, is text on the command line.
        lists = [
            Sequence[int if get_args(k) == (int,) else str]
            for k in kinds
            if get_origin(k) is Sequence
        ]  # type: ignore[misc]
        kind = lists[0] if lists else str | None if str in kinds and not is_class else hints[name]
        default = factories[name]() if callable(factories.get(name)) else parameter.default
        is_word = parameter.kind is parameter.POSITIONAL_ONLY
        yield Option(prefix + name, kind, default, helps.get(name, ""), is_word)


def _is_union(kind: Any) -> bool:
    return "Union" in str(get_origin(kind))


def describe(command: str, function: Callable[..., Any], options: Sequence[Option]) -> str:
    """The help of a command: its own options, and then the groups."""
    words = "".join(f" {o.name.upper()}{'...' * o.is_list}" for o in options if o.word)
    summary = docstring_parser.parse(function.__doc__ or "").short_description
    lines = [f"usage: layermix {command}{words} [OPTIONS]", "", str(summary)]
    own = [option for option in options if "." not in option.name]
    own += [
        Option(
            "config", str, None, "Options from a YAML file. Files stack, and flags override them."
        ),
        Option("print_config", None, None, "Show the resulting options and stop."),
    ]
    grouped = groupby((o for o in options if "." in o.name), lambda o: o.name.split(".")[0])
    for group in [own, *(list(members) for _, members in grouped)]:
        lines += ["", *map(_line, group)]
    return "\n".join(lines)


def _line(option: Option) -> str:
    notes = [option.help]
    if get_origin(option.kind) is Literal:
        notes.append(f"[{'|'.join(get_args(option.kind))}]")
    if option.default is REQUIRED:
        notes.append("Required.")
    elif option.default not in (None, "", (), [], {}, False):
        notes.append(
            f"({','.join(map(str, option.default)) if isinstance(option.default, tuple) else option.default})"
        )
    flag = option.name.upper() if option.word else f"--{option.name}"
    opening = f"  {flag} ".ljust(INDENT)
    return textwrap.fill(
        " ".join(notes).strip() or ".",
        WIDTH,
        initial_indent=opening,
        subsequent_indent=" " * INDENT,
    )
