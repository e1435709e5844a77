"""The best Unigram segmentation of many short ASCII strings at once, in NumPy.

`tokenizers` adds scores from the start of a word, so rounding decides between two segmentations of
equal score, and the same letters can get other ids after another prefix. A string with such a tie
is reported, so that the caller asks `tokenizers` about the whole word.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from megatron.tokenizer.base import MARK

LONGEST_STRING = 48
# Far above the rounding error of the sums in any word that is cut into parts.
_TIE = 1e-5
_UNKNOWN_PENALTY = 10.0
_ROOT, _REFUSED = 1, -1


class Unigram:
    """A vocabulary's printable ASCII pieces as a trie. In its strings, a space stands for `MARK`.

    A string that contains one of `refused` is never solved.
    """

    def __init__(self, vocab: list[list], unknown: int, refused: Iterable[str]) -> None:
        lowest = min(score for _, score in vocab)
        entries = {chr(byte): (unknown, lowest - _UNKNOWN_PENALTY) for byte in range(32, 127)}
        for token, (piece, score) in enumerate(vocab):
            if " " not in piece:
                entries[piece.replace(MARK, " ")] = token, score
        for text in (*refused, vocab[unknown][0]):
            entries[text.replace(MARK, " ")] = _REFUSED, 0.0
        entries = {k: v for k, v in entries.items() if k and k.isascii() and k.isprintable()}
        self._unknown = unknown
        self._build_trie(list(entries), *map(np.array, zip(*entries.values(), strict=True)))

        self.may_join = np.zeros((256, 256), bool)
        """Whether a byte and the next can be in one token. Unknown characters in a row are one."""
        text = np.frombuffer("\0".join(entries).encode(), np.uint8)
        self.may_join[text[:-1], text[1:]] = True
        lacking = [byte for byte in range(32, 127) if entries[chr(byte)][0] in (unknown, _REFUSED)]
        self.may_join[np.ix_(lacking, lacking)] = True

    def solve(self, strings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """All the ids, and each string's number of them, which is 0 if it is not solved."""
        text = np.frombuffer(b"\0".join([*strings, b""]), np.uint8)
        lasts = np.flatnonzero(text == 0)
        firsts = np.append(0, lasts[:-1] + 1)
        string_of = np.repeat(np.arange(len(strings)), lasts - firsts + 1)
        starts, ends, nodes = self._matches(text)
        is_solved = np.ones(len(strings), bool)
        is_solved[string_of[starts[self._tokens[nodes] == _REFUSED]]] = False

        depths = (starts - firsts[string_of[starts]]).astype(np.uint8)
        order = np.argsort(depths, kind="stable")
        starts, ends, nodes = starts[order], ends[order], nodes[order]
        totals, best = self._scores[nodes], np.full(len(text), -np.inf)
        best[firsts] = 0
        for low, high in pairwise([0, *np.bincount(depths).cumsum().tolist()]):
            totals[low:high] += best[starts[low:high]]
            reached = ends[low:high]  # all different, since a string has one start at this depth
            best[reached] = np.maximum(best[reached], totals[low:high])

        winners = np.flatnonzero(totals > best[ends] - _TIE)
        winner_at, on_path = np.zeros(len(text), np.intp), np.zeros(len(text), bool)
        winner_at[ends[winners]] = winners
        at = lasts
        while len(at):
            on_path[at] = True
            at = starts[winner_at[at]]
            at = at[text[at - 1] != 0]
        path = np.flatnonzero(on_path)
        is_solved[string_of[path[np.bincount(ends[winners])[path] > 1]]] = False

        tokens, owners = self._tokens[nodes[winner_at[path]]], string_of[path]
        is_kept, is_unknown = is_solved[owners], tokens == self._unknown
        is_kept[1:] &= ~(is_unknown[1:] & is_unknown[:-1] & (owners[1:] == owners[:-1]))
        return tokens[is_kept], np.bincount(owners[is_kept], minlength=len(strings))

    def _matches(self, text: np.ndarray) -> tuple[np.ndarray, ...]:
        """The start, the end and the trie's node of each piece that the text contains."""
        found: list[tuple[np.ndarray, ...]] = []
        starts = np.flatnonzero(text)
        nodes: Any = np.full(len(starts), _ROOT)
        while len(starts):
            nodes = self._children.take(nodes * 128 + text[len(found) :].take(starts))
            alive = np.flatnonzero(nodes != 0)
            starts, nodes = starts[alive], nodes[alive]
            whole = np.flatnonzero(self._is_piece.take(nodes))
            found.append((starts[whole], starts[whole] + len(found) + 1, nodes[whole]))
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def _build_trie(self, pieces: list[str], tokens: np.ndarray, scores: np.ndarray) -> None:
        letters = np.array(pieces, "S").view(np.uint8).reshape(len(pieces), -1)
        nodes, size, edges = np.full(len(pieces), _ROOT), _ROOT + 1, []
        for column in letters.T:
            rows = np.flatnonzero(column)
            level, inverse = np.unique(nodes[rows] * 128 + column[rows], return_inverse=True)
            nodes[rows] = size + inverse
            size += len(level)
            edges.append(level)
        self._children = np.zeros(size * 128, np.int32)
        self._children[np.concatenate(edges)] = np.arange(_ROOT + 1, size)
        self._is_piece, self._tokens = np.zeros(size, bool), np.zeros(size, np.int32)
        self._scores = np.zeros(size)
        self._is_piece[nodes], self._tokens[nodes], self._scores[nodes] = True, tokens, scores
