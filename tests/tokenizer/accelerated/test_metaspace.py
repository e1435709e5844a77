"""BPE in SentencePiece's style gives the ids of `tokenizers` or `sentencepiece`."""

import io
from functools import cache

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from megatron.tokenizer import HuggingFaceTokenizer
from megatron.tokenizer.accelerated.metaspace import HuggingFaceMetaspace, SentencePieceBPE
from megatron.tokenizer.base import MARK
from megatron.tokenizer.sentencepiece import SentencePieceTokenizer
from tests.tokenizer.accelerated import odd_text
from tests.tokenizer.accelerated.odd_text import assert_same_ids, assert_same_offsets

LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
ANY_PIECE = {"split_by_unicode_script": False, "split_by_number": False}


def trained(**options):
    model = io.BytesIO()
    texts = [text for text in odd_text.drawn(600, 12) if "\u65e5" not in text]
    options = {"model_type": "bpe", "vocab_size": 700, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, **options
    )
    return ModelProto.FromString(model.getvalue())


def like_mistral():
    """Its runs of spaces share the lowest score, and one length is missing."""
    proto = trained(**LLAMA | {"allow_whitespace_only_pieces": False})
    for length in (2, 4, 8, 5, 16, 6, 12, 13, 10, 14, 3, 9, 7, 11):
        proto.pieces.add(piece=MARK * length, score=-1e9)
    return proto


MODELS = {
    "llama": lambda: trained(**LLAMA, **ANY_PIECE),
    "mistral": like_mistral,
    "gemma": lambda: trained(
        **LLAMA, add_dummy_prefix=False, user_defined_symbols=["\n", "\n\n", MARK * 2, "<K>"]
    ),
    "user-defined": lambda: trained(**LLAMA, user_defined_symbols=["<K>", "ab", "aba", "1"]),
    "defaults": trained,
    "across words": lambda: trained(**LLAMA, **ANY_PIECE, split_by_whitespace=False),
    "spaces last": lambda: trained(treat_whitespace_as_suffix=True),
}


def from_proto(proto, folder):
    (folder / "t.model").write_bytes(proto.SerializeToString())
    return SentencePieceTokenizer(str(folder / "t.model"))


@cache
def vocabulary():
    pieces = [piece.piece for piece in MODELS["llama"]().pieces]
    return {piece: n for n, piece in enumerate(dict.fromkeys([*pieces, f">{MARK}", f">{MARK}<"]))}


def converted(normalizer=(), pre_tokenizer=None, added=(), **options):
    options |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    merges = generate_merges(vocabulary(), None)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary(), merges, **options))
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence([*normalizer]), pre_tokenizer
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.add_tokens(list(added))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return HuggingFaceTokenizer("test", backend, {}, [])


REPLACE = normalizers.Replace(" ", MARK)
LEGACY = [normalizers.Prepend(MARK), REPLACE]
PIPELINES = {
    "llama 2": lambda: converted(LEGACY),
    "first": lambda: converted([], pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "always": lambda: converted([], pre_tokenizers.Metaspace()),
    "gemma": lambda: converted(
        [REPLACE],
        pre_tokenizers.Split(" ", "merged_with_previous"),
        [AddedToken(text, normalized=False) for text in ("\n", "\n\n", MARK * 2, "\t")],
    ),
    "phi-3": lambda: converted(LEGACY, None, [AddedToken("<K>", rstrip=True), "<mask>"]),
}


def check(tokenizer, kind):
    encoder = tokenizer.array_encoder()
    assert isinstance(encoder, kind)
    runs = [f"a{' ' * n}{after}" for n in range(70) for after in ("", "b", "\n")]
    texts = [*odd_text.TRIPLES, *odd_text.drawn(500, 30), *odd_text.HUGE_WORDS, *runs]
    assert_same_ids(encoder, tokenizer.tokenize, texts)

    @settings(max_examples=60, derandomize=True)
    @given(odd_text.TEXTS)
    def any_text(text):
        assert_same_ids(encoder, tokenizer.tokenize, [text])

    any_text()


@pytest.mark.parametrize("name", MODELS)
def test_odd_text_gives_the_ids_of_sentencepiece(name, tmp_path):
    check(from_proto(MODELS[name](), tmp_path), SentencePieceBPE)


@pytest.mark.parametrize("name", PIPELINES)
def test_odd_text_gives_the_ids_and_offsets_of_tokenizers(name):
    check(tokenizer := PIPELINES[name](), HuggingFaceMetaspace)
    assert_same_offsets(tokenizer.array_encoder(), tokenizer.backend, odd_text.drawn(2000, 9))


@pytest.mark.parametrize("change", ["unigram", "unused", "tie", "no piece for a character"])
def test_other_models_are_left_to_sentencepiece(change, tmp_path):
    proto = trained(model_type="unigram", vocab_size=120) if change == "unigram" else trained()
    if change == "unused":
        proto.pieces[9].type = ModelProto.SentencePiece.UNUSED
    elif change == "tie":
        proto.pieces[9].score = proto.pieces[10].score
    elif change == "no piece for a character":
        proto.pieces.add(piece="a\u4e2d", score=-9999)
    tokenizer = from_proto(proto, tmp_path)
    assert not tokenizer.array_encoder().is_accelerated
    assert_same_ids(tokenizer.array_encoder(), tokenizer.tokenize, odd_text.drawn(20, 20))


@pytest.mark.parametrize(
    "options",
    [
        {"normalizer": [normalizers.Lowercase(), REPLACE]},
        {"normalizer": LEGACY, "added": ["a b"]},
        {"normalizer": LEGACY, "ignore_merges": True},
        {"normalizer": LEGACY, "pre_tokenizer": pre_tokenizers.Digits()},
    ],
    ids=range(4),
)
def test_other_pipelines_are_left_to_tokenizers(options):
    assert not converted(**options).array_encoder().is_accelerated
