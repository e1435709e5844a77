"""A model and its tokenizer, and how batches are distributed over the ranks."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from megatron.engines import ShardedModel
from megatron.engines.outputs import evaluating
from megatron.tokenizer import Tokenizer

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class LanguageModel:
    """A model and its tokenizer. All ranks make the same calls, and get the same results."""

    def __init__(
        self, model: ShardedModel, tokenizer: Tokenizer, stop_tokens: Iterable[int] = ()
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._own_stop_tokens = set(stop_tokens)
        self.config = model.config
        self.mesh = model.mesh
        self.device = model.device
        self.own_ids = model.mesh.tensor.share(model.vocab_size)
        """The token ids that this rank computes logits for."""

    @cached_property
    def stop_tokens(self) -> set[int]:
        return self._own_stop_tokens.union(self.tokenizer.end_ids)

    def padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The rows as one tensor, padded on the right, where no causal layer sees the padding."""
        width = max(map(len, rows))
        return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=self.device)

    def map_batches(
        self,
        work: Callable[[list[_Item]], Sequence[_Result]],
        items: Sequence[_Item],
        batches: Sequence[Sequence[int]],
        use_cache: bool = False,
    ) -> list[_Result]:
        """Each item's result, as the last stage's `work` gives it. `batches` index `items`.

        The data ranks each take one batch at a time. One without a batch repeats another's, since
        a pass may need the weights or the experts of all of them.
        """
        mesh = self.mesh
        has_results = mesh.is_last_stage and mesh.tensor.rank == 0
        results: dict[int, _Result] = {}
        starts = range(0, len(batches), mesh.data.size)
        is_quiet = mesh.world.rank > 0 or not sys.stderr.isatty()
        with evaluating(self.model, use_cache, any_length=True):
            for start in tqdm(starts, unit="batch", delay=2, leave=False, disable=is_quiet):
                turn = start + mesh.data.rank
                batch = batches[min(turn, len(batches) - 1)]
                outcome = work([items[index] for index in batch])
                is_new = has_results and turn < len(batches)
                own = dict(zip(batch, outcome, strict=True)) if is_new else {}
                for part in mesh.host.all_gather_object(own):
                    results |= part
        return [results[index] for index in range(len(items))]


def longest_first(lengths: Sequence[int]) -> list[int]:
    """Indices in an order that keeps padding small, and runs out of memory at once if at all."""
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
