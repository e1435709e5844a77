"""Running the tokens that sequences begin with only once, such as a question before its answers.

The distinct tokens lie in one row without padding, which is all that the matmuls see. Only core
attention gathers each sequence's keys from it. `SharedPrefixes` does that for pairs in training.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from megatron.backends.host_to_device import Indices, to_device
from megatron.config import ModelConfig
from megatron.config.model import MixerSpec
from megatron.model.context import Context, PrefixTree, TreeRows

TAIL_SHARE = 0.25
"""A sequence with at most this share of new tokens attends with those tokens' queries alone.

That takes a dense mask, so the others compute their prefix's scores again in the causal kernel.
"""
MAX_TAIL_SCORES = 2**21
"""The most scores of one head in a call with a dense mask: 512 MiB for 64 heads in fp32."""


def can_share_prefixes(model: ModelConfig) -> bool:
    """Whether only attention mixes tokens, with angles that do not depend on a text's length."""
    return not model.short_contexts and all(
        spec.is_built_in() and (not isinstance(spec, MixerSpec) or spec.has_attention)
        for spec in model.components()
    )


def shared_lengths(rows: Sequence[Sequence[int]]) -> list[int]:
    """How many first tokens each row shares with the row before it. Its last is never shared."""
    counts = [0] if rows else []
    for before, row in pairwise(map(np.asarray, rows)):
        most = min(len(before), len(row) - 1)
        counts.append(int(np.append(before[:most] != row[:most], True).argmax()))
    return counts


def is_tail(length: int, shared: int) -> bool:
    """Whether a sequence attends with only the queries after its `shared` first tokens."""
    return length - shared <= min(TAIL_SHARE * length, MAX_TAIL_SCORES / length)


def _calls(lengths: Sequence[int], shared: Sequence[int]) -> Iterator[tuple[list[int], bool]]:
    """The sequences of each attention call, and whether they are tails."""
    are_tails = np.array(list(map(is_tail, lengths, shared)))
    yield np.flatnonzero(~are_tails).tolist(), False
    tails = sorted(np.flatnonzero(are_tails).tolist(), key=lambda n: shared[n] - lengths[n])
    while tails:  # the first has the most queries
        scores = (lengths[tails[0]] - shared[tails[0]]) * max(lengths[n] for n in tails)
        count = max(MAX_TAIL_SCORES // scores, 1)
        yield tails[:count], True
        del tails[:count]


def tree_context(
    rows: Sequence[Sequence[int]], shared: Sequence[int], device: torch.device
) -> tuple[Context, Indices]:
    """The context of the rows' distinct tokens, and each token's index there: [rows, longest]."""
    lengths, firsts = np.array(list(map(len, rows))), np.array(shared)
    columns = np.arange(lengths.max())
    is_new = (columns >= firsts[:, None]) & (columns < lengths[:, None])
    # A shared token has the index of the nearest new token above it. So does padding, if any.
    places = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, 0))
    groups, outputs = [], []
    for members, are_tails in _calls(lengths.tolist(), shared):
        keys, stops = places[members, : lengths[members].max()], lengths[members, None]
        starts = firsts[members, None] * are_tails
        positions = starts + np.arange((stops - starts).max())
        is_output = (positions >= firsts[members, None]) & (positions < stops)
        positions = np.minimum(positions, stops - 1)
        queries = np.take_along_axis(keys, positions, 1)
        groups.append(TreeRows(queries, keys, positions if are_tails else None))
        outputs.append(np.where(is_output, queries, -1).ravel())
    tokens = np.concatenate([row[first:] for row, first in zip(rows, shared, strict=True)])
    context = Context(to_device(tokens[None], device))
    context.positions = to_device(is_new.nonzero()[1][None], device)
    context.prefix_tree = PrefixTree(groups, np.concatenate(outputs).argsort()[-len(tokens) :])
    return context, places
