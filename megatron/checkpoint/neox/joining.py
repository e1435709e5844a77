"""Our global tensors, put together from the shards of GPT-NeoX's tensor ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.checkpoint.base import state_name
from megatron.checkpoint.neox.optimizer import AdamState, ShardReader
from megatron.checkpoint.neox.weights import StoredName, Weights, sources_of_parameters
from megatron.config import ModelConfig
from megatron.mpu import Box
from megatron.mpu.sharding import box_shape, overlap, whole, within

_QKV = ("query_key_value.weight", "query_key_value.bias")
_LINEAR1 = ("linear1.weight", "linear1.bias")
_EXPERTS = ("experts.w1", "experts.w2")
_SPLIT_BY_ROWS = (*_QKV, *_LINEAR1, *_EXPERTS, "word_embeddings.weight", "head.weight")
_SPLIT_BY_COLUMNS = ("dense.weight", "linear2.weight", "rpe.weight")
_OUTPUT_BIASES = ("dense.bias", "linear2.bias")


class _Segment(NamedTuple):
    """A run of a shard's indices along the split dimension, which stays together in ours."""

    source: StoredName
    rank: int
    start: int
    length: int


class JoinedTensors:
    """The global tensors. Given `adam`, these are its master weights and its moments."""

    def __init__(self, weights: Weights, model: ModelConfig, adam: AdamState | None = None) -> None:
        self._model = model
        self._ranks = range(weights.tensor_size)
        self._shard_shapes = weights.shapes
        moments = adam.moments if adam else {}
        self._readers: dict[str, ShardReader] = {"": adam.master if adam else weights.values}
        self._readers |= moments
        self.sources = sources_of_parameters(weights.shapes, model)
        shapes = {name: self._shape(name) for name in self.sources}
        self.shapes = shapes | {
            state_name(name, key): shape for name, shape in shapes.items() for key in moments
        }

    def read(self, name: str, box: Box) -> Tensor:
        parameter, _, key = name.partition(":")
        reader, source = self._readers[key], self.sources[parameter][0]
        # Each rank adds its own output biases before the all-reduce. Each of those has the
        # gradient that their sum has, so their moments are copies.
        if self._model.gpt_j_residual and parameter.endswith(_OUTPUT_BIASES) and not key:
            terms = torch.stack([self._block(reader, source, rank, box) for rank in self._ranks])
            return terms.float().sum(0).to(terms.dtype)
        dim = self._split_dim(parameter)
        if dim is None:
            return self._block(reader, source, 0, box).clone()

        joined, position = None, 0
        for segment in self._segments(parameter, dim):
            place = _along(whole(self.shapes[name]), dim, position, segment.length)
            if common := overlap(place, box):
                wanted = common[dim]
                start = segment.start + wanted.start - position
                in_shard = _along(common, dim, start, wanted.stop - wanted.start)
                block = self._block(reader, segment.source, segment.rank, in_shard)
                joined = block.new_empty(box_shape(box)) if joined is None else joined
                joined[within(common, box)] = block
            position += segment.length
        assert joined is not None, f"{box} lies outside {name}"
        return joined

    def _block(self, reader: ShardReader, source: StoredName, rank: int, box: Box) -> Tensor:
        rows, row_shape = box[0], self._shard_shapes[source][1:]
        width = math.prod(row_shape)
        values = reader(source, rank, rows.start * width, rows.stop * width)
        return values.view(-1, *row_shape)[(slice(None), *box[1:])]

    def _split_dim(self, name: str) -> int | None:
        """The dimension that tensor ranks split, or None where every rank holds a copy."""
        is_matrix = len(self._shard_shapes[self.sources[name][0]]) == 2
        if name.endswith(_SPLIT_BY_ROWS) or (is_matrix and ".qk_layernorm." in name):
            return 0
        return 1 if is_matrix and name.endswith(_SPLIT_BY_COLUMNS) else None

    def _shape(self, name: str) -> tuple[int, ...]:
        shards = [self._shard_shapes[source] for source in self.sources[name]]
        shape, dim = list(shards[0]), self._split_dim(name)
        if dim is not None:
            shape[dim] = sum(shard[dim] for shard in shards) * len(self._ranks)
        return tuple(shape)

    def _segments(self, name: str, dim: int) -> Iterator[_Segment]:
        """The shards' segments, in the order of the global tensor."""
        for source in self.sources[name]:
            for starts, length in self._sections(name, self._shard_shapes[source][dim]):
                for rank in self._ranks:
                    yield from (_Segment(source, rank, start, length) for start in starts)

    def _sections(self, name: str, size: int) -> list[tuple[range, int]]:
        """Where a shard keeps its queries, keys and values, or its values and gates.

        Each section is the starts of its segments, and their length.
        """
        model, width = self._model, self._model.head_width
        if name.endswith(_QKV) and model.kv_heads == model.num_attention_heads:
            return [(range(part * width, size, 3 * width), width) for part in range(3)]
        if name.endswith(_QKV):
            keys = model.kv_heads * width // len(self._ranks)
            lengths = [size - 2 * keys, keys, keys]
        elif name.endswith(_LINEAR1) and model.gated and len(self.sources[name]) == 1:
            lengths = [size // 2] * 2
        else:
            lengths = [size]
        starts = [sum(lengths[:index]) for index in range(len(lengths))]
        return [(range(at, at + 1), length) for at, length in zip(starts, lengths, strict=True)]


def _along(box: Box, dim: int, start: int, length: int) -> Box:
    return (*box[:dim], slice(start, start + length), *box[dim + 1 :])
