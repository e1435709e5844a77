"""One token file as an endless sequence of samples."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from megatron.data.cache import ArrayCache, Arrays
from megatron.data.packing import PACKINGS
from megatron.data.plan import DataPlan, SourcePlan, replay_length
from megatron.data.token_file import TokenFile
from megatron.errors import UserError

# A small source can run through thousands of further epochs, each quicker to build than to load.
CACHED_EPOCH_ENTRIES = 1 << 18


def cache_for(plan: DataPlan, source: SourcePlan) -> ArrayCache:
    return ArrayCache(Path(plan.data_cache_path or Path(source.prefix).parent / "index_cache"))


class Source:
    """GPT-NeoX's order for the planned count, then further epochs, each with a seed of its own."""

    def __init__(self, plan: DataPlan, source: SourcePlan, replayed: bool) -> None:
        file = TokenFile(source.prefix)
        if file.fingerprint != source.fingerprint:
            raise UserError(
                f"{source.prefix} is not the data that this run was planned on. "
                "Give every host the same token files, and leave them unchanged during a run"
            )
        self.prefix = source.prefix
        self._plan, self._source, self._replayed = plan, source, replayed
        self._packing = PACKINGS[plan.pack_impl](
            file, range(*source.documents), plan.seq_length, plan.allow_chopped
        )
        self._planned_order = self._cached_order(source.ordered_samples, plan.seed)
        self._further_order = lru_cache(maxsize=2)(self._order_of_further_epoch)

    def read(self, number: int) -> np.ndarray:
        if self._replayed:
            number %= replay_length(self._source.epoch_samples)
        beyond = number - len(self._planned_order["shuffle"])
        if beyond < 0:
            return self._packing.read(self._planned_order, number)
        epoch, number = divmod(beyond, self._source.epoch_samples)
        return self._packing.read(self._further_order(epoch), number)

    def _order_of_further_epoch(self, epoch: int) -> Arrays:
        samples, seed = self._source.epoch_samples, [self._plan.seed, epoch]
        if samples + len(self._packing.documents) < CACHED_EPOCH_ENTRIES:
            return self._packing.build_order(samples, RandomState(seed))
        return self._cached_order(samples, seed)

    def _cached_order(self, samples: int, seed: int | list[int]) -> Arrays:
        plan, source = self._plan, self._source
        packing = [plan.pack_impl, plan.allow_chopped, plan.seq_length]
        return cache_for(plan, source).get(
            "order",
            [source.fingerprint, source.documents, packing, samples, seed],
            lambda: self._packing.build_order(samples, RandomState(seed)),
        )
