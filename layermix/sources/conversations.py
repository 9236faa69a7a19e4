"""Chat `messages` lists as prompts."""

import json
from typing import Any

from layermix.core.errors import InputError

Message = dict[str, str]
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


class Conversation(str):
    """A prompt of several turns. As text it is a transcript; a chat template gets `messages`."""

    messages: list[Message]


def as_prompt(value: Any, where: str) -> str:
    """Text as it is, and a list of messages as its one user turn or as a `Conversation`."""
    if isinstance(value, str):
        return value
    messages = read_messages(value, where)
    if [message["role"] for message in messages] in ([], ["user"]):
        return "".join(message["content"] for message in messages)
    prompt = Conversation("\n".join(f"{m['role'].title()}: {m['content']}" for m in messages))
    prompt.messages = messages
    return prompt


def read_messages(cell: Any, where: str) -> list[Message]:
    """From a list, or its JSON, with `role` and `content`, or ShareGPT's `from` and `value`."""
    try:
        messages = []
        for message in json.loads(cell) if isinstance(cell, str) else cell:
            role = (message.get("role") or message["from"]).lower()
            content = message["content" if "content" in message else "value"] or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            messages.append({"role": ROLES.get(role, role), "content": clean(content)})
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"{where}: expected text, or a list of messages that each have a `role` and a text "
            "`content`."
        ) from error
    return messages


def clean(text: str) -> str:
    """Stripped, with one kind of line break."""
    # JSON can spell half of an emoji, which no tokenizer accepts.
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()
