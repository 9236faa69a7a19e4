"""Training-free scores that one forward pass yields. All but `log_probability` rise with doubt."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from layermix.core.errors import NotApplicable
from layermix.llm.extractor import Extractor
from layermix.llm.head import Predicted, bare_head
from layermix.llm.packing import Pack, lay_out
from layermix.llm.tokens import Tokens

FROM_LOGITS = {"log_probability", "perplexity", "entropy", "dola"}
RIDGE = 1e-3
CACHE_TOKENS = 16  # this many rows of a vocabulary stay in a CPU's cache


@torch.inference_mode()
def token_scores(
    extractor: Extractor, tokens: Sequence[Tokens], batch: Sequence[Pack], names: Sequence[str]
) -> Tensor:
    """(row, name) scores of a batch, over each row's response tokens."""
    layout, depth = lay_out(tokens, batch), len(extractor.blocks)
    # The sources of INSIDE and DoLa count the embedding as layer 0.
    middle, inside = depth // 2, (depth + 1) // 2 - 1
    early = [j - 1 for j in range(2, depth, 2) if j >= depth / 2] or [max(depth - 2, 0)]
    early = early if "dola" in names else []
    states: dict[int, Tensor] = {}
    attention: list[Tensor] = []

    def keep(layer: int, hidden: Tensor) -> None:
        states[layer] = hidden.flatten(0, 1)

    with ExitStack() as hooks:
        hooks.enter_context(extractor.watching({middle, inside, *early}, keep))
        if "llm_check_attention" in names:
            hooks.enter_context(_own_attention(extractor, middle, attention))
        final = extractor.decode(layout)

    of_response = {
        "llm_check_hidden": lambda slots: hidden_score(states[middle][slots]),
        "llm_check_attention": lambda slots: attention_score(attention[0][slots]),
        "inside": lambda slots: eigenscore(states[inside][slots]),
    }
    scores = {
        name: torch.stack([of_response[name](slots) for slots in layout.responses])
        for name in of_response.keys() & names
    }
    if FROM_LOGITS.intersection(names):
        predicted = Predicted(layout, extractor.device)
        scores |= _from_logits(extractor, predicted, final, [states[k] for k in early], names)
    return torch.stack([scores[name].cpu().float() for name in names], dim=1)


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


def _from_logits(
    extractor: Extractor,
    predicted: Predicted,
    final: Tensor,
    early: list[Tensor],
    names: Sequence[str],
) -> dict[str, Tensor]:
    chunks: dict[str, list[Tensor]] = defaultdict(list)
    for sources, ids, log_q in predicted.log_probabilities(extractor, final):
        chunks["log_probability"].append(log_q.gather(1, ids))
        if "entropy" in names:
            chunks["entropy"].append(-(log_q.softmax(dim=1) * log_q).sum(dim=1))
        if early:
            head = bare_head(extractor)
            pairs = [
                _contrast(log_q, head(states[sources]).to(ids.device), ids) for states in early
            ]
            divergences, contrasts = torch.stack(pairs, dim=1)
            chunks["dola"].append(-contrasts.gather(0, divergences.argmax(dim=0, keepdim=True))[0])
    totals = {name: predicted.total(parts) for name, parts in chunks.items()}
    scores = {name: total / predicted.counts.clamp_min(1) for name, total in totals.items()}
    scores["perplexity"] = (-scores["log_probability"]).clamp_max(80).exp()
    return scores | {"log_probability": totals["log_probability"]}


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
def _own_attention(extractor: Extractor, layer: int, found: list[Tensor]) -> Iterator[None]:
    """Collect the (pack × token, head) diagonal of one layer's eager attention."""

    def keep(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, tuple) and getattr(output[-1], "ndim", 0) == 4:
            found.append(output[-1].diagonal(dim1=2, dim2=3).mT.flatten(0, 1))

    fast = extractor.config._attn_implementation
    with ExitStack() as stack:
        if fast != "eager":
            extractor.model.set_attn_implementation("eager")
            stack.callback(extractor.model.set_attn_implementation, fast)
        for module in extractor.blocks[layer].children():
            stack.enter_context(module.register_forward_hook(keep))
        yield
    if not found:
        raise NotApplicable(f"Layer {layer} of this model returns no attention weights.")
