"""Chat `messages` lists as prompts."""

from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import Message, Prompt, Row, clean
from layermix.sources.cells import as_json, unpack

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
ROLES |= {"function_call": "assistant", "function": "tool", "observation": "tool"}


def is_message(value: Any) -> bool:
    return isinstance(value, Message) or (
        isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())
    )


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def as_prompt(value: Any, where: str) -> Prompt:
    """Text as text, and a list of messages as its one user turn or as a chat."""
    return clean(value) if isinstance(value, str) else _prompt(read_messages(value, where))


def answered_chat(value: Any, where: str) -> Row:
    """From messages that end with the answer to judge."""
    messages = read_messages(value, where)
    if not messages or messages[-1].role != "assistant":
        raise InputError(f"{where}: the messages must end with the assistant's answer.")
    return Row(_prompt(messages[:-1]), messages[-1].content)


def read_messages(cell: Any, where: str) -> list[Message]:
    """From a list, or its JSON, with `role` and `content`, or ShareGPT's `from` and `value`."""
    try:
        return [_message(message) for message in (unpack(cell) if isinstance(cell, str) else cell)]
    except (TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"{where}: expected text, or a list of messages that each have a `role` and a text "
            "`content`."
        ) from error


def _prompt(messages: list[Message]) -> Prompt:
    if [message.role for message in messages] in ([], ["user"]):
        return "".join(clean(message.content) for message in messages)
    return tuple(Message(role, clean(content)) for role, content in messages)


def _message(given: Any) -> Message:
    """Tool calls become lines of JSON in the content, which every chat template has room for."""
    if isinstance(given, Message):
        return given
    message = unpack(given)
    role = (message.get("role") or message["from"]).lower()
    calls = message.get("tool_calls") or message.get("function_call") or []
    if not (calls or message.keys() & {"content", "value"}):
        raise KeyError("content")
    lines = [_content(message.get("content") or message.get("value") or "")]
    lines += map(_call, calls if isinstance(calls, list) else [calls])
    return Message(ROLES.get(role, role), "\n".join(filter(None, lines)))


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, dict):  # a tool's result
        return as_json(content)
    text = ""
    for part in content:
        if part.get("type") in ("tool_use", "tool_result"):
            line = _call(part) if part["type"] == "tool_use" else _content(part["content"])
            text += f"\n{line}" if text else line
        else:
            text += part["text"]
    return text


def _call(call: dict[str, Any]) -> str:
    call = call.get("function") or call
    given = (call[key] for key in ("arguments", "input", "args") if call.get(key) is not None)
    arguments = next(given, None)
    if arguments is None:
        return as_json(call)
    return as_json({"name": call.get("name"), "arguments": unpack(arguments)})
