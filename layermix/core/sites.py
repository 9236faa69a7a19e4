"""Where in a model a probe reads, and which model that is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from layermix.core.errors import InputError

Pooling = Literal["last", "mean"]
"""Of a response's tokens: the last, or their mean."""

Signal = Literal["output", "lookback", "evidence"]
"""`output` is a block's raw output. `lookback` is each head's ratio of attention to the context.
`evidence` is all that a span detector reads of a token, from the layers up to the site's."""


class Site(NamedTuple):
    """A place to read: one signal of decoder block `layer`, pooled over the response."""

    layer: int
    pooling: Pooling = "last"
    signal: Signal = "output"

    def __str__(self) -> str:
        unusual = [part for part in self[1:] if part not in ("last", "output")]
        return f"layer {self.layer}" + (f" ({', '.join(map(str, unusual))})" if unusual else "")


@dataclass(frozen=True)
class Origin:
    """The model and the text format that activations came from."""

    model: str
    revision: str | None
    weights: str
    """Digest of the model's weights and config, the same wherever the files lie."""
    tokenizer: str
    """Digest of the vocabulary and of a sample row's tokens."""
    dtype: str
    format: Literal["plain", "chat"]
    template: str
    max_length: int
    layout: int = 2
    """The rules by which a row became tokens. Files of format 1 have layout 1."""
    fields: Sequence[str] = field(default=(), compare=False)
    """Those of `prompt` and `context` that every training row had."""
    canary: Sequence[float] = field(default=(), compare=False, repr=False)
    """What the model computes for a few fixed rows, if that is known."""

    def differs_from(self, other: "Origin") -> str | None:
        """What keeps a probe of one origin from reading states of the other."""
        if self.weights != other.weights:
            return "model"
        same = all(
            getattr(self, p) == getattr(other, p) for p in ("format", "template", "tokenizer")
        )
        return None if same else "text format"


def require_sites(wanted: Sequence[Site], held: Sequence[Site]) -> None:
    """Raise unless every site of `wanted` is among `held`."""
    for site in wanted:
        if site not in held:
            layers, poolings, _ = zip(*held, strict=True)
            raise InputError(
                f"The probe reads {site}, but the activations hold layers {min(layers)} to "
                f"{max(layers)}, pooled by {' and '.join(sorted(set(poolings)))}. Choose among "
                "those, or extract more with --llm.poolings."
            )
