"""Chat `messages` lists as prompts."""

import json
from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import Message, Prompt, clean

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def as_prompt(value: Any, where: str) -> Prompt:
    """Text as text, and a list of messages as its one user turn or as a chat."""
    if isinstance(value, str):
        return clean(value)
    return from_messages(read_messages(value, where))


def from_messages(messages: list[Message]) -> Prompt:
    if [message.role for message in messages] in ([], ["user"]):
        return "".join(message.content for message in messages)
    return tuple(messages)


def read_messages(cell: Any, where: str) -> list[Message]:
    """From a list, or its JSON, with `role` and `content`, or ShareGPT's `from` and `value`."""
    try:
        messages = []
        for message in json.loads(cell) if isinstance(cell, str) else cell:
            role = (message.get("role") or message["from"]).lower()
            content = message["content" if "content" in message else "value"] or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            messages.append(Message(ROLES.get(role, role), clean(content)))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"{where}: expected text, or a list of messages that each have a `role` and a text "
            "`content`."
        ) from error
    return messages
