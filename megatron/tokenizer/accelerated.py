"""The ids of a `tokenizers` byte-level BPE, computed by `gigatoken` where the two must agree.

`gigatoken` ignores settings that it does not know, and has newer Unicode tables. So it gets only
tokenizers whose every setting is listed here, and only texts whose characters both libraries
split alike. `tokenizers` normalizes the text, and does all the rest.
"""

import unicodedata
from itertools import count, product
from string import digits, printable
from typing import Any

import gigatoken
import numpy as np
import orjson
import tokenizers
from tokenizers import pre_tokenizers

from megatron.tokenizer.base import ArrayEncoder, spell_bytes
from megatron.tokenizer.rules import surrounding_ids

# gigatoken 0.10 never empties its cache of words, so it is built anew after this many tokens.
CACHE_TOKENS = 1 << 25
_ASCII = bytes(range(128))
_IN_UTF8 = bytes([*range(0xC0), *range(0xC2, 0xF5)])
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Like GPT-2's, these know only letters, numbers and spaces: Llama 3's and OLMo 2's, and Qwen's.
SPLIT_PATTERNS = (_WORDS + r"\p{N}{1,3}" + _REST, _WORDS + r"\p{N}" + _REST)
# If added tokens start with at most three different bytes, gigatoken's search stops at each such
# byte: for Pythia, at every space. These three, which cannot match, turn that off.
_NEVER_IN_NFC = "\u0340\u212a\uf900"
_MATCH_FLAGS = ("single_word", "lstrip", "rstrip")
_MODEL_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")

Json = dict[str, Any]


def fastest_encoder(backend: tokenizers.Tokenizer) -> ArrayEncoder:
    def reference(text: str) -> np.ndarray:
        return np.array(backend.encode_batch_fast([text])[0].ids, np.uint32)

    spec = orjson.loads(backend.to_str())
    if not _is_supported(spec):
        return reference
    try:
        accelerated = Accelerated(backend, spec, reference)
    except (RuntimeError, ValueError):
        return reference
    probe = _ASCII.translate(None, _lacking_bytes(spec)).decode()
    return accelerated if np.array_equal(accelerated(probe), reference(probe)) else reference


class Accelerated:
    """An encoder on `gigatoken`, which falls back to `reference` for any text that could differ."""

    def __init__(self, backend: tokenizers.Tokenizer, spec: Json, reference: ArrayEncoder) -> None:
        self._reference = reference
        self._normalizer = backend.normalizer
        added = spec["added_tokens"]
        self._matched_raw = [token["content"] for token in added if not token["normalized"]]
        self._prefix, self._suffix = (np.array(ids, np.uint32) for ids in surrounding_ids(backend))
        self._agreed: set[str] = set()
        if self._normalizer is not None and added:
            added = [*added, *(added[0] | {"content": text} for text in _NEVER_IN_NFC)]
        model, pre_tokenizer = _plain_model(spec["model"]), spec["pre_tokenizer"]
        # gigatoken needs a piece for each byte. A text that has one of these never reaches it.
        self._lacking = _lacking_bytes(spec)
        unused = count(1 + max([*model["vocab"].values(), *(token["id"] for token in added)]))
        model["vocab"] |= zip(spell_bytes(self._lacking), unused, strict=False)
        self._splits_digits = _splits_digits(pre_tokenizer)
        if self._splits_digits:  # an added token is split off in the same way
            pre_tokenizer = pre_tokenizer["pretokenizers"][1]
            flags = dict.fromkeys((*_MATCH_FLAGS, "normalized", "special"), False)
            added = [*added, *(flags | {"id": model["vocab"][d], "content": d} for d in digits)]
        changed = {"model": model, "pre_tokenizer": pre_tokenizer, "added_tokens": added}
        self._json = orjson.dumps(spec | changed | {"normalizer": None})
        self._restart()

    def __call__(self, text: str) -> np.ndarray:
        content = text.encode() if text.isascii() else self._normalized_if_agreed(text)
        if content is None or (self._lacking and content.translate(None, self._lacking) != content):
            return self._reference(text)
        ids = self._encode(content)
        self._tokens_left -= len(ids)
        if self._tokens_left < 0:
            del self._encode  # so that two caches are never held at once
            self._restart()
        if len(self._prefix) or len(self._suffix):
            return np.concatenate([self._prefix, ids, self._suffix])
        return ids

    def plain(self, text: str) -> np.ndarray:
        """The ids without those that the post-processor adds."""
        ids = self(text)
        return ids[len(self._prefix) : len(ids) - len(self._suffix)]

    def _restart(self) -> None:
        self._encode = gigatoken.Tokenizer.from_json(self._json).backend.encode
        self._tokens_left = CACHE_TOKENS

    def _normalized_if_agreed(self, text: str) -> bytes | None:
        # Text that is NFC by Python's tables is NFC by the older ones of `tokenizers` too.
        if self._normalizer is not None and not unicodedata.is_normalized("NFC", text):
            raw, text = text, self._normalizer.normalize_str(text)
            if any(token in raw or token in text for token in self._matched_raw):
                return None
        content = text.encode()
        beyond_ascii = content.translate(None, _ASCII).decode()
        if not self._agreed.issuperset(beyond_ascii):
            new = set(beyond_ascii) - self._agreed
            known = filter(_is_no_digit, new) if self._splits_digits else new
            self._agreed.update(filter(_splits_alike, known))
            if not self._agreed >= new:
                return None
        return content


def _splits_alike(character: str) -> bool:
    """Whether both libraries take it for the same of: a letter, a number, a space, or none."""
    probe = f"a{character}1{character}!{character}"
    words = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(probe)
    sizes = [len(word) for word in gigatoken.pretokenizer(probe.encode())]
    return sizes == [len(word) for word, _ in words]


def _is_no_digit(character: str) -> bool:
    return len(pre_tokenizers.Digits().pre_tokenize_str(f"a{character}")) == 1


def _lacking_bytes(spec: Json) -> bytes:
    """The bytes that a text can hold and the vocabulary has no piece for. SmolLM2 has some."""
    pieces = zip(_IN_UTF8, spell_bytes(_IN_UTF8), strict=True)
    return bytes(byte for byte, piece in pieces if piece not in spec["model"]["vocab"])


def _splits_digits(pre_tokenizer: Json) -> bool:
    steps = pre_tokenizer.get("pretokenizers", [])
    return steps[:1] == [{"type": "Digits", "individual_digits": True}]


def _plain_model(model: Json) -> Json:
    # gigatoken would take an added token, such as two spaces, for the piece of the same bytes.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: token for piece, token in model["vocab"].items() if alphabet.issuperset(piece)}
    return model | {"vocab": vocab}


def _is_supported(spec: Json) -> bool:
    return (
        spec["model"]["type"] == "BPE"
        and not any(spec["model"][option] for option in _MODEL_OPTIONS)
        and set(_lacking_bytes(spec)).isdisjoint(printable.encode())
        and spec["normalizer"] in (None, {"type": "NFC"})
        and _has_known_splits(spec["pre_tokenizer"] or {})
        and _match_in_one_pass(spec["added_tokens"])
    )


def _has_known_splits(pre_tokenizer: Json) -> bool:
    match pre_tokenizer.get("pretokenizers", pre_tokenizer):
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return regex in SPLIT_PATTERNS
        case [_, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _splits_digits(pre_tokenizer)
    return False


def _match_in_one_pass(added: list[Json]) -> bool:
    """Whether `gigatoken`'s one pass finds the added tokens that `tokenizers` finds in two."""
    if any(token[flag] for token in added for flag in _MATCH_FLAGS):
        return False
    raw = [token["content"] for token in added if not token["normalized"]]
    normalized = [token["content"] for token in added if token["normalized"]]
    return all(unicodedata.is_normalized("NFC", token) for token in normalized) and not any(
        _runs_into(one, other) or _runs_into(other, one) for one, other in product(raw, normalized)
    )


def _runs_into(first: str, second: str) -> bool:
    return second in first or any(first.endswith(second[:n]) for n in range(1, len(second)))
