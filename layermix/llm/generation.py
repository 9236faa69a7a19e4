"""Answering prompts in batches, and pooling the states of that same generation."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from layermix.core.sites import Site
from layermix.llm.memory import unless_out_of_memory
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings
from layermix.llm.tokens import Tokens


class Generated(NamedTuple):
    """One answer. `tokens` ends with its last token that is not blank."""

    text: str
    tokens: Tokens
    hidden: Tensor | None
    """(site, width), if sites were asked for and the answer is not empty."""


def plan_prompts(prompts: Sequence[np.ndarray], batch_size: int) -> list[list[int]]:
    """Batches of similar length, longest first."""
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


class Generator:
    """Generates with `transformers`' own loop, and reads the states at `sites` as they pass."""

    def __init__(
        self, model: LanguageModel, settings: GenerationSettings, sites: Sequence[Site] = ()
    ) -> None:
        self.model, self.settings, self.sites = model, settings, sites
        self.tokenizer = model.encoder.tokenizer
        self._text = cache(self._decode)

    def __call__(self, prompts: Sequence[np.ndarray], seed: int | None = None) -> list[Generated]:
        """Answer one batch of prompts' ids. A `seed` leaves the global random state as it was."""
        with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            return self._answer(prompts)

    def _answer(self, prompts: Sequence[np.ndarray]) -> list[Generated]:
        answers = unless_out_of_memory(partial(self._generate, prompts), len(prompts))
        half = len(prompts) // 2
        return answers or self._answer(prompts[:half]) + self._answer(prompts[half:])

    @torch.inference_mode()
    def _generate(self, prompts: Sequence[np.ndarray]) -> list[Generated]:
        extractor, settings = self.model.extractor, self.settings
        stated = extractor.model.generation_config.eos_token_id, self.tokenizer.eos_token_id
        ends = sorted({int(end) for end in np.hstack(stated) if end is not None})
        width = max(map(len, prompts))
        ids = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
        mask = np.arange(width) >= width - np.array([[len(prompt)] for prompt in prompts])
        steps: dict[int, list[Tensor]] = defaultdict(list)

        def keep(layer: int, hidden: Tensor) -> None:
            steps[layer].append(hidden[:, -1].clone())

        def breaks_line(ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            answers = ("".join(map(self._text, row)) for row in ids[:, width:].tolist())
            return torch.tensor(["\n" in text.lstrip() for text in answers], device=ids.device)

        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
        with extractor.watching({site.layer for site in self.sites}, keep):
            output = extractor.model.generate(
                input_ids=torch.from_numpy(ids).long().to(extractor.device),
                attention_mask=torch.from_numpy(mask).long().to(extractor.device),
                # A token's state exists only once the model has read it, which takes one step more.
                max_new_tokens=settings.max_new_tokens + bool(self.sites),
                max_length=None,
                do_sample=settings.temperature > 0,
                num_beams=1,
                num_return_sequences=1,
                use_cache=True,
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else 0,
                return_dict_in_generate=False,
                stopping_criteria=transformers.StoppingCriteriaList(
                    [breaks_line] if settings.single_line else []
                ),
                **(sampling if settings.temperature else {}),
            )
        # Step 0 read the prompt, and step t the answer's token t - 1.
        states = {layer: torch.stack(seen, dim=1)[:, 1:] for layer, seen in steps.items()}
        answers = []
        for row, new in enumerate(output[:, width : width + settings.max_new_tokens].tolist()):
            new, hidden = new[: self._length(new, ends)], None
            if new and self.sites:
                spans = [(states[s.layer][row, : len(new)], s.pooling) for s in self.sites]
                hidden = torch.stack(
                    [s[-1] if how == "last" else s.float().mean(0).to(s.dtype) for s, how in spans]
                )
            tokens = Tokens(np.array([*prompts[row], *new], np.int32), len(prompts[row]))
            answers.append(Generated(self._decode(new).strip(), tokens, hidden))
        return answers

    def _length(self, new: list[int], ends: list[int]) -> int:
        """Tokens before the end of the answer, less trailing blanks: responses are stripped."""
        length = 0
        for index, token in enumerate(new):
            text = self._text(token)
            line = text if length else text.lstrip()
            if token in ends or (self.settings.single_line and "\n" in line):
                break
            if text.strip():
                length = index + 1
        return length

    def _decode(self, ids: int | list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
