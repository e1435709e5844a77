"""Byte-level BPE on `gigatoken` gives the ids of its library, or is not used."""

import json
import random
import unicodedata
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from megatron.config.data import TokenizerConfig
from megatron.tokenizer import (
    END_OF_TEXT,
    HuggingFaceTokenizer,
    base,
    build_tokenizer,
    patterns,
    train_byte_level_bpe,
)
from megatron.tokenizer.accelerated import base as accelerated
from megatron.tokenizer.base import spell_bytes
from megatron.tokenizer.tiktoken import TiktokenTokenizer
from tests.tokenizer.accelerated import odd_text
from tests.tokenizer.accelerated.odd_text import FRAGMENTS, assert_same_ids, assert_same_offsets


def fastest_encoder(backend):
    return HuggingFaceTokenizer("test", backend, {}, []).array_encoder()


def small():
    return tokenizers.Tokenizer.from_str(small_as_json())


@cache
def small_as_json():
    """Its merges cross the borders between classes of characters, so a wrong split shows."""
    text = "".join(random.Random(0).choices(FRAGMENTS, k=3000))
    backend = train_byte_level_bpe([], 257)
    backend.pre_tokenizer.use_regex = False
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text[at : at + 9] for at in range(0, len(text), 7)], trainer)
    backend.pre_tokenizer.use_regex = True
    return backend.to_str()


def split_by(pattern, *before):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*before, split, bytes_only])


def like_llama():
    """Every way to make a piece is a merge, and each text gets a token at either end."""
    spec = json.loads(small().to_str())
    vocab = spec["model"]["vocab"]
    ways = ([piece[:at], piece[at:]] for piece in vocab for at in range(len(piece) - 1, 0, -1))
    spec["model"]["merges"] = [way for way in ways if way[0] in vocab and way[1] in vocab]
    spec["model"]["ignore_merges"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.pre_tokenizer = split_by(patterns.LLAMA_3)
    backend.post_processor = processors.TemplateProcessing(
        single="B $A E E", special_tokens=[("B", 5), ("E", 0)]
    )
    return backend


def like_qwen():
    """It normalizes, and has pieces that are not in the byte alphabet."""
    spec = json.loads(small().to_str())
    vocab = spec["model"]["vocab"]
    vocab |= {piece: token for token, piece in enumerate(["  ", *" \n\r\t\0\x0b\x1c"], len(vocab))}
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.pre_tokenizer, backend.normalizer = split_by(patterns.QWEN_2), normalizers.NFC()
    backend.add_special_tokens(["<K>"])
    return backend


def like_smollm():
    """It splits off each digit, and its vocabulary lacks a byte."""
    spec = json.loads(small().to_str())
    vocab = spec["model"]["vocab"]
    vocab["<unused>"] = vocab.pop(lacking := spell_bytes(b"\x04"))
    spec["model"]["merges"] = [pair for pair in spec["model"]["merges"] if lacking not in pair]
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])
    backend.add_special_tokens(["34", "41"])
    return backend


def changed(pre_tokenizer=None, added=()):
    backend = small()
    backend.pre_tokenizer = pre_tokenizer or backend.pre_tokenizer
    backend.add_tokens(list(added))
    return backend


def like_deepseek():
    *first, last = patterns.DEEPSEEK
    before = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in first]
    backend = changed(split_by(last, *before))
    backend.normalizer = normalizers.Sequence([])
    return backend


def like_phi_4():
    """It keeps what its pattern matches, and its added tokens take the spaces around them."""
    words = pre_tokenizers.Split(Regex(patterns.LLAMA_3), "removed", invert=True)
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    added = [AddedToken("<mask>", lstrip=True, rstrip=True), AddedToken("Ab", single_word=True)]
    return changed(pre_tokenizers.Sequence([words, bytes_only]), added)


def from_hub(tokenizer_type, name):
    return build_tokenizer(TokenizerConfig(tokenizer_type=tokenizer_type, vocab_file=name)).backend


BACKENDS = {
    "gpt2": lambda: from_hub("HFGPT2Tokenizer", "gpt2"),
    "pythia": lambda: from_hub("HFTokenizer", "EleutherAI/pythia-14m"),
    "trained": small,
    "like llama": like_llama,
    "like qwen": like_qwen,
    "like smollm": like_smollm,
    "like deepseek": like_deepseek,
    "like phi-4": like_phi_4,
    "prefix space": lambda: changed(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "overlapping tokens": lambda: changed(added=["b<", "|>a", "<|end", "text", f"{END_OF_TEXT}1"]),
} | {
    f"pattern {number}": lambda pattern=pattern: changed(split_by(pattern))
    for number, pattern in enumerate(patterns.SUPPORTED)
    if pattern not in (patterns.LLAMA_3, patterns.QWEN_2)
}


@cache
def both(name):
    backend = BACKENDS[name]()
    encoder = fastest_encoder(backend)
    assert encoder.is_accelerated
    return encoder, lambda text: backend.encode(text).ids


def from_tiktoken(pattern, folder, special=(END_OF_TEXT, "<K>")):
    in_hex = {ord(spell_bytes(bytes([byte]))): f"{byte:02x}" for byte in range(256)}
    vocab = json.loads(small_as_json())["model"]["vocab"]
    ranks = {piece.translate(in_hex): rank for piece, rank in vocab.items() if rank}
    special = {text: 5000 + number for number, text in enumerate(special)}
    saved = {"name": "test", "pat_str": pattern, "special_tokens": special, "ranks": ranks}
    (folder / "t.json").write_text(json.dumps(saved))
    return TiktokenTokenizer(str(folder / "t.json"))


@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=50, derandomize=True)
@given(text=odd_text.TEXTS)
def test_any_text_gives_the_ids_of_tokenizers(name, text):
    assert_same_ids(*both(name), [text])


@pytest.mark.parametrize("name", BACKENDS)
def test_odd_text_gives_the_ids_of_tokenizers(name):
    assert_same_ids(
        *both(name), [*odd_text.TRIPLES, *odd_text.drawn(1000, 12), *odd_text.HUGE_WORDS]
    )


@pytest.mark.parametrize("make", [small, like_llama, like_smollm])
def test_offsets_are_those_of_tokenizers(make):
    assert_same_offsets(fastest_encoder(make()), make(), odd_text.drawn(500, 6))


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_odd_text_gives_the_ids_of_tiktoken(name, tmp_path, monkeypatch):
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})  # a download
    tokenizer = from_tiktoken(getattr(openai_public, name)()["pat_str"], tmp_path)
    encoder = tokenizer.array_encoder()
    assert encoder.is_accelerated
    texts = [*odd_text.TRIPLES, *odd_text.drawn(2000, 12), *odd_text.HUGE_WORDS]
    assert_same_ids(encoder, tokenizer.tokenize, texts)


def test_other_encodings_are_left_to_tiktoken(tmp_path):
    for arguments in [(r"\S+|\s+", tmp_path), (patterns.O200K, tmp_path, ["<K>", "<K>a"])]:
        assert not from_tiktoken(*arguments).array_encoder().is_accelerated


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BACKENDS if name.startswith(("like", "pat"))])
def test_words_end_where_they_do_in_tokenizers(name):
    """Each expected word is a piece and there are no merges, so any other split shows."""
    backend = BACKENDS[name]()
    characters = [*"aA1 \n\r\t/'s.$\0\xa0\xb2\xe9\xc9\u01c5\u02b0\u0301\u0903\u200d\u20ac\u2019"]
    characters += [*"\u65e5\u30a2\u30fb\u3099\u3040\u3007\u0663\u017f\u3000\x85", "'ll", "'T"]
    texts = odd_text.drawn(12_000, 70, characters)
    words = (word for text in texts for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    pieces = dict.fromkeys([*pre_tokenizers.ByteLevel.alphabet(), *words])
    model = tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [], ignore_merges=True)
    whole_words = tokenizers.Tokenizer(model)
    whole_words.pre_tokenizer = backend.pre_tokenizer
    encoder = fastest_encoder(whole_words)
    assert encoder.is_accelerated
    assert_same_ids(encoder, lambda text: whole_words.encode(text).ids, texts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pythia", "pattern 5"])
def test_every_character(name):
    assert_same_ids(*both(name), odd_text.every_character())


def test_text_that_python_calls_normalized_is_left_alone_by_tokenizers():
    marks = [chr(point) for point in range(0x20000) if unicodedata.combining(chr(point))]
    text = " ".join(f"a\u0345{mark}\u0334 {unicodedata.normalize('NFD', mark)}" for mark in marks)
    text = unicodedata.normalize("NFC", text + "".join(map(chr, range(0xE000, 0x30000))))
    assert normalizers.NFC().normalize_str(text) == text


def test_an_added_token_does_not_match_the_space_put_before_a_text():
    backend = changed(pre_tokenizers.ByteLevel(add_prefix_space=True), [" xyz"])
    assert_same_ids(fastest_encoder(backend), lambda t: backend.encode(t).ids, ["xyz", "a xyz"])


def test_the_cache_is_dropped_as_the_corpus_goes_by(monkeypatch):
    monkeypatch.setattr(accelerated, "CACHE_TOKENS", 50)
    backend = small()
    encoder = fastest_encoder(backend)
    first, text = encoder._backend, "abab 1234 " * 9
    assert [encoder(text).tolist() for _ in range(9)] == [backend.encode(text).ids] * 9
    assert encoder._backend is not first


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "normalizer", normalizers.Lowercase()),
        lambda b: setattr(b, "pre_tokenizer", None),
        lambda b: setattr(b, "pre_tokenizer", split_by(r"\S+")),
        lambda b: setattr(b, "pre_tokenizer", split_by(patterns.LLAMA_3, pre_tokenizers.Digits())),
        lambda b: setattr(b.pre_tokenizer, "use_regex", False),
        lambda b: setattr(b, "model", tokenizers.models.BPE({"a": 0, "b": 1}, [])),
        lambda b: setattr(b, "post_processor", processors.TemplateProcessing(single="$A $A")),
        lambda b: setattr(b, "pre_tokenizer", split_by(patterns.CL100K)),
    ],
    ids=range(8),
)
def test_any_other_tokenizer_is_left_to_tokenizers(change):
    backend = small()
    change(backend)
    encoder, text = fastest_encoder(backend), f"Abab 1234 b{END_OF_TEXT}"
    assert not encoder.is_accelerated
    assert encoder(text).tolist() == backend.encode(text).ids


@pytest.mark.parametrize("is_supported", [True, False])
def test_batches_keep_their_ids_once_there_is_enough_text_to_accelerate(is_supported, monkeypatch):
    monkeypatch.setattr(base, "CHARACTERS_BEFORE_ACCELERATING", 1000)
    backend = like_llama()
    backend.normalizer = None if is_supported else normalizers.Lowercase()
    tokenizer = HuggingFaceTokenizer("small", backend, {}, [END_OF_TEXT])
    draw = random.Random(1)
    for size, is_built in [(5, False), (40, True)]:
        texts = ["".join(draw.choices(FRAGMENTS, k=length)) for length in range(size)]
        assert tokenizer.tokenize_batch(texts) == list(map(tokenizer.tokenize, texts))
        assert bool(vars(tokenizer).get("_for_batches")) == (is_built and is_supported)
