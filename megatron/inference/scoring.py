"""The log-probabilities of given continuations."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices
from megatron.fused_kernels.linear_cross_entropy import SoftmaxRows
from megatron.inference.language_model import LanguageModel, argmax, longest_first
from megatron.inference.prefix_tree import (
    TAIL_SHARE,
    can_share_prefixes,
    is_tail,
    shared_lengths,
    tree_context,
)
from megatron.model import Context

MAX_LOGITS = 2**27
"""The most logits in one pass on one rank: 512 MiB in fp32."""
_MOST_NEW_SHARE = 0.8
"""With a larger share of new tokens, a shared prefix saves less than gathering the keys costs."""


class Score(NamedTuple):
    log_probability: float = 0.0
    is_greedy: bool = True
    """Whether greedy decoding would have written the continuation."""


class _Row(NamedTuple):
    tokens: tuple[int, ...]
    targets: list[Sequence[int]]
    """The ids to score at the row's last positions. One-token answers all share one row."""


def score_continuations(
    model: LanguageModel, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> list[Score]:
    """Score (context, continuation) pairs. A context is never empty, and is left-truncated."""
    max_length = model.config.model.max_position_embeddings
    most_scored = max(MAX_LOGITS * model.mesh.tensor.size // model.model.vocab_size, 1)
    requests: dict[tuple[int, ...], list[tuple[int, Sequence[int]]]] = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        for tokens, target in _pieces(
            context, continuation, max_length, min(most_scored, max_length)
        ):
            requests[tokens].append((index, target))
    rows = [_Row(tokens, [target for _, target in asked]) for tokens, asked in requests.items()]
    shares = can_share_prefixes(model.config.model)
    batches = _batches(rows, model.config.inference.inference_batch_size, most_scored, shares)
    row_scores = model.map_batches(partial(_score_batch, model, shares), rows, batches)

    totals = [Score()] * len(pairs)
    for asked, scores in zip(requests.values(), row_scores, strict=True):
        for (index, _), score in zip(asked, scores, strict=True):
            total, is_greedy = totals[index]
            totals[index] = Score(total + score.log_probability, is_greedy and score.is_greedy)
    return totals


def _pieces(
    context: Sequence[int], continuation: Sequence[int], max_length: int, size: int
) -> Iterator[tuple[tuple[int, ...], Sequence[int]]]:
    """Inputs with their targets, of which a piece has `size` at most."""
    context = context[-max(max_length + 1 - len(continuation), 1) :]
    for start in range(0, len(continuation), size):
        seen = continuation[: start + size]
        yield (*context, *seen[:-1])[-max_length:], seen[start:]


def _batches(
    rows: list[_Row], most_rows: int, most_scored: int, shares_prefixes: bool
) -> list[list[int]]:
    """Batches that take no more memory than `most_rows` whole rows. Related rows stay together."""
    batches: list[list[int]] = []
    room, scored = 0.0, 0
    for family in _families(rows, shares_prefixes):
        counts = [sum(map(len, rows[index].targets)) for index, _ in family]
        if sum(size for _, size in family) > room or scored + sum(counts) > most_scored:
            room = 0
        for (index, size), count in zip(family, counts, strict=True):
            if size > room or scored + count > most_scored:
                batches.append([])
                room, scored, size = most_rows, 0, 1
            batches[-1].append(index)
            room, scored = room - size, scored + count
    return batches


def _families(rows: list[_Row], shares_prefixes: bool) -> list[list[tuple[int, float]]]:
    """Groups of rows that begin alike, longest first. Each row comes with its share of the memory
    that it would take alone."""
    if not shares_prefixes:
        return [[(index, 1)] for index in longest_first([len(row.tokens) for row in rows])]
    order = sorted(range(len(rows)), key=lambda index: rows[index].tokens)
    families: list[list[tuple[int, float]]] = []
    for index, shared in zip(order, shared_lengths([rows[n].tokens for n in order]), strict=True):
        length = len(rows[index].tokens)
        if 1 - shared / length > _MOST_NEW_SHARE:
            families.append([])
        families[-1].append((index, TAIL_SHARE if is_tail(length, shared) else 1))
    lengths = [max(len(rows[index].tokens) for index, _ in family) for family in families]
    return [families[number] for number in longest_first(lengths)]


def _context_of(
    model: LanguageModel, rows: list[tuple[int, ...]], shares_prefixes: bool
) -> tuple[Context, Indices]:
    """The rows' context, and each token's index in it: [rows, longest]."""
    shape, shared = (len(rows), max(map(len, rows))), shared_lengths(rows) * shares_prefixes
    if shared and sum(map(len, rows)) - sum(shared) <= _MOST_NEW_SHARE * math.prod(shape):
        return tree_context(rows, shared, model.device)
    lengths = torch.tensor(list(map(len, rows)), device=model.device)  # `longrope` reads them
    return Context(model.padded(rows), lengths=lengths), np.arange(math.prod(shape)).reshape(shape)


def _score_batch(
    model: LanguageModel, shares_prefixes: bool, rows: list[_Row]
) -> list[list[Score]]:
    context, places = _context_of(model, [row.tokens for row in rows], shares_prefixes)
    indices: list[int] = []
    ids: list[int] = []
    for row, own in zip(rows, places, strict=True):
        for target in row.targets:
            indices += own[len(row.tokens) - len(target) : len(row.tokens)].tolist()
            ids += target
    context.select, targets = torch.tensor([indices, ids], device=model.device)
    logits = model.model.forward(context)
    if logits is None:
        return []
    lengths = [len(target) for row in rows for target in row.targets]
    hits = (_argmax(model, logits) == targets).cpu().split(lengths)
    # In place: fresh tensors of the logits' size would take longer than the model.
    statistics = SoftmaxRows(logits, targets - model.own_ids.start).statistics
    log_sums, picked = model.mesh.tensor.all_gather(statistics[None]).unbind(1)
    losses = log_sums.logsumexp(0) - picked.sum(0)
    scores = (
        Score(-loss.double().sum().item(), bool(hit.all()))
        for loss, hit in zip(losses.cpu().split(lengths), hits, strict=True)
    )
    return [[next(scores) for _ in row.targets] for row in rows]


def _argmax(model: LanguageModel, own_logits: Tensor) -> Tensor:
    """`argmax` over all tensor ranks: of equal logits, the lowest id."""
    ranks = model.mesh.tensor
    columns = argmax(own_logits)
    best = own_logits.gather(1, columns[:, None])[:, 0]
    winner = ranks.all_gather(best.float()[None]).argmax(0, keepdim=True)
    return ranks.all_gather(columns[None] + model.own_ids.start).gather(0, winner)[0]
