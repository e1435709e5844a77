"""A tokenizer's chat template: the tokens of a conversation, and which of them are answers."""

import copy
import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jinja2
import numpy as np
import tokenizers

from megatron.errors import UserError
from megatron.tokenizer.answers import AnswerFinder
from megatron.tokenizer.base import ArrayEncoder, Tokenizer
from megatron.tokenizer.huggingface import CHAT_TEMPLATE_FILE, HuggingFaceTokenizer, token_named
from megatron.tokenizer.messages import ASSISTANT, Conversation, Message, conversation_of
from megatron.tokenizer.template_input import TOOLS, Render, TemplateInput
from megatron.tokenizer.templates import CompiledTemplate, Rendered, Span


class _Variant(NamedTuple):
    """A template under one set of variables, which can change what its probes find."""

    render: Render
    template_input: TemplateInput
    finder: AnswerFinder


class ChatTemplate:
    """A tokenizer's chat template. Methods raise `ValueError` for what it cannot take."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and (sources := _sources(tokenizer))):
            raise UserError(
                f"the tokenizer {tokenizer.name} has no chat template. Use an instruction-tuned "
                f"model's, put a {CHAT_TEMPLATE_FILE} into the tokenizer's folder, or pass "
                "--chat-template to preprocess-chat"
            )
        try:
            self._templates = {name: CompiledTemplate(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template of {tokenizer.name}, line {error.lineno}: {error}. Fix it"
            ) from None
        except (SyntaxError, RecursionError) as error:  # from the Python that Jinja generates
            raise UserError(
                f"the chat template of {tokenizer.name} does not compile ({error}). Fix it"
            ) from None
        self._special_tokens = {
            key: token_named(tokenizer.settings, key)
            for key, token in tokenizer.settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        self._added_ids = {token.content: number for number, token in added.items()}
        self._encoder = SpanEncoder(tokenizer)
        self._variant = lru_cache(maxsize=64)(self._build_variant)

    def prompt(self, messages: Sequence[Message], tools: object = None) -> list[int]:
        """The ids of a prompt, which the assistant's answer follows."""
        conversation = conversation_of(list(messages), "the conversation", {"tools": tools})
        render, template_input, _ = self._for(conversation)
        text = render(template_input.adapt(conversation), add_generation_prompt=True).text
        return self._tokenizer.tokenize_plain(text)

    def encode(
        self, conversation: Conversation, answers: Sequence[int], close: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The conversation's ids, and for each whether it is part of a message in `answers`.

        With `close`, a last answer that the template leaves open gets the token that ends it.
        """
        render, template_input, finder = self._for(conversation)
        messages = template_input.adapt(conversation)
        rendered = render(messages)
        template_input.require_shown(conversation.messages, messages, rendered, render)
        text, spans = rendered.text, finder.spans(messages, answers, rendered, render)
        last = len(messages) - 1
        if close and last in answers[-1:] and messages[last]["role"] == ASSISTANT:
            ending = "" if rendered.marks else finder.missing_ending(messages[last])
            if ending:
                text, spans = text + ending, [*spans, (len(text), len(text) + len(ending))]
        return self._encoder(text, spans)

    def end_of_turn_ids(self) -> list[int]:
        finders = (self._variant(with_tools, "{}").finder for with_tools in (False, True))
        tokens = dict.fromkeys(token for finder in finders for token in finder.endings())
        return [self._added_ids[token] for token in tokens]

    def marks_omit_ending(self) -> bool:
        """Whether the token that ends an answer lies outside the `{% generation %}` marks."""
        return self._variant(False, "{}").finder.marks_omit_ending()

    def _for(self, conversation: Conversation) -> _Variant:
        _, tools, documents, options = conversation
        variant = self._variant(bool(tools), json.dumps(options, default=str) if options else "{}")
        if not (tools or documents):
            return variant
        return variant._replace(render=partial(variant.render, tools=tools, documents=documents))

    def _build_variant(self, with_tools: bool, options: str) -> _Variant:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        template, usual = self._templates[name], self._special_tokens | json.loads(options)
        if with_tools:  # for the probes: some templates show calls only when there are tools
            usual["tools"] = TOOLS

        def render(messages: Sequence[Message], **variables: Any) -> Rendered:
            return template.render(messages, usual | variables)

        template_input = TemplateInput(render)
        eos, has_prompt = usual.get("eos_token"), "add_generation_prompt" in template.names
        finder = AnswerFinder(render, template_input, self._added_ids, eos, has_prompt)
        return _Variant(render, template_input, finder)


def end_of_turn_ids(tokenizer: Tokenizer) -> list[int]:
    """The added tokens with which the tokenizer's chat template ends an assistant's turn.

    The usual one comes first. There are none without a template that takes a plain conversation.
    """
    try:
        return ChatTemplate(tokenizer).end_of_turn_ids()
    except UserError:
        return []


def _sources(tokenizer: HuggingFaceTokenizer) -> dict[str, str]:
    """The default template, and the one for conversations with tools if that is another."""
    named = tokenizer.settings.get("chat_template")
    if isinstance(named, list):
        named = {each["name"]: each["template"] for each in named}
    named = named if isinstance(named, dict) else {"default": named}
    if not named.get("default"):
        return {}
    return {name: named[name] for name in ("default", "tool_use") if name in named}


class SpanEncoder:
    """An encoder that marks the tokens in given character spans. It adds no BOS or EOS."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        ids, runs = self._by_bytes(text, spans) or self._by_offsets(text, spans)
        overlaps = np.zeros(len(ids), bool)
        for first, stop in runs:
            overlaps[first:stop] = True
        return ids, overlaps

    def _by_bytes(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]] | None:
        """Find the spans by an accelerated encoder, whose offsets count bytes."""
        if (found := self._encoder.with_offsets(text)) is None:
            return None
        edges = list(chain.from_iterable(span for span in spans if span[0] < span[1]))
        if not text.isascii():
            points = sorted({0, *edges})
            sizes = (len(text[start:stop].encode()) for start, stop in pairwise(points))
            in_bytes = dict(zip(points, accumulate(sizes, initial=0), strict=True))
            edges = [in_bytes[edge] for edge in edges]
        firsts = found.ends.searchsorted(edges[::2], "right").tolist()
        stops = found.starts.searchsorted(edges[1::2]).tolist()
        return found.ids, list(zip(firsts, stops, strict=True))

    def _by_offsets(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]]:
        encoding = self._backend.encode(text)
        offsets, start_of, end_of = encoding.offsets, itemgetter(0), itemgetter(1)
        runs = [
            (bisect_right(offsets, start, key=end_of), bisect_left(offsets, stop, key=start_of))
            for start, stop in spans
            if start < stop
        ]
        return np.array(encoding.ids, np.uint32), runs

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        original = self._tokenizer.backend
        if original.post_processor is None:
            return original
        backend = copy.deepcopy(original)
        backend.encode_special_tokens = original.encode_special_tokens  # which a copy loses
        backend.post_processor = None  # it would add a second BOS, and trim the offsets
        return backend

    @cached_property
    def _encoder(self) -> ArrayEncoder:
        return self._tokenizer.array_encoder()
