"""Safetensors files on a disk or in object storage. The library takes local files only."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.storage.paths import Location, read_into, size_of

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LONGEST_HEADER = 10**8  # the format's own limit


class Entry(NamedTuple):
    """A tensor's entry in a file's header."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes, without a copy if it is contiguous."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def header_of(entries: Iterable[Entry], metadata: Mapping[str, str]) -> bytes:
    """The header of a file whose values follow in the order of `entries`."""
    table: dict[str, Any] = {_METADATA: metadata}
    offset = 0
    for entry in entries:
        table[entry.name] = {
            "dtype": DTYPE_CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.size],
        }
        offset += entry.size
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors can be mapped in place
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class TensorFile:
    """A safetensors file, never kept open. A corrupt one raises `ValueError` or `EOFError`."""

    def __init__(self, path: Location) -> None:
        self.path = path
        size = size_of(path)
        length = int.from_bytes(self._start_of_file(_LENGTH_BYTES), "little")
        if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
            raise ValueError("its header has an impossible length")
        self.header = self._start_of_file(_LENGTH_BYTES + length)
        self.entries: dict[str, Entry] = {}
        self._starts: dict[str, int] = {}
        try:
            table = json.loads(self.header[_LENGTH_BYTES:])
            self.metadata: dict[str, str] = dict(table.pop(_METADATA, {}))
            for name, fields in table.items():
                self._add(name, fields, size)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("its header is not a table of tensors") from None

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        read_into(self.path, self._starts[name], bytes_of(tensor))
        return tensor

    def _add(self, name: str, fields: dict[str, Any], file_size: int) -> None:
        entry = Entry(name, tuple(fields["shape"]), _DTYPES[fields["dtype"]])
        start, stop = fields["data_offsets"]
        are_counts = all(type(n) is int and n >= 0 for n in (start, *entry.shape))
        if not (are_counts and start + entry.size == stop <= file_size - len(self.header)):
            raise ValueError
        self.entries[name], self._starts[name] = entry, len(self.header) + start

    def _start_of_file(self, length: int) -> bytes:
        content = bytearray(length)
        read_into(self.path, 0, memoryview(content))
        return bytes(content)
