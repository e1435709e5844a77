"""llama.cpp against the tokenizer that the model was trained with."""

import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from gguf import GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from megatron.config import TokenizerConfig
from megatron.tokenizer import auto, build_tokenizer
from megatron.tokenizer.bpe_training import byte_level_backend
from megatron.tokenizer.chat import ChatTemplate
from tests.checkpoint.gguf.helpers import exported, refused
from tests.checkpoint.huggingface.helpers import random_model
from tests.support.harness import write_config
from tests.support.llama_server import needs_llama_cpp, serving

FRAGMENTS = [
    *(
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        " " * 30,
        ".",
        ", ",
        "(",
        ")",
        "...",
        "_",
        "\\",
    ),
    *(
        "the",
        " the",
        "Object",
        " function",
        "CLASS",
        "'s",
        "'LL",
        "n't",
        "7",
        "42",
        "2024",
        "31415",
    ),
    *("na\xefve", "\u65e5\u672c\u8a9e", "\u043c\u0438\u0440", "\u0663", "\xbd", "\U0001f600"),
    *("\u0939\u093f\u0902\u0926\u0940", "<|endoftext|>", "<tool>", "<|end"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=40).map("".join)
PROSE = "".join(list(topics.values())[:12])[:40_000]
# Enough of the fragments side by side that merges cross every boundary that a rule could draw.
CORPUS = [
    *PROSE.splitlines(keepends=True),
    *[a + b for a in FRAGMENTS[:30] for b in FRAGMENTS[:30]] * 8,
]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = LLAMA3.replace("{1,3}", "")
ROWS = 1024
slow = pytest.mark.slow


def byte_level(style):
    """A vocabulary that no rule shaped, so that a wrong rule shows, under the rule of a style."""
    backend = byte_level_backend(tokenizers.models.BPE(ignore_merges=style == "llama3"))
    backend.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<|endoftext|>", "<|begin|>"],
        initial_alphabet=as_bytes.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_tokens(["<tool>"])
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt2": [gpt2],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), gpt2],
        "llama3": [pre_tokenizers.Split(Regex(LLAMA3), "isolated"), as_bytes],
        "olmo2": [pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True), as_bytes],
        "qwen2": [pre_tokenizers.Split(Regex(QWEN2), "isolated"), as_bytes],
    }
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps[style])
    if style == "llama3":
        begin = [("<|begin|>", 1)]
        backend.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=begin)
    return backend


def keys_of(style, folder):
    if "sentencepiece" not in style:
        byte_level(style).save(str(folder / "own.json"))
        return {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder / "own.json")}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=str(folder / "own"),
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=style == "sentencepiece",
        num_threads=1,
        minloglevel=2,
    )
    return {"tokenizer_type": "SPMTokenizer", "vocab_file": str(folder / "own.model")}


@pytest.fixture(scope="module")
def export_with(tmp_path_factory):
    """Exports a small model with the tokenizer that these keys name."""

    def export(keys, *flags, rows=ROWS, **generation):
        folder = tmp_path_factory.mktemp("model")
        model = random_model("llama")
        model.resize_token_embeddings(rows, mean_resizing=False)
        for stored in (model.config, model.generation_config):
            vars(stored).update(generation)
        model.save_pretrained(folder / "model")
        config = write_config(folder / "config.yml", keys)
        return exported(folder / "model", folder / "model.gguf", "--config_file", config, *flags)

    return export


def check_same_ids(server, keys):
    tokenizer = build_tokenizer(TokenizerConfig(**keys))
    assert server.tokenize(PROSE) == tokenizer.tokenize(PROSE)

    @settings(max_examples=100, deadline=None, derandomize=True, database=None)
    @given(TEXTS)
    def check(text):
        assert server.tokenize(text) == tokenizer.tokenize(text)

    check()


@needs_llama_cpp
@pytest.mark.parametrize(
    "style",
    [
        *("gpt2", "llama3", "sentencepiece"),
        *(pytest.param(style, marks=slow) for style in ("smollm", "olmo2", "qwen2")),
        pytest.param("sentencepiece without a leading space", marks=slow),
    ],
)
def test_a_new_vocabulary_gives_the_same_ids(export_with, tmp_path, style):
    keys = keys_of(style, tmp_path)
    with serving(export_with(keys)) as server:
        check_same_ids(server, keys)


@slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"],
)
def test_a_published_vocabulary_gives_the_same_ids(export_with, name):
    keys = {"tokenizer_type": "HFTokenizer", "vocab_file": name}
    with serving(export_with(keys, rows=50304)) as server:
        check_same_ids(server, keys)


@needs_llama_cpp
def test_a_template_renders_with_the_tokenizers_own_special_tokens(export_with, tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages %}{{ pad_token }}{{ m.role }}: {% generation %}"
        "{{ m.content }}{{ eos_token }}{% endgeneration %}{% endfor %}"
    )
    named = {"eos_token": "<|endoftext|>", "pad_token": "<|begin|>", "chat_template": template}
    with serving(export_with(folder_with("gpt2", tmp_path, **named))) as server:
        rendered = server.ask("apply-template", messages=[{"role": "user", "content": "Hi"}])
    assert rendered["prompt"] == "<|begin|>user: Hi<|endoftext|>"


def folder_with(style, folder, **settings):
    byte_level(style).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder / "tokenizer.json")}


@needs_llama_cpp
@pytest.mark.parametrize("opening", ["{{ bos_token }}", ""])
def test_a_served_chat_has_a_bos_token_only_if_its_template_has(
    export_with, tmp_path, capsys, opening
):
    template = opening + "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    keys = folder_with("llama3", tmp_path, bos_token="<|begin|>", chat_template=template)
    messages = [{"role": "user", "content": "Hi"}]
    ours = ChatTemplate(build_tokenizer(TokenizerConfig(**keys))).prompt(messages)
    file = export_with(keys)
    assert ("will not add that token" in capsys.readouterr().out) == (not opening)
    with serving(file) as server:  # the grammar keeps a random model to valid UTF-8
        reply = server.ask("v1/chat/completions", messages=messages, grammar='root ::= "a"')
    assert reply["usage"]["prompt_tokens"] == len(ours)


def test_a_tokenizer_whose_settings_cannot_be_applied_is_refused(
    export_with, tmp_path, monkeypatch
):
    def without_transformers(*_):
        raise ImportError("No module named 'transformers'")

    monkeypatch.setattr(auto, "resolve", without_transformers)
    keys = folder_with("gpt2", tmp_path, add_prefix_space=True) | {"vocab_file": str(tmp_path)}
    with refused("needs transformers"):
        export_with(keys)


def test_a_tokenizer_without_an_end_token_is_refused(export_with, tmp_path):
    keys = folder_with("llama3", tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace("<|endoftext|>", "<|other|>"))
    with refused("no end-of-document token"):
        export_with(keys, eos_token_id=None)


def test_the_padding_token_is_recorded(export_with, corpus):
    keys = {key: corpus[key] for key in ("tokenizer_type", "vocab_file")}
    fields = GGUFReader(export_with(keys, "--pad-token-id", 5)).fields
    assert fields["tokenizer.ggml.padding_token_id"].contents() == 5
    with refused("--pad-token-id must be an id from 0 to 300"):
        export_with(keys, "--pad-token-id", 301)


@pytest.mark.parametrize(
    ("part", "rule", "named"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "ByteLevel"),
        ("pre_tokenizer", pre_tokenizers.Split(Regex("[a-z]+"), "isolated"), r"\[a-z\]\+"),
    ],
)
def test_a_rule_that_llama_cpp_lacks_is_refused(export_with, corpus, tmp_path, part, rule, named):
    backend = tokenizers.Tokenizer.from_file(corpus["vocab_file"])
    setattr(backend, part, rule)
    backend.save(str(tmp_path / "own.json"))
    with refused(f"no rule that splits text.*{named}"):
        export_with({"tokenizer_type": "HFTokenizer", "vocab_file": str(tmp_path / "own.json")})
