"""The cache of words gives the ids of `tokenizers`, or is not used."""

import json
import random
from functools import cache

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from megatron.tokenizer import HuggingFaceTokenizer
from megatron.tokenizer.accelerated import part_cache
from megatron.tokenizer.accelerated.unigram import Unigram
from megatron.tokenizer.accelerated.word_cache import WordCache
from megatron.tokenizer.base import MARK
from tests.tokenizer.accelerated import odd_text
from tests.tokenizer.accelerated.odd_text import assert_same_ids

ASCII_FRAGMENTS = [*filter(str.isascii, odd_text.FRAGMENTS), *"-=0\\~", "the", "ing"]


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    """Every batch uses the cache, whose strings often share a slot, and which is often emptied."""
    monkeypatch.setattr(part_cache, "FEWEST_CHARACTERS", 0)
    monkeypatch.setattr(part_cache, "SLOT_BITS", 10)
    monkeypatch.setattr(part_cache, "MOST_IDS", 3000)


def public(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def t5():
    return public("google-t5/t5-small")


def bert(*added):
    backend = public("google-bert/bert-base-uncased")
    backend.add_tokens(list(added))
    return backend


def t5_with_spaces(joined):
    """As `transformers` 4 converted it, with no step that drops white space."""
    backend = t5()
    strip, join = normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), joined)
    backend.normalizer = normalizers.Sequence([backend.normalizer, strip, join])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return backend


def tied(**options):
    """A Unigram with many segmentations of one score, which rounding decides between."""
    draw = random.Random(0)
    pieces = [MARK, *"ab-.0", "aa", "ab", "ba", "aaa", "--", "---", "00", f"{MARK}a", f"{MARK}-"]
    vocab = [("<unk>", 0.0), *((piece, -draw.uniform(3, 4)) for piece in pieces)]
    vocab += [(f"<0x{byte:02X}>", -20.0) for byte in range(256)]
    backend = tokenizers.Tokenizer(models.Unigram(vocab, 0, **options))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_tokens([AddedToken("b.", single_word=True)])
    return backend


def like_albert():
    backend = t5()
    steps = [normalizers.Replace("``", '"'), normalizers.NFKD(), normalizers.Lowercase()]
    backend.normalizer = normalizers.Sequence([*steps, backend.normalizer])
    return backend


BACKENDS = {
    "t5": t5,
    "t5 with spaces": lambda: t5_with_spaces(" "),
    "t5 with marks": lambda: t5_with_spaces(MARK),
    "tied": lambda: tied(byte_fallback=False),
    "tied with bytes": lambda: tied(byte_fallback=True),
    "albert": like_albert,
    "bert": lambda: bert("A.b", AddedToken("<mask>", lstrip=True, rstrip=True)),
    "bert with whole words": lambda: bert(AddedToken("ab", single_word=True)),
}


@cache
def built(name):
    tokenizer = HuggingFaceTokenizer(name, BACKENDS[name](), {}, [])
    encoder = tokenizer.array_encoder()
    assert isinstance(encoder, WordCache)
    assert bool(encoder._cuts.unigram) == name.startswith("t")
    return encoder, tokenizer.tokenize


@pytest.mark.parametrize("name", BACKENDS)
def test_odd_text_gives_the_ids_of_tokenizers(name):
    drawn = [*odd_text.drawn(500, 30), *odd_text.drawn(1500, 20, ASCII_FRAGMENTS)]
    for texts in (
        odd_text.TRIPLES,
        drawn,
        drawn[::-1],
        odd_text.HUGE_WORDS,
        [],
        [""],
        ["", "a", ""],
    ):
        assert_same_ids(*built(name), texts)


@pytest.mark.parametrize("name", ["t5", "t5 with marks", "bert"])
@settings(max_examples=50, derandomize=True)
@given(texts=st.lists(odd_text.TEXTS, max_size=4))
def test_any_text(name, texts):
    assert_same_ids(*built(name), texts)


@pytest.mark.slow
def test_every_character():
    assert_same_ids(*built("t5"), odd_text.every_character())


def test_a_tie_is_left_to_tokenizers_whose_choice_depends_on_the_prefix():
    backend = tied(byte_fallback=False)
    texts = [f"{start}.----" for start in odd_text.drawn(300, 9, "ab.0")]
    assert len({tuple(backend.encode(text).tokens[-2:]) for text in texts}) > 1
    assert_same_ids(*built("tied"), [f". {text}" for text in texts])
    model = Unigram(json.loads(backend.to_str())["model"]["vocab"], 0, [])
    ids, counts = model.solve([b"----", b"---"])
    assert (ids.tolist(), counts.tolist()) == ([backend.token_to_id("---")], [0, 1])


def test_the_solver_sees_a_short_string_once():
    cache, seen = part_cache.PartCache(), []

    def solve(strings):
        seen.extend(strings)
        return np.array(list(map(len, strings))), np.ones(len(strings), np.int64)

    strings = [b"a", b"a\0", b"b" * 31, b"b" * 32, b"b" * 33]
    for _ in range(2):
        parts = part_cache.Parts(strings * 2, np.zeros((256, 256), bool))
        found = cache.texts(cache.look_up(parts.strings(parts.cuts), solve), parts)
        assert np.concatenate(found).tolist() == [1, 2, 31, 32, 33] * 2
    assert seen == [*strings, *strings[3:]]


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
        lambda b: setattr(b, "normalizer", normalizers.Prepend("x")),
        lambda b: setattr(b, "normalizer", normalizers.Replace("a b", "c")),
        lambda b: setattr(b, "normalizer", normalizers.Strip()),
        lambda b: b.add_tokens(["a b"]),
        lambda b: b.add_tokens(["a\xa0"]),
        lambda b: b.add_tokens([AddedToken("<K>", rstrip=True)]),
    ],
    ids=range(7),
)
def test_any_other_tokenizer_is_left_to_tokenizers(change):
    change(backend := tied(byte_fallback=False))
    assert not HuggingFaceTokenizer("test", backend, {}, []).array_encoder().is_accelerated
