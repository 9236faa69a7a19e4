"""From text to token ids and their places in it."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken

from layermix.core.rows import Span

# A tokenizer holds some hundred bytes a token, so it gets this many characters of a text at once.
STRETCH = 16_384
# Tokens near either end of a stretch may differ from those of the whole text.
MARGIN = 8
_BREAK = "\ufdd0"  # a character that Unicode reserves for a program's own use


class Text(NamedTuple):
    text: str
    typed: Sequence[Span] = ()
    """The ranges in which a control token is only text."""


class Pieces(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray
    """(token, 2) each one's range of characters."""


NO_PIECES = Pieces(np.zeros(0, np.int32), np.zeros((0, 2), np.int32))


class Splitter:
    """Tokenises with copies of a tokenizer that never change, so threads can share it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._core = deepcopy(tokenizer.backend_tokenizer)
        self._core.no_truncation()
        self._core.no_padding()
        self._core.encode_special_tokens = tokenizer.split_special_tokens
        self._core.post_processor = None  # it would trim the spaces from offsets

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # A copy of a tokenizer forgets `encode_special_tokens`.
        return type(self), (self._tokenizer,)

    def split(self, texts: Sequence[Text], known: Sequence[Pieces] | None = None) -> list[Pieces]:
        """The tokens of each text. `known` are those of a beginning of it, which saves work."""
        found = list(known or [NO_PIECES] * len(texts))
        waiting = list(range(len(texts)))
        while waiting:
            stretches = [_next_stretch(found[at]) for at in waiting]
            fresh = self._read([texts[at] for at in waiting], stretches)
            for at, stretch, pieces in zip(waiting, stretches, fresh, strict=True):
                joined = _join(found[at], pieces) if stretch.start else pieces
                found[at] = joined or self._read([texts[at]], [Span(0, stretch.end)])[0]
            waiting = [
                at
                for at, stretch in zip(waiting, stretches, strict=True)
                if stretch.end < len(texts[at].text)
            ]
        return found

    def _read(self, texts: Sequence[Text], stretches: Sequence[Span]) -> list[Pieces]:
        parts = [text.text[start:end] for text, (start, end) in zip(texts, stretches, strict=True)]
        encodings = self._core.encode_batch(parts, add_special_tokens=False)
        found = []
        for text, stretch, encoding in zip(texts, stretches, encodings, strict=True):
            pieces = _pieces(encoding, stretch.start)
            found.append(self._disarm(text, stretch, pieces) if text.typed else pieces)
        return found

    def _disarm(self, text: Text, stretch: Span, pieces: Pieces) -> Pieces:
        """With the control tokens that a user typed spelled out."""
        controls = [at for at, id in enumerate(pieces.ids.tolist()) if id in self._controls]
        if not controls:
            return pieces
        meant = [
            at
            for at, (start, end) in zip(controls, pieces.offsets[controls].tolist(), strict=True)
            if not any(start < typed.end and typed.start < end for typed in text.typed)
        ]
        if len(meant) == len(controls):
            return pieces
        parts, start = [], stretch.start
        for at in meant:
            parts.append(self._spell(text.text, start, pieces.offsets[at, 0]))
            parts.append(Pieces(pieces.ids[at : at + 1], pieces.offsets[at : at + 1]))
            start = pieces.offsets[at, 1]
        return _concatenate([*parts, self._spell(text.text, start, stretch.end)])

    def _spell(self, text: str, start: int, end: int) -> Pieces:
        """The tokens of `text[start:end]`, of which none is a control token."""
        # Some tokenizers put a space before a text, but not before what follows a control token.
        lead = _BREAK if start else ""
        part = text[start:end].replace(_BREAK, "\ufffd")
        encoding = self._literal.encode(lead + part, add_special_tokens=False)
        ids, offsets = _pieces(encoding, start - len(lead))
        return Pieces(ids[len(lead) :], offsets[len(lead) :])

    @cached_property
    def _controls(self) -> dict[int, str]:
        # Markers such as <think> are often not flagged as special, but the chat template has them.
        template = str(self._tokenizer.chat_template)
        return {
            id: token.content
            for id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or (token.content[0] in "<[" and token.content in template)
        }

    @cached_property
    def _literal(self) -> Any:
        core = deepcopy(self._core)
        core.add_special_tokens(list(self._controls.values()))
        core.add_tokens([AddedToken(_BREAK, normalized=False)])
        core.encode_special_tokens = True
        return core


class PythonSplitter(Splitter):
    """For a tokenizer written in Python, which gives no offsets. It reads each text whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._controls = dict(
            zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
        )

    def split(self, texts: Sequence[Text], known: Sequence[Pieces] | None = None) -> list[Pieces]:
        found = []
        for text in texts:
            whole = Span(0, len(text.text))
            pieces = self._locate(text.text, *whole)
            found.append(self._disarm(text, whole, pieces) if text.typed else pieces)
        return found

    def _spell(self, text: str, start: int, end: int) -> Pieces:
        return self._locate(text, start, end, split_special_tokens=True)

    def _locate(self, text: str, start: int, end: int, **options: bool) -> Pieces:
        """Look for each token's text after that of the one before."""
        ids = self._tokenizer.encode(
            text[start:end], add_special_tokens=False, verbose=False, **options
        )
        offsets: list[Span] = []
        for count in range(1, len(ids) + 1):
            # A character takes up to four tokens, which only decode together.
            waiting = ids[len(offsets) : count]
            piece = self._tokenizer.decode(waiting, clean_up_tokenization_spaces=False)
            at = text.find(piece, start, min(start + len(piece) + MARGIN, end)) if piece else -1
            if at >= 0 or len(waiting) == 4 or count == len(ids):
                stop = min(max(at, start) + len(piece), end)
                offsets += [Span(start, stop)] * len(waiting)
                start = stop
        return Pieces(np.array(ids, np.int32), np.array(offsets, np.int32).reshape(-1, 2))


def _pieces(encoding: Any, shift: int) -> Pieces:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
    offsets += shift
    return Pieces(np.array(encoding.ids, np.int32), offsets)


def _next_stretch(known: Pieces) -> Span:
    start = int(known.offsets[-2 * MARGIN, 0]) if len(known.ids) > 2 * MARGIN else 0
    return Span(start, STRETCH + (int(known.offsets[-1, 1]) if len(known.ids) else 0))


def _join(known: Pieces, fresh: Pieces) -> Pieces | None:
    """Two overlapping readings as one, if they agree on the token in the middle of the overlap."""
    seam = known.offsets[-MARGIN, 0]
    left, right = known.offsets[:, 0].searchsorted(seam), fresh.offsets[:, 0].searchsorted(seam)
    if right == len(fresh.ids) or known.ids[left] != fresh.ids[right]:
        return None
    if fresh.offsets[right, 0] != seam:
        return None
    return Pieces(
        np.concatenate([known.ids[:left], fresh.ids[right:]]),
        np.concatenate([known.offsets[:left], fresh.offsets[right:]]),
    )


def _concatenate(parts: Sequence[Pieces]) -> Pieces:
    return Pieces(*map(np.concatenate, zip(*parts, strict=True)))
