"""Data loaders, which give each data-parallel rank its samples, one step ahead of the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, tee
from typing import Generic, TypeVar, cast

import numpy as np
import torch

from megatron.backends import backend_of
from megatron.config import Batching
from megatron.data import IGNORED_LABEL, Rows, Samples
from megatron.data.generated import GeneratedSamples
from megatron.engines import Batch
from megatron.engines.batch import MicroBatch, PackedBatch, StepBatch, Teacher
from megatron.model.packing import Packed
from megatron.mpu import Axis
from megatron.tasks import SequenceTask
from megatron.tasks.examples import ExampleOrder

_BatchT = TypeVar("_BatchT", bound=StepBatch)
_SamplesT = TypeVar("_SamplesT")
Steps = Iterable[tuple[int, int]]
"""Each batch's first sample, and the length that its samples are cut to."""


class DataLoader(ABC, Generic[_SamplesT, _BatchT]):
    """The base class of loaders, which read the next batch in a background thread."""

    def __init__(
        self, samples: _SamplesT, batching: Batching, data: Axis, device: torch.device
    ) -> None:
        self.samples = samples
        self.teacher: Teacher | None = None
        self._batching = batching
        self._data = data
        self._device = device

    def stream(
        self, first_sample: int, lengths: Iterable[int], stop: int | None = None
    ) -> Iterator[_BatchT]:
        """Yield consecutive global batches, one for each length that their samples are cut to.

        Samples from `stop` on only fill a batch up, and are not scored.
        """
        steps = zip(count(first_sample, self._batching.size), lengths)
        batches = self._read_each(steps, stop)
        with ThreadPoolExecutor(1, "batches") as thread:
            ahead = thread.submit(next, batches, None)
            while (ready := ahead.result()) is not None:
                ahead = thread.submit(next, batches, None)
                yield ready.to(self._device)

    def _read_each(self, steps: Steps, stop: int | None) -> Iterator[_BatchT]:
        return (self._read(first, length, stop) for first, length in steps)

    @abstractmethod
    def _read(self, first_sample: int, length: int, stop: int | None) -> _BatchT: ...


class Batches(DataLoader[Samples | GeneratedSamples, Batch]):
    """The loader of token samples, which sees the coming steps and so can read ahead."""

    def _read(self, first_sample: int, length: int, stop: int | None) -> Batch:
        return next(self._read_each([(first_sample, length)], stop))

    def _read_each(self, steps: Steps, stop: int | None) -> Iterator[Batch]:
        batching, data = self._batching, self._data
        # Each run of micro x data ranks samples is one micro-step, split among the ranks.
        offsets = np.arange(batching.size).reshape(batching.accumulation, data.size, batching.micro)
        own, (due, coming) = offsets[:, data.rank], tee(steps)
        all_rows = self.samples.read_each(first + own.ravel() for first, _ in coming)
        for (first, length), rows in zip(due, all_rows, strict=True):
            yield self._batch(first + own, rows, length, stop)

    def _batch(self, numbers: np.ndarray, rows: Rows, length: int, stop: int | None) -> Batch:
        if stop is not None:
            rows.labels[numbers.ravel() >= stop] = IGNORED_LABEL

        def part(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values[:, :length]).unflatten(0, numbers.shape)

        both = torch.stack([part(rows.tokens), part(rows.labels)])
        targets = self.teacher.read(numbers, rows, length) if self.teacher else []
        backend = backend_of(self._device.type)
        if backend.pins_memory:
            # This thread's current device would otherwise be the host's first.
            with torch.accelerator.device_index(self._device.index):
                both, *targets = (each.pin_memory() for each in (both, *targets))
        positions = None if rows.positions is None else part(rows.positions).contiguous()
        tokens, labels = backend.prefetch([*both], self._device)
        return Batch(tokens, labels, numbers[:, 0].tolist(), positions, tuple(targets))


class PackedBatches(DataLoader[ExampleOrder, PackedBatch]):
    """The loader of examples. They are already cut to length, so `length` and `stop` are unused."""

    def _read(self, first_sample: int, length: int, stop: int | None) -> PackedBatch:
        examples, batching = self.samples.examples, self._batching
        numbers = first_sample + np.arange(batching.size)
        chosen = self.samples.locate(numbers)
        lengths = examples.lengths[chosen]
        texts = lengths.shape[1]
        parts = []
        groups = balance_by_length(lengths.sum(1), batching.micro)
        for slots in groups[self._data.rank :: self._data.size]:
            seeds = (numbers[slots, None] * texts + np.arange(texts)).ravel()
            packed = Packed(examples.sequences(chosen[slots]), seeds)
            parts.append(MicroBatch(packed, examples.targets[chosen[slots]], slots))
        task = cast(SequenceTask, self.samples.task)
        return PackedBatch(task, parts, float(lengths.sum() / batching.size))


def balance_by_length(costs: np.ndarray, size: int) -> np.ndarray:
    """Group the indices of `costs` as [groups, size]. Each round, the lightest gets the largest."""
    rounds = np.argsort(-costs, kind="stable").reshape(size, -1)
    loads = np.zeros(rounds.shape[1], costs.dtype)
    for part in rounds:
        part[np.argsort(loads, kind="stable")] = part.copy()
        loads += costs[part]
    return rounds.T
