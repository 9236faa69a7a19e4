"""A row of text, as every command and every detector sees it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Message(NamedTuple):
    role: str
    content: str


class Span(NamedTuple):
    """The characters `response[start:end]`."""

    start: int
    end: int


Prompt = str | tuple[Message, ...]


@dataclass(frozen=True)
class Row:
    """What a model reads. With neither prompt nor context, the response is a single text.

    Attributes:
        prompt: Clean text, or the turns of a chat that come before the response.
        response: Exactly as the user gave it, since every offset refers to it.
        context: Clean text that the response should rest on.
        spans: The hallucinated ranges, sorted and apart, or None if nobody marked them.
        part_of: For one sentence, its whole row and its place in that row's response.
    """

    prompt: Prompt = ""
    response: str = ""
    context: str = ""
    spans: tuple[Span, ...] | None = None
    part_of: tuple[Row, Span] | None = None

    @property
    def question(self) -> str:
        """The prompt as text. A chat becomes its transcript."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(f"{role.title()}: {content}" for role, content in self.prompt)

    @property
    def answer(self) -> str:
        """The response as the model reads it."""
        return clean(self.response)

    @property
    def fields(self) -> set[str]:
        """Which of the prompt and the context it has."""
        return {name for name in ("prompt", "context") if getattr(self, name)}

    def positions(self) -> np.ndarray:
        """(character,) where in `response` each character of `answer` stands."""
        text = self.response
        first, last = len(text) - len(text.lstrip()), len(text.rstrip())
        if "\r\n" not in text:
            return np.arange(first, last)
        return np.array([at for at in range(first, last) if text[at : at + 2] != "\r\n"], int)


def clean(text: str) -> str:
    """Stripped, with one kind of line break."""
    # JSON can spell half of an emoji, which no tokenizer accepts.
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()


def number(values: Sequence[Hashable]) -> np.ndarray:
    """Number the distinct values from 0, in order of first appearance."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], dtype=np.int64)
