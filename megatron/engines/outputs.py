"""A model's outputs for sequences of token ids, on any layout. All ranks call these together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from megatron.engines.batch import packed_context
from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context
from megatron.model.packing import Ids, Packed, padded, unpadded

_TOKENS_IN_A_PASS = 4096
_PASSES_IN_A_ROUND = 8
"""The passes for each pipeline rank, after which the ranks all-gather their outputs."""


def sequence_outputs(model: ShardedModel, sequences: Sequence[Ids]) -> Tensor:
    """Return the head's output at each sequence's last token: [sequences, width], on the host.

    All ranks call this together, on any layout. For a padded batch, pass `unpadded(tokens, mask)`.
    """
    return _outputs(model, sequences, every_token=False)


def padded_outputs(model: ShardedModel, tokens: Tensor, mask: Tensor) -> Tensor:
    """Return the head's output at every token: [batch, length, width], on the host."""
    return padded(_outputs(model, unpadded(tokens, mask), every_token=True), mask)


def _outputs(model: ShardedModel, sequences: Sequence[Ids], every_token: bool) -> Tensor:
    def context_of(indices: range) -> Context:
        packed = Packed(sequences[indices.start : indices.stop])
        return packed_context(model, packed, np.arange(len(packed.tokens)) if every_token else None)

    # Each tensor rank of a language model has its own share of the logits.
    is_split = model.config.task.objective.has_lm_head
    return gathered_outputs(model, list(map(len, sequences)), context_of, is_split)


def gathered_outputs(
    model: ShardedModel,
    sizes: Sequence[int],
    context_of: Callable[[range], Context],
    is_split: bool = False,
) -> Tensor:
    """Return the model's outputs for items of `sizes` tokens, in fp32 or fp64 on every host.

    `context_of` packs a run of items. With `is_split`, tensor ranks each have some columns.
    """
    mesh, spans = model.mesh, list(starmap(range, pairwise(_pass_boundaries(sizes))))
    size = _PASSES_IN_A_ROUND * mesh.pipe.size * mesh.data.size
    reports = mesh.context.rank == 0 and (mesh.tensor.rank == 0 or is_split)
    shortest = int(np.argmin(sizes))
    found: list[list[Tensor]] = [[] for _ in spans]
    with evaluating(model):
        for first in range(0, len(spans), size):
            starts = range(first, min(first + size, len(spans)), mesh.data.size)
            indices = [start + mesh.data.rank for start in starts]
            # A rank with nothing left takes part, since others may need its weights.
            items = [spans[t] if t < len(spans) else range(shortest, shortest + 1) for t in indices]
            outputs = zip(indices, model.p2p.forward(list(map(context_of, items))), strict=False)
            own = [(t, _on_host(y)) for t, y in outputs if reports and t < len(spans)]
            for part in mesh.host.all_gather_object(own):
                for index, values in part:
                    found[index].append(torch.from_numpy(values))
    return torch.cat([torch.cat(shares, dim=1) for shares in found])


def _on_host(outputs: Tensor) -> np.ndarray:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32)).cpu().numpy()


def _pass_boundaries(sizes: Sequence[int]) -> Iterator[int]:
    """Yield the index of each pass's first item, and then the number of items."""
    room = -1
    for index, size in enumerate(sizes):
        if size > room:
            yield index
            room = _TOKENS_IN_A_PASS
        room -= size
    yield len(sizes)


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
