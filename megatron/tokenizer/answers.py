"""Finding the model's own text in a rendered conversation."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from megatron.tokenizer import template_input as probes
from megatron.tokenizer.messages import ASSISTANT, Conversation, Message
from megatron.tokenizer.template_input import ANSWER, QUESTION, Render, TemplateInput
from megatron.tokenizer.templates import Rendered, Span

_PLACEHOLDER = "\U0010fffd"  # a character that no standard gives a meaning
_OWN_RESULTS = "tool_responses"  # Gemma's field for results that are stored with their call


class AnswerFinder:
    """A finder of answers in the text that one template renders.

    An answer is its `{% generation %}` blocks. Without those, it is what the template wrote for
    the message, less the header that the generation prompt supplies. Headers and endings are
    learned once, from probe conversations.
    """

    def __init__(
        self,
        render: Render,
        template_input: TemplateInput,
        added_tokens: Iterable[str],
        eos: str | None,
        has_generation_prompt: bool,
    ) -> None:
        self._render, self._input = render, template_input
        self._eos, self._has_generation_prompt = eos, has_generation_prompt
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        pattern = "|".join(map(re.escape, tokens)) or "(?!)"
        self._token, self._next_token = re.compile(pattern), re.compile(rf"\s*({pattern})")

    def spans(
        self,
        messages: Sequence[Message],
        answers: Sequence[int],
        rendered: Rendered,
        render: Render,
    ) -> list[Span]:
        """The text of the messages in `answers`. `render` has the conversation's variables."""
        if rendered.marks and (marked := _marked(messages, answers, rendered)) is not None:
            return marked
        text, turns, _ = rendered
        spans, with_results = [], {}
        for turn in answers:
            if messages[turn]["role"] != ASSISTANT:
                spans.append(self._content(messages, turn, rendered, render))
            elif (span := self._after_header(text, turns.get(turn))) is None:
                spans.append(self._by_rendering(messages, turn, rendered, render))
            elif "tool_calls" in messages[turn] and _holds_results(messages, turn, rendered):
                with_results[turn] = span
            else:
                spans.append(self._with_ending(text, span, turn == len(messages) - 1))
        if with_results:
            spans += self._without_results(messages, with_results, text, render)
        return spans

    def missing_ending(self, last: Message) -> str:
        """The token that would end the last message, if only a next message would write it."""
        return self._missing_endings["tool_calls" in last]

    def endings(self) -> list[str]:
        """The added tokens that end an assistant's turn, the usual one first."""
        tokens = [self._ending_of_answer, self._ending_of_call]
        # Some templates follow the last turn's ending with an EOS. Others end it differently
        # from earlier turns, whose ending may then also stand in the middle of a turn.
        earlier = self._last_token(QUESTION, ANSWER, QUESTION)
        if self._is_open_ended or earlier in self._after_answer:
            tokens.insert(0, earlier)
        return list(dict.fromkeys(filter(None, tokens)))

    def marks_omit_ending(self) -> bool:
        """Whether the template has marks, and the token that ends an answer is outside them."""
        text, _, marks = self._probe(QUESTION, ANSWER)
        endings, marked = self.endings(), "".join(text[start:stop] for start, stop in marks)
        return bool(marks and endings) and not any(token in marked for token in endings)

    def _after_header(self, text: str, span: Span | None) -> Span | None:
        if span:
            for header in self._headers:
                if text.startswith(header, *span):
                    return span[0] + len(header), span[1]
        return None

    def _with_ending(self, text: str, span: Span, is_last: bool) -> Span:
        """Extend a span by the token that ends the turn, if that follows the message's text."""
        start, stop = span
        if not ((is_last or self._is_open_ended) and (token := self._next_token.match(text, stop))):
            return span
        # After a closed last turn, the template may write an EOS, or the next turn's header.
        if self._is_open_ended or (token[1] == self._eos and not text[token.end() :].strip()):
            return start, token.end()
        return span

    def _without_results(
        self, messages: Sequence[Message], spans: dict[int, Span], text: str, render: Render
    ) -> Iterator[Span]:
        """The model's part of turns into which the template has written the tools' results."""
        kept = [turn for turn, message in enumerate(messages) if message["role"] != "tool"]
        bare = render([{k: v for k, v in messages[n].items() if k != _OWN_RESULTS} for n in kept])
        for turn, (start, stop) in spans.items():
            if not (span := self._after_header(bare.text, bare.turns.get(bisect_left(kept, turn)))):
                raise _mixed_with_results(turn)
            end = start + _shared_length(text[start:stop], bare.text[slice(*span)])
            for token in self._token.finditer(text, start, stop):
                if token.start() < end < token.end():
                    end = token.start()
            if (ending := self._ending_of_call) and text.startswith(ending, end):
                end += 0 if text.endswith(ending, start, end) else len(ending)
            yield start, end
            closing = self._end_of_results if messages[turn].get("content") else ""
            if closing and (at := text.rfind(closing, end, stop)) >= 0:
                yield at + len(closing), stop

    def _by_rendering(
        self, messages: Sequence[Message], turn: int, rendered: Rendered, render: Render
    ) -> Span:
        """The span that a turn adds to its prompt, for templates whose loop gives no position."""
        with suppress(ValueError):
            prompt = render(messages[:turn], add_generation_prompt=True).text
            answered = render(messages[: turn + 1]).text
            holds = answered.startswith(prompt) and rendered.text.startswith(answered)
            if holds and answered != prompt:
                return self._with_ending(rendered.text, (len(prompt), len(answered)), False)
        return self._content(messages, turn, rendered, render)

    def _content(
        self, messages: Sequence[Message], turn: int, rendered: Rendered, render: Render
    ) -> Span:
        """The text that stands for the message's content, and the added token that follows it."""
        text, message, span = rendered.text, messages[turn], rendered.turns.get(turn)
        content = message.get("content") if len(message) == 2 else None
        if span and isinstance(content, str) and text.count(content, *span) == 1:
            start = text.index(content, *span)
            stop = start + len(content)
        else:
            replaced = self._input.spelled({"role": message["role"], "content": _PLACEHOLDER})
            other = render([*messages[:turn], replaced, *messages[turn + 1 :]]).text
            if other.count(_PLACEHOLDER) <= text.count(_PLACEHOLDER):
                raise ValueError(f"the chat template leaves out message {turn + 1}")
            start = _shared_length(text, other)
            stop = len(text) - _shared_length(text[start:][::-1], other[::-1])
            for result in messages[turn + 1 : turn + 2] if "tool_calls" in message else ():
                said = str(result.get("content"))
                if result["role"] == "tool" and said in text[start:stop] and said not in other:
                    raise _mixed_with_results(turn)
        token = self._next_token.match(text, stop)
        return start, token.end() if token else stop

    def _probe(self, *messages: Message, **variables: object) -> Rendered:
        try:
            return self._render(self._input.adapt(Conversation(list(messages))), **variables)
        except ValueError:
            return Rendered("", {}, [])

    @cached_property
    def _headers(self) -> list[str]:
        """The starts of an assistant's turn that its generation prompt supplies, longest first."""
        headers = set()
        for before in [QUESTION], [QUESTION, probes.call(), probes.RESULT]:
            prompt, found = self._probe(*before, add_generation_prompt=True).text, []
            for after in [ANSWER], [ANSWER, QUESTION], [probes.REASONED_ANSWER], [probes.call()]:
                text, turns, _ = self._probe(*before, *after)
                if prompt and len(before) in turns:
                    start, stop = turns[len(before)]
                    if self._has_generation_prompt:
                        found.append(self._shared_header(prompt[start:], text[start:stop]))
                    elif after[0] is ANSWER:  # then the header is all that precedes the content
                        header, content, _ = text[start:stop].partition(probes.ANSWER_TEXT)
                        found += [header if header.strip() else ""] if content else []
            if found:
                # A prompt may also open the reasoning, which not every turn shows.
                headers |= {min(found, key=len), *filter(prompt.endswith, found)}
        return sorted(headers, key=len, reverse=True)

    def _shared_header(self, prompt: str, turn: str) -> str:
        shared = prompt[: _shared_length(prompt, turn)]
        if shared == prompt:
            return shared
        # Where they part, `<think>` and `<tool_call>` still share a character.
        ends = [each.end() for each in self._token.finditer(shared)]
        ends += [each.end() for each in re.finditer(r"\s", shared)]
        return shared[: max(ends, default=len(shared))]

    @cached_property
    def _after_answer(self) -> str:
        """The text that follows a conversation's last answer."""
        return self._probe(QUESTION, ANSWER).text.partition(probes.ANSWER_TEXT)[2]

    @cached_property
    def _is_open_ended(self) -> bool:
        """Whether the template writes no added token after an answer until its next message."""
        text, turns, _ = self._probe(QUESTION, ANSWER, QUESTION)
        own = text[slice(*turns[1])] if 1 in turns else self._probe(QUESTION, ANSWER).text
        return not self._token.search(own.partition(probes.ANSWER_TEXT)[2])

    @cached_property
    def _ending_of_answer(self) -> str:
        return self._last_token(QUESTION, ANSWER) or self._last_token(QUESTION, ANSWER, QUESTION)

    @cached_property
    def _ending_of_call(self) -> str:
        result = [probes.RESULT] if self._is_open_ended else []
        return self._last_token(QUESTION, probes.call(), *result)

    @cached_property
    def _missing_endings(self) -> list[str]:
        """The endings that a last answer and a last tool call lack."""
        pairs = (ANSWER, self._ending_of_answer), (probes.call(), self._ending_of_call)
        return [
            ending if self._is_open_ended and self._last_token(QUESTION, last) != ending else ""
            for last, ending in pairs
        ]

    @cached_property
    def _end_of_results(self) -> str:
        """The text that closes the tools' results, if a call's own text follows them."""
        text = self._probe(QUESTION, probes.call() | ANSWER, probes.RESULT).text
        between, found, _ = text.partition(probes.RESULT["content"])[2].partition(ANSWER["content"])
        return [between, *self._token.findall(between)][-1] if found else ""

    def _last_token(self, *messages: Message) -> str:
        """The added token, if any, with which the second message of a probe ends."""
        text, turns, _ = rendered = self._probe(*messages)
        if not text:
            return ""
        try:
            adapted = self._input.adapt(Conversation(list(messages)))
            span = turns.get(1) or self._by_rendering(adapted, 1, rendered, self._render)
        except ValueError:
            return ""
        own = text[slice(*self._with_ending(text, span, False))].rstrip()
        tokens = self._token.findall(own)
        return tokens[-1] if tokens and own.endswith(tokens[-1]) else ""


def _marked(
    messages: Sequence[Message], answers: Sequence[int], rendered: Rendered
) -> list[Span] | None:
    """The blocks that belong to `answers`, or None if the marks do not tell."""
    own = [turn for turn, message in enumerate(messages) if message["role"] == ASSISTANT]
    if own == list(answers):
        return rendered.marks
    if not (wanted := set(answers)).issubset(own):
        return None
    if shown := [turn for turn in own if turn in rendered.turns]:
        starts = [rendered.turns[turn][0] for turn in shown]
        own = [shown[max(bisect_right(starts, at) - 1, 0)] for at, _ in rendered.marks]
    if len(own) != len(rendered.marks):
        return None
    return [span for turn, span in zip(own, rendered.marks, strict=True) if turn in wanted]


def _holds_results(messages: Sequence[Message], turn: int, rendered: Rendered) -> bool:
    """Whether the results of the turn's calls have no text of their own outside the turn."""
    if messages[turn].get(_OWN_RESULTS):
        return True
    if turn + 1 == len(messages) or messages[turn + 1]["role"] != "tool":
        return False
    return not rendered.text[slice(*rendered.turns.get(turn + 1, (0, 0)))].strip()


def _mixed_with_results(turn: int) -> ValueError:
    return ValueError(
        f"the chat template mixes message {turn + 1} with its tools' results, and has no "
        "{% generation %} marks to tell them apart"
    )


def _shared_length(one: str, other: str) -> int:
    """The length of the common prefix."""
    places = range(min(len(one), len(other)))
    return bisect_left(places, True, key=lambda place: not other.startswith(one[: place + 1]))
