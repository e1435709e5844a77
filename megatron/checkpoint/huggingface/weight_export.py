"""Our tensors, cut into theirs and written a piece at a time."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron.backends import DTYPES
from megatron.checkpoint.base import Tensors
from megatron.checkpoint.huggingface.model_folder import SAFETENSORS_FILE
from megatron.checkpoint.huggingface.safetensors_writer import write_shards
from megatron.checkpoint.huggingface.tensor_rules import Part
from megatron.checkpoint.native.tensor_file import Entry
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.mpu.sharding import whole

# A block's experts are one tensor here, which can be many times larger than any of theirs.
_VALUES_READ_AT_ONCE = 2**28


def write_weights(
    folder: Path,
    tensors: Tensors,
    parts: dict[str, list[Part]],
    precision: DType | None,
    max_shard_bytes: float,
    single_file: str = SAFETENSORS_FILE,
) -> torch.dtype:
    """Without a `precision`, each is written as it is stored. Returns the first one's dtype."""
    shapes = {name: tuple(tensors.shapes[name]) for name in parts}
    dtypes = {
        name: DTYPES[precision] if precision else tensors.read(name, whole((1,) * len(shape))).dtype
        for name, shape in shapes.items()
    }
    entries = [
        Entry(part.name, part.shape(shapes[name]), dtypes[name])
        for name in parts
        for part in parts[name]
    ]
    values = (value for name in parts for value in _cut(tensors, name, dtypes[name], parts[name]))
    write_shards(folder, entries, values, max_shard_bytes, single_file)
    return entries[0].dtype


def _cut(tensors: Tensors, name: str, dtype: torch.dtype, parts: list[Part]) -> Iterator[Tensor]:
    rows, *columns = tensors.shapes[name]
    held = range(0)
    for part in parts:
        if part.span.stop > held.stop:  # parts come in the order of our rows
            enough = part.span.start + _VALUES_READ_AT_ONCE // math.prod(columns)
            held = range(part.span.start, min(max(part.span.stop, enough), rows))
            box = (slice(held.start, held.stop), *whole(tuple(columns)))
            ours = tensors.read(name, box).to(dtype)
            if not all(extreme.isfinite() for extreme in ours.aminmax()):
                raise UserError(
                    f"{name} has values that are not finite in {dtype}. Choose a wider "
                    "--precision, or an earlier step if the run diverged."
                )
        yield part.cut_from(ours, held.start)
