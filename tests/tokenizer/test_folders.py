"""Tokenizer folders against `AutoTokenizer`, and tokenizers compared whole."""

import json
import sys
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from megatron.config import TokenizerConfig
from megatron.data.files.token_file import record_path
from megatron.errors import UserError
from megatron.tokenizer import END_OF_TEXT, auto, build_tokenizer, train_byte_level_bpe
from megatron.tokenizer.rules import differing_rules
from tests.data.test_token_record import check, made_with
from tests.tokenizer.test_tokenizers import CORPUS, build, train_sentencepiece

FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
PIECES = [
    "the",
    " fox",
    " 12345",
    "  ",
    "\n",
    "<|a|>",
    "<b>",
    "<s>",
    "</s>",
    END_OF_TEXT,
    "e\u0301",
]


def listed(first_id, **flags):
    return {
        first_id: {"content": "<|a|>", "special": True} | FLAGS,
        first_id + 1: {"content": "<b>", "special": False} | FLAGS | flags,
    }


def write_folder(folder, files, settings, model_type=None):
    folder.mkdir(exist_ok=True)
    backend = train_byte_level_bpe(CORPUS, 300)
    if files == "json":
        backend.save(str(folder / "tokenizer.json"))
    elif files == "merges":
        backend.model.save(str(folder))
    else:
        train_sentencepiece(folder / "tokenizer", vocab_size=300, byte_fallback=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed(300)}
FOLDERS = {
    "qwen without tokenizer.json": ("merges", QWEN),
    "class from config.json": ("merges", {"add_prefix_space": True}, "gpt2"),
    "tokens only in the settings": (
        "json",
        GENERIC | {"added_tokens_decoder": listed(300, lstrip=True), "pad_token": "<s>"},
    ),
    "special tokens split": ("json", GENERIC | {"split_special_tokens": True}),
    "sentencepiece": ("model", LLAMA | {"added_tokens_decoder": listed(300)}),
    "sentencepiece with an end": ("model", LLAMA | {"add_eos_token": True, "legacy": True}),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_and_its_saved_copy_give_the_ids_of_transformers(tmp_path, monkeypatch, kind):
    from transformers import AutoTokenizer

    folder = write_folder(tmp_path / "folder", *FOLDERS[kind])
    theirs, first = AutoTokenizer.from_pretrained(folder), build("HFTokenizer", folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    cached = build("HFTokenizer", folder)
    saved = build_tokenizer(first.save(tmp_path / "saved").inside(tmp_path / "saved"))
    assert (saved.vocab_size, saved.settings) == (len(theirs), first.settings)
    assert theirs.eos_token_id in (None, saved.eod)
    encode = saved.array_encoder()

    @settings(max_examples=40)
    @given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
    def agree(text):
        ids = theirs(text).input_ids
        assert first.tokenize(text) == cached.tokenize(text) == encode(text).tolist() == ids
        assert saved.tokenize_prompt(text) == (ids[:-1] if kind.endswith("an end") else ids)

    agree()


def test_a_folder_whose_file_pads_to_a_fixed_length(tmp_path):
    folder = write_folder(tmp_path / "folder", "json", GENERIC)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = backend.encode("the fox").ids
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    assert build("HFTokenizer", folder).tokenize("the fox") == expected


def test_a_saved_copy_that_is_edited_is_resolved_again(tmp_path):
    folder = tmp_path / "saved"
    build("HFTokenizer", write_folder(tmp_path / "folder", "json", GENERIC)).save(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<new>"}))
    tokenizer = build("HFTokenizer", folder)
    assert tokenizer.tokenize("<new>") == [tokenizer.eod] == [300]


@pytest.mark.parametrize("record", ["manifest.json", "tokenizer/.deepy_export.json"])
def test_an_older_checkpoint_or_export_keeps_the_ids_of_its_training(tmp_path, record):
    folder = write_folder(tmp_path / "tokenizer", "json", QWEN)
    (tmp_path / record).touch()
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(CORPUS[99])
    assert build("HFTokenizer", folder).tokenize(CORPUS[99]) == expected.ids


@pytest.mark.parametrize("kind", FOLDERS)
def test_without_transformers_token_files_train_and_text_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    folder = write_folder(tmp_path / "folder", *FOLDERS[kind])
    config = TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=str(folder))
    text = "the 12 foxes<b>"
    file, ids = made_with(config, text=text), build_tokenizer(config).tokenize(text)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    checkpoint = tmp_path / "checkpoint/tokenizer"
    with monkeypatch.context() as host:
        host.setitem(sys.modules, "transformers", None)
        check(file, config, needs_eod=True)
        saved = build_tokenizer(config).save(checkpoint).inside(checkpoint)
        (checkpoint.parent / "manifest.json").touch()
        for tokenizer in map(build_tokenizer, (config, saved)):
            assert "the 12 foxes" in tokenizer.detokenize(ids)
            for use in tokenizer.tokenize, tokenizer.tokenize_prompt, tokenizer.tokenize_batch:
                with pytest.raises(UserError, match="Install transformers"):
                    use(text)
            with pytest.raises(UserError, match="Install transformers"):
                tokenizer.array_encoder()
    assert build_tokenizer(saved).tokenize(text) == ids


def test_named_templates_and_the_name_on_the_hub_are_found(tmp_path):
    folder = write_folder(tmp_path / "folder", "json", GENERIC | {"chat_template": "old"})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert build("HFTokenizer", folder).settings["chat_template"] == [
        {"name": "default", "template": "a\nb"},
        {"name": "tool_use", "template": "tools"},
    ]
    assert auto.repository_of(Path("/hub/models--lab--a-b/snapshots/c0ffee")) == "lab/a-b"


def test_a_continuation_keeps_its_first_space(tmp_path):
    folder = write_folder(tmp_path / "folder", "model", LLAMA)
    for tokenizer in (
        build("HFTokenizer", folder),
        build("SPMTokenizer", folder / "tokenizer.model"),
    ):
        prompt, whole = tokenizer.tokenize("the quick"), tokenizer.tokenize("the quick brown foxes")
        assert tokenizer.detokenize_after(prompt, whole[len(prompt) :]) == " brown foxes"


def _without_last_merge(backend):
    spec = json.loads(backend.to_str())
    spec["model"]["merges"].pop()
    backend.model = tokenizers.Tokenizer.from_str(json.dumps(spec)).model


CHANGES = {
    "merges": _without_last_merge,
    "normalizer": lambda backend: setattr(backend, "normalizer", normalizers.Lowercase()),
    "pre-tokenizer": lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel()),
    "added tokens": lambda backend: backend.add_tokens(["a"]),
    "beginning and end tokens": lambda backend: setattr(
        backend,
        "post_processor",
        processors.TemplateProcessing(f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, 0)]),
    ),
}


def changed_copy(source, target, rule):
    """A tokenizer.json with the same vocabulary, and one other rule."""
    backend = tokenizers.Tokenizer.from_file(str(source))
    CHANGES[rule](backend)
    backend.save(str(target))
    return {"tokenizer_type": "HFTokenizer", "vocab_file": str(target)}


@pytest.mark.parametrize("rule", CHANGES)
def test_a_token_file_refuses_other_rules_unless_its_record_is_older(tmp_path, monkeypatch, rule):
    monkeypatch.chdir(tmp_path)
    train_byte_level_bpe(CORPUS, 300).save("made.json")
    file = made_with(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file="made.json"))
    other = TokenizerConfig(**changed_copy("made.json", "other.json", rule))
    with pytest.raises(UserError, match=f"differs from other.json in its {rule}. Set"):
        check(file, other)
    record = json.loads(record_path(file.prefix).read_text())
    del record["rule_digests"]
    record_path(file.prefix).write_text(json.dumps(record))
    check(file, other)


def test_a_folder_is_its_own_file_but_not_that_file_with_other_settings(tmp_path):
    def rules(name):
        return build("HFTokenizer", name).rule_digests(300)

    qwen = write_folder(tmp_path / "qwen", "json", QWEN)
    gpt2 = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    build("HFTokenizer", qwen).save(tmp_path / "saved")
    for folder in qwen, tmp_path / "saved":
        assert len(rules(folder)["pre-tokenizer"]) == 2
        assert not differing_rules(rules(folder), rules(qwen / "tokenizer.json"))
    other = rules(write_folder(tmp_path / "gpt2", "json", gpt2))
    assert differing_rules(rules(qwen), other) == ["pre-tokenizer"]
