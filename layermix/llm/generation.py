"""Answering prompts, and pooling the states of that same generation.

The loop is our own, so a model's `generation_config.json` decides nothing but its end tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError, NotApplicable
from layermix.core.sites import Site
from layermix.llm.architecture import rescaled_after
from layermix.llm.canary import block_outputs
from layermix.llm.decoding import Batch, PlainBatch, RollingBatch
from layermix.llm.drafts import Draft, Generated, Spelling
from layermix.llm.memory import unless_out_of_memory
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings
from layermix.llm.tokens import Tokens
from layermix.numerics.kernels import FEWEST_ROWS

# Of (token, width) states: the one before the answer, and then the answer's.
POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "prompt": lambda states: states[0],
    "last": lambda states: states[-1],
    "mean": lambda states: states[1:].float().mean(0).to(states.dtype),
    "max": lambda states: states[1:].amax(0),
}


def plan_prompts(prompts: Sequence[np.ndarray], batch_size: int) -> list[list[int]]:
    """Batches of similar length, longest first."""
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


class Generator:
    """Answers prompts, and reads the states at `sites` as they pass. Threads can share one.

    It holds the model's lock for one step at a time.
    """

    def __init__(
        self,
        model: LanguageModel,
        settings: GenerationSettings,
        sites: Sequence[Site] = (),
        log_probabilities: bool = False,
    ) -> None:
        if odd := [site for site in sites if site.signal != "output" or site.pooling not in POOLS]:
            raise NotApplicable(f"Generation does not read {odd[0]}. Score its answers afterwards.")
        self.model, self.settings, self.sites = model, settings, sites
        self.log_probabilities = log_probabilities
        self._layers = sorted({site.layer for site in sites})

    def __call__(
        self,
        prompts: Sequence[np.ndarray],
        seed: int | None = None,
        progress: Callable[[], object] = lambda: None,
    ) -> list[Generated]:
        """Answer prompts' ids, `batch_size` at a time. More than that keep the batch full.

        `progress` is called as each answer ends.
        """
        drafts, done = self._drafts(prompts, seed), {}
        for draft in self._write(drafts):
            if draft.finished:
                done[draft] = self._result(draft)
                progress()
        return [done[draft] for draft in drafts]

    def stream(self, prompt: np.ndarray, seed: int | None = None) -> Iterator[str]:
        """The text that a call would give, in pieces as it is written."""
        sent = 0
        for draft in self._write(self._drafts([prompt], seed)):
            if piece := draft.text[sent:]:
                sent += len(piece)
                yield piece

    def _drafts(self, prompts: Sequence[np.ndarray], seed: int | None) -> list[Draft]:
        network, tokenizer = self.model.extractor.model, self.model.encoder.tokenizer
        if not self.model.has_head:
            raise InputError(f"{self.model.name} has no output head. Name a model saved with one.")
        stated = network.generation_config.eos_token_id, tokenizer.eos_token_id
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        plainly = partial(decode, skip_special_tokens=True)
        spelling = Spelling(
            {int(end) for end in np.hstack(stated) if end is not None},
            plainly,
            cache(lambda token: (plainly([token]), decode([token]))),
        )
        random = torch.Generator()
        random.manual_seed(random.seed() if seed is None else seed)
        draws = torch.rand(len(prompts), self.settings.max_new_tokens + 1, generator=random)
        return [Draft(p, spelling, self.settings, d) for p, d in zip(prompts, draws, strict=True)]

    def _write(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """Yield each draft whenever it has taken a token. A lack of memory halves the batch."""
        extractor, size = self.model.extractor, self.settings.batch_size
        limit = rescaled_after(extractor.config)
        while unfinished := [draft for draft in drafts if not draft.finished]:
            # LongRoPE rescales a whole batch once one row passes its limit. So a row that gets
            # there leaves, and is read again from its start among the other long rows.
            short = [draft for draft in unfinished if len(draft.ids) <= limit]
            waiting = sorted(short or unfinished, key=lambda draft: -len(draft.ids))
            batch: Batch = PlainBatch(extractor)
            if short and extractor.packing and len(waiting[-1].ids) > 1:
                batch = RollingBatch(extractor, _ids(waiting))
            active: list[Draft] = []
            while active or waiting:
                room = min(size - len(active), len(waiting))
                count = room and batch.takes(_ids(waiting[: room + 1]), room)
                active, waiting = active + waiting[:count], waiting[count:]
                if not unless_out_of_memory(partial(self._step, batch, active, count), len(active)):
                    size = len(active) // 2
                    break
                yield from active
                stays = [not d.finished and (not short or len(d.ids) <= limit) for d in active]
                if not all(stays):
                    order = _filling_gaps(stays)
                    with torch.inference_mode():
                        batch.keep(order)
                    active = [active[row] for row in order]

    @torch.inference_mode()
    def _step(self, batch: Batch, drafts: Sequence[Draft], joining: int) -> bool:
        """Give each draft its next token. The last `joining` are new to the batch."""
        extractor, states = self.model.extractor, {}

        def see(layer: int, hidden: Tensor) -> None:
            states[layer] = hidden[:, -1].clone()

        if joining:
            with extractor.lock, extractor.fast_products():
                batch.add(_ids(drafts[-joining:]))
        # Rerouting costs time on every operation, which a few rows do not repay.
        products = extractor.fast_products() if len(drafts) >= FEWEST_ROWS else nullcontext()
        with extractor.watching(self._layers, see), products:
            logits = batch.step([draft.ids[-1] for draft in drafts])
        tokens = _choose(logits, drafts, self.settings)
        if self.log_probabilities:
            every = logits.log_softmax(dim=1, dtype=torch.float32)
            chosen = every[range(len(drafts)), tokens].tolist()
            for draft, value in zip(drafts, chosen, strict=True):
                draft.log_probabilities.append(value)
        if states:
            read = torch.stack([states[layer] for layer in self._layers], dim=1)
            for draft, own in zip(drafts, read, strict=True):
                draft.states.append(own)
        for draft, token in zip(drafts, tokens, strict=True):
            draft.write(token)
        return True

    @torch.inference_mode()
    def _result(self, draft: Draft) -> Generated:
        assert draft.finished
        tokens, hidden = Tokens(np.array(draft.ids[: draft.end], np.int32), draft.start), None
        if self.sites and draft.end > draft.start:
            extractor = self.model.extractor
            if draft.given <= rescaled_after(extractor.config) < draft.end:  # all its states moved
                again = block_outputs(extractor, [draft.ids[: draft.end]], self._layers)
                states = again[:, 0, draft.start - 1 :]
            else:
                read = draft.states[draft.start - draft.given : draft.end - draft.given + 1]
                states = torch.stack(read, dim=1)
            by_layer = dict(zip(self._layers, states, strict=True))
            hidden = torch.stack([POOLS[s.pooling](by_layer[s.layer]) for s in self.sites])
        draft.states.clear()
        own = draft.log_probabilities[draft.start - draft.given : draft.end - draft.given]
        return Generated(draft.text, tokens, hidden, draft.finished, own)


def _ids(drafts: Sequence[Draft]) -> list[np.ndarray]:
    return [np.array(draft.ids) for draft in drafts]


def _filling_gaps(stays: Sequence[bool]) -> list[int]:
    """The rows that stay, in the order that moves fewest: the last ones fill the gaps."""
    spare = [row for row in range(sum(stays), len(stays)) if stays[row]]
    return [row if stays[row] else spare.pop() for row in range(sum(stays))]


def _choose(logits: Tensor, drafts: Sequence[Draft], settings: GenerationSettings) -> list[int]:
    """Each row's likeliest token, or the one on which its own draw falls."""
    top, tokens = logits.max(dim=1, keepdim=True)
    if not top.isfinite().all():
        raise InputError("The model's logits are not finite. Use --llm.dtype bfloat16 or float32.")
    if not settings.temperature:
        return tokens[:, 0].tolist()
    order = None
    if settings.top_k or settings.top_p < 1:
        vocabulary = logits.shape[1]
        logits, order = logits.topk(min(settings.top_k or vocabulary, vocabulary), dim=1)
    chances = ((logits.float() - top) / settings.temperature).softmax(dim=1)
    if settings.top_p < 1:
        chances = chances * (chances.cumsum(dim=1) - chances < settings.top_p)
    bounds = chances.cumsum(dim=1)
    draws = torch.stack([draft.draw for draft in drafts]).to(bounds.device)
    tokens = torch.searchsorted(bounds, (1 - draws[:, None]) * bounds[:, -1:])
    return (tokens if order is None else order.gather(1, tokens))[:, 0].tolist()
