"""What a threshold aims at. Options are parsed with it, so it imports nothing heavy."""

from dataclasses import dataclass

from layermix.core.errors import InputError


@dataclass(frozen=True)
class Target:
    """What the threshold aims at. With neither, it is a false-positive rate of 0.1.

    Args:
        false_positive_rate: The share of factual rows to flag.
        recall: The share of hallucinated rows to flag.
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
        return f"a false-positive rate of {self.false_positive_rate or 0.1:g}"
