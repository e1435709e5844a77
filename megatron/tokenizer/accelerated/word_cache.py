"""A cache of words over `tokenizers`, for any model whose pre-tokenizer splits text at spaces.

Such a tokenizer encodes each word alone, so a text's ids are those of its words in a row. A word
here includes the white space before it. Too many words of code are new, so words are cut further
into parts, between characters that no token can join.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from megatron.tokenizer.accelerated import part_cache
from megatron.tokenizer.accelerated.cuts import Cuts, cuts_of
from megatron.tokenizer.accelerated.part_cache import NO_IDS, UNSOLVED, PartCache, Parts
from megatron.tokenizer.base import ArrayEncoder
from megatron.tokenizer.rules import surrounding_ids
from megatron.tokenizer.serialized import SerializedTokenizer

_LONGEST_CUT_WORD = 1 << 16  # bytes; in a longer one, Unigram's rounding could matter anywhere


class WordCache(ArrayEncoder):
    """An encoder whose `batch` looks up words and their parts. One text goes to the library."""

    def __init__(
        self, reference: ArrayEncoder, serialized: SerializedTokenizer, cuts: Cuts
    ) -> None:
        super().__init__(reference, surrounding_ids(serialized.backend))
        self._backend, self._cuts, self._cache = serialized.backend, cuts, PartCache()

    def batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if sum(map(len, texts)) < part_cache.FEWEST_CHARACTERS:
            return super().batch(texts)
        parts = Parts(list(map(str.encode, texts)), self._cuts.between_words | self._cuts.in_words)
        strings = parts.strings(parts.cuts)
        if self._cuts.unigram:
            entries = self._cache.look_up(strings, self._cuts.unigram, kind=1)
            entries[parts.firsts[parts.firsts < len(entries)]] = UNSOLVED  # it may get a mark
            self._redo_words(entries, parts)
        else:
            entries = self._cache.look_up(strings, self._by_library)
        return list(map(self._surrounded, self._cache.texts(entries, parts)))

    def _redo_words(self, entries: np.ndarray, parts: Parts) -> None:
        """Give each word with an unsolved part the library's ids, in its first part's entry."""
        openers = parts.starting_at(self._cuts.between_words)
        cuts = parts.cuts.take(openers)
        is_redone = np.diff(cuts) > _LONGEST_CUT_WORD
        is_redone[openers.searchsorted(np.flatnonzero(entries == UNSOLVED), "right") - 1] = True
        redone = np.flatnonzero(is_redone)
        firsts = openers[redone]
        entries[part_cache.ranges(firsts, openers[redone + 1] - firsts)[0]] = NO_IDS
        words = part_cache.take(parts.strings(cuts), redone)
        entries[firsts] = self._cache.look_up(words, self._by_library)

    def _by_library(self, words: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        texts = list(map(bytes.decode, words))
        found = [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(found), np.uint32), np.array(list(map(len, found)))


def for_hugging_face(reference: ArrayEncoder, serialized: SerializedTokenizer) -> WordCache | None:
    cuts = cuts_of(serialized)
    return cuts and WordCache(reference, serialized, cuts)
