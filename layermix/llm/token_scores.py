"""Training-free scores that one forward pass yields. All but `log_probability` rise with doubt."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import NotApplicable
from layermix.llm.extractor import Extractor
from layermix.llm.head import Predicted, bare_head
from layermix.llm.packing import Pack, lay_out
from layermix.llm.tokens import Tokens

RIDGE = 1e-3
CACHE_TOKENS = 16  # this many rows of a vocabulary stay in a CPU's cache


class Seen(NamedTuple):
    """What one pass showed, each as (pack × token, ...)."""

    extractor: Extractor
    states: dict[int, Tensor]
    own_attention: dict[int, Tensor]


class OfPass:
    """A score of a response's states or, through `of_tokens`, of its tokens' probabilities."""

    name: ClassVar[str]

    def layers(self, depth: int) -> list[int]:
        """Whose outputs it reads."""
        return []

    def scores(self, desk: Any) -> np.ndarray:
        return desk.passed(desk.tokens, [self])[0]


@dataclass(frozen=True)
class _OfStates(OfPass):
    """`layer` is the middle one by default."""

    layer: int | None = None

    def layers(self, depth: int) -> list[int]:
        return [depth // 2 if self.layer is None else range(depth)[self.layer]]

    def of_response(self, seen: Seen, layer: int, slots: np.ndarray) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class _OfTokens(OfPass):
    def of_tokens(self, seen: Seen, sources: Tensor, ids: Tensor, log_q: Tensor) -> Tensor:
        """(token,) from the positions that predict them, their ids and log-probabilities."""
        return log_q.gather(1, ids)[:, 0]

    def of_total(self, total: Tensor, count: Tensor) -> Tensor:
        return total / count


class HiddenScore(_OfStates):
    name = "llm_check_hidden"

    def of_response(self, seen: Seen, layer: int, slots: np.ndarray) -> Tensor:
        return hidden_score(seen.states[layer][slots])


class AttentionScore(_OfStates):
    name = "llm_check_attention"

    def of_response(self, seen: Seen, layer: int, slots: np.ndarray) -> Tensor:
        return attention_score(seen.own_attention[layer][slots])


class EigenScore(_OfStates):
    name = "inside"

    def layers(self, depth: int) -> list[int]:
        # Its source counts the embedding as layer 0.
        return [(depth + 1) // 2 - 1] if self.layer is None else super().layers(depth)

    def of_response(self, seen: Seen, layer: int, slots: np.ndarray) -> Tensor:
        return eigenscore(seen.states[layer][slots])


class LogProbability(_OfTokens):
    name = "log_probability"

    def of_total(self, total: Tensor, count: Tensor) -> Tensor:
        return total


class Perplexity(_OfTokens):
    name = "perplexity"

    def of_total(self, total: Tensor, count: Tensor) -> Tensor:
        return (-total / count).clamp_max(80).exp()


class Entropy(_OfTokens):
    name = "entropy"

    def of_tokens(self, seen: Seen, sources: Tensor, ids: Tensor, log_q: Tensor) -> Tensor:
        return -(log_q.softmax(dim=1) * log_q).sum(dim=1)


class DoLa(_OfTokens):
    name = "dola"

    def layers(self, depth: int) -> list[int]:
        # The even layers of the upper half, where the embedding is layer 0.
        return [j - 1 for j in range(2, depth, 2) if j >= depth / 2] or [max(depth - 2, 0)]

    def of_tokens(self, seen: Seen, sources: Tensor, ids: Tensor, log_q: Tensor) -> Tensor:
        head = bare_head(seen.extractor)
        early = (seen.states[layer][sources] for layer in self.layers(len(seen.extractor.blocks)))
        pairs = [_contrast(log_q, head(states).to(ids.device), ids) for states in early]
        divergences, contrasts = torch.stack(pairs, dim=1)
        return -contrasts.gather(0, divergences.argmax(dim=0, keepdim=True))[0]


@torch.inference_mode()
def token_scores(
    extractor: Extractor, tokens: Sequence[Tokens], batch: Sequence[Pack], methods: Sequence[OfPass]
) -> dict[OfPass, Tensor]:
    """Each method's (row,) scores of a batch, over each row's response tokens."""
    layout, seen = lay_out(tokens, batch), Seen(extractor, {}, {})
    layers = {method: method.layers(len(extractor.blocks)) for method in methods}

    def keep(layer: int, hidden: Tensor) -> None:
        seen.states[layer] = hidden.flatten(0, 1)

    with ExitStack() as hooks:
        hooks.enter_context(extractor.watching({k for own in layers.values() for k in own}, keep))
        for method in methods:
            if isinstance(method, AttentionScore):
                hooks.enter_context(
                    _own_attention(extractor, layers[method][0], seen.own_attention)
                )
        final = extractor.decode(layout)

    scores: dict[OfPass, Tensor] = {
        method: torch.stack(
            [method.of_response(seen, layers[method][0], slots) for slots in layout.responses]
        )
        for method in methods
        if isinstance(method, _OfStates)
    }
    if chunks := {method: list[Tensor]() for method in methods if isinstance(method, _OfTokens)}:
        predicted = Predicted(layout, extractor.device)
        for chunk in predicted.log_probabilities(extractor, final):
            for method, parts in chunks.items():
                parts.append(method.of_tokens(seen, *chunk))
        for method, parts in chunks.items():
            scores[method] = method.of_total(predicted.total(parts), predicted.counts.clamp_min(1))
    if not all(values.isfinite().all() for values in scores.values()):
        raise FloatingPointError("The scores are not finite.")
    return {method: values.float() for method, values in scores.items()}


def hidden_score(states: Tensor) -> Tensor:
    """LLM-Check: the mean log eigenvalue of the Gram matrix of (token, width) states."""
    return _spectrum(states, 1).log().mean()


def eigenscore(states: Tensor) -> Tensor:
    """INSIDE's EigenScore, with a response's tokens in place of sampled answers."""
    return _spectrum(states, states.shape[1] - 1).log10().mean()


def attention_score(own: Tensor) -> Tensor:
    """LLM-Check, negated, from the (token, head) weight that each token gives itself."""
    return -own.float().clamp_min(1e-12).log().mean(dim=0).sum()


def _spectrum(states: Tensor, divisor: int) -> Tensor:
    centred = states.cpu().double()
    centred = centred - centred.mean(dim=1, keepdim=True)
    return torch.linalg.eigvalsh(centred @ centred.T / divisor).clamp_min(0) + RIDGE


def _contrast(log_q: Tensor, early_logits: Tensor, ids: Tensor) -> Tensor:
    """(2, token): DoLa's divergence between two layers, and the token's gain between them."""
    size, parts = CACHE_TOKENS if log_q.is_cpu else len(ids), []
    for late, early, chosen in zip(
        *(x.split(size) for x in (log_q, early_logits, ids)), strict=True
    ):
        early = early.log_softmax(dim=1, dtype=torch.float32)
        # `softmax` of log-probabilities is `exp`, and on a CPU ten times faster.
        mixture = late.softmax(dim=1).add_(early.softmax(dim=1)).div_(2).clamp_min_(1e-30)
        divergence = mixture.log().mul_(2).sub_(late).sub_(early).mul_(mixture).sum(dim=1)
        parts.append(
            torch.stack([divergence, (late.gather(1, chosen) - early.gather(1, chosen))[:, 0]])
        )
    return torch.cat(parts, dim=1)


@contextmanager
def _own_attention(extractor: Extractor, layer: int, found: dict[int, Tensor]) -> Iterator[None]:
    """Collect the (pack × token, head) diagonal of one layer's eager attention."""

    def keep(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, tuple) and getattr(output[-1], "ndim", 0) == 4:
            found[layer] = output[-1].diagonal(dim1=2, dim2=3).mT.flatten(0, 1)

    fast = extractor.config._attn_implementation
    with ExitStack() as stack:
        if fast != "eager":
            extractor.model.set_attn_implementation("eager")
            stack.callback(extractor.model.set_attn_implementation, fast)
        for module in extractor.blocks[layer].children():
            stack.enter_context(module.register_forward_hook(keep))
        yield
    if layer not in found:
        raise NotApplicable(f"Layer {layer} of this model returns no attention weights.")
