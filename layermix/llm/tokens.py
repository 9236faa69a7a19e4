"""From rows to token ids, the same way for training, scoring, generating and streaming."""

import logging
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from layermix.core.errors import InputError
from layermix.core.rows import Prompt, Row, Span
from layermix.llm.layout import Layout, Lead, is_base_model
from layermix.llm.settings import LLMSettings
from layermix.llm.splitting import NO_PIECES, Pieces, PythonSplitter, Splitter, Text
from layermix.llm.windows import Shares, closest, share, spread

BATCH_ROWS, BATCH_CHARACTERS = 256, 500_000
# A lead of this many characters is tokenised apart, once, and the latest few are remembered.
LONG_LEAD, REMEMBERED = 500, 16

log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """One row: its token ids, of which `ids[start:]` are the response."""

    ids: np.ndarray
    start: int
    context: tuple[int, int] = (0, 0)
    """The range of `ids` that holds the context or, where there is none, the prompt's own text."""
    offsets: np.ndarray = np.zeros((0, 2), np.int32)
    """(response token, 2) each one's range of characters in `Row.response`."""
    windows: tuple[Tokens, ...] = ()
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


class _Whole(NamedTuple):
    """A row of any length, and the characters of its lead that each token stands for."""

    tokens: Tokens
    lead: Lead
    places: np.ndarray


class TextEncoder:
    """Lays out and tokenises rows. Threads can share one.

    Layout 1 gives the tokens that detectors and checkpoints of format 1 were trained on.
    """

    def __init__(
        self,
        tokenizer: Any,
        format: Literal["plain", "chat"],
        template: str,
        max_length: int,
        layout: int = 2,
    ) -> None:
        self.tokenizer, self.format, self.layout = tokenizer, format, layout
        self.template, self.max_length = template, max_length
        self._layout = Layout(template, tokenizer if format == "chat" else None, layout)
        # Keep the tokenizer's opening tokens, and never its closing ones: a row ends in its text.
        sample = tokenizer("a", return_special_tokens_mask=True)
        if all(sample["special_tokens_mask"]):
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} returns no tokens. "
                "Save the tokenizer's files beside the weights."
            )
        self._opening = sample["input_ids"][: sample["special_tokens_mask"].index(0)]
        has_offsets = hasattr(tokenizer, "backend_tokenizer")
        self._splitter = (Splitter if has_offsets else PythonSplitter)(tokenizer)
        self._starts_by_offsets = has_offsets and layout > 1
        self._recent: dict[Lead, Pieces] = {}
        # What stands before a text of one token, where the tokenizer has no opening.
        marks = [tokenizer.bos_token_id, tokenizer.eos_token_id, sample["input_ids"][0]]
        self._filler = next(id for id in marks if id is not None)

    def encode(self, rows: Sequence[Row]) -> list[Tokens]:
        """Tokenise each row. With neither prompt nor context, the response is the whole text."""
        return [
            self._fit(whole, row.response)
            for row, whole in zip(rows, self._wholes(rows), strict=True)
        ]

    def encode_prompts(self, rows: Sequence[Row], room: int) -> list[np.ndarray]:
        """The ids that come before each response, shortened so that `room` more tokens fit."""
        no_room = InputError(
            f"{room} new tokens leave no room for a prompt in rows of {self.max_length}. "
            "Lower max_new_tokens."
        )
        if room + 1 >= self.max_length:
            raise no_room
        prompts, shortened = [], 0
        for row, whole in zip(rows, self._unanswered(rows), strict=True):
            padded = whole.tokens._replace(ids=np.pad(whole.tokens.ids, (0, room)))
            fitted = self._fit(whole._replace(tokens=padded), row.question)
            if len(fitted.ids) - fitted.start < room:
                raise no_room
            prompts.append(fitted.ids[: fitted.start])
            shortened += fitted.start < padded.start
        if shortened:
            log.warning(
                "%d of %d prompts were shortened, to leave room for %d new tokens in rows of %d "
                "(--llm.max_length).",
                shortened,
                len(rows),
                room,
                self.max_length,
            )
        return prompts

    def digest(self) -> str:
        """Changes when the vocabulary or the chat template does."""
        (sample,) = self._unanswered([Row("What is 2 + 2, Zoë?")])
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return xxhash.xxh3_64_hexdigest(repr((sample.tokens.ids.tolist(), vocabulary)).encode())

    def bare(self) -> TextEncoder:
        """The same without the template, for prompts of our own."""
        bare = copy(self)
        bare.template = "{prompt}"
        bare._layout = Layout(bare.template, self._layout.chat, self.layout)
        return bare

    def wrap(self, prompt: str) -> str:
        """The prompt inside the template, unless it is there already or needs a context."""
        return self._layout.wrap(prompt)

    def _unanswered(self, rows: Sequence[Row]) -> Iterator[_Whole]:
        """Each row up to its response."""
        # The last tokens of a lead can depend on whether a word follows.
        for whole in self._wholes([replace(row, response="A") for row in rows], self.layout == 1):
            ids, start, context = whole.tokens[:3]
            yield whole._replace(tokens=Tokens(ids[:start], start, context))

    def _wholes(self, rows: Sequence[Row], lead_only: bool = False) -> Iterator[_Whole]:
        for numbers in _batches(rows):
            leads = self._leads(rows, numbers)
            known = self._known(leads)
            texts = list(map(self._text, leads, (rows[n].answer for n in numbers), strict=True))
            found = known if lead_only else self._splitter.split(texts, known)
            for number, lead, before, pieces in zip(numbers, leads, known, found, strict=True):
                whole = self._whole(rows[number], lead, before, pieces)
                if not (lead_only or len(whole.tokens.offsets)):
                    raise InputError(
                        f"The response of row {number} (counted from 0) has no tokens. "
                        "Fill it in or remove the row."
                    )
                yield whole

    def _leads(self, rows: Sequence[Row], numbers: range) -> list[Lead]:
        leads: dict[tuple[Prompt, str], Lead] = {}
        for number in numbers:
            row = rows[number]
            try:
                if (row.prompt, row.context) not in leads:
                    leads[row.prompt, row.context] = self._layout.lead(row)
            except InputError as error:
                raise InputError(f"Row {number} (counted from 0): {error}") from error
        return [leads[rows[number].prompt, rows[number].context] for number in numbers]

    def _known(self, leads: Sequence[Lead]) -> list[Pieces]:
        """The tokens of each lead alone, where they are needed or save work."""
        recent = self._recent
        wanted = [
            lead
            for lead in dict.fromkeys(leads)
            if len(lead.text) >= LONG_LEAD or not self._starts_by_offsets
        ]
        new = [lead for lead in wanted if lead not in recent]
        found = {lead: recent[lead] for lead in wanted if lead in recent}
        found.update(zip(new, self._splitter.split(list(map(self._text, new))), strict=True))
        # Replaced and never changed, so threads need no lock.
        older = [item for item in recent.items() if item[0] not in found]
        self._recent = dict([*older, *found.items()][-REMEMBERED:])
        return [found.get(lead, NO_PIECES) for lead in leads]

    def _text(self, lead: Lead, answer: str = "") -> Text:
        text = lead.text + lead.gap + answer if answer else lead.text
        typed = [*lead.prompt, *lead.context, Span(len(text) - len(answer), len(text))]
        return Text(text, typed if self.layout > 1 else ())

    def _whole(self, row: Row, lead: Lead, before: Pieces, pieces: Pieces) -> _Whole:
        ids, places = pieces
        end = len(lead.text) + len(lead.gap)
        # A token that spans the boundary belongs to the response, and so does the gap.
        if self._starts_by_offsets:
            after_lead = places[:, 0].searchsorted(len(lead.text))
            start = int(min(after_lead, places[:, 1].searchsorted(end, "right")))
        else:
            start = shared_length(before.ids, ids)
        # A chat template writes its own opening, and --llm.template may have one.
        opened = lead.opened or ids[: len(self._opening)].tolist() == self._opening
        opening = [] if opened else self._opening
        if self.layout == 1:
            start = len(self._opening) if opened and not lead.text else start
        elif not (start or opening):
            # The state at position 0 is an attention sink, which no probe should read.
            start, opening = (1, []) if len(ids) > 1 else (0, [self._filler])
        if opening:
            ids = np.concatenate([np.array(opening, np.int32), ids])
            places = np.concatenate([np.zeros((len(opening), 2), np.int32), places])
            start += len(opening)
        context = _covering(places[:start], lead.context[-1:] or lead.prompt)
        offsets = _in_response(places[start:] - end, row)
        return _Whole(Tokens(ids, start, _past_sink(context), offsets), lead, places[:start])

    def _fit(self, whole: _Whole, topic: str) -> Tokens:
        """The row within `max_length`, led by the window that shares most with `topic`."""
        if len(whole.tokens.ids) <= self.max_length:
            return whole.tokens
        return self._in_windows(whole, topic) if self.layout > 1 else self._without_start(whole)

    def _in_windows(self, whole: _Whole, topic: str) -> Tokens:
        (ids, start, _, offsets, *_), lead, places = whole
        context, asked = _covering(places, lead.context[-1:]), _covering(places, lead.prompt)
        prompt = np.setdiff1d(np.arange(asked.start, asked.stop), context)
        free = self.max_length - (start - len(prompt) - len(context))
        if free < 1 + bool(len(prompt)) + bool(context):
            raise InputError(
                f"The templates leave no room for text in rows of {self.max_length} tokens. "
                "Raise --llm.max_length, or shorten --llm.template."
            )
        shares = share(free, Shares(len(prompt), len(context), len(ids) - start))
        head = shares.prompt // 2
        middle = prompt[head : head + len(prompt) - shares.prompt]
        rest = np.setdiff1d(np.arange(start + shares.response), np.r_[middle, context])
        cut = len(rest) + len(context) < len(ids)
        parts, windows = spread(context, shares.context), []
        for part in parts:
            kept = np.insert(rest, rest.searchsorted(part.start), part)
            read = part or asked
            place = _past_sink(range(*kept.searchsorted([read.start, read.stop])))
            first = len(kept) - shares.response
            windows.append(Tokens(ids[kept], first, place, offsets[: shares.response], cut=cut))
        texts = (lead.text[places[part[0], 0] : places[part[-1], 1]] for part in parts)
        best = windows.pop(closest(texts, topic) if len(parts) > 1 else 0)
        return best._replace(windows=tuple(windows))

    def _without_start(self, whole: _Whole) -> Tokens:
        """Layout 1 cuts from the start of the prompt, keeping what the format puts before it."""
        ids, start, context, offsets = whole.tokens[:4]
        header = shared_length(*(w.tokens.ids for w in self._unanswered([Row("a"), Row("?")])))
        header_fits = whole.lead.text and header + len(ids) - start < self.max_length
        keep = header if header_fits else shared_length(np.array(self._opening), ids)
        excess = len(ids) - self.max_length
        start, low, high = (max(at - excess, keep) for at in (start, *context))
        ids = np.delete(ids, slice(keep, keep + excess))
        return Tokens(ids, start, (low, high), offsets[start - len(ids) :], cut=True)


def _batches(rows: Sequence[Row]) -> Iterator[range]:
    first = size = 0
    for end, row in enumerate(rows, 1):
        size += len(row.question) + len(row.context) + len(row.response)
        if size >= BATCH_CHARACTERS or end in (first + BATCH_ROWS, len(rows)):
            yield range(first, end)
            first, size = end, 0


def _covering(places: np.ndarray, spans: Sequence[Span]) -> range:
    """The tokens from the first of `spans` to the last."""
    if not spans:
        return range(0)
    first = places[:, 1].searchsorted(spans[0].start, "right")
    return range(first, places[:, 0].searchsorted(spans[-1].end))


def _past_sink(tokens: range) -> tuple[int, int]:
    return (max(tokens.start, 1), tokens.stop) if tokens else (0, 0)


def _in_response(offsets: np.ndarray, row: Row) -> np.ndarray:
    """From ranges of `row.answer` to ranges of `row.response`."""
    positions = row.positions()
    # Where each character ends. So a token that starts with a line break takes all of a CRLF.
    borders = np.concatenate([positions[:1], positions + 1]).astype(np.int32)
    return borders.take(offsets, mode="clip") if len(borders) else offsets[:0]


def make_encoder(
    settings: LLMSettings, tokenizer: Any, config: Any, plain_template: str, layout: int = 2
) -> TextEncoder:
    has_template = bool(tokenizer.chat_template)
    if settings.format == "chat" and not has_template:
        raise InputError(f"{settings.name} has no chat template. Use --llm.format plain.")
    chat = has_template and settings.format != "plain"
    if chat and settings.format == "auto" and layout > 1 and is_base_model(tokenizer, config):
        log.info(
            "%s does not stop at the end of a turn, so it is read as a base model, in the plain "
            "format. --llm.format chat uses its chat template.",
            settings.name,
        )
        chat = False
    format: Literal["plain", "chat"] = "chat" if chat else "plain"
    template = settings.template or ("{prompt}" if chat else plain_template)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    max_length = min(limit, settings.max_length) if limit and limit > 0 else settings.max_length
    return TextEncoder(tokenizer, format, template, max_length, layout)
