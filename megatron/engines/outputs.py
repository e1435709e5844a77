"""A model's outputs for sequences of token ids, on any layout. All ranks call these together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from megatron.engines.batch import packed_context
from megatron.engines.sharded_model import ShardedModel
from megatron.model.packing import Ids, Packed, padded, unpadded

_TOKENS_IN_A_PASS = 4096
_PASSES_IN_A_ROUND = 8
"""The passes for each pipeline rank, after which the ranks all-gather their outputs."""


def sequence_outputs(model: ShardedModel, sequences: Sequence[Ids]) -> Tensor:
    """Return the head's output at each sequence's last token: [sequences, width], on the host."""
    return _outputs(model, sequences, every_token=False)


def padded_outputs(model: ShardedModel, tokens: Tensor, mask: Tensor) -> Tensor:
    """Return the head's output at every token: [batch, length, width], on the host."""
    return padded(_outputs(model, unpadded(tokens, mask), every_token=True), mask)


def _outputs(model: ShardedModel, sequences: Sequence[Ids], every_token: bool) -> Tensor:
    mesh, spans = model.mesh, list(pairwise(_pass_boundaries(sequences)))
    size = _PASSES_IN_A_ROUND * mesh.pipe.size * mesh.data.size
    # Each tensor rank of a language model has its own share of the logits.
    has_share = model.config.task.objective.has_lm_head
    reports = mesh.context.rank == 0 and (mesh.tensor.rank == 0 or has_share)
    found: list[list[Tensor]] = [[] for _ in spans]
    with evaluating(model):
        for first in range(0, len(spans), size):
            starts = range(first, min(first + size, len(spans)), mesh.data.size)
            indices, contexts = [start + mesh.data.rank for start in starts], []
            for index in indices:
                # A rank with nothing left takes part, since others may need its weights.
                packed = Packed(sequences[slice(*spans[index])] if index < len(spans) else [[0]])
                select = np.arange(len(packed.tokens)) if every_token else None
                contexts.append(packed_context(model, packed, select))
            outputs = zip(indices, model.p2p.forward(contexts), strict=False)
            own = [(t, y.float().cpu().numpy()) for t, y in outputs if reports and t < len(spans)]
            for part in mesh.host.all_gather_object(own):
                for index, values in part:
                    found[index].append(torch.from_numpy(values))
    return torch.cat([torch.cat(shares, dim=1) for shares in found])


def _pass_boundaries(sequences: Sequence[Ids]) -> Iterator[int]:
    """Yield the index of each pass's first sequence, and then the number of sequences."""
    room = -1
    for index, ids in enumerate(sequences):
        if len(ids) > room:
            yield index
            room = _TOKENS_IN_A_PASS
        room -= len(ids)
    yield len(sequences)


@contextmanager
def evaluating(
    model: ShardedModel, use_cache: bool = False, any_length: bool = False
) -> Iterator[None]:
    """Put the model in inference mode, and restore its mode afterwards."""
    module = model.module
    was_training = module.training
    module.inference_mode(use_cache, any_length)
    try:
        yield
    finally:
        model.release()
        module.train_mode()
        module.train(was_training)
