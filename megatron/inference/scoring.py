"""The log-probabilities of given continuations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.fused_kernels.linear_cross_entropy import SoftmaxRows
from megatron.inference.language_model import LanguageModel, longest_first
from megatron.model import Context

MAX_LOGITS = 2**27
"""The most logits in one pass on one rank: 512 MiB in fp32."""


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
    batches = _batches(rows, model.config.inference.inference_batch_size, most_scored)
    row_scores = model.map_batches(partial(_score_batch, model), rows, batches)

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


def _batches(rows: list[_Row], most_rows: int, most_scored: int) -> list[list[int]]:
    batches: list[list[int]] = []
    scored = 0
    for index in longest_first([len(row.tokens) for row in rows]):
        count = sum(map(len, rows[index].targets))
        if not batches or len(batches[-1]) == most_rows or scored + count > most_scored:
            batches.append([])
            scored = 0
        batches[-1].append(index)
        scored += count
    return batches


def _score_batch(model: LanguageModel, rows: list[_Row]) -> list[list[Score]]:
    tokens = model.padded([row.tokens for row in rows])
    indices: list[int] = []
    ids: list[int] = []
    for number, row in enumerate(rows):
        end = number * tokens.shape[1] + len(row.tokens)
        for target in row.targets:
            indices += range(end - len(target), end)
            ids += target
    select, targets = torch.tensor([indices, ids], device=model.device)
    logits = model.model.forward(Context(tokens, select=select))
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
    best, columns = own_logits.max(-1)
    winner = ranks.all_gather(best.float()[None]).argmax(0, keepdim=True)
    return ranks.all_gather(columns[None] + model.own_ids.start).gather(0, winner)[0]
