"""This process's place among those that share a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import distributed

from layermix.core.errors import InputError, NotApplicable

IN_STEP = "Every process of the job raised this at the same point."


@dataclass(frozen=True)
class Processes:
    """The default is one process on the CPU."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This process's part, dealt in turn so that sorted work divides evenly."""
        return items[self.rank :: self.count]

    def gather[T](self, value: T) -> list[T]:
        """Every process's `value`, on every process. All of them must call it."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def each[T](self, compute: Callable[[], T]) -> list[T]:
        """Every process's result of work that it does alone. If one fails, all raise its error."""
        if self.count == 1:
            return [compute()]
        result, own, told = None, None, None
        try:
            result = compute()
        except Exception as error:
            own, told = error, self._retold(error)
        results, errors = zip(*self.gather((result, told)), strict=True)
        if failure := own or next(filter(None, errors), None):
            failure.add_note(IN_STEP)
            raise failure
        return list(results)

    def _retold(self, error: Exception) -> Exception:
        """As a type that every process can unpickle."""
        for kind in (NotApplicable, InputError, OSError):
            if isinstance(error, kind):
                return kind(str(error))
        return RuntimeError(f"{error!r} in process {self.rank}")

    def on_first[T](self, compute: Callable[[], T]) -> T:
        """Compute on the first process. All get the result, or fail together."""
        return cast(T, self.each(compute if self.is_first else lambda: cast(T, None))[0])

    def in_step(self, error: BaseException) -> bool:
        """Whether the processes can go on together after this error."""
        return self.count == 1 or IN_STEP in getattr(error, "__notes__", ())

    def wait(self) -> None:
        self.gather(None)
