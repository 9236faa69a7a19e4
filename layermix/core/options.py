"""Settings as Python callers give them."""

import dataclasses
from collections.abc import Mapping
from numbers import Integral, Real
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from layermix.core.errors import InputError

KINDS = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    bool: (bool, "True or False"),
}


def coerce[T](kind: type[T], value: Any) -> T:
    """A settings object from itself, from None, from a mapping of its options, or from its name."""
    if isinstance(value, kind):
        return value
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    if isinstance(value, str | PathLike) and names[0] in ("name", "source"):
        value = {names[0]: str(value)}
    if not isinstance(value, Mapping | None):
        raise InputError(
            f"Pass {kind.__name__}(...) or a dict of its options, not a {type(value).__name__}."
        )
    if unknown := set(value or ()) - set(names):
        raise InputError(
            f"{kind.__name__} has no option {unknown.pop()!r}. Choose from {', '.join(names)}."
        )
    hints = get_type_hints(kind)
    for name, given in (value or {}).items():
        _check_type(f"{kind.__name__}'s {name}", given, hints[name])
    return kind(**value or {})


def _check_type(name: str, value: Any, hint: Any) -> None:
    """Of the options that are a number, a truth value or one of a few words."""
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if value is None and NoneType in choices:
        return
    wanted, *others = (choice for choice in choices if choice is not NoneType)
    if get_origin(wanted) is Literal and not others and value not in get_args(wanted):
        raise InputError(f"{name} must be one of {', '.join(get_args(wanted))}, not {value!r}.")
    if wanted in KINDS and not others and not isinstance(value, KINDS[wanted][0]):
        raise InputError(f"{name} must be {KINDS[wanted][1]}, not {value!r}.")


def check_seed(seed: object, flag: str = "--seed") -> None:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
        raise InputError(f"{flag} must be a whole number between 0 and {2**32 - 1}.")
