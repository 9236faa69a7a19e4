"""What a threshold aims at. Options are parsed with it, so it imports nothing heavy."""

import math
from dataclasses import dataclass

import numpy as np

from layermix.core.errors import InputError

DEFAULT_RATE = 0.1


@dataclass(frozen=True)
class Target:
    """The bound that the threshold keeps. With neither, it is a false-positive rate of 0.1.

    Args:
        false_positive_rate: The largest share of factual rows to flag.
        recall: The smallest share of hallucinated rows to flag.
    """

    false_positive_rate: float | None = None
    recall: float | None = None

    def __post_init__(self) -> None:
        given = [rate for rate in (self.false_positive_rate, self.recall) if rate is not None]
        if len(given) > 1 or not all(0 < rate < 1 for rate in given):
            raise InputError(
                "Give one of --threshold.false_positive_rate and --threshold.recall, between 0 and "
                "1."
            )

    def __bool__(self) -> bool:
        return self != Target()

    def __str__(self) -> str:
        if self.recall:
            return f"a recall of {self.recall:g}"
        return f"a false-positive rate of {self.error_rate:g}"

    @property
    def error_rate(self) -> float:
        """The share of its class that may fall on the wrong side of the threshold."""
        return 1 - self.recall if self.recall else self.false_positive_rate or DEFAULT_RATE

    def shortfall(self, factual: int, hallucinated: int) -> str | None:
        """Why so many held-out rows of each class cannot show the target, if they cannot."""
        name, have = ("hallucinated", hallucinated) if self.recall else ("factual", factual)
        # A new row lies beyond all of n others one time in n + 1.
        need, finest = math.ceil(1 / self.error_rate - 1e-6) - 1, 1 / (have + 1)
        if have >= need:
            return None
        return (
            f"It takes {need:,} {name} rows to show {self}, and there are {have:,}: they can show "
            f"{1 - finest if self.recall else finest:.4g} at best."
        )

    def check(self, labels: np.ndarray) -> None:
        """Refuse a target that the user gave, if rows with these labels cannot show it."""
        hallucinated = int(np.count_nonzero(labels))
        if self and (reason := self.shortfall(len(labels) - hallucinated, hallucinated)):
            fix = "lower --threshold.recall"
            fix = fix if self.recall else "raise --threshold.false_positive_rate"
            raise InputError(f"{reason} Add rows, or {fix}.")
