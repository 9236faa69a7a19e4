"""Settings as Python callers give them."""

import dataclasses
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeVar

from layermix.core.errors import InputError

T = TypeVar("T")


def coerce(kind: type[T], value: Any) -> T:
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
    return kind(**value or {})
