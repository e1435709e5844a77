"""Conversations in OpenAI's and ShareGPT's formats, checked and brought into one form."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]

ASSISTANT = "assistant"
MAX_MESSAGES = 2048  # some templates take time by the square of this
USUAL_ROLES = ("system", "user", ASSISTANT, "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
RECORD_FIELDS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT, "observation": "tool", "function": "tool"}
_FORM = '{"role": "user", "content": "..."}'


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """More variables for the template, such as `enable_thinking`."""


def conversation_of(value: object, name: str, record: Mapping[str, Any]) -> Conversation:
    """The messages in `value`, with the `RECORD_FIELDS` that their record has."""
    messages = _messages(value, name)
    if record.keys().isdisjoint(RECORD_FIELDS):
        return Conversation(messages)
    if (system := record.get("system")) and messages:
        first = _message({"role": "system", "content": system}, "the record's system prompt")
        if messages[0]["role"] != "system":
            messages.insert(0, first)
        elif messages[0]["content"] != first["content"]:
            raise ValueError(f'the record has a "system", and {name} starts with a different one')
    options = _decoded(record.get("chat_template_kwargs"), '"chat_template_kwargs"')
    if options and not isinstance(options, dict):
        raise ValueError(f'"chat_template_kwargs" is {_shown(options)}, not an object')
    tools = _objects(record.get("tools") or record.get("functions"), '"tools"')
    documents = record.get("documents")  # many data sets have another column of this name
    if not (isinstance(documents, list) and all(isinstance(each, dict) for each in documents)):
        documents = None
    return Conversation(messages, tools, documents or None, options or None)


def _messages(value: object, name: str) -> list[Message]:
    """Parse and check messages. A `ValueError` calls the conversation `name`."""
    if isinstance(value, str) and value.startswith("["):
        value = _decoded(value, name)
    if not isinstance(value, list):
        raise ValueError(f"{name} is {_shown(value)}, not a list of messages such as {_FORM}")
    if len(value) > MAX_MESSAGES:
        raise ValueError(f"{name} has {len(value):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [
        each.copy() if _is_plain(each) else _message(each, f"message {number} of {name}")
        for number, each in enumerate(value, 1)
    ]


def says_something(message: Message) -> bool:
    content = message.get("content")
    has_content = bool(content) and not (isinstance(content, str) and content.isspace())
    return has_content or "tool_calls" in message or bool(message.get("reasoning_content"))


def _is_plain(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) == 2
        and type(value.get("content")) is str
        and value.get("role") in USUAL_ROLES
    )


def _message(value: object, name: str) -> Message:
    fields = value.items() if isinstance(value, dict) else ()
    message = {key: field for key, field in fields if field is not None}  # as `transformers` does
    if "role" not in message and isinstance(message.get("from"), str):
        _translate_sharegpt(message, name)
    if not isinstance(message.get("role"), str):
        raise ValueError(f"{name} is {_shown(value)}, not like {_FORM}")
    if (role := message["role"].strip().lower()) in USUAL_ROLES:
        message["role"] = role
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'the "weight" of {name} is {_shown(message["weight"])}, not 0 or 1')
    if "function_call" in message:  # OpenAI's older spelling
        message.setdefault("tool_calls", _calls(message.pop("function_call"), name))
    if calls := _objects(message.pop("tool_calls", None), f'the "tool_calls" of {name}'):
        message["tool_calls"] = calls
    for field in REASONING_FIELDS:
        if field in message:  # `transformers` fills in the names that templates read
            message = {"thinking": message[field], **message, "reasoning_content": message[field]}
            break
    content = message.get("content")
    is_valid = isinstance(content, str) or role == "tool"  # a tool may return any JSON value
    if isinstance(content, list) and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif not (says_something(message) if content is None else is_valid):
        raise ValueError(f'the "content" of {name} is {_shown(content)}, not a string')
    return message


def _translate_sharegpt(message: Message, name: str) -> None:
    speaker, value = message.pop("from"), message.pop("value", None)
    if speaker == "function_call":
        message |= {"role": ASSISTANT, "tool_calls": _calls(value, name)}
        return
    message["role"] = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
    if value is not None:
        message["content"] = value


def _calls(functions: object, name: str) -> list[dict[str, Any]]:
    functions = _decoded(functions, f"the call in {name}")
    listed = functions if isinstance(functions, list) else [functions]
    checked = _objects(listed, f"the call in {name}") or []
    return [{"type": "function", "function": function} for function in checked]


def _objects(value: object, name: str) -> list[dict[str, Any]] | None:
    """A list of JSON objects, or None for an empty one."""
    if not (value := _decoded(value, name)):
        return None
    if isinstance(value, list):
        objects = [_decoded(each, name) for each in value]
        if all(isinstance(each, dict) for each in objects):
            return objects
    raise ValueError(f"{name} is {_shown(value)}, not a list of objects")


def _decoded(value: object, name: str) -> Any:
    """Decode JSON text, as which tables often hold nested values."""
    if not (isinstance(value, str) and value):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError:
        raise ValueError(f"{name} is {_shown(value)}, which is not JSON") from None


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and isinstance(part.get("text"), str)
        and str(part.get("type", "text")).endswith("text")
        and ("type" in part or len(part) == 1)
    )


def _shown(value: object) -> str:
    return f"{json.dumps(value, default=str):.40}"
