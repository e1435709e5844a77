"""Dealing a set's samples out to the data ranks, one step ahead of the device."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch

from megatron.backends import backend_of
from megatron.config import Batching
from megatron.config.data import SplitName
from megatron.data import open_samples
from megatron.engines import Batch, ShardedModel
from megatron.model.sequential import shorten
from megatron.mpu import Axis
from megatron.training.run import Run


class SampleSource(Protocol):
    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class Batches:
    def __init__(
        self, samples: SampleSource, batching: Batching, data: Axis, device: torch.device
    ) -> None:
        self.samples = samples
        self._batching = batching
        self._device = device
        # Each run of micro x data ranks samples is one micro-step, of which a rank takes its turn.
        dealt = np.arange(batching.size).reshape(batching.accumulation, data.size, batching.micro)
        self._offsets = dealt[:, data.rank]

    @classmethod
    def of(cls, run: Run, split: SplitName, model: ShardedModel) -> "Batches":
        eod = run.tokenizer.eod if run.config.data.eod_mask_loss else None
        samples = open_samples(run.data_plan, split, vocab_size=run.vocab_size, eod=eod)
        assert samples is not None
        return cls(samples, run.batching, model.mesh.data, model.device)

    def stream(self, first_sample: int, lengths: Iterable[int]) -> Iterator[Batch]:
        """Consecutive global batches, one for each length that their samples are cut to."""
        with ThreadPoolExecutor(1, "batches") as thread:
            ready = None
            for index, length in enumerate(lengths):
                ahead = thread.submit(
                    self._read, first_sample + index * self._batching.size, length
                )
                if ready:
                    yield ready.result().to(self._device)
                ready = ahead
            if ready:
                yield ready.result().to(self._device)

    def _read(self, first_sample: int, length: int) -> Batch:
        numbers = first_sample + self._offsets
        whole = tuple(map(torch.from_numpy, self.samples.read(numbers.ravel())))
        both = torch.stack(shorten(whole, length)).unflatten(1, numbers.shape)
        if backend_of(self._device.type).pins_memory:
            # This thread's current device would otherwise be the host's first.
            with torch.accelerator.device_index(self._device.index):
                both = both.pin_memory()
        return Batch(both[0], both[1], numbers[:, 0].tolist())
