"""The `--study.*` options."""

from dataclasses import dataclass
from typing import Literal

from layermix.core.errors import InputError
from layermix.core.sites import Pooling


@dataclass(frozen=True)
class StudySettings:
    """Options of the studies.

    Args:
        names: Which to run, or `all`. Usually given as words after `layermix study`.
        layer: The layer of the one-layer studies. The default is the oracle layer, as in the paper.
        pooling: `last` is the last response token, `mean` the mean over the response.
        category_column: transfer: the column by which a dataset is split into halves.
        questions: steering: how many to evaluate. `null` is all.
        alphas: steering: the strengths. Positive ones move away from hallucination.
        units: steering: `shift` measures α in lengths of the mean shift; `unit` is the paper's.
        random_directions: steering: how many controls.
        preamble: steering: text to put before every prompt.
        models: scaling: hub ids or folders.
    """

    names: tuple[str, ...] = ()
    layer: int | None = None
    pooling: Pooling = "last"
    category_column: str = "category"
    questions: int | None = 200
    alphas: tuple[float, ...] = (-2.0, -1.0, 0.0, 1.0, 2.0)
    units: Literal["shift", "unit"] = "shift"
    random_directions: int = 10
    preamble: str = ""
    models: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.random_directions < 0 or (self.questions is not None and self.questions < 2):
            raise InputError(
                "--study.questions must be at least 2, and random_directions at least 0."
            )
        if not any(self.alphas):
            raise InputError("--study.alphas needs a value other than 0.")
