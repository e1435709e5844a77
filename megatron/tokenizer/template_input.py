"""Conversations in the form that a chat template reads, and the refusal of what it cannot show.

Templates drop what they do not know without an error. So each is tried once on small probe
conversations, to learn which features it shows and how it wants them spelled.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

from megatron.tokenizer.messages import ASSISTANT, Conversation, Message
from megatron.tokenizer.templates import Rendered

Render = Callable[..., Rendered]
"""A function of messages, with the template's variables as keywords."""

_QUESTION, ANSWER_TEXT, _REASONING, _NAME, _VALUE, _RESULT, _TOOL = (f"probe{n}z" for n in range(7))
QUESTION = {"role": "user", "content": _QUESTION}
ANSWER = {"role": ASSISTANT, "content": ANSWER_TEXT}
REASONED_ANSWER = ANSWER | {"reasoning_content": _REASONING, "thinking": _REASONING}
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters
RESULT = {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": _CALL_ID}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": _TOOL, "description": _TOOL, "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_ARGUMENTS = {"x": _VALUE}
_TAIL = 24  # characters of a message that are looked for in the text


def call(arguments: object = _ARGUMENTS, name: str = _NAME) -> Message:
    function = {"name": name, "arguments": arguments}
    tool_call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": ASSISTANT, "tool_calls": [tool_call]}


class TemplateInput:
    """An adapter of conversations to one template. What that cannot show raises `ValueError`."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._shown_calls: dict[str, bool] = {}

    def adapt(self, conversation: Conversation) -> list[Message]:
        """The messages as the template reads them."""
        if conversation.tools and not self._shows_tools:
            _refuse('the record\'s "tools"')
        if conversation.documents and not self._shows_documents:
            _refuse('the record\'s "documents"')
        if not self._shows_inline_reasoning and _ends_with_inline_reasoning(conversation.messages):
            _refuse(f"the <think> block in message {len(conversation.messages)}")
        messages = [
            message if len(message) == 2 and "content" in message else self._adapted(message, n)
            for n, message in enumerate(conversation.messages, 1)
        ]
        return list(map(self.spelled, messages)) if self._needs_parts else messages

    def spelled(self, message: Message) -> Message:
        """The message, with its content as a list of parts if the template reads only those."""
        if self._needs_parts and isinstance(message.get("content"), str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def require_shown(
        self,
        stored: Sequence[Message],
        adapted: Sequence[Message],
        rendered: Rendered,
        render: Render,
    ) -> None:
        """Refuse a conversation of which the rendered text lacks a message."""
        text, turns, _ = rendered
        doubtful = []
        for turn, message in enumerate(stored):
            content = message.get("content")
            if isinstance(content, str):
                # A system prompt is often written before the loop, or into the next message.
                span = turns.get(turn) or (0, 0 if turn else turns.get(1, (0, 0))[1])
                if text.find(content[-_TAIL:].strip(), *span) >= 0:
                    continue
            if content is not None and "tool_calls" not in message:
                doubtful.append(turn)
        if not doubtful:
            return
        # The template may have changed or moved these. One that it shows can be replaced.
        replaced = list(adapted)
        for turn in doubtful:
            replaced[turn] = self.spelled(adapted[turn] | {"content": f"probe{turn}q"})
        shown = set(re.findall(r"probe(\d+)q", render(replaced).text))
        for turn in doubtful:
            if str(turn) not in shown:
                _refuse(f'message {turn + 1}, of the role "{stored[turn]["role"]}"')

    def _adapted(self, message: Message, number: int) -> Message:
        if message.get("reasoning_content") and not self._shows_reasoning:
            _refuse(f"the reasoning in message {number}")
        if not (calls := message.get("tool_calls")):
            return {"content": ""} | message
        if self._call_form is None or message["role"] != ASSISTANT:
            _refuse(f"the tool call in message {number}")
        if len(calls) > 1 and not self._shows_parallel_calls:
            _refuse(f"several tool calls in one message, as message {number} has them")
        if not message.get("content"):
            if message.get("content") is None or not self._shows_call({"content": ""}):
                message = {key: message[key] for key in message if key != "content"}
                message |= self._call_form
        elif not self._shows_text_with_call:
            _refuse(f"both the text and the tool call in message {number}")
        return message | {"tool_calls": [self._adapted_call(each, number) for each in calls]}

    def _adapted_call(self, tool_call: dict[str, Any], number: int) -> dict[str, Any]:
        inner = tool_call.get("function")
        function = inner if isinstance(inner, dict) else tool_call
        arguments = function.get("arguments")
        if not arguments and not isinstance(arguments, dict | str):
            return tool_call
        if isinstance(arguments, str) and not self._takes_text:
            try:  # OpenAI's format holds them as JSON text, which the template would quote again
                arguments = json.loads(arguments or "{}")
            except json.JSONDecodeError:
                raise ValueError(f"the arguments in message {number} are not JSON") from None
        elif not isinstance(arguments, str) and self._takes_text and not self._takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        if arguments and not (self._takes_text or self._takes_objects):
            _refuse(f"the arguments of the tool call in message {number}")
        function = function | {"arguments": arguments}
        return tool_call | {"function": function} if "function" in tool_call else function

    def _text(self, *messages: Message, **variables: object) -> str:
        try:
            return self._render(list(map(self.spelled, (QUESTION, *messages))), **variables).text
        except ValueError:
            return ""

    def _shows_call(self, fields: Message) -> bool:
        key = repr(fields)
        if key not in self._shown_calls:
            texts = (self._text(call(each) | fields) for each in (_ARGUMENTS, f'"{_VALUE}"'))
            self._shown_calls[key] = any(_NAME in text or _VALUE in text for text in texts)
        return self._shown_calls[key]

    @cached_property
    def _call_form(self) -> Message | None:
        """The content under which a call is shown: none as in `transformers`, or else empty."""
        forms: list[Message] = [{}, {"content": ""}, {"content": None}]
        return next(filter(self._shows_call, forms), None)

    def _call_text(self, message: Message) -> str:
        return self._text(message | (self._call_form or {}))

    @cached_property
    def _takes_objects(self) -> bool:
        return _VALUE in self._call_text(call())

    @cached_property
    def _takes_text(self) -> bool:
        return json.dumps(_ARGUMENTS) in self._call_text(call(json.dumps(_ARGUMENTS)))

    def _readable_call(self, name: str = _NAME) -> Message:
        arguments = {"x": name}
        return call(json.dumps(arguments) if self._takes_text else arguments, name)

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        calls = [self._readable_call(name)["tool_calls"][0] for name in (_NAME, _VALUE)]
        text = self._call_text(call() | {"tool_calls": calls})
        return _NAME in text and _VALUE in text

    @cached_property
    def _shows_text_with_call(self) -> bool:
        text = self._text(self._readable_call() | ANSWER)
        return _NAME in text and ANSWER_TEXT in text

    @cached_property
    def _shows_reasoning(self) -> bool:
        return _REASONING in self._text(REASONED_ANSWER | {"reasoning": _REASONING})

    @cached_property
    def _shows_inline_reasoning(self) -> bool:
        text = self._text(ANSWER | {"content": f"<think>{_REASONING}</think>{ANSWER_TEXT}"})
        return _REASONING in text or ANSWER_TEXT not in text

    @cached_property
    def _shows_tools(self) -> bool:
        return _TOOL in self._text(tools=TOOLS)

    @cached_property
    def _shows_documents(self) -> bool:
        return _VALUE in self._text(documents=[{"title": _VALUE, "text": _VALUE}])

    @cached_property
    def _needs_parts(self) -> bool:
        for content in _QUESTION, [{"type": "text", "text": _QUESTION}]:
            try:
                if _QUESTION in self._render([QUESTION | {"content": content}]).text:
                    return content is not _QUESTION
            except ValueError:
                continue
        return False


def _ends_with_inline_reasoning(messages: Sequence[Message]) -> bool:
    """Whether the last turn has a <think> block. Templates drop earlier ones by design."""
    if not (messages and messages[-1]["role"] == ASSISTANT):
        return False
    reasoning, closing, _ = messages[-1].get("content", "").partition("</think>")
    return bool(closing and reasoning.replace("<think>", "").strip())


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"the chat template cannot show {what}, so the model would not see it")
