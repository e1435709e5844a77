"""Sequences end to end in one row, in place of a padded batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device
from megatron.model.context import Context
from megatron.model.context_parallel.zigzag import zigzag_split
from megatron.mpu import Axis, TensorParallel

Ids = Sequence[int] | np.ndarray

_ROW_MULTIPLE = 16
"""Of each rank's part of the row. Matrix kernels want that, and FP8 needs it."""


class Packed:
    """Attention and positions restart with each sequence.

    `numbers` are the sequences' own in the run. They seed dropout, which so does not depend on
    what a sequence is packed with.
    """

    def __init__(self, sequences: Sequence[Ids], numbers: Indices | None = None) -> None:
        lengths = np.array(list(map(len, sequences)))
        if not lengths.all():
            raise ValueError(f"sequence {lengths.argmin()} has no tokens")
        self.tokens = np.concatenate(sequences, dtype=np.int64)
        self.last_tokens = lengths.cumsum() - 1
        self.positions = np.arange(len(self.tokens)) - (lengths.cumsum() - lengths).repeat(lengths)
        self.samples = (np.arange(len(lengths)) if numbers is None else numbers).repeat(lengths)

    def context(
        self, device: torch.device, parallel: TensorParallel, cut_over: Axis, select: Indices
    ) -> Context:
        """The head gives outputs for the tokens in `select`."""
        ranks = cut_over.size * (parallel.axis.size if parallel.sequence else 1)
        # At position 0, each token that fills the row up is a sequence of its own.
        filling = -len(self.tokens) % (_ROW_MULTIPLE * ranks)
        rows = np.pad([self.tokens, self.samples, self.positions], ((0, 0), (0, filling)))
        tokens, samples = zigzag_split(to_device(rows[:2], device), cut_over).split(1)
        return Context(
            tokens,
            first_sample=int(self.samples[0]),
            samples=samples,
            select=to_device(select, device),
            documents=rows[2:],
            cut_over=cut_over,
        )


def unpadded(tokens: Tensor, mask: Tensor) -> list[np.ndarray]:
    """Each row's real tokens. Only the mask tells them, since a pad's id may be a real one too."""
    rows = zip(tokens.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
    return [row[is_real] for row, is_real in rows]


def padded(outputs: Tensor, mask: Tensor) -> Tensor:
    """The [tokens, ...] outputs of `unpadded`'s tokens, in their places. Pads get zeros."""
    is_real = mask.bool().to(outputs.device)
    return outputs.new_zeros(*mask.shape, *outputs.shape[1:]).index_put((is_real,), outputs)
