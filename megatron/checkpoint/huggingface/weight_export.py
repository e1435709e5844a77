"""Writing Hugging Face tensors one at a time. The safetensors library would hold a whole file."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron.backends import DTYPES
from megatron.checkpoint.base import Tensors
from megatron.checkpoint.huggingface.family import Part
from megatron.checkpoint.huggingface.model_folder import INDEX_SUFFIX, SAFETENSORS_FILE, write_json
from megatron.checkpoint.native.tensor_file import Entry, bytes_of, header_of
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
    """Write the tensors, in their stored dtypes if `precision` is None. Returns the first dtype."""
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
    shards = _split(entries, max_shard_bytes)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else [single_file], shards, strict=True))
    for name, shard in files.items():
        with (folder / name).open("wb") as file:
            file.write(header_of(shard, {"format": "pt"}))
            for _ in shard:
                file.write(bytes_of(next(values).contiguous()))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries)},
            "weight_map": {entry.name: name for name, shard in files.items() for entry in shard},
        }
        write_json(folder / (SAFETENSORS_FILE + INDEX_SUFFIX), index)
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


def _split(entries: list[Entry], limit: float) -> list[list[Entry]]:
    """Group the tensors into files. A tensor over the limit gets its own."""
    shards: list[list[Entry]] = []
    room = 0.0
    for entry in entries:
        if entry.size > room:
            shards.append([])
            room = limit
        shards[-1].append(entry)
        room -= entry.size
    return shards
