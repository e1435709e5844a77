"""A cache of the ids of short strings, and the cutting of texts into such strings.

Both work on whole arrays, so Python sees only the strings that are new.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

SLOT_BITS = 21
MOST_IDS = 1 << 24
"""The cache is emptied when it holds more."""
FEWEST_CHARACTERS = 1 << 14
"""In a batch, for the cache to be faster than encoding each text."""
NO_IDS, UNSOLVED = 0, -1
"""Two entries. Any other is the place of a string's ids << 32 | their number."""
_KEY_BYTES = 32  # a string, then zeros, then its length; a longer string is not kept
_KEY_WORDS = _KEY_BYTES // 8
_MASKS = (np.tri(_KEY_BYTES + 1, _KEY_BYTES, -1, np.uint8) * np.uint8(255)).view(np.int64)
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 63, size=_KEY_WORDS) | 1

Solver = Callable[[list[bytes]], tuple[np.ndarray, np.ndarray]]
"""A function from strings to all their ids, and each string's number of them or `UNSOLVED`."""


class Parts:
    """Texts, cut wherever `is_cut` holds for a byte and the next."""

    def __init__(self, texts: Sequence[bytes], is_cut: np.ndarray) -> None:
        edges = np.cumsum([0, *map(len, texts)])
        padded = b"".join([b" ", *texts, b" "])
        self._content = pa.py_buffer(padded)[1:]
        self._pairs = np.ndarray(len(padded) - 1, ">u2", padded, strides=(1,))
        found = is_cut.take(self._pairs)
        found[edges] = True
        self.cuts = np.flatnonzero(found)
        self.firsts = self.cuts.searchsorted(edges)
        """The number of each text's first part, and then the number of parts."""

    def starting_at(self, is_cut: np.ndarray) -> np.ndarray:
        """The parts that start a text or a cut of this coarser table, and then their number."""
        found = is_cut.take(self._pairs).take(self.cuts)
        found[self.firsts] = True
        return np.flatnonzero(found)

    def strings(self, cuts: np.ndarray) -> pa.Array:
        buffers = [None, pa.py_buffer(cuts), self._content]
        return pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, buffers)


class PartCache:
    """A table with one slot for each hash. A slot holds a whole string, so a hit is never wrong."""

    def __init__(self) -> None:
        self._clear()

    def look_up(self, strings: pa.Array, solve: Solver, kind: int = 0) -> np.ndarray:
        """Each string's entry. `kind`, 0 or 1, keeps two solvers' strings apart."""
        encoded = strings.dictionary_encode()
        keys, is_short = _keys(encoded.dictionary, kind)
        slots = (keys @ _MULTIPLIERS).view(np.uint64) >> np.uint64(64 - SLOT_BITS)
        rows = self._table.take(slots.view(np.int64), axis=0)
        entries = rows[:, -1].copy()
        missing = np.flatnonzero((rows[:, :-1] != keys).view(np.uint32).ravel())
        if len(missing):
            ids, counts = solve(take(encoded.dictionary, missing).to_pylist())
            places = len(self._ids) // 4 + np.maximum(counts, 0).cumsum() - counts
            entries[missing] = np.where(counts == UNSOLVED, UNSOLVED, places << 32 | counts)
            self._ids += ids.astype(np.uint32).tobytes()
            kept = missing[is_short[missing]]
            _as_items(self._table)[slots[kept]] = _as_items(np.c_[keys[kept], entries[kept]])
        return entries.take(np.frombuffer(encoded.indices.buffers()[1], np.int32, len(strings)))

    def texts(self, entries: np.ndarray, parts: Parts) -> list[np.ndarray]:
        """Each text's ids, from the entries of its parts. Entries are void after this."""
        places, edges = ranges(entries >> 32, entries & 0xFFFFFFFF)
        ids = np.frombuffer(self._ids, np.uint32).take(places)
        if len(self._ids) > 4 * MOST_IDS:
            self._clear()
        return [ids[start:stop] for start, stop in pairwise(edges[parts.firsts].tolist())]

    def _clear(self) -> None:
        self._table = np.zeros((1 << SLOT_BITS, _KEY_WORDS + 1), np.int64)
        self._ids = bytearray()


def take(strings: pa.Array, numbers: np.ndarray) -> pa.Array:
    # `pa.array` would import pandas.
    buffers = [None, pa.py_buffer(numbers)]
    return strings.take(pa.Array.from_buffers(pa.int64(), len(numbers), buffers))


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ranges of numbers, one after another, and the edges between them."""
    edges = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=edges[1:])
    return np.repeat(starts - edges[:-1], counts) + np.arange(edges[-1]), edges


def _keys(strings: pa.Array, kind: int) -> tuple[np.ndarray, np.ndarray]:
    """Each string's key, and whether the key holds all of it."""
    _, offsets, content = strings.buffers()
    edges = np.frombuffer(offsets, np.int64, len(strings) + 1)
    lengths = np.minimum(np.diff(edges), _KEY_BYTES)
    padded = content.to_pybytes() + bytes(_KEY_BYTES)
    windows = np.ndarray(len(content) + 1, f"V{_KEY_BYTES}", padded, strides=(1,))
    keys = windows[edges[:-1]].view(np.int64).reshape(-1, _KEY_WORDS) & _MASKS.take(lengths, axis=0)
    keys.view(np.uint8)[:, -1] = lengths | kind << 7
    return keys, lengths < _KEY_BYTES


def _as_items(rows: np.ndarray) -> np.ndarray:
    """Each row as one item, so that two strings with one slot cannot be mixed in it."""
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * 8}").ravel()
