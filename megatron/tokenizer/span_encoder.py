"""Token ids for a text, and which of the tokens overlap given spans of its characters."""

import copy
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from operator import itemgetter

import numpy as np
import tokenizers

from megatron.tokenizer.base import ArrayEncoder
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.templates import Span


class SpanEncoder:
    """Adds no beginning or end token. Nothing is built until the first text."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer
        self._normalizes = tokenizer.backend.normalizer is not None

    def __call__(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        ids, runs = self._by_lengths(text, spans) or self._by_offsets(text, spans)
        overlaps = np.zeros(len(ids), bool)
        for first, stop in runs:
            overlaps[first:stop] = True
        return ids, overlaps

    def _by_lengths(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]] | None:
        """The accelerated encoder gives no offsets, but its tokens have known lengths in bytes."""
        if not (self._accelerated and text):
            return None
        edges, size = list(chain.from_iterable(spans)), len(text)
        if not text.isascii():
            if self._normalizes and not unicodedata.is_normalized("NFC", text):
                return None
            points = sorted({0, size, *edges})
            sizes = (len(text[start:stop].encode()) for start, stop in pairwise(points))
            in_bytes = dict(zip(points, accumulate(sizes, initial=0), strict=True))
            edges, size = [in_bytes[edge] for edge in edges], in_bytes[size]
        encode, lengths = self._accelerated
        ids = encode(text)
        ends = np.add.accumulate(lengths.take(ids))
        if not len(ids) or ends[-1] != size:  # the vocabulary lacks one of the bytes
            return None
        edges[1::2] = [stop - 1 for stop in edges[1::2]]
        holders = ends.searchsorted(edges, "right").tolist()
        runs = zip(spans, holders[::2], holders[1::2], strict=True)
        return ids, [(first, last + 1) for (start, stop), first, last in runs if start < stop]

    def _by_offsets(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]]:
        encoding = self._backend.encode(text)
        offsets, start_of, end_of = encoding.offsets, itemgetter(0), itemgetter(1)
        runs = [
            (bisect_right(offsets, start, key=end_of), bisect_left(offsets, stop, key=start_of))
            for start, stop in spans
            if start < stop
        ]
        return np.array(encoding.ids, np.uint32), runs

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        original = self._tokenizer.backend
        if original.post_processor is None:
            return original
        backend = copy.deepcopy(original)
        backend.encode_special_tokens = original.encode_special_tokens  # which a copy loses
        backend.post_processor = None  # it would add a second BOS, and trim the offsets
        return backend

    @cached_property
    def _accelerated(self) -> tuple[ArrayEncoder, np.ndarray] | None:
        """The encoder, and the length of each token in bytes."""
        from megatron.tokenizer.accelerated import Accelerated  # slow to import

        if not isinstance(encode := self._tokenizer.array_encoder(), Accelerated):
            return None
        backend = self._tokenizer.backend
        vocabulary = backend.get_vocab()
        lengths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))  # a character for each byte
        for number, token in backend.get_added_tokens_decoder().items():
            lengths[number] = len(token.content.encode())
        return encode.plain, lengths
