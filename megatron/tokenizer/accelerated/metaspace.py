"""BPE in SentencePiece's style on `gigatoken`: Llama 2, Mistral, Phi-3 and Gemma.

These merge characters, write a space as `MARK`, and spell an unknown character by its bytes.
"""

import re
from collections import Counter
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from megatron.errors import import_optional
from megatron.tokenizer.accelerated.base import (
    IN_UTF8,
    Accelerated,
    added_token,
    any_of,
    differently_matched,
    has_plain_merges,
    token_lengths,
)
from megatron.tokenizer.base import MARK, ArrayEncoder, TokenOffsets, every_merge
from megatron.tokenizer.rules import surrounding_ids
from megatron.tokenizer.serialized import Json, SerializedTokenizer

_SCHEMA = "sentencepiece.sentencepiece_model_pb2"
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_LIKE_A_BYTE = re.compile(rb'"<0x..>"')
_PREPEND = {"type": "Prepend", "prepend": MARK}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}


class HuggingFaceMetaspace(Accelerated):
    """A BPE of `tokenizers` that falls back to bytes. `prepends` is what `_prepending` gives."""

    def __init__(
        self,
        reference: ArrayEncoder,
        serialized: SerializedTokenizer,
        prepends: str,
    ) -> None:
        self._serialized, self._prepends = serialized, prepends
        added = serialized.added_tokens
        raw = [token for token in added if not token["normalized"]]
        normalized = [token["content"] for token in added if token["normalized"]]
        self._matched_otherwise = any_of([*differently_matched(raw), *normalized])
        spec = serialized.spec | {"model": serialized.whole_model(), "added_tokens": raw}
        super().__init__(reference, spec, surrounding_ids(serialized.backend))

    def content(self, text: str) -> bytes | None:
        if self._matched_otherwise and self._matched_otherwise.search(text):
            return None
        return text.encode()

    def with_offsets(self, text: str) -> TokenOffsets | None:
        if MARK in text or not (content := self.content(text)):
            return None
        ids = self._encode(content)
        lengths = self._lengths.take(ids)
        ends = np.add.accumulate(lengths)
        starts, prepended = ends - lengths, self._prepended(ids, ends - lengths, content)
        if prepended:
            lengths[prepended] -= 1
            ends = np.add.accumulate(lengths)
            starts = ends - lengths
            ends = np.maximum(ends, starts + 1)  # a mark alone belongs to the character after it
        return TokenOffsets(ids, starts, ends)

    def _prepended(self, ids: np.ndarray, starts: np.ndarray, content: bytes) -> list[int]:
        """The tokens that start with a mark that the text does not have."""
        if self._prepends == "never":
            return []
        is_added = self._is_added.take(ids)
        opens = ~is_added
        opens[1:] &= is_added[:-1] & (self._prepends != "first")
        found: list[int] = []
        for token in np.flatnonzero(opens).tolist():
            if self._prepends == "regardless" or content[starts[token] - len(found)] != ord(" "):
                found.append(token)
        return found

    @cached_property
    def _lengths(self) -> np.ndarray:
        vocabulary, is_byte = self._serialized.vocabulary, set(_BYTE_PIECES).__contains__
        sizes = (1 if is_byte(p) else len(p.replace(MARK, " ").encode()) for p in vocabulary)
        # An added token with a mark is not in the text, so its id comes from merged spaces.
        added = [token for token in self._serialized.added_tokens if MARK not in token["content"]]
        return token_lengths(vocabulary, sizes, added)

    @cached_property
    def _is_added(self) -> np.ndarray:
        added = self._serialized.added_tokens
        found = [t["id"] for t in added if not (t["normalized"] or MARK in t["content"])]
        return np.isin(np.arange(len(self._lengths)), found)


class SentencePieceBPE(Accelerated):
    """A BPE of `sentencepiece`. In `spec`, one that has no byte pieces has some past its ids."""

    def __init__(self, reference: ArrayEncoder, processor: Any, proto: Any, spec: Json) -> None:
        self._size, self._normalize = len(processor), processor.normalize
        self._unknown = None if proto.trainer_spec.byte_fallback else processor.unk_id()
        rules, added = proto.normalizer_spec, "".join(t["content"] for t in spec["added_tokens"])
        if rules.escape_whitespaces and not (
            rules.precompiled_charsmap
            or rules.remove_extra_whitespaces
            or proto.trainer_spec.treat_whitespace_as_suffix
            or {" ", MARK} & set(added)
        ):  # All that is left is to mark the spaces, which `gigatoken` does at no cost.
            spec = spec | {"normalizer": _REPLACE}
            self._normalize = " ".__add__ if rules.add_dummy_prefix else str
        super().__init__(reference, spec)

    def content(self, text: str) -> bytes:
        return self._normalize(text).encode() if text else b""

    def _encode(self, content: bytes) -> np.ndarray:
        ids = super()._encode(content)
        if self._unknown is None or not (is_byte := ids >= self._size).any():
            return ids
        ids[is_byte] = self._unknown  # one for each run of unknown characters
        return np.delete(ids, np.flatnonzero(is_byte[1:] & is_byte[:-1]))


def for_hugging_face(
    reference: ArrayEncoder, serialized: SerializedTokenizer
) -> Accelerated | None:
    model, prepends = serialized.model, _prepending(serialized)
    if not (prepends and has_plain_merges(model) and model["byte_fallback"]):
        return None
    vocab = model["vocab"]
    # A normalized token with a space or a mark could be in the text without a search finding it.
    normalized = "".join(t["content"] for t in serialized.added_tokens if t["normalized"])
    if (
        model["ignore_merges"]
        or {" ", MARK} & set(normalized)
        or any(_BYTE_PIECES[b] not in vocab and (b > 127 or chr(b) not in vocab) for b in IN_UTF8)
        or _has_false_bytes(vocab)
        or _LIKE_A_BYTE.search(serialized.merges)
    ):
        return None
    return HuggingFaceMetaspace(reference, serialized, prepends)


def for_sentencepiece(reference: ArrayEncoder, processor: Any) -> Accelerated | None:
    schema = import_optional(_SCHEMA, "SPMTokenizer", "sentencepiece").ModelProto
    proto = schema.FromString(processor.serialized_model_proto())
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return None
    kinds = schema.SentencePiece
    by_kind: dict[int, dict[str, int]] = {kind: {} for kind in kinds.Type.values()}
    scores = []
    for token, piece in enumerate(proto.pieces):
        by_kind[piece.type][piece.piece] = token
        scores.append(piece.score)
    normal, added, own_bytes = (by_kind[k] for k in (kinds.NORMAL, kinds.USER_DEFINED, kinds.BYTE))
    merged = {piece: scores[token] for piece, token in normal.items() if len(piece) > 1}
    if (
        by_kind[kinds.UNUSED]
        or any(len(piece) == 1 for piece in by_kind[kinds.CONTROL] | by_kind[kinds.UNKNOWN])
        or not set("".join(normal)) <= {*normal, *added}
        or any(piece.startswith("<0x") for piece in normal)
        or not _has_merge_order(merged)
    ):
        return None
    ranked = sorted(merged, key=lambda piece: (-merged[piece], -len(piece)))
    model = {
        "vocab": normal | (own_bytes or dict(zip(_BYTE_PIECES, count(len(scores))))),
        "merges": every_merge([*ranked, *normal]),
        "byte_fallback": True,
    }
    spec = {"model": model, "added_tokens": [added_token(*token) for token in added.items()]}
    return SentencePieceBPE(reference, processor, proto, spec)


def _has_merge_order(scores: dict[str, float]) -> bool:
    """Whether merging by score, and then the longer piece first, is what `sentencepiece` does.

    Among equal scores it merges the leftmost pair. That is the same for the tie that Llama 2 and
    Mistral have, of all their runs of spaces, since a run then grows from its left end.
    """
    counts = Counter(scores.values())
    tied = {piece for piece, score in scores.items() if counts[score] > 1}
    return not tied or (
        len({scores[piece] for piece in tied}) == 1
        and not "".join(tied).strip(MARK)
        and tied == {piece for piece in scores if MARK in piece[1:]}
    )


def _prepending(serialized: SerializedTokenizer) -> str | None:
    """When a mark goes before the text between added tokens, or None for an unknown pipeline.

    `regardless` is always. Metaspace's `always` and `first` spare text that starts with a space.
    """
    normalizers = serialized.normalizers
    match serialized.pre_tokenizers:
        case [] if normalizers == [_PREPEND, _REPLACE]:
            return "regardless"
        case [] | [{"pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}]:
            return "never" if normalizers == [_REPLACE] else None
        case [{"type": "Metaspace", "replacement": replacement, "prepend_scheme": scheme}]:
            return scheme if replacement == MARK and normalizers in ([], [_REPLACE]) else None
    return None


def _has_false_bytes(vocab: dict[str, int]) -> bool:
    """Whether `gigatoken` would take an ordinary piece, such as `<0xab>`, for a byte."""
    alike = {piece for piece in vocab if len(piece) == 6 and piece.startswith("<0x")}
    return not alike.issubset(_BYTE_PIECES)
