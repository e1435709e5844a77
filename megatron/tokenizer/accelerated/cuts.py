"""Where a `tokenizers` pipeline lets text be cut without a change to its ids."""

import re
import string
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import tokenizers

from megatron.tokenizer.accelerated.part_cache import UNSOLVED
from megatron.tokenizer.accelerated.unigram import LONGEST_STRING, Unigram
from megatron.tokenizer.base import MARK
from megatron.tokenizer.serialized import Json, SerializedTokenizer

_SPACES = " \t\n\r"
_PRINTABLE = "".join(map(chr, range(33, 127)))
_DROP_SPACES = ("WhitespaceSplit", "Whitespace", "BertPreTokenizer")
_METASPACE = {"type": "Metaspace", "replacement": MARK, "prepend_scheme": "always", "split": True}
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "Nmt", "Precompiled", "StripAccents"}
_BY_CHARACTER |= {"NFC", "NFD", "NFKC", "NFKD"}  # which join no space to its neighbours
_RUN_OF_SPACES = {"Regex": " {2,}"}
# These blocks hold the characters that form one grapheme with a space after them.
_JOIN_A_SPACE = [*range(0x600, 0x900), 0xD4E, *range(0x11000, 0x12000)]
_ASCII_PART = re.compile(rb"([ \t\n\r]*)([!-~]{1,%d})" % LONGEST_STRING)
_LOWEST_SCORE = -1000

Normalize = Callable[[str], str]


class UnigramParts:
    """A function that gives the ids of parts of words, where they are short and ASCII."""

    def __init__(self, backend: tokenizers.Tokenizer, model: Unigram) -> None:
        self._backend, self._model = backend, model
        self._prefix = lru_cache(1 << 12)(self._prefix_for)

    def __call__(self, parts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        numbers, strings = [], []
        for number, match in enumerate(map(_ASCII_PART.fullmatch, parts)):
            if match and (prefix := self._prefix(match[1])) is not None:
                numbers.append(number)
                strings.append(prefix + match[2])
        ids, counts = np.zeros(0, np.uint32), np.zeros(len(parts), np.int64)
        if strings:
            ids, counts[numbers] = self._model.solve(strings)
        return ids, np.where(counts, counts, UNSOLVED)

    def _prefix_for(self, spaces: bytes) -> bytes | None:
        """What the model sees of the white space before a word, if that is nothing or one mark."""
        if not spaces:
            return b""
        text = _normalizer_of(self._backend)(f"a{spaces.decode()}b")
        words = [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(text)]
        return b" " if words == [f"{MARK}a", f"{MARK}b"] else None


class Cuts(NamedTuple):
    """Tables that say, for a byte and the next, whether text can be cut between them."""

    between_words: np.ndarray
    in_words: np.ndarray
    unigram: UnigramParts | None = None
    """What encodes the parts of words, where the library would put a mark before each."""


def cuts_of(serialized: SerializedTokenizer) -> Cuts | None:
    normalize = _normalizer_of(serialized.backend)
    added = [token["content"] for token in serialized.added_tokens]
    added += [normalize(t["content"]) for t in serialized.added_tokens if t["normalized"]]
    if serialized.model.get("dropout") or any(map(str.isspace, "".join(added))):
        return None
    if (between_words := _between_words(serialized, normalize)) is None:
        return None
    if model := _unigram_of(serialized, normalize, added):
        in_words = _pairs(_PRINTABLE, _PRINTABLE) & ~model.may_join
        return Cuts(between_words, in_words, UnigramParts(serialized.backend, model))
    return Cuts(between_words, _around_signs(serialized, normalize))


def _between_words(serialized: SerializedTokenizer, normalize: Normalize) -> np.ndarray | None:
    steps, normalizers = serialized.pre_tokenizers, serialized.normalizers
    if steps and steps[0]["type"] in _DROP_SPACES:
        joining = "\n".join(f"{chr(point)} x" for point in _JOIN_A_SPACE)
        if (
            all(map(_keeps_to_a_word, normalizers))
            and all(step.get("prepend_scheme") != "first" for step in steps)
            and normalize(joining).count(" x") == len(_JOIN_A_SPACE)
        ):
            spaces = "".join(s for s in _SPACES if normalize(f"a{s}b").split() == ["a", "b"])
            return _pairs(None, spaces) & ~_pairs(_SPACES, None)
    elif steps == [_METASPACE]:
        # Spaces count here, so no run of them may be cut. Only a printable byte surely ends one.
        added = serialized.added_tokens
        if (
            all(map(_keeps_spaces_before_a_word, normalizers))
            and normalize(_PRINTABLE) in (_PRINTABLE, _PRINTABLE.lower())
            and not any(token["rstrip"] for token in added)
            and not any(token["normalized"] and MARK in token["content"] for token in added)
        ):
            return _pairs(_PRINTABLE, "".join(s for s in _SPACES if normalize(f"a{s}b") == "a b"))
    return None


def _keeps_to_a_word(step: Json) -> bool:
    match step:
        case {"type": "Replace", "pattern": {"String": text}}:
            return bool(text) and not set(text) & set(_SPACES)
        case {"type": "Replace", "pattern": pattern, "content": " "}:
            return pattern == _RUN_OF_SPACES
    return step["type"] in _BY_CHARACTER


def _keeps_spaces_before_a_word(step: Json) -> bool:
    match step:
        case {"type": "Replace", "pattern": pattern, "content": content}:
            return pattern == _RUN_OF_SPACES and content in (" ", MARK)
        case {"type": "Strip", "strip_left": False}:
            return True
    return step["type"] in _BY_CHARACTER


def _unigram_of(
    serialized: SerializedTokenizer, normalize: Normalize, added: list[str]
) -> Unigram | None:
    """The model, if it sees each word of printable ASCII unchanged and after a mark."""
    model = serialized.model
    if (
        model["type"] != "Unigram"
        or model["unk_id"] is None
        or serialized.pre_tokenizers
        not in ([_METASPACE], [{"type": "WhitespaceSplit"}, _METASPACE])
        or any("String" in step.get("pattern", ()) for step in serialized.normalizers)
        or normalize(_PRINTABLE) != _PRINTABLE
        or min(score for _, score in model["vocab"]) < _LOWEST_SCORE
    ):
        return None
    as_bytes = {MARK, *_PRINTABLE} - serialized.vocabulary.keys() if model["byte_fallback"] else ()
    return Unigram(model["vocab"], model["unk_id"], [*added, *as_bytes])


def _around_signs(serialized: SerializedTokenizer, normalize: Normalize) -> np.ndarray:
    """The cuts on both sides of spaces and ASCII punctuation, if BERT's pipeline makes them."""
    added = serialized.added_tokens
    if (
        serialized.pre_tokenizers != [{"type": "BertPreTokenizer"}]
        or any(step["type"] != "BertNormalizer" for step in serialized.normalizers)
        or any(token["single_word"] for token in added)
    ):
        return _pairs("", "")
    # A normalized token matches in many spellings, so its signs are never cut off.
    kept = "".join(normalize(token["content"]) for token in added if token["normalized"])
    signs = "".join(set(string.punctuation + _SPACES) - set(kept))
    cuts = (_pairs(signs, None) | _pairs(None, signs)) & ~_pairs(_SPACES, _SPACES)
    raw = np.frombuffer(" ".join(token["content"] for token in added).encode(), np.uint8)
    cuts[raw[:-1], raw[1:]] = False
    return cuts


def _normalizer_of(backend: tokenizers.Tokenizer) -> Normalize:
    return str if backend.normalizer is None else backend.normalizer.normalize_str


def _pairs(firsts: str | None, seconds: str | None) -> np.ndarray:
    """The table of each of `firsts` before each of `seconds`. None stands for every byte."""
    every = np.arange(256)
    one, other = (
        every >= 0 if s is None else np.isin(every, [*s.encode()]) for s in (firsts, seconds)
    )
    return np.outer(one, other)
