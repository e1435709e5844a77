"""The five block-sparse patterns: which blocks of keys each block of queries sees."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.config.model.attention_types import SparsityConfig
from megatron.model.dropout import fold

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class SparsePattern:
    """One layer's pattern, for the global query heads `heads`."""

    kind: str
    config: SparsityConfig
    seq_length: int
    """The training length. The pattern is defined at this length, and only continued past it."""
    max_length: int
    seed: int
    layer: int
    heads: range

    def layout(self) -> Flags:
        """The [heads, query block, key block] flags, with one head where all are alike."""
        heads = self.heads if self._differs_by_head else range(1)
        return np.stack([self._rule(head) | self._random(head) for head in heads]) & self._past

    def random_blocks_in(self, layout: Flags) -> list[list[list[int]]]:
        """The entry of `random_blocks` that a stored [heads, n, n] layout adds to the rule."""
        n = layout.shape[-1]
        extras = [
            own & (self._past & ~self._rule(head))[:n, :n]
            for head, own in zip(self.heads, layout, strict=True)
        ]
        lists = [[np.flatnonzero(row).tolist() for row in extra] for extra in extras]
        return lists[:1] if all(rows == lists[0] for rows in lists) else lists

    @property
    def _blocks(self) -> int:
        return -(-self.max_length // self.config.block)

    @property
    def _trained_blocks(self) -> int:
        return -(-self.seq_length // self.config.block)

    @property
    def _past(self) -> Flags:
        return np.tri(self._blocks, dtype=np.bool_)

    @property
    def _stored(self) -> list[list[list[int]]]:
        return self.config.random_blocks[self.layer] if self.config.random_blocks else []

    @property
    def _draws(self) -> int:
        default = {"sparse_variable": 0, "bigbird": 1}.get(self.kind)
        if default is None:
            return 0
        return default if self.config.num_random_blocks is None else self.config.num_random_blocks

    @property
    def _differs_by_head(self) -> bool:
        config = self.config
        cycles = self.kind == "sparse_fixed" and config.num_different_global_patterns > 1
        draws_apart = config.different_layout_per_head and self._draws > 0
        return cycles or draws_apart or len(self._stored) > 1

    def _rule(self, head: int) -> Flags:
        """The pattern without its random blocks, and before the causal mask."""
        config = self.config
        column = np.arange(self._blocks)
        row = column[:, None]
        if self.kind == "local":
            window = config.num_local_blocks or config.num_sliding_window_blocks or 4
            return column >= row - window // 2
        if self.kind == "sparse_fixed":
            window = config.fixed_window
            return (column // window == row // window) | self._fixed_globals(head)
        if self.kind == "sparse_variable":
            sizes = config.local_window_blocks
            ends = list(itertools.accumulate(sizes + sizes[-1:] * self._blocks))
            window_of = np.searchsorted(ends, column, side="right")
            return (window_of == window_of[:, None]) | self._listed_globals()
        near = column >= row - (config.num_sliding_window_blocks or 3) // 2
        if self.kind == "bigbird":
            return near | (column < config.num_global_blocks)
        listed = self._listed_globals()
        return near | listed | listed[:, None]

    def _fixed_globals(self, head: int) -> Flags:
        config, trained = self.config, self._trained_blocks
        window, count = config.fixed_window, config.num_global_blocks
        offset = window - (1 + head % config.num_different_global_patterns) * count
        column = np.arange(self._blocks)
        is_global = (column % window >= offset) & (column % window < offset + count)
        if trained % window:
            # An incomplete last window keeps its count, even if it must reach into the one before.
            first = min(trained - trained % window + offset, trained - count)
            is_global |= (column >= first) & (column < first + count)
        return is_global

    def _listed_globals(self) -> Flags:
        starts = self.config.global_block_indices
        ends = self.config.global_block_end_indices or [start + 1 for start in starts]
        is_global = np.zeros(self._blocks, np.bool_)
        for start, end in zip(starts, ends, strict=True):
            is_global[start:end] = True
        return is_global

    def _random(self, head: int) -> Flags:
        stored = self._stored[head if len(self._stored) > 1 else 0] if self._stored else []
        drawing_head = head if self.config.different_layout_per_head else 0
        key = fold(fold(self.seed, self.layer), drawing_head)
        chosen = np.zeros((self._blocks, self._blocks), np.bool_)
        for row in range(self._blocks):
            choices = row + 1 if self.kind == "bigbird" else max(self._trained_blocks, row + 1)
            columns = stored[row] if row < len(stored) else self._draw(fold(key, row), choices)
            chosen[row, columns] = True
        return chosen

    def _draw(self, key: int, choices: int) -> list[int]:
        """Floyd's sampling, from a hash: a library's generator may change between releases."""
        drawn: list[int] = []
        for last in range(max(choices - self._draws, 0), choices):
            column = fold(key, last) % (last + 1)
            drawn.append(last if column in drawn else column)
        return drawn
