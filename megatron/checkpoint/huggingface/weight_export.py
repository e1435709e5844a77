"""Writing a model's weights as safetensors files.

Tensors are written one at a time. The safetensors library would hold a whole file.
"""

import math
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from megatron.backends import DTYPES
from megatron.checkpoint.base import Tensors
from megatron.checkpoint.huggingface.model_folder import INDEX_SUFFIX, SAFETENSORS_FILE, write_json
from megatron.checkpoint.huggingface.parts import Part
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
    in_fp32: Collection[str] = (),
) -> torch.dtype:
    """Write the tensors, in their stored dtypes if `precision` is None. Returns the first dtype.

    `precision` does not apply to the tensors `in_fp32`.
    """
    sources = {part.name: (name, part) for name in parts for part in parts[name]}
    entries = []
    for name, own in parts.items():
        dtype = exported_dtype(
            tensors, name, "fp32" if precision and name in in_fp32 else precision
        )
        entries += [Entry(part.name, part.shape(tensors.shapes[name]), dtype) for part in own]
    rows = RowReader(tensors)
    shards = _split(entries, max_shard_bytes)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else [single_file], shards, strict=True))
    for name, shard in files.items():
        with (folder / name).open("wb") as file:
            file.write(header_of(shard, {"format": "pt"}))
            for entry in shard:
                rows.copy(*sources[entry.name], entry.dtype, file)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries)},
            "weight_map": {entry.name: name for name, shard in files.items() for entry in shard},
        }
        write_json(folder / (SAFETENSORS_FILE + INDEX_SUFFIX), index)
    return entries[0].dtype


def exported_dtype(tensors: Tensors, name: str, precision: DType | None) -> torch.dtype:
    """The dtype `precision`, or else the one that the tensor is stored in."""
    if precision:
        return DTYPES[precision]
    return tensors.read(name, whole((1,) * len(tensors.shapes[name]))).dtype


class RowReader:
    """Reads rows of our tensors, and holds one block for the calls that follow."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._name, self._held, self._values = "", range(0), torch.empty(0)

    def copy(self, name: str, part: Part, dtype: torch.dtype, file: BinaryIO) -> None:
        """Write the values of a tensor of theirs. A stack is written one matrix at a time."""
        for start in part.starts:
            span = range(start + part.span.start, start + part.span.stop)
            file.write(bytes_of(part.cut_from(self._read(name, span, dtype)).contiguous()))

    def _read(self, name: str, rows: range, dtype: torch.dtype) -> Tensor:
        if name != self._name or rows.start not in self._held or rows.stop > self._held.stop:
            length, *columns = self._tensors.shapes[name]
            enough = rows.start + _VALUES_READ_AT_ONCE // math.prod(columns)
            self._name, self._values = name, torch.empty(0)  # frees the last block first
            self._held = held = range(rows.start, min(max(rows.stop, enough), length))
            box = (slice(held.start, held.stop), *whole(tuple(columns)))
            self._values = self._tensors.read(name, box).to(dtype)
            if not all(extreme.isfinite() for extreme in self._values.aminmax()):
                raise UserError(
                    f"{name} has values that are not finite in {dtype}. Choose a wider "
                    "--precision, or an earlier step if the run diverged."
                )
        return self._values[rows.start - self._held.start : rows.stop - self._held.start]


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
