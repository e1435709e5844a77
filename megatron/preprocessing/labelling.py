"""Choosing the scored tokens of an example: those after a marker, or a chat's answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatron.data.files.labels import LABEL_ENDING
from megatron.errors import UserError
from megatron.preprocessing.records import as_text, is_document
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.messages import (
    REASONING_FIELDS,
    RECORD_FIELDS,
    USUAL_ROLES,
    Message,
    conversation_of,
    says_something,
)

_UNMARKED = "texts without the marker are scored whole"
_UNANSWERED = "conversations with no answer were skipped"
_UNMARKED_ENDING = (
    "conversations teach no end of turn, which the template leaves out of its generation marks"
)
_NO_ENDING = (
    "conversations teach no end of turn: the template ends an answer with no special token. "
    "Add that token to the tokenizer, or pass --append-eod"
)

Clean = Callable[[str], str]


class Example(NamedTuple):
    """A tokenized example. One without tokens is skipped."""

    tokens: np.ndarray = np.zeros(0, np.int64)
    is_scored: np.ndarray = np.zeros(0, bool)
    remark: str | None = None
    """The summary's heading for it, worded to follow a number."""


class Remark(NamedTuple):
    examples: int
    first_place: str


Labeller = Callable[[object, str, Mapping[str, object]], Example]


class Labelling(ABC):
    """A labelling rule, which is sent to the workers. A job resumes only if its `repr` is equal."""

    optional_keys: tuple[str, ...] = ()
    """The other fields of a record that the labeller reads, where a record has them."""

    def chat_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The chat template that made the text, if any, for the token file's record."""
        return {}

    @abstractmethod
    def label_ending(self, key: str) -> str:
        """The end of the name of a key's label file, after the output prefix."""

    @abstractmethod
    def labeller(self, tokenizer: Tokenizer, suffix: np.ndarray, clean: Clean) -> Labeller:
        """A function of a field's value, its key and the record. `suffix` ends each example."""

    @abstractmethod
    def check(self, remarks: Mapping[str, Remark], documents: int) -> None:
        """Refuse a finished job whose flags cannot have been meant."""


@dataclass(frozen=True)
class AfterMarker(Labelling):
    marker: tuple[int, ...]

    def label_ending(self, key: str) -> str:
        return LABEL_ENDING

    def labeller(self, tokenizer: Tokenizer, suffix: np.ndarray, clean: Clean) -> Labeller:
        encode = tokenizer.array_encoder()

        def label(value: object, key: str, record: Mapping[str, object]) -> Example:
            text = as_text(value, key)
            if not (is_document(text) and len(ids := encode(clean(text)))):
                return Example()
            tokens = np.concatenate([ids, suffix])
            end, remark = self._end_of_marker(tokens), None
            if not end:
                remark = _UNMARKED
            elif end >= len(ids):
                remark = "texts end with the marker, and so have no answer"
            return Example(tokens, np.arange(len(tokens)) >= end, remark)

        return label

    def check(self, remarks: Mapping[str, Remark], documents: int) -> None:
        if _UNMARKED in remarks and remarks[_UNMARKED].examples == documents:
            raise UserError(
                f"--mask-before-token: no text has the ids {','.join(map(str, self.marker))} in a "
                "row. Take them from a whole tokenized example, since a space before the marker "
                "can change them"
            )

    def _end_of_marker(self, tokens: np.ndarray) -> int:
        """The index after the marker's first match, or 0."""
        ends = np.arange(len(self.marker), len(tokens) + 1)
        for back, token in enumerate(reversed(self.marker), 1):
            ends = ends[tokens[ends - back] == token]
        return int(ends[0]) if len(ends) else 0


@dataclass(frozen=True)
class ChatAnswers(Labelling):
    role: str
    only_last: bool
    score_all: bool

    optional_keys = RECORD_FIELDS

    def chat_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return tokenizer.chat_settings if isinstance(tokenizer, HuggingFaceTokenizer) else {}

    def label_ending(self, key: str) -> str:
        return f"_{key}{LABEL_ENDING}"

    def labeller(self, tokenizer: Tokenizer, suffix: np.ndarray, clean: Clean) -> Labeller:
        from megatron.tokenizer.chat import ChatTemplate  # plain text has no use for Jinja

        template = ChatTemplate(tokenizer)
        usual_remark = None
        if not (len(suffix) or template.end_of_turn_ids()):
            usual_remark = _NO_ENDING
        elif template.marks_omit_ending() and not self.score_all:
            usual_remark = _UNMARKED_ENDING

        def label(value: object, key: str, record: Mapping[str, object]) -> Example:
            conversation = conversation_of(value, f'"{key}"', record)
            messages = conversation.messages
            if clean is not str:
                _clean_texts(messages, clean)
            if not any(map(says_something, messages)):
                return Example()
            answers, remark = self._answers(messages)
            if not (answers or self.score_all):
                return Example(remark=_UNANSWERED)
            ids, is_scored = template.encode(conversation, answers, close=not len(suffix))
            if self.score_all:
                is_scored[:] = True
            elif not np.count_nonzero(is_scored):
                return Example(remark=_UNANSWERED)
            if len(suffix):
                ending = np.full(len(suffix), self.score_all or len(messages) - 1 in answers)
                ids, is_scored = np.append(ids, suffix), np.append(is_scored, ending)
            return Example(ids, is_scored, remark or usual_remark)

        return label

    def _answers(self, messages: list[Message]) -> tuple[list[int], str | None]:
        """The turns to score, and a remark if one that was meant may be missing."""
        if self.score_all:
            return [], None
        turns = [turn for turn, message in enumerate(messages) if message["role"] == self.role]
        turns = turns[-1:] if self.only_last else turns
        turns = [turn for turn in turns if messages[turn].get("weight", 1)]
        answers = [turn for turn in turns if says_something(messages[turn])]
        if answers != turns:
            return answers, "conversations have an empty answer, which is not scored"
        if {message["role"] for message in messages}.difference(USUAL_ROLES, [self.role]):
            return answers, "conversations have a turn of an unusual role, which is not scored"
        return answers, None

    def check(self, remarks: Mapping[str, Remark], documents: int) -> None:
        if _UNANSWERED in remarks and not documents:
            raise UserError(
                f"{remarks[_UNANSWERED].first_place}: neither this conversation nor any other has "
                f'an answer with the role "{self.role}". Check --generation-role'
            )


def _clean_texts(messages: list[Message], clean: Clean) -> None:
    for message in messages:
        for field in ("content", *REASONING_FIELDS):
            if isinstance(message.get(field), str):
                message[field] = clean(message[field])


def add_remarks(counted: Mapping[str, Remark], later: Mapping[str, Remark]) -> dict[str, Remark]:
    total = dict(counted)
    for text, remark in later.items():
        examples, first_place = total.get(text, (0, remark.first_place))
        total[text] = Remark(examples + remark.examples, first_place)
    return total
