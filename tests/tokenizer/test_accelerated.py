"""The fast encoder gives the ids of `tokenizers`, or is not used."""

import json
import random
import sys
import unicodedata
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from megatron.config.data import TokenizerConfig
from megatron.tokenizer import (
    END_OF_TEXT,
    accelerated,
    build_tokenizer,
    huggingface,
    train_byte_level_bpe,
)
from megatron.tokenizer.accelerated import SPLIT_PATTERNS, Accelerated, fastest_encoder
from megatron.tokenizer.base import spell_bytes

FRAGMENTS = [
    *"ab1 \n\r\t\0\x04\x0b\x1c\x85\xa0\u2000\u2028\u3000\ufeff!/'<>\xb2\u0663\u65e5\U0001f600",
    *["'s", "'S", "'ll", "'\u017f", "   ", "1234", "\r\n", "aaaaa", "abab", "x" * 70],
    *[END_OF_TEXT, "<|padding|>", "<|endoftext", "<K>", "<\u212a>", "\u0338", "e\u0301", "\xe9"],
    # Letters of Unicode 17, marks newer than the normalizer's tables, and Hangul that composes.
    *["\u088f", "\U00010940", "\u1df6\u0334", "\U00011935\U00011930", "\u1100\u1161"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8")).map("".join)


def small():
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
    return backend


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
    backend.pre_tokenizer = split_by(SPLIT_PATTERNS[0])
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
    backend.pre_tokenizer, backend.normalizer = split_by(SPLIT_PATTERNS[1]), normalizers.NFC()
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


def from_hub(tokenizer_type, name):
    return build_tokenizer(TokenizerConfig(tokenizer_type=tokenizer_type, vocab_file=name)).backend


BACKENDS = {
    "gpt2": lambda: from_hub("HFGPT2Tokenizer", "gpt2"),
    "pythia": lambda: from_hub("HFTokenizer", "EleutherAI/pythia-14m"),
    "trained": small,
    "like llama": like_llama,
    "like qwen": like_qwen,
    "like smollm": like_smollm,
}


@cache
def both(name):
    backend = BACKENDS[name]()
    encoder = fastest_encoder(backend)
    assert isinstance(encoder, Accelerated)
    return backend, encoder


@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=200)
@given(text=TEXTS)
def test_odd_text_gives_the_ids_of_tokenizers(name, text):
    backend, encoder = both(name)
    assert encoder(text).tolist() == backend.encode(text).ids


@pytest.mark.parametrize("name", BACKENDS)
def test_every_pair_of_fragments(name):
    backend, encoder = both(name)
    for text in (first + second + first for first in FRAGMENTS for second in FRAGMENTS):
        assert encoder(text).tolist() == backend.encode(text).ids, ascii(text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pythia", "like llama"])
def test_every_character(name):
    backend, encoder = both(name)
    # Unicode has assigned nothing in planes 4 to 13, and 15 and 16 are for private use.
    points = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE0200), sys.maxunicode]
    for character in map(chr, points):
        text = f"a{character} {character}1'{character}\u0301"
        assert encoder(text).tolist() == backend.encode(text).ids, ascii(character)


def test_text_that_python_calls_normalized_is_left_alone_by_tokenizers():
    marks = [chr(point) for point in range(0x20000) if unicodedata.combining(chr(point))]
    text = " ".join(f"a\u0345{mark}\u0334 {unicodedata.normalize('NFD', mark)}" for mark in marks)
    text = unicodedata.normalize("NFC", text + "".join(map(chr, range(0xE000, 0x30000))))
    assert normalizers.NFC().normalize_str(text) == text


def test_the_cache_is_dropped_as_the_corpus_goes_by(monkeypatch):
    monkeypatch.setattr(accelerated, "CACHE_TOKENS", 50)
    backend = small()
    encoder = fastest_encoder(backend)
    first, text = encoder._encode, "abab 1234 " * 9
    assert [encoder(text).tolist() for _ in range(9)] == [backend.encode(text).ids] * 9
    assert encoder._encode.__self__ is not first.__self__


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "normalizer", normalizers.Lowercase()),
        lambda b: setattr(b, "pre_tokenizer", None),
        lambda b: setattr(b, "pre_tokenizer", split_by(r"\S+")),
        lambda b: setattr(b, "pre_tokenizer", split_by(SPLIT_PATTERNS[0], pre_tokenizers.Digits())),
        lambda b: setattr(b.pre_tokenizer, "use_regex", False),
        lambda b: setattr(b, "model", tokenizers.models.BPE({"a": 0, "b": 1}, [])),
        lambda b: setattr(b, "post_processor", processors.TemplateProcessing(single="$A $A")),
        lambda b: b.add_tokens([AddedToken("ab", single_word=True)]),
        lambda b: b.add_tokens([AddedToken("b<", normalized=True)]),
    ],
    ids=range(9),
)
def test_any_other_tokenizer_is_left_to_tokenizers(change):
    backend = small()
    change(backend)
    encoder, text = fastest_encoder(backend), f"Abab 1234 b{END_OF_TEXT}"
    assert not isinstance(encoder, Accelerated)
    assert encoder(text).tolist() == backend.encode(text).ids


@pytest.mark.parametrize("is_supported", [True, False])
def test_batches_keep_their_ids_once_there_is_enough_text_to_accelerate(is_supported, monkeypatch):
    monkeypatch.setattr(huggingface, "CHARACTERS_BEFORE_ACCELERATING", 1000)
    backend = like_llama()
    backend.normalizer = None if is_supported else normalizers.Lowercase()
    tokenizer = huggingface.HuggingFaceTokenizer("small", backend, {}, [END_OF_TEXT])
    draw = random.Random(1)
    for size, is_built in [(5, False), (40, True)]:
        texts = ["".join(draw.choices(FRAGMENTS, k=length)) for length in range(size)]
        assert tokenizer.tokenize_batch(texts) == list(map(tokenizer.tokenize, texts))
        assert bool(vars(tokenizer).get("_accelerated")) == (is_built and is_supported)
