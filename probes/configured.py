"""Objects that can be written as plain JSON and made again, with no pickle."""

import importlib
import inspect
from pathlib import PurePath
from typing import Any, Self

import numpy as np

from layermix.core.errors import InputError


class Configured:
    """Remembers the arguments that it was called with, so a subclass has nothing to call."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self, signature = super().__new__(cls), inspect.signature(cls.__init__)
        given = signature.bind_partial(self, *args, **kwargs)
        given.apply_defaults()
        self.init_args = {}
        for name, value in list(given.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                self.init_args |= plain(
                    value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
                )
        return self

    def spec(self) -> dict[str, Any]:
        """The form that a config file uses: `class_path` and `init_args`."""
        kind, module = type(self), type(self).__module__
        # Stored files name the package's own classes by their public path, which never moves.
        if module.startswith("layermix.probes."):
            module = "layermix.probes"
        return {"class_path": f"{module}.{kind.__qualname__}", "init_args": self.init_args}

    def fresh(self) -> Any:
        """A new object with the same arguments."""
        return type(self)(**instantiate(self.init_args))


def plain(value: Any) -> Any:
    """`value` in JSON's types. Paths and numpy scalars would make a checkpoint need unpickling."""
    if isinstance(value, Configured):
        return value.spec()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PurePath | str):
        return str.__str__(str(value))
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(
        f"A probe's arguments are saved as JSON, which cannot hold a {type(value).__name__}. "
        "Pass numbers, text or lists, and build the object inside the probe."
    )


def instantiate(value: Any) -> Any:
    """The inverse of `plain`. It calls nothing but subclasses of `Configured`."""
    if isinstance(value, list):
        return [instantiate(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: instantiate(item) for key, item in value.items()}
    module, _, name = value["class_path"].rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import {value['class_path']} ({error}). Install its module, or run from the "
            "folder that holds it."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Configured)):
        raise InputError(f"{value['class_path']} is not a probe or a selector.")
    return kind(**instantiate(value.get("init_args", {})))


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < np.inf:
            raise InputError(f"{name} must be a finite number above 0, not {value}.")


def require_fraction(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {value}.")
