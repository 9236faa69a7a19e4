"""A command's options, read from its function's signature and docstring."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import docstring_parser

from layermix.commands.job import Job

REQUIRED = inspect.Parameter.empty
WIDTH, INDENT = 120, 34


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


CONFIG_OPTIONS = (
    Option("config", str, None, "Options from a YAML file. Files stack, and flags override them."),
    Option("print_config", None, None, "Show the resulting options and stop."),
)


def options_of(function: Any, prefix: str = "") -> Iterator[Option]:
    """Of a function or a settings class. `**options` stands for the fields of `Job`."""
    # These need torch, so their lazy imports must not run.
    stand_ins = dict.fromkeys(["Probe", "Detector", "Outcome"], object)
    hints = get_type_hints(function, localns=stand_ins)
    helps, is_class = _helps(function), isinstance(function, type)
    fields = dataclasses.fields(function) if is_class else ()
    made = {one.name: one.default_factory() for one in fields if callable(one.default_factory)}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from options_of(Job)
        elif settings := next(filter(dataclasses.is_dataclass, _choices(hints[name])), None):
            yield from options_of(settings, f"{name}.")
        else:
            kind = hints[name] if is_class else _as_typed(hints[name])
            default = made.get(name, parameter.default)
            is_word = parameter.kind is parameter.POSITIONAL_ONLY
            yield Option(prefix + name, kind, default, helps.get(name, ""), is_word)


def _helps(function: Any) -> dict[str, str]:
    owners = function.__mro__[::-1] if isinstance(function, type) else [function]
    return {
        entry.arg_name: " ".join((entry.description or "").split())
        for owner in owners
        for entry in docstring_parser.parse(owner.__doc__ or "").params
    }


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _as_typed(hint: Any) -> Any:
    """What only Python can give, such as a Path or a function, is text on the command line."""
    for choice in _choices(hint):
        if get_origin(choice) is Sequence:
            return Sequence[int] if get_args(choice) == (int,) else Sequence[str]
    return str | None if str in _choices(hint) else hint


def describe(command: str, function: Callable[..., Any], options: Sequence[Option]) -> str:
    """The help of a command: its own options, and then the groups."""
    words = "".join(f" {o.name.upper()}{'...' * o.is_list}" for o in options if o.word)
    summary = docstring_parser.parse(function.__doc__ or "").short_description
    groups: dict[str, list[Option]] = {"": []}
    for option in [*options, *CONFIG_OPTIONS]:
        groups.setdefault(option.name.rpartition(".")[0], []).append(option)
    parts = ("\n".join(map(_line, group)) for group in groups.values())
    return "\n\n".join([f"usage: layermix {command}{words} [OPTIONS]", str(summary), *parts])


def _line(option: Option) -> str:
    notes, default = [option.help], option.default
    if get_origin(option.kind) is Literal:
        notes.append(f"[{'|'.join(get_args(option.kind))}]")
    if default is REQUIRED:
        notes.append("Required.")
    elif default:
        notes.append(f"({','.join(map(str, default)) if isinstance(default, tuple) else default})")
    flag = option.name.upper() if option.word else f"--{option.name}"
    opening, text = f"  {flag} ".ljust(INDENT), " ".join(notes).strip()
    indent = " " * INDENT
    return textwrap.fill(text, WIDTH, initial_indent=opening, subsequent_indent=indent) or opening
