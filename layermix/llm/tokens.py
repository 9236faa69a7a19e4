"""From a prompt and a response to token ids."""

import logging
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.llm.settings import LLMSettings

# Some chat templates write today's date, which would change every vector overnight.
TEMPLATE_DATE = datetime(2025, 1, 1)

log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """One row: its token ids, of which `ids[start:]` are the response."""

    ids: np.ndarray
    start: int
    context: tuple[int, int] = (0, 0)
    """The range of `ids` that holds the context or, where there is none, the prompt's own text."""
    offsets: np.ndarray = np.zeros((0, 2), np.int32)
    """(response token, 2) each one's range of characters in `Row.response`."""
    windows: tuple["Tokens", ...] = ()
    """The same row with the other parts of a context that does not fit at once."""
    cut: bool = False
    """Whether some of the row's text is in no window."""

    def key(self) -> bytes:
        """The row's name in the cache."""
        return xxhash.xxh3_128_digest(self.ids.astype("<i4").tobytes(), seed=self.start)


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Length of the longest common prefix."""
    length = min(len(a), len(b))
    differences = (a[:length] != b[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class TextEncoder:
    """Formats and tokenises rows, the same way in training and in scoring."""

    def __init__(
        self, tokenizer: Any, format: Literal["plain", "chat"], template: str, max_length: int
    ) -> None:
        self.tokenizer, self.format = tokenizer, format
        self.template, self.max_length = template, max_length
        self._chat_template = _undated(tokenizer.get_chat_template()) if format == "chat" else None
        # Keep the tokenizer's opening tokens, and never its closing ones: a row ends in its text.
        sample = tokenizer("a", return_special_tokens_mask=True)
        if all(sample["special_tokens_mask"]):
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} returns no tokens. "
                "Save the tokenizer's files beside the weights."
            )
        self._opening = sample["input_ids"][: sample["special_tokens_mask"].index(0)]

    def encode(self, given: Sequence[Row]) -> list[Tokens]:
        """Tokenise each row. Where the prompt is empty, the response is the whole text."""
        prompts, responses = [row.question for row in given], [row.answer for row in given]
        distinct = list(dict.fromkeys(prompts))
        leads = dict(zip(distinct, self._render(distinct), strict=True))
        lead_ids = dict(zip(distinct, self._tokenize(list(leads.values()), distinct), strict=True))
        gap = " " if self.format == "plain" else ""
        texts = [
            (leads[prompt] + gap if leads[prompt] else "") + response.strip()
            for prompt, response in zip(prompts, responses, strict=True)
        ]
        rows: list[Tokens] = []
        encoded = self._tokenize(texts, prompts)
        for prompt, response, ids in zip(prompts, responses, encoded, strict=True):
            # A token that spans the boundary belongs to the response.
            start = shared_length(lead_ids[prompt], ids)
            if start == len(ids) or not response.strip():
                raise InputError(
                    f"The response of row {len(rows)} (counted from 0) has no tokens. "
                    "Fill it in or remove the row."
                )
            rows.append(Tokens(ids, start))
        return self._truncate(rows, prompts)

    def encode_prompts(self, given: Sequence[Row], room: int) -> list[np.ndarray]:
        """The ids that come before each response, cut so that `room` more tokens fit."""
        if room + 1 >= self.max_length:
            raise InputError(
                f"{room} new tokens leave no room for a prompt in rows of {self.max_length}. "
                "Lower max_new_tokens."
            )
        prompts = [row.question for row in given]
        leads = self._tokenize(self._render(prompts), prompts)
        rows = [Tokens(np.pad(ids, (0, room)), len(ids)) for ids in leads]
        return [row.ids[: row.start] for row in self._truncate(rows, prompts)]

    def digest(self) -> str:
        """Changes when the vocabulary or the chat template does."""
        sample = "What is 2 + 2, Zoë?"
        (ids,) = self._tokenize(self._render([sample]), [sample])
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return xxhash.xxh3_64_hexdigest(repr((ids.tolist(), vocabulary)).encode())

    def bare(self) -> "TextEncoder":
        """The same without the template, for prompts of our own."""
        return TextEncoder(self.tokenizer, self.format, "{prompt}", self.max_length)

    def wrap(self, prompt: str) -> str:
        """The prompt inside the template, unless it is there already."""
        (before, after), prompt = self.template.split("{prompt}"), prompt.strip()
        wrapped = prompt.startswith(before.lstrip()) and prompt.endswith(after.rstrip())
        if wrapped:
            prompt = prompt.removeprefix(before.lstrip()).removesuffix(after.rstrip())
        return before + prompt + after if prompt else ""

    def _render(self, prompts: Sequence[str]) -> list[str]:
        """The text that comes before each response."""
        leads = []
        for given in prompts:
            prompt = self.wrap(given)
            if prompt and self.format == "chat":
                prompt = self.tokenizer.apply_chat_template(
                    getattr(given, "messages", [{"role": "user", "content": prompt}]),
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=False,
                    chat_template=self._chat_template,
                )
            leads.append(prompt)
        return leads

    def _tokenize(self, texts: list[str], prompts: Sequence[str]) -> list[np.ndarray]:
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        rows = []
        for ids, prompt in zip(encoded, prompts, strict=True):
            # A chat template writes its own opening, and a user may have typed one.
            opened = self._is_chat(prompt) or ids[: len(self._opening)] == self._opening
            rows.append(np.array(ids if opened else self._opening + ids, dtype=np.int32))
        return rows

    def _is_chat(self, prompt: str) -> bool:
        return self.format == "chat" and bool(prompt.strip())

    def _truncate(self, rows: list[Tokens], prompts: Sequence[str]) -> list[Tokens]:
        """Cut long rows from the start of the prompt, keeping what the format puts before it."""
        long = [index for index, row in enumerate(rows) if len(row.ids) > self.max_length]
        if not long:
            return rows
        header = shared_length(*self._tokenize(self._render(["a", "?"]), ["a", "?"]))
        for index in long:
            ids, start = rows[index][:2]
            header_fits = prompts[index].strip() and header + len(ids) - start < self.max_length
            keep = header if header_fits else shared_length(np.array(self._opening), ids)
            cut = len(ids) - self.max_length
            rows[index] = Tokens(np.delete(ids, slice(keep, keep + cut)), max(start - cut, keep))
        log.warning(
            "%d truncated: rows over %d tokens lost their start (--llm.max_length).",
            len(long),
            self.max_length,
        )
        return rows


def _undated(chat_template: str) -> str:
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(TEMPLATE_DATE.strftime(match[2])), chat_template)


def make_encoder(
    settings: LLMSettings, tokenizer: Any, config: Any, plain_template: str, layout: int = 2
) -> TextEncoder:
    has_template = bool(tokenizer.chat_template)
    if settings.format == "chat" and not has_template:
        raise InputError(f"{settings.name} has no chat template. Use --llm.format plain.")
    chat = has_template and settings.format != "plain"
    format: Literal["plain", "chat"] = "chat" if chat else "plain"
    template = settings.template or ("{prompt}" if chat else plain_template)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    max_length = min(limit, settings.max_length) if limit and limit > 0 else settings.max_length
    return TextEncoder(tokenizer, format, template, max_length)
