"""An answer while it is being written, and what is known of it in the end."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from layermix.core.sentences import sentences
from layermix.llm.settings import GenerationSettings
from layermix.llm.tokens import Tokens

Ending = Literal["end", "line", "sentence", "length"]
"""The model ended its turn, its `single_line` or its `single_sentence`, or was cut off."""

# The marks that open and close a model's reasoning.
REASONING = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
_HALF_CHARACTER = "\ufffd"


class Generated(NamedTuple):
    """One answer. `tokens` ends with its last token that is not blank."""

    text: str
    tokens: Tokens
    hidden: Tensor | None
    """(site, width), if sites were asked for and the answer is not empty."""
    finished: Ending
    log_probabilities: Sequence[float] = ()
    """Of each of the answer's tokens, at temperature 1 over all tokens, if they were asked for."""

    @property
    def cut_off(self) -> bool:
        return self.finished == "length"


class Spelling(NamedTuple):
    """A model's tokens as text."""

    ends: Collection[int]
    decode: Callable[[Sequence[int]], str]
    """Without special tokens."""
    spell: Callable[[int], tuple[str, str]]
    """One token, as `decode` gives it and as it is written even if it is special."""


class Draft:
    """Takes the model's tokens one by one. Reasoning that opens an answer is no part of it.

    Attributes:
        ids: The prompt, and all that the model wrote after it.
        start: Where in `ids` the answer starts.
        end: Where its last token that is not blank ends, since responses are stripped.
        states: The (layer, width) states of the prompt's last token and of those after it.
        log_probabilities: Of each token after the prompt.
    """

    def __init__(
        self, prompt: np.ndarray, spelling: Spelling, settings: GenerationSettings, draws: Tensor
    ) -> None:
        self.ids: list[int] = prompt.tolist()
        self.given = self.start = self.end = self._settled = len(prompt)
        self.states: list[Tensor] = []
        self.log_probabilities: list[float] = []
        self.finished: Ending | None = None
        self._spelling, self._settings, self._draws = spelling, settings, draws
        self._opening: str | None = ""  # all that was written, for as long as it may be reasoning

    @property
    def draw(self) -> Tensor:
        """The random number for the next token. It is the row's own, whatever its batch."""
        return self._draws[len(self.ids) - self.given]

    @property
    def text(self) -> str:
        """The answer or, until it is finished, as much of it as cannot change."""
        end = self.end if self.finished else self._settled
        return self._spelling.decode(self.ids[self.start : end]).strip()

    def write(self, token: int) -> None:
        text, written = self._spelling.spell(token)
        is_answering = self.end > self.start
        if token in self._spelling.ends:
            self.finished = "end"
        elif self._settings.single_line and is_answering and "\n" in text:
            self.finished = "line"
        elif self._settings.single_sentence and is_answering and self._opens_sentence(token):
            self.finished = "sentence"
        elif len(self.ids) - self.given == self._settings.max_new_tokens:
            self.finished = "length"
        else:
            self.ids.append(token)
            self.end = len(self.ids) if text.strip() else self.end
            self._pass_reasoning(written)
            if self._opening is None and _HALF_CHARACTER not in text and text.strip():
                self._settled = self.end

    def _opens_sentence(self, token: int) -> bool:
        return len(sentences(self._spelling.decode([*self.ids[self.start :], token]))) > 1

    def _pass_reasoning(self, written: str) -> None:
        if self._opening is None:
            return
        so_far = self._opening = (self._opening + written).lstrip()
        closing = next((REASONING[mark] for mark in REASONING if so_far.startswith(mark)), None)
        if closing:
            self.start = self.end = len(self.ids)
            self._opening = None if closing in so_far else so_far
        elif not any(mark.startswith(so_far) for mark in REASONING):
            self._opening = None
