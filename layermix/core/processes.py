"""This process's place among those that share a job."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from layermix.core.errors import InputError

T = TypeVar("T")

# Trainer options for one fit among many.
QUIET: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "num_sanity_val_steps": 0,
}


@contextmanager
def quietly() -> Iterator[None]:
    """A run makes dozens of Trainers, and each would print its banners and tips."""
    names = (
        "pytorch.utilities.rank_zero",
        "fabric.utilities.rank_zero",
        "fabric.utilities.distributed",
    )
    levels = {log: log.level for log in (logging.getLogger(f"lightning.{name}") for name in names)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for log in levels:
                log.setLevel(logging.ERROR)
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)


def alone_on(device: torch.device) -> dict[str, Any]:
    """Trainer options for a fit on `device` that involves no other rank."""
    return {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}


@dataclass(frozen=True)
class Processes:
    """The default is one process on the CPU."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part, dealt in turn so that sorted work divides evenly."""
        return items[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. All ranks must call it."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, compute: Callable[[], T]) -> T:
        """Compute on the first rank. All ranks get the result, or fail together."""
        result, failure = None, None
        try:
            result = compute() if self.is_first else None
        except Exception as error:
            failure = error
        result, failed = self.gather((result, failure is not None))[0]
        if failed:
            raise failure or InputError("The first rank failed.")
        return cast(T, result)

    def wait(self) -> None:
        self.gather(None)
