"""Byte-level BPE on `gigatoken`: GPT-2, Llama 3 and 4, Qwen, DeepSeek, Tekken and tiktoken's."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count, pairwise
from string import digits, printable
from typing import Any, NamedTuple

import gigatoken
import numpy as np
import orjson
import tokenizers

from megatron.tokenizer import patterns
from megatron.tokenizer.accelerated.base import (
    ASCII,
    IN_UTF8,
    Accelerated,
    added_token,
    any_of,
    differently_matched,
    has_plain_merges,
    token_lengths,
)
from megatron.tokenizer.base import (
    ArrayEncoder,
    Surrounding,
    TokenOffsets,
    every_merge,
    spell_bytes,
)
from megatron.tokenizer.rules import surrounding_ids
from megatron.tokenizer.serialized import Json, SerializedTokenizer

# If added tokens start with at most three different bytes, gigatoken's search stops at each such
# byte: for Pythia, at every space. These three, which cannot match, turn that off.
_NEVER_IN_NFC = "\u0340\u212a\uf900"
_ALPHABET = spell_bytes(bytes(range(256)))
_NOT_IN_ALPHABET = re.compile(f"[^{re.escape(_ALPHABET)}]")
_BYTES_ONLY = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}

Encode = Callable[[str], list[int]]


class Splits(NamedTuple):
    """How `gigatoken` splits text into words. It sets digits apart as it does added tokens."""

    pre_tokenizer: Json
    each_digit: bool = False

    @classmethod
    def by(cls, *regexes: str) -> "Splits":
        steps = [{"type": "Split", "pattern": {"Regex": regex}} for regex in regexes]
        return cls({"type": "Sequence", "pretokenizers": steps})

    def spec(self, model: Json, added: list[Json]) -> Json:
        if self.each_digit:
            added = [*added, *(added_token(digit, model["vocab"][digit]) for digit in digits)]
        return {"model": model, "pre_tokenizer": self.pre_tokenizer, "added_tokens": added}


class AgreedCharacters:
    """The characters that `gigatoken`, which has newer Unicode tables, splits as a library does.

    Both get a small vocabulary that joins a character to each of its ASCII neighbours in a word, so
    that the ids show where words end. `build` makes the library's encoder from those pairs.
    """

    _PROBE = "a{0}A A{0}Aa 1{0}a !!{0}! '{0}a  {0} \n{0}\n"

    def __init__(self, splits: Splits, build: Callable[[list[bytes]], Encode]) -> None:
        pieces = [bytes([byte]) for byte in range(256)]
        for byte in b"aA1!' \n":
            pieces += [bytes([byte, first]) for first in range(0xC2, 0xF5)]
            pieces += [bytes([last, byte]) for last in range(0x80, 0xC0)]
        spec = splits.spec(_ranked_model(list(map(spell_bytes, pieces))), [])
        self._ours = gigatoken.Tokenizer.from_json(orjson.dumps(spec)).backend.encode
        self._theirs = build(pieces)
        self._agreed: set[str] = set()

    def cover(self, content: bytes) -> bool:
        beyond_ascii = content.translate(None, ASCII).decode()
        if self._agreed.issuperset(beyond_ascii):
            return True
        new = set(beyond_ascii) - self._agreed
        self._agreed.update(filter(self._splits_alike, new))
        return self._agreed >= new

    def _splits_alike(self, character: str) -> bool:
        probe = self._PROBE.format(character)
        return self._ours(probe).tolist() == self._theirs(probe)


class ByteLevel(Accelerated):
    """A byte-level BPE with no normalizer, and a piece for each byte."""

    def __init__(
        self,
        reference: ArrayEncoder,
        spec: Json,
        agreed: AgreedCharacters,
        surrounding: Surrounding = ((), ()),
    ) -> None:
        super().__init__(reference, spec, surrounding)
        self._agreed = agreed

    def content(self, text: str) -> bytes | None:
        content = text.encode()
        return content if text.isascii() or self._agreed.cover(content) else None


class HuggingFaceByteLevel(ByteLevel):
    """A byte-level BPE of `tokenizers`, which itself normalizes the text."""

    def __init__(
        self,
        reference: ArrayEncoder,
        serialized: SerializedTokenizer,
        splits: Splits,
    ) -> None:
        self._serialized, added = serialized, serialized.added_tokens
        self._normalizer: Any = serialized.backend.normalizer if serialized.normalizers else None
        self._matched_raw = [token["content"] for token in added if not token["normalized"]]
        self._matched_otherwise = any_of(differently_matched(added))
        if self._normalizer is not None and added:
            added = [*added, *(added_token(text, added[0]["id"]) for text in _NEVER_IN_NFC)]
        vocab = serialized.model["vocab"]
        # gigatoken would take an added token, such as two spaces, for the piece of the same bytes.
        if _NOT_IN_ALPHABET.search("".join(vocab)):
            vocab = {text: id_ for text, id_ in vocab.items() if not _NOT_IN_ALPHABET.search(text)}
        # It also needs a piece for each byte. A text that has one of these never reaches it.
        self._lacking = _lacking_bytes(vocab)
        if self._lacking:
            unused = count(1 + max(serialized.vocabulary.values()))
            vocab = vocab | dict(zip(spell_bytes(self._lacking), unused, strict=False))
        model = serialized.whole_model() | {"vocab": vocab}

        def build(pieces: list[bytes]) -> Encode:
            ranked = _ranked_model(list(map(spell_bytes, pieces)))
            small = tokenizers.Tokenizer(tokenizers.models.BPE(ranked["vocab"], ranked["merges"]))
            small.pre_tokenizer = serialized.backend.pre_tokenizer
            return lambda text: small.encode(text).ids

        agreed = AgreedCharacters(splits, build)
        super().__init__(
            reference, splits.spec(model, added), agreed, surrounding_ids(serialized.backend)
        )

    def content(self, text: str) -> bytes | None:
        if self._changes(text):
            raw, text = text, self._normalizer.normalize_str(text)
            if any(token in raw or token in text for token in self._matched_raw):
                return None
        if self._matched_otherwise and self._matched_otherwise.search(text):
            return None
        content = super().content(text)
        if content and self._lacking and content.translate(None, self._lacking) != content:
            return None
        return content

    def with_offsets(self, text: str) -> TokenOffsets | None:
        if self._changes(text) or not (content := self.content(text)):
            return None
        ids = self._encode(content)
        ends = np.add.accumulate(lengths := self._lengths.take(ids))
        is_whole = ends[-1] == len(content)  # unless the tokenizer adds a space
        return TokenOffsets(ids, ends - lengths, ends) if is_whole else None

    def _changes(self, text: str) -> bool:
        # Text that is NFC by Python's tables is NFC by the older ones of `tokenizers` too.
        return self._normalizer is not None and not unicodedata.is_normalized("NFC", text)

    @cached_property
    def _lengths(self) -> np.ndarray:
        vocabulary = self._serialized.vocabulary  # with a character for each byte
        return token_lengths(vocabulary, map(len, vocabulary), self._serialized.added_tokens)


def for_hugging_face(
    reference: ArrayEncoder, serialized: SerializedTokenizer
) -> Accelerated | None:
    model, splits = serialized.model, _splits_of(serialized.pre_tokenizers)
    normalized = (token["content"] for token in serialized.added_tokens if token["normalized"])
    # gigatoken would take the space that it adds, with the word after it, for such a token.
    has_spaced_token = any(token["content"].startswith(" ") for token in serialized.added_tokens)
    if not (
        splits
        and not (splits.pre_tokenizer.get("add_prefix_space") and has_spaced_token)
        and has_plain_merges(model)
        and not model["byte_fallback"]
        and set(_lacking_bytes(model["vocab"])).isdisjoint(printable.encode())
        and serialized.normalizers in ([], [{"type": "NFC"}])
        and all(unicodedata.is_normalized("NFC", token) for token in normalized)
    ):
        return None
    return HuggingFaceByteLevel(reference, serialized, splits)


def for_tiktoken(reference: ArrayEncoder, encoding: Any) -> Accelerated | None:
    ranks, special = encoding._mergeable_ranks, encoding._special_tokens
    pattern = encoding._pat_str
    vocab = {spell_bytes(piece): ranks[piece] for piece in sorted(ranks, key=ranks.get)}
    # Of two special tokens at one place, `tiktoken` takes either, and `gigatoken` the longer.
    is_ambiguous = any(later.startswith(text) for text, later in pairwise(sorted(special)))
    if pattern not in (*patterns.SUPPORTED, *patterns.RESPELLED):
        return None
    if is_ambiguous or _lacking_bytes(vocab):
        return None

    def build(pieces: list[bytes]) -> Encode:
        small = {"mergeable_ranks": dict(zip(pieces, count())), "special_tokens": {}}
        return type(encoding)("probe", pat_str=pattern, **small).encode_ordinary

    splits = Splits.by(patterns.RESPELLED.get(pattern, pattern))
    added = [added_token(*token) for token in special.items()]
    model = {"vocab": vocab, "merges": every_merge(vocab), "ignore_merges": True}
    return ByteLevel(reference, splits.spec(model, added), AgreedCharacters(splits, build))


def _splits_of(steps: list[Json]) -> Splits | None:
    match steps:
        case [{"type": "ByteLevel", "use_regex": True} as words]:
            return Splits(words)
        case [first, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False} as words]:
            return Splits(words, each_digit=True) if first == _EACH_DIGIT else None
        # These patterns match all text, so keeping only the matches loses none.
        case [{"pattern": {"Regex": regex}, "behavior": "Removed", "invert": True}, last]:
            return Splits.by(regex) if last == _BYTES_ONLY and regex in patterns.SUPPORTED else None
        case [*splits, last] if last == _BYTES_ONLY:
            regexes = tuple(map(_isolated_by, splits))
            if regexes == patterns.DEEPSEEK or (
                len(splits) == 1 and regexes[0] in patterns.SUPPORTED
            ):
                return Splits.by(*regexes)
    return None


def _isolated_by(step: Json) -> str:
    match step:
        case {"pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
            return regex
    return ""


def _ranked_model(pieces: Sequence[str]) -> Json:
    return {"vocab": dict(zip(pieces, count())), "merges": every_merge(pieces)}


def _lacking_bytes(vocab: dict[str, int]) -> bytes:
    """The bytes that a text can hold and the vocabulary has no piece for. SmolLM2 has some."""
    return bytes(byte for byte in IN_UTF8 if _ALPHABET[byte] not in vocab)
