"""Checking and timing an attention kernel at start-up, on random inputs of this rank's shape."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from megatron.backends import DTYPES
from megatron.config import Config, ModelConfig
from megatron.fused_kernels import tuner
from megatron.model.context_parallel.ulysses import ulysses_group_of
from megatron.model.mixers.attention.masked import MaskedAttention, MaskMetadataCache, Queries
from megatron.mpu import Mesh

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_TOKENS = 2**14
"""Enough to fill a GPU, and few enough that a trial takes a moment."""
_CHECKED_QUERIES = 128
_MEAN_DOCUMENT = 1024


def window_of(config: ModelConfig) -> int | None:
    """The sliding window, or None where it hides nothing and the faster plain kernel will do."""
    window = config.sliding_window_width
    return window if window and window + 1 < config.max_position_embeddings else None


def has_documents(config: Config) -> bool:
    return config.data.document_masking or config.task.objective.reads_examples


class AttentionTrial:
    """Random inputs for this rank's heads, with the strides that a layer gives them."""

    def __init__(self, config: Config, mesh: Mesh, device: torch.device, training: bool) -> None:
        model, self._device, self._training = config.model, device, training
        self._config = config
        sharers = mesh.tensor.size * ulysses_group_of(model, mesh.tensor.size, mesh.context).size
        heads, kv_heads = model.num_attention_heads // sharers, max(model.kv_heads // sharers, 1)
        length = min(config.seq_length, _TOKENS)
        rows = _TOKENS // length if training else 1
        if isinstance(micro := config.training.train_micro_batch_size_per_gpu, int):
            rows = min(rows, micro)
        shape = (rows, length, heads + 2 * kv_heads, model.head_width)
        generator, dtype = torch.Generator(device).manual_seed(0), DTYPES[config.precision.compute]
        fused = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        parts = fused.transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
        self._inputs = [part.detach().requires_grad_(training) for part in parts]
        self._window: int | None = None
        self._first_key = 0
        """Where the checked queries' document starts."""

    def masked(self, varlen: bool) -> Attend:
        """Attention under the config's window and made-up documents. Later checks expect both."""
        rows, _, length, _ = self._inputs[0].shape
        self._window, positions = window_of(self._config.model), None
        if has_documents(self._config):
            is_first = np.random.default_rng(0).random((rows, length)) < 1 / _MEAN_DOCUMENT
            self._first_key = length // 2
            is_first[-1, self._first_key], is_first[-1, self._first_key + 1 :] = True, False
            positions = np.where(is_first, 0, 1)  # Only the zeros are read.
        module = MaskedAttention(None, self._window)
        module.varlen = varlen
        metadata = module.prepare(
            MaskMetadataCache(Queries(length, self._device, positions=positions))
        )
        return lambda *inputs: module(*inputs, metadata=metadata)

    def seconds(self, attend: Attend) -> float:
        def work() -> None:
            mixed = attend(*self._inputs)
            if self._training:
                torch.autograd.grad(mixed, self._inputs, mixed)

        return tuner.seconds_of(work, self._device)

    def check(self, attend: Attend) -> None:
        """Compare the last row's last queries and their gradients with an fp32 reference."""
        length = self._inputs[0].shape[2]
        first = max(length - _CHECKED_QUERIES, self._first_key)
        exact = [x[-1].detach().float().requires_grad_(self._training) for x in self._inputs]
        actual, expected = [attend(*self._inputs)[-1, :, first:]], [self._reference(first, *exact)]
        if self._training:
            cotangent = self._inputs[0].detach()[-1, :, first:]
            actual += [x[-1] for x in torch.autograd.grad(actual[0], self._inputs, cotangent)]
            expected += torch.autograd.grad(expected[0], exact, cotangent.float())
        with torch.no_grad():
            tuner.check(actual, expected)

    def _reference(self, first: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
        places = torch.arange(key.shape[1], device=key.device)
        distance = places[first:, None] - places
        seen = (distance >= 0) & (distance <= (self._window or len(places)))
        scores = query[:, first:] @ key.mT / math.sqrt(key.shape[2])
        hidden = ~seen | (places < self._first_key)
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ value
