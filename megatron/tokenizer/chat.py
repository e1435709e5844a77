"""A tokenizer's chat template: the text of a conversation, and where in it each answer lies."""

import copy
import re
import uuid
from bisect import bisect_left
from collections.abc import Sequence

import jinja2
import numpy as np

from megatron.errors import UserError
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.huggingface import CHAT_TEMPLATE_FILE, HuggingFaceTokenizer
from megatron.tokenizer.messages import Message
from megatron.tokenizer.templates import MARK, compile_template

Span = tuple[int, int]

ASSISTANT = "assistant"
_PLACEHOLDER = "\U0010fffd"  # a character that no standard gives a meaning


class ChatTemplate:
    """Its methods raise `ValueError` for a conversation that the template cannot take."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and (source := _source(tokenizer))):
            raise UserError(
                f"the tokenizer {tokenizer.name} has no chat template. Use an instruction-tuned "
                f"model's, or put a {CHAT_TEMPLATE_FILE} into the tokenizer's folder"
            )
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template of {tokenizer.name}, line {error.lineno}: {error}. Mend it"
            ) from None
        self._marks_answers = "endgeneration" in source
        self._special_tokens = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in tokenizer.settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        self._backend = copy.deepcopy(tokenizer.backend)
        self._backend.post_processor = None  # it would add a second BOS, and trim the offsets
        added = (token.content for token in self._backend.get_added_tokens_decoder().values())
        ends = "|".join(map(re.escape, sorted(filter(str.strip, added), key=len, reverse=True)))
        self._end_of_turn = re.compile(rf"\s*(?:{ends})" if ends else "")

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant's answer follows."""
        return self._backend.encode(self._render(messages, add_generation_prompt=True)).ids

    def encode(
        self, messages: Sequence[Message], answers: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The conversation's ids, and for each whether it is part of a message in `answers`."""
        text = self._render(messages)
        encoding = self._backend.encode(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_answer = np.zeros(len(starts), bool)
        marked = self._marked_spans(messages) if self._marks_answers and answers else {}
        for turn in answers:
            start, stop = (
                marked.get(turn)
                or self._span_after_prompt(messages, turn, text)
                or self._span_of_content(messages, turn, text)
            )
            is_answer[ends.searchsorted(start, side="right") : starts.searchsorted(stop)] = True
        return np.array(encoding.ids, np.int64), is_answer

    def _render(self, messages: Sequence[Message], **variables: object) -> str:
        usual = {"add_generation_prompt": False, "tools": None, "documents": None}
        try:
            return self._template.render(
                self._special_tokens | usual | variables, messages=list(messages)
            )
        except Exception as error:  # a template's expressions raise what Python's do
            raise ValueError(f"the chat template fails on it ({error!s:.200})") from None

    def _marked_spans(self, messages: Sequence[Message]) -> dict[int, Span]:
        """The template's own `{% generation %}` blocks, if each assistant's turn has one."""
        mark = uuid.uuid4().hex
        parts = self._render(messages, **{MARK: mark}).split(mark)
        edges = np.cumsum([len(part) for part in parts[:-1]]).tolist()
        turns = [turn for turn, message in enumerate(messages) if message["role"] == ASSISTANT]
        if len(edges) != 2 * len(turns):
            return {}
        return {turn: (edges[2 * n], edges[2 * n + 1]) for n, turn in enumerate(turns)}

    def _span_after_prompt(self, messages: Sequence[Message], turn: int, text: str) -> Span | None:
        """What the turn adds to its prompt, unless the turns after it change how that is shown."""
        if not turn or messages[turn]["role"] != ASSISTANT:
            return None
        prompt = self._render(messages[:turn], add_generation_prompt=True)
        answered = self._render(messages[: turn + 1])
        holds = answered.startswith(prompt) and text.startswith(answered)
        return (len(prompt), len(answered)) if holds and answered != prompt else None

    def _span_of_content(self, messages: Sequence[Message], turn: int, text: str) -> Span:
        """What changes with the turn's content, and the special token that follows it."""
        replaced = {"role": messages[turn]["role"], "content": _PLACEHOLDER}
        other = self._render([*messages[:turn], replaced, *messages[turn + 1 :]])
        if other.count(_PLACEHOLDER) <= text.count(_PLACEHOLDER):
            raise ValueError(f"the chat template leaves out message {turn + 1}")
        start = _shared_length(text, other)
        stop = len(text) - _shared_length(text[start:][::-1], other[::-1])
        ending = self._end_of_turn.match(text, stop)
        return start, ending.end() if ending else stop


def _shared_length(one: str, other: str) -> int:
    """How many characters both start with."""
    places = range(min(len(one), len(other)))
    return bisect_left(places, True, key=lambda place: not other.startswith(one[: place + 1]))


def _source(tokenizer: HuggingFaceTokenizer) -> str | None:
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    return source


def end_of_turn_ids(tokenizer: Tokenizer) -> list[int]:
    """The special tokens with which the tokenizer's chat template ends an assistant's turn.

    The usual one comes first. There are none without a template that takes a plain conversation.
    """
    turns = [{"role": role, "content": "Hello"} for role in ("user", ASSISTANT)]
    try:
        template = ChatTemplate(tokenizer)
        ids, is_answer = template.encode(turns, [1])
    except (UserError, ValueError):
        return []
    added = template._backend.get_added_tokens_decoder()
    return [each for each in ids[is_answer].tolist() if each in added and added[each].special][-1:]
