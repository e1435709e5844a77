"""`deepy preprocess-chat` and `deepy preprocess-masked`."""

import json
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from megatron.commands.data import preprocess, token_files
from megatron.config.data import TokenizerConfig
from megatron.data import TokenFile
from megatron.data.files.labels import scored_runs
from megatron.data.files.token_record import check_token_file, read_record
from megatron.errors import UserError
from megatron.tokenizer import build_tokenizer
from megatron.tokenizer.chat import ChatTemplate
from megatron.tokenizer.messages import Conversation
from tests.support.harness import run_script
from tests.tokenizer.test_tokenizers import train_sentencepiece

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = ["--tokenizer-type", "CharLevelTokenizer"]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


@pytest.fixture(autouse=True)
def with_a_tokenizer(tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the tools run in this process
    Path("tok").mkdir()
    backend = tokenizers.Tokenizer.from_file(corpus["vocab_file"])
    backend.add_special_tokens(["<s>", "</s>"])
    backend.save("tok/tokenizer.json")
    Path("tok/tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    Path("tok/chat_template.jinja").write_text(CHATML)


def tokenizer(name="tok"):
    return build_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=name))


def write_lines(values, key="conversation", name="in.jsonl"):
    Path(name).write_text("".join(json.dumps({key: value}) + "\n" for value in values))


def documents(prefix):
    file = TokenFile(prefix)
    return [file[n].tolist() for n in range(len(file))]


def run_chat(*flags, source="in.jsonl"):
    """The scored parts of each conversation."""
    usual = f"--input {source} --output-prefix p --tokenizer-path tok --workers 1".split()
    preprocess.main_chat([*usual, *flags])
    labels, decode = documents("p_conversation_label_document"), tokenizer().detokenize
    return [list(map(decode, scored_runs(each))) for each in labels]


def run_mask(*flags):
    usual = ["--input", "in.jsonl", "--output-prefix", "p", "--workers", "1", *BYTES]
    preprocess.main_masked([*usual, *flags])


def test_a_real_template_gives_the_ids_and_answers_of_transformers():
    from transformers import AutoTokenizer

    system = {"role": "system", "content": "Be brief."}
    chats = [chat("Hi", "Grüße! 你好", "And?", " Done.\n"), [system, *chat("a", "b", "c")]]
    write_lines(chats, "messages")
    flags = f"--input in.jsonl --output-prefix p --tokenizer-path {SMOLLM} --jsonl-keys messages"
    result = run_script("deepy.py", "preprocess-chat", *flags.split(), "--workers", 2)
    assert result.returncode == 0, result.stderr
    theirs = AutoTokenizer.from_pretrained(SMOLLM)

    def ids(messages, **options):
        return theirs.apply_chat_template(messages, **options)["input_ids"]

    assert documents("p_messages_document") == list(map(ids, chats))
    for messages, labels in zip(chats, documents("p_messages_label_document"), strict=True):
        expected = [-100] * len(labels)
        for turn in (n for n, m in enumerate(messages) if m["role"] == "assistant"):
            start = len(ids(messages[:turn], add_generation_prompt=True))
            answered = ids(messages[: turn + 1])
            expected[start : len(answered)] = ids(messages)[start : len(answered)]
        # The header's newline and an answer's first space are one token, which is scored.
        spare = [n for n in range(len(labels)) if labels[n] != expected[n]]
        assert [theirs.decode([labels[n]]) for n in spare] in ([], ["\n "])


@pytest.mark.parametrize(
    ("flags", "scored"),
    [
        ([], ["one</s>\n", "two</s>\n"]),
        (["--only-last"], ["two</s>\n"]),
        (["--append-eod"], ["one</s>\n", "two</s>\n</s>"]),
        (["--generation-role", "user", "--append-eod"], ["1?</s>", "2?</s>"]),
        (["--no-mask"], ["<s>user\n1?</s>\n<s>assistant\none</s>\n<s>user\n2?</s>\n<s>assistant\ntwo</s>\n"]),  # noqa: E501
    ],
)  # fmt: skip
def test_the_flags_choose_what_is_scored(flags, scored):
    write_lines([chat("1?", "one", "2?", "two")])
    assert run_chat(*flags) == [scored]


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (  # the template's own marks
            "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
            "{{ m.content[:3] }}{% endgeneration %}{% endif %}{{ m.content }}{% endfor %}",
            ["hm|", "so|"],
        ),
        (  # only the last turn keeps its reasoning
            CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]"),
            ["one</s>\n", "so|two</s>\n"],
        ),
        (  # an EOS closes the whole text
            CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
            ["hm|one</s>\n", "so|two</s>\n</s>"],
        ),
    ],
)
def test_templates_that_are_no_plain_run_of_turns(template, scored):
    Path("tok/chat_template.jinja").write_text(template)
    write_lines([chat("1?", "hm|one", "2?", "so|two")])
    assert run_chat() == [scored]


def test_any_answer_is_found_where_it_stands():
    ours = tokenizer()
    template = ChatTemplate(ours)

    @settings(max_examples=60)
    @given(st.lists(st.text(max_size=9), min_size=2, max_size=6), st.data())
    def check(contents, data):
        turn = data.draw(st.sampled_from(range(1, len(contents), 2)))
        ids, is_answer = template.encode(Conversation(chat(*contents)), [turn])
        answer = f"{contents[turn]}</s>\n"
        assert ours.detokenize(ids[is_answer].tolist()) in (answer, f"\n{answer}")

    check()


def test_what_is_left_out_is_counted_with_its_first_line(capsys):
    odd = [{"role": "bot", "content": "x"}, *chat("q", "a")]
    write_lines([odd, [], chat("q"), chat("q", " "), chat("q", "", "r", "b"), chat("")])
    assert run_chat() == [["a</s>\n"], ["b</s>\n"]]
    said = capsys.readouterr().out
    assert "2 documents" in said and "2 empty texts skipped" in said
    assert "2 conversations with no answer were skipped; the first is in.jsonl, line 3" in said
    assert "1 conversations have a turn of an unusual role" in said
    assert "1 conversations have an empty answer, which is not scored; the first is" in said


def test_conversations_as_other_tools_store_them():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    write_lines([[{"role": "User", "content": "q"}, {"role": "ASSISTANT ", "content": parts}]])
    Path("in.jsonl").write_bytes(b"\xef\xbb\xbf" + Path("in.jsonl").read_bytes() + b"\r\n")
    assert run_chat() == [["ab</s>\n"]]
    rows = [chat("q", "a"), [message | {"name": "x"} for message in chat("q", "b")]]
    parquet.write_table(pa.table({"conversation": rows}), "in.parquet")
    assert run_chat("--overwrite", source="in.parquet") == [["a</s>\n"], ["b</s>\n"]]


def test_whole_records_give_the_tokens_of_transformers_from_jsonl_and_from_tables():
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast

    calls = "{{ m.tool_calls | tojson if m.tool_calls }}</s>"
    template = "{{ tools | tojson if tools }}" + CHATML.replace("</s>", calls)
    Path("tok/chat_template.jinja").write_text(template)
    records = [{"conversation": chat("q", "a"), "tools": None, "system": "Be brief."}]
    for arguments in {"a": 1, "on": {"day": 3}}, {"a": 1.5, "on": {"days": [1, 2]}}, {}:
        messages = chat("q", None)
        messages[1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
        tools = [{"name": "f", "parameters": {key: {"type": "any"} for key in arguments}}]
        records.append({"conversation": messages, "tools": tools, "system": None})
    theirs, expected = PreTrainedTokenizerFast(tokenizer_file="tok/tokenizer.json"), []
    theirs.chat_template = template
    for each in records:
        system = [{"role": "system", "content": each["system"]}] if each["system"] else []
        ids = theirs.apply_chat_template(system + each["conversation"], each["tools"])["input_ids"]
        expected.append(ids)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    parquet.write_table(pa.Table.from_pylist(records), "structs.parquet")
    as_text = [each | {"tools": json.dumps(each["tools"])} for each in records]
    parquet.write_table(pa.Table.from_pylist(as_text), "text.parquet")
    Dataset.from_json("in.jsonl", cache_dir="cache").to_parquet("datasets.parquet")
    for source in "in.jsonl", "structs.parquet", "text.parquet", "datasets.parquet":
        run_chat("--overwrite", source=source)
        assert documents("p_conversation_document") == expected, source


@pytest.mark.parametrize("marks", [("", ""), ("{% generation %}", "{% endgeneration %}")])
def test_an_answer_of_weight_zero_is_shown_and_not_scored(marks):
    said = "{{ m.content }}</s>\n"
    answer = (
        "{% if m.role == 'assistant' %}" + said.join(marks) + "{% else %}" + said + "{% endif %}"
    )
    Path("tok/chat_template.jinja").write_text(CHATML.replace(said, answer))
    messages = chat("2+2?", "five", "Again.", "four")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    write_lines([messages, messages[:2]])
    assert run_chat() == [["four</s>\n"]]
    assert "five" in tokenizer().detokenize(documents("p_conversation_document")[0])


def test_a_template_that_teaches_no_end_of_turn_is_followed_and_reported(capsys):
    answer = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    marked = CHATML.replace("{{ m.content }}", answer + "{% else %}{{ m.content }}{% endif %}")
    Path("tok/chat_template.jinja").write_text(marked)
    write_lines([chat("q", "a")])
    assert run_chat() == [["a"]]
    assert "1 conversations teach no end of turn, which" in capsys.readouterr().out
    Path("tok/chat_template.jinja").write_text(CHATML.replace("<s>", "").replace("</s>", "<|end|>"))
    assert run_chat("--overwrite") == [["a<|end|>\n"]]
    assert "ends an answer with no special token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("hello", "not a list of messages"),
        ([{"who": "human", "value": "q"}], 'message 1 of "conversation" is {"who"'),
        (
            [*chat("q"), {"role": "assistant", "tool_calls": [{"name": "f"}]}],
            "cannot show the tool",
        ),
        (chat("q", None), 'the "content" of message 2'),
        (chat(*"ab" * 1025), "the limit is 2,048"),
        (chat("stop", "a"), "the chat template fails on it (no)"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(capsys, value, message):
    guard = "{% if messages[0].content == 'stop' %}{{ raise_exception('no') }}{% endif %}"
    Path("tok/chat_template.jinja").write_text(guard + CHATML)
    write_lines([chat("q", "a"), value])
    with pytest.raises(SystemExit):
        run_chat()
    error = capsys.readouterr().err
    assert "in.jsonl, line 2: " in error and message in error
    assert not list(Path().glob("*.idx"))
    assert run_chat("--skip-bad") == [["a</s>\n"]]


@pytest.mark.parametrize(
    ("template", "flags", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", [], "unsafe"),
        ("{{ messages.clear() }}", [], "unsafe"),
        ("{{ namespace(__html__=1) }}", [], "may not hold __html__"),
        ("{% include 'in.jsonl' %}", [], "no loader"),
        ("{% if %}", [], "the chat template of tok, line 1"),
        ("", [], "the tokenizer tok has no chat template"),
        (CHATML, ["--generation-role", "gpt"], "Check --generation-role"),
        (CHATML, ["--for-rm"], "are not needed"),
    ],
)
def test_templates_and_flags_that_are_refused(capsys, template, flags, message):
    Path("tok/chat_template.jinja").write_text(template)
    write_lines([chat("q", "a")])
    with pytest.raises(SystemExit):
        run_chat(*flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_template_file_replaces_the_tokenizers_and_reaches_the_record(workers):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    Path("own.jinja").write_text(template.replace("\n", "\r\n"), "utf-8-sig")
    write_lines([chat("q", "a")])
    assert run_chat("--chat-template", "own.jinja", "--workers", workers) == [["a</s>"]]
    [tokens] = documents("p_conversation_document")
    assert tokenizer().detokenize(tokens) == "user:\nq</s>assistant:\na</s>"
    record = read_record(TokenFile("p_conversation_document"))
    assert record.chat_settings["chat_template"] == template


@pytest.mark.parametrize(("content", "message"), [(b" \n", "is empty"), (b"\xff", "as UTF-8")])
def test_a_template_file_that_is_no_text_is_refused(capsys, content, message):
    Path("own.jinja").write_bytes(content)
    with pytest.raises(SystemExit):
        run_chat("--chat-template", "own.jinja")
    assert message in capsys.readouterr().err


def test_a_template_file_for_a_bare_sentencepiece_model_is_refused(capsys):
    Path("pieces").mkdir()
    train_sentencepiece("pieces/tokenizer", vocab_size=100)
    Path("own.jinja").write_text(CHATML)
    write_lines([chat("q", "a")])
    with pytest.raises(SystemExit):
        run_chat("--chat-template", "own.jinja", "--tokenizer-path", "pieces")
    assert "has only a SentencePiece model" in capsys.readouterr().err


def test_a_job_carries_on_with_its_labels_and_counts(capsys):
    write_lines([chat("q"), chat("q", "a")], name="first.jsonl")
    write_lines([7])
    with pytest.raises(SystemExit):
        run_chat(source="first.jsonl,in.jsonl")
    write_lines([chat("q"), chat("q", "b")])
    assert run_chat(source="first.jsonl,in.jsonl") == [["a</s>\n"], ["b</s>\n"]]
    said = capsys.readouterr()
    assert "resuming after 1 documents" in said.err
    assert "2 conversations with no answer were skipped; the first is first.jsonl" in said.out


def test_the_mask_ends_with_the_markers_first_match(capsys):
    texts = ["q:::>a:>b", "plain", " ", "q:>", ":"]
    write_lines(texts, "text")
    run_mask("--mask-before-token", "58, 62", "--append-eod")
    assert documents("p_text_document") == [[*text.encode(), 0] for text in texts if text != " "]
    assert documents("p_label_document") == [
        [-100] * 5 + [*b"a:>b", 0], [*b"plain", 0], [-100] * 3 + [0], [*b":", 0],
    ]  # fmt: skip
    assert TokenFile("p_label_document").tokens.dtype == "int32"
    said = capsys.readouterr().out
    assert "2 texts without the marker are scored whole; the first is in.jsonl, line 2" in said
    assert "1 texts end with the marker" in said
    for flags, message in [
        (["1,2"], "no text has"),
        (["58", "--jsonl-keys", "label"], "two outputs"),
    ]:
        with pytest.raises(SystemExit):
            run_mask("--overwrite", "--mask-before-token", *flags)
        assert message in capsys.readouterr().err


def test_the_other_tools_know_label_files(capsys):
    write_lines(["q:a", "r:b"], "text")
    run_mask("--mask-before-token", "58")
    for ending in ("bin", "idx"):  # as GPT-NeoX leaves them, without a record
        shutil.copy(f"p_label_document.{ending}", f"neox_label_document.{ending}")
    token_files.verify_data(["p_label_document", "neox_label_document", *BYTES])
    token_files.merge_data(["--input", "p_label_document", "--output-prefix", "merged"])
    token_files.inspect_data(["merged", "--show", "1"])
    said = capsys.readouterr().out
    assert "labels, of which 2 are scored" in said and said.endswith("3 tokens\nb\n")
    with pytest.raises(SystemExit):
        token_files.merge_data(["--input", "p_*", "--output-prefix", "mixed"])
    assert "holds labels" in capsys.readouterr().err
    with pytest.raises(UserError, match="holds labels"):
        check_token_file(TokenFile("merged"), tokenizer(), 512)
