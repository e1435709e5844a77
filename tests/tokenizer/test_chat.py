"""Conversations get the ids of `transformers`, and exactly the model's own tokens are scored."""

import json
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron.errors import UserError
from megatron.tokenizer import HuggingFaceTokenizer, templates
from megatron.tokenizer.chat import ChatTemplate, end_of_turn_ids
from megatron.tokenizer.messages import conversation_of
from megatron.tokenizer.templates import CompiledTemplate
from tests.tokenizer import chat_styles as styles
from tests.tokenizer.chat_styles import BODY, CALLS, HEADER, PROMPT, STYLES, UNMARKED, loop

backend = cache(styles.backend)
TIDE = [{"type": "function", "function": {"name": "tide", "description": "Tides <é>"}}]
ASK, ANSWER = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Noon."}
RESULT = {"role": "tool", "content": "5.2"}
PLAIN = loop(HEADER + "{{ m.content }}<|close|>") + PROMPT

FRAGMENTS = [
    "high",
    " tide",
    " ",
    "\n",
    "<",
    "<think>",
    "assistant",
    "潮",
    "é",
    "e\u0301",
    "😀",
    '"',
]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "<|close|>", "<|user|>"]), max_size=4).map("".join)


def call(*arguments, **fields):
    functions = [{"name": "tide", "arguments": each} for each in arguments or [{"port": "Oban"}]]
    return {"role": "assistant", "tool_calls": [{"function": each} for each in functions], **fields}


@st.composite
def records(draw, with_reasoning):
    def says(role):
        return {"role": role, "content": draw(TEXTS)}

    messages = [says("system")] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(says("user"))
        for calls in draw(st.lists(st.integers(1, 2), max_size=2)):
            arguments = [{"port": draw(TEXTS), "day": n} for n in range(calls)]
            messages.append(call(*arguments, content=draw(st.none() | TEXTS)))
            messages += [says("tool") for _ in range(calls)]
        messages.append({"role": "assistant", "content": draw(TEXTS) + "a" + draw(TEXTS)})
        if with_reasoning and draw(st.booleans()):
            messages[-1][draw(st.sampled_from(["reasoning_content", "thinking"]))] = draw(TEXTS)
    return {"messages": messages, "tools": draw(st.sampled_from([None, TIDE]))}


def encode(template, record, answers=None):
    conversation = conversation_of(record["messages"], "it", record)
    own = [n for n, each in enumerate(conversation.messages) if each["role"] == "assistant"]
    return template.encode(conversation, own if answers is None else answers, close=True)


def texts(template, *messages, answers=None, **record):
    """The whole text, and the scored part."""
    ours = styles.tokenizer(template, backend())
    ids, is_scored = encode(ChatTemplate(ours), {"messages": list(messages), **record}, answers)
    return ours.detokenize(ids.tolist()), ours.detokenize(ids[is_scored].tolist())


@pytest.mark.parametrize("kind", ["bytes", "pieces", "fallback"])
@pytest.mark.parametrize("style", STYLES)
def test_drawn_conversations_get_the_ids_and_masks_of_transformers(style, kind):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=backend(kind), **styles.SPECIAL)
    theirs.chat_template = STYLES[style]
    sources = [STYLES[style], *UNMARKED[style]]
    ours = [ChatTemplate(styles.tokenizer(source, backend(kind))) for source in sources]
    assert bool(ours[0]._encoder._encoder.with_offsets("a")) == (kind != "pieces")

    @settings(max_examples=25, derandomize=True, phases=[Phase.generate])
    @given(records(with_reasoning="reasoning" in style))
    def check(record):
        messages, tools = record["messages"], record["tools"]
        expected = theirs.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
        prompt = theirs.apply_chat_template(messages[:-1], tools, add_generation_prompt=True)
        last = encode(ours[0], record, [len(messages) - 1])[1].tolist()
        assert ours[0].prompt(messages[:-1], tools) == prompt["input_ids"]
        for template in ours:
            ids, is_scored = encode(template, record)
            assert ids.tolist() == expected["input_ids"]
            assert is_scored.tolist() == expected["assistant_masks"]
            assert encode(template, record, [len(messages) - 1])[1].tolist() == last

    check()


@pytest.mark.parametrize(
    ("style", "tokens"),
    [
        ("headers", "<|close|>"),
        ("instructions", "</s>"),
        ("an EOS after the last turn", "<|close|>"),
        ("the next role ends an answer", "<|user|><|tool|>"),
        ("results inside the answer", "<|close|><|result|>"),
    ],
)
def test_the_tokens_that_end_a_turn(style, tokens):
    for template in STYLES[style], *UNMARKED[style]:
        ours = styles.tokenizer(template, backend())
        assert ours.detokenize(end_of_turn_ids(ours)) == tokens


def test_a_token_that_also_stands_inside_a_turn_is_no_stop_token():
    ending = "{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|close|>' }}"
    ours = styles.tokenizer(loop(HEADER + "{{ m.content }}" + ending) + PROMPT, backend())
    assert ours.detokenize(end_of_turn_ids(ours)) == "<|done|>"
    for template in None, "{% if %}", "{{ raise_exception('no') }}", loop("{{ m.content }}\n"):
        assert end_of_turn_ids(styles.tokenizer(template, backend())) == []


def test_text_that_is_shown_after_the_results_is_still_scored():
    turn = "{% if m.tool_calls %}" + CALLS + "<|result|>" + styles.RESULTS + "{% endif %}"
    template = loop("{% if m.role != 'tool' %}" + HEADER + turn + "{{ m.content }}{% endif %}")
    _, scored = texts(template + PROMPT, ASK, call({}, content="Wait."), RESULT, answers=[1])
    assert scored == "[tide {}]<|result|>Wait."


def test_results_that_are_stored_with_their_call_are_not_scored():
    ending = "{{ '<|result|>' if m.tool_calls else '<|close|>' }}"
    template = loop(HEADER + BODY + ending + "{{ m.tool_responses | join }}") + PROMPT
    text, scored = texts(template, ASK, call({}, tool_responses=["5.2"]))
    assert "5.2" in text and scored == "[tide {}]<|result|>"


def test_results_that_cannot_be_told_from_the_answer_are_refused():
    template = "{% set all %}" + UNMARKED["results inside the answer"][0] + "{% endset %}{{ all }}"
    with pytest.raises(ValueError, match="mixes message 2"):
        texts(template, ASK, call(), RESULT, ANSWER)


@pytest.mark.parametrize("style", STYLES)
def test_the_template_runs_equally_often_for_any_number_of_turns(style, monkeypatch):
    runs, render = [], CompiledTemplate._render
    monkeypatch.setattr(CompiledTemplate, "_render", lambda *all_: runs.append(1) or render(*all_))
    for source in STYLES[style], *UNMARKED[style][:4]:
        template, counts = ChatTemplate(styles.tokenizer(source, backend())), []
        for exchanges in 1, 2, 50:
            runs.clear()
            encode(template, {"messages": [ASK, call(), RESULT, ANSWER] * exchanges})
            counts.append(len(runs))
        assert counts[1] == counts[2] <= 4


FIRST_CALL = "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"


@pytest.mark.parametrize(
    ("template", "messages", "record", "complaint"),
    [
        (PLAIN, [ASK, ANSWER], {"tools": TIDE}, '"tools"'),
        (PLAIN, [ASK, ANSWER], {"documents": [{"text": "a"}]}, '"documents"'),
        (PLAIN, [ASK, call(content=None), ASK, ANSWER], {}, "the tool call in message 2"),
        (PLAIN, [ASK, call(content="Wait.")], {}, "the tool call in message 2"),
        (PLAIN, [ASK, ANSWER | {"reasoning": "Hm."}], {}, "the reasoning in message 2"),
        (
            loop("{{ m.content.split('</think>')[-1] }}"),
            [ASK, ANSWER | {"content": "<think>Hm.</think>Noon."}], {}, "<think> block",
        ),
        (loop(FIRST_CALL), [ASK, call({}, {})], {}, "several tool calls"),
        (loop(FIRST_CALL), [ASK, call(content="Wait.")], {}, "both the text and the tool call"),
        (loop(FIRST_CALL.replace(" | tojson", ".name")), [ASK, call()], {}, "the arguments of"),
        (
            loop("{% if m.role != 'tool' %}" + BODY + "{% endif %}"),
            [ASK, call(), RESULT, ANSWER | {"content": "It is 5.2"}], {}, "message 3, of the role",
        ),
        (
            loop("{% if m.role != 'system' %}" + BODY + "{% endif %}"),
            [ASK, ANSWER], {"system": "Be brief."}, 'message 1, of the role "system"',
        ),
    ],
)  # fmt: skip
def test_what_the_template_cannot_show_is_refused(template, messages, record, complaint):
    with pytest.raises(ValueError, match=f"cannot show .*{complaint}"):
        texts(template, *messages, **record)


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize("arguments", [{"port": "Öban"}, '{"port": "Öban"}'])
@pytest.mark.parametrize(
    "turn",
    [
        BODY,
        "{{ '' + m.content }}" + CALLS,
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        BODY.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
        "{{ m.content }}{% if tools %}" + CALLS + "{% endif %}",
    ],
)
def test_a_call_is_spelled_as_the_template_reads_it(turn, arguments, content):
    template = styles.TOOLS + loop(HEADER + turn + "<|close|>") + PROMPT
    _, scored = texts(template, ASK, call(arguments, content=content), tools=TIDE)
    assert scored == '[tide {"port": "Öban"}]<|close|>'


def test_a_template_that_reads_only_parts_gets_parts():
    template = PLAIN.replace("m.content", "m.content[0].text")
    assert texts(template, ASK, ANSWER) == texts(PLAIN, ASK, ANSWER)


def test_a_records_options_and_tools_choose_the_template_and_its_prompt():
    idle = "{% if m.role == 'assistant' and quick %}<|done|>{% endif %}"
    template = loop(HEADER + idle + "{{ m.content }}<|close|>") + PROMPT
    template += "{% if add_generation_prompt and quick %}<|done|>{% endif %}"
    text, scored = texts(template, ASK, ANSWER, chat_template_kwargs={"quick": True})
    assert text.endswith("<|done|>Noon.<|close|>") and scored == "Noon.<|close|>"
    named = [{"name": "default", "template": PLAIN}]
    named += [{"name": "tool_use", "template": "{{ tools[0].function.name }}" + PLAIN}]
    assert texts(named, ASK, ANSWER, tools=TIDE)[0] == "tide" + texts(named, ASK, ANSWER)[0]


def test_sharegpt_and_older_spellings_are_the_same_conversation():
    function = {"name": "tide", "arguments": {"port": "Oban"}}
    system = {"role": "system", "content": "Be brief."}
    expected = texts(STYLES["headers"], system, ASK, call(), RESULT, ANSWER, tools=TIDE)
    said = {"human": "Tide?", "function_call": json.dumps(function), "observation": "5.2"}
    messages = [{"from": who, "value": what} for who, what in (said | {"GPT": "Noon."}).items()]
    record = {"system": "Be brief.", "tools": json.dumps(TIDE)}
    assert texts(STYLES["headers"], *messages, **record) == expected
    older = {"role": "assistant", "content": None, "function_call": function}
    messages = [system, ASK, older, RESULT, ANSWER]
    assert texts(STYLES["headers"], *messages, system="Be brief.", functions=TIDE) == expected


@pytest.mark.parametrize(
    ("messages", "record", "complaint"),
    [
        ([ASK, ANSWER | {"weight": 0.5}], {}, "not 0 or 1"),
        ([ASK, call("{")], {}, "the arguments in message 2 are not JSON"),
        ([ASK, ANSWER | {"tool_calls": [3]}], {}, "not a list of objects"),
        ([ASK | {"content": [{"type": "image"}]}, ANSWER], {}, "not a string"),
        ([ASK, ANSWER], {"tools": "tide"}, "not JSON"),
        ([ASK, ANSWER], {"chat_template_kwargs": [1]}, "not an object"),
        ([ASK | {"role": "system"}, ANSWER], {"system": "Other."}, "a different one"),
    ],
)
def test_malformed_records_are_explained(messages, record, complaint):
    with pytest.raises(ValueError, match=complaint):
        texts(STYLES["headers"], *messages, **record)


def test_the_shortcuts_allow_only_what_jinjas_sandbox_allows():
    jinjas = ImmutableSandboxedEnvironment()
    for value in {}, "", LoopContext([], jinjas.undefined):
        for name in templates._SAFE_ATTRIBUTES[type(value)]:
            assert jinjas.is_safe_attribute(value, name, None)
            assert jinjas.wrap_str_format(getattr(value, name)) is None


@pytest.mark.parametrize(
    "expression",
    [
        "m.__class__.mro", "m.pop('role')", "m.update(a=1)", "m.get.__self__.clear()",
        "loop._iterable.pop()", "'{0.__class__.__mro__}'.format(m)", "m.role.split.__self__.x",
        "namespace(a=1)._Namespace__attrs.keys()", "m['__class__'].mro", "messages.append(1)",
        "(m|attr('clear'))()", "('{0.__class__.mro}'|attr('format'))(m)", "dict.__globals__.x",
        "namespace(f='{0.__class__.mro}'.format).f(m)", "self._TemplateReference__context.parent",
        "raise_exception.__globals__.x", "messages|map(attribute='__class__.mro')|list",
    ],
)  # fmt: skip
def test_the_sandbox_refuses_internals_and_changes(expression):
    with pytest.raises(ValueError, match="unsafe"):
        CompiledTemplate(loop("{{ " + expression + " }}")).render([dict(ASK)], {})


@pytest.mark.parametrize("tag", ["include", "extends"])
def test_a_template_reads_no_file(tmp_path, tag):
    (tmp_path / "file").write_text("text")
    with pytest.raises(ValueError, match="no loader"):
        CompiledTemplate(f"{{% {tag} '{tmp_path / 'file'}' %}}").render([], {})


@pytest.mark.parametrize("source", ["{% break %}", "{{ " + "(" * 999 + "1" + ")" * 999 + " }}"])
def test_a_template_that_python_cannot_compile_is_reported_and_blocks_no_export(source):
    tokenizer = HuggingFaceTokenizer("odd", backend(), {"chat_template": source}, [])
    with pytest.raises(UserError, match="template of odd does not compile"):
        ChatTemplate(tokenizer)
    assert end_of_turn_ids(tokenizer) == []
