"""Where in a model a probe reads, and which model that is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from layermix.core.errors import InputError

Pooling = Literal["last", "mean", "max", "prompt", "tokens"]
"""Of a response's tokens: the last, their mean, their maximum, the token before them, or all."""

Signal = Literal["output", "heads", "mlp", "lookback", "evidence"]
"""A block's raw `output`; its attention `heads`' outputs side by side; its `mlp`'s output; each
head's `lookback` ratio; or the `evidence` that a span detector reads from the blocks up to it."""

FROM_ATTENTION = ("lookback", "evidence")


class Site(NamedTuple):
    """A place to read: one signal of decoder block `layer`, pooled over the response."""

    layer: int
    pooling: Pooling = "last"
    signal: Signal = "output"

    def __str__(self) -> str:
        unusual = [part for part in self[1:] if part not in ("last", "output")]
        return f"layer {self.layer}" + (f" ({', '.join(map(str, unusual))})" if unusual else "")


def evidence_layers(deepest: int) -> list[int]:
    """Whose outputs are evidence: those at 50, 60 and 80% of the depth, if `deepest` is at 80%."""
    return sorted({max((deepest + 1) * eighths // 8 - 1, 0) for eighths in (5, 6, 8)})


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


def difference(a: Origin | None, a_width: int, b: Origin | None, b_width: int) -> str | None:
    """What keeps a probe of one origin from reading states of the other, as far as is known."""
    if a_width != b_width or (a and b and a.weights != b.weights):
        return "model"
    if a and b and (a.format, a.template, a.tokenizer) != (b.format, b.template, b.tokenizer):
        return "text format"
    return None


def require_origin(theirs: Origin | None, width: int, ours: Origin | None, own_width: int) -> None:
    """Raise unless a probe of origin `ours` can read activations of origin `theirs`."""
    if what := difference(theirs, width, ours, own_width):
        trained = ours and f" ({ours.model}, {ours.format} format, template {ours.template!r})"
        raise InputError(
            f"These activations come from another {what} than the probe's{trained or ''}. Extract "
            "them as in training, or train again."
        )


def require_sites(wanted: Sequence[Site], held: Sequence[Site]) -> None:
    """Raise unless every site of `wanted` is among `held`."""
    for site in wanted:
        if site not in held:
            layers, poolings, _ = zip(*held, strict=True)
            raise InputError(
                f"The probe reads {site}, but the activations hold layers {min(layers)} to "
                f"{max(layers)}, pooled by {' and '.join(sorted(set(poolings)))}. Choose among "
                "those, or extract more with --llm.layers and --llm.poolings."
            )
