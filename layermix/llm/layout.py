"""From a row to the text that comes before its response.

A chat template is rendered around slots, and users' text is put in afterwards. So we know where
that text stands, no template can drop or reinterpret it, and rows of one shape share a rendering.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from layermix.core.errors import InputError
from layermix.core.rows import Message, Row, Span

GROUNDED = "Use only this context.\n\n{context}\n\n"
# Some chat templates write today's date, which would change every vector overnight.
TEMPLATE_DATE = datetime(2025, 1, 1)
MOST_FRAMES = 256

_SLOT = re.compile(r"@@layermix:(\w+)@@")


class Lead(NamedTuple):
    """The text before a response, and the ranges of it that a user gave."""

    text: str
    gap: str = ""
    """The spaces between it and the response, which are part of the response's first token."""
    prompt: tuple[Span, ...] = ()
    context: tuple[Span, ...] = ()
    opened: bool = False
    """Whether a chat template wrote it, opening tokens and all."""


class Layout:
    """Lays rows out, in a tokenizer's chat template if one is given.

    Version 1 is that of stored format 1: the templates get users' text as it is, and the response
    follows the generation prompt.
    """

    def __init__(self, template: str, chat: Any, version: int) -> None:
        names = re.findall(r"\{([^\W\d]\w*)\}", template) if version > 1 else ["prompt"]
        if sorted(names) not in (["prompt"], ["context", "prompt"]):
            found = ", ".join(f"{{{name}}}" for name in names)
            raise InputError(
                f"--llm.template names {found}. It takes {{prompt}} once, {{context}} at most "
                "once, and no other name."
            )
        self.template, self.chat, self.version = template, chat, version
        self.places_context = "context" in names
        self._chat_template = _undated(chat.get_chat_template()) if chat else None
        self._frames: dict[tuple[Message, ...], str] = {}

    def lead(self, row: Row) -> Lead:
        """Empty for a single text."""
        chat = row.prompt if self.chat and not isinstance(row.prompt, str) else ()
        turns = list(chat) or [Message("user", self.unwrap(row.question))]
        texts: dict[str, str] = {}

        def slot(name: object, text: str) -> str:
            texts[str(name)] = text
            return _slot(name) if text and self.version > 1 else text

        context = slot("context", row.context)
        if context and all(role != "user" for role, _ in turns):
            turns.append(Message("user", ""))
        asking = max((at for at, (role, _) in enumerate(turns) if role == "user"), default=None)
        messages = []
        for at, (role, content) in enumerate(turns):
            # Version 1 left the turns of a chat outside the template.
            if at == asking and (self.version > 1 or context or not chat):
                text = self.unwrap(content) if chat else content
                messages.append(Message(role, self._user_turn(slot(at, text), context)))
            else:
                messages.append(Message(role, slot(at, content)))

        if not (chat or messages[0].content):
            return Lead("")
        if self.version == 1:
            text = self._render(messages, ask=True) if self.chat else messages[0].content
            given = row.context or turns[-1].content
            found = (Span(at, at + len(given)),) if (at := text.rfind(given)) >= 0 else ()
            return Lead(text, "" if self.chat else " ", found, (), bool(self.chat))
        if not self.chat:
            return _fill(messages[0].content, " ", texts, opened=False)
        frame = self._frames.get(tuple(messages)) or self._own_turn(messages)
        if len(self._frames) < MOST_FRAMES:
            self._frames[tuple(messages)] = frame
        stem = frame.rstrip(" ")
        return _fill(stem, frame[len(stem) :], texts, opened=True)

    def wrap(self, prompt: str) -> str:
        """The prompt inside the template, unless it is there already or needs a context."""
        prompt = self.unwrap(prompt)
        return prompt if self.places_context else self._user_turn(prompt, "")

    def unwrap(self, prompt: str) -> str:
        """The prompt without the template, if it came inside it."""
        (before, after), prompt = self.template.split("{prompt}"), prompt.strip()
        if prompt.startswith(before.lstrip()) and prompt.endswith(after.rstrip()):
            return prompt.removeprefix(before.lstrip()).removesuffix(after.rstrip())
        return prompt

    def _user_turn(self, prompt: str, context: str) -> str:
        if self.places_context and (prompt or context):
            return self.template.replace("{context}", context).replace("{prompt}", prompt).strip()
        turn = self.template.replace("{prompt}", prompt) if prompt else ""
        return (GROUNDED.format(context=context) + turn).strip() if context else turn

    def _own_turn(self, messages: Sequence[Message]) -> str:
        """What the template writes before the text of an assistant's turn that follows."""
        if odd := [role for role, _ in messages if not re.fullmatch(r"[\w -]+", role)]:
            raise InputError(f"{odd[0]!r} is not a role. Use system, user, assistant or tool.")
        response = Message("assistant", _slot("response"))
        text = self._render([*messages, response])
        if lost := [message for message in messages if not _shows(text, message)]:
            text = self._render([*_folded(messages, lost), response])
        frame, found, _ = text.partition(response.content)
        if not (found and all(_shows(frame, message) for message in messages)):
            raise InputError(
                "The model's chat template leaves out the text of a message. "
                "Use --llm.format plain."
            )
        return frame

    def _render(self, messages: Sequence[Message], ask: bool = False) -> str:
        try:
            return str(
                self.chat.apply_chat_template(
                    [message._asdict() for message in messages],
                    tokenize=False,
                    add_generation_prompt=ask,
                    enable_thinking=False,
                    chat_template=self._chat_template,
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f'The model\'s chat template says "{error}". Change the messages, or use '
                "--llm.format plain."
            ) from error


def is_base_model(tokenizer: Any, config: Any) -> bool:
    """Whether the model has a ChatML template, yet stops only at the end of a document.

    Qwen's base models do. They never learned to end a turn, so their answers would run on.
    """
    if tokenizer.eos_token != "<|endoftext|>" or "<|im_end|>" not in str(tokenizer.chat_template):
        return False
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    if tokenizer.eos_token in tokenizer.apply_chat_template(chat, tokenize=False):
        return False
    stops = np.ravel(getattr(config, "eos_token_id", []))
    return tokenizer.convert_tokens_to_ids("<|im_end|>") not in stops


def _slot(name: object) -> str:
    return f"@@layermix:{name}@@"


def _shows(text: str, message: Message) -> bool:
    return all(slot[0] in text for slot in _SLOT.finditer(message.content))


def _folded(messages: Sequence[Message], lost: Sequence[Message]) -> list[Message]:
    """With the `lost` messages told by the user, and turns that then share a role joined."""
    told = [
        Message("user", f"{message.role.title()}: {message.content}")
        if message in lost and message.role != "user"
        else message
        for message in messages
    ]
    return [
        Message(role, "\n\n".join(message.content for message in run))
        for role, run in groupby(told, lambda message: message.role)
    ]


def _fill(frame: str, gap: str, texts: dict[str, str], opened: bool) -> Lead:
    text, *rest = _SLOT.split(frame)
    prompt: list[Span] = []
    context: list[Span] = []
    for name, after in zip(rest[::2], rest[1::2], strict=True):
        (context if name == "context" else prompt).append(
            Span(len(text), len(text) + len(texts[name]))
        )
        text += texts[name] + after
    return Lead(text, gap, tuple(prompt), tuple(context), opened)


def _undated(chat_template: str) -> str:
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(TEMPLATE_DATE.strftime(match[2])), chat_template)
