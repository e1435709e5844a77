"""The index of blocks by shard file, which lets a rank open few of a large job's files.

Format 1 has none, and format 2 no checksum of it. Where it gives no answer, the reader looks in
every file.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from safetensors.torch import save
from torch import Tensor

from megatron.checkpoint.corruption import CorruptionError, reading
from megatron.checkpoint.native.format import INDEX, shard_file, tensor_checksum
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.native.tensor_file import TensorFile
from megatron.mpu import Box
from megatron.storage.paths import Location

_Corners = tuple[int, ...]
"""A block's start along each dimension, then its stop along each."""
Contents = dict[str, tuple[_Corners, ...]]
"""A file's blocks. Tensors sharded alike, as every layer's are, share a key: their names."""


def contents_of(blocks: Iterable[HostBlock]) -> Contents:
    corners: dict[str, list[_Corners]] = defaultdict(list)
    for block in blocks:
        sides = zip(block.offsets, block.entry.shape, strict=True)
        corners[block.name].append((*block.offsets, *(start + length for start, length in sides)))
    alike: dict[tuple[_Corners, ...], list[str]] = defaultdict(list)
    for name, boxes in corners.items():
        alike[tuple(boxes)].append(name)
    return {" ".join(names): boxes for boxes, names in alike.items()}


def encode_index(contents_by_rank: Mapping[int, Contents]) -> bytes:
    """Encode a table for each set of names, with a row for each block: its rank and corners."""
    rows: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for rank, contents in contents_by_rank.items():
        for names, boxes in contents.items():
            rows[names] += [(rank, *corners) for corners in boxes]
    tables = {names: torch.tensor(table) for names, table in rows.items()}
    checksums = {names: tensor_checksum(table) for names, table in tables.items()}
    return save(tables, metadata=checksums)


class BlockIndex:
    """Reads the index lazily. A corrupt or missing table lists no files."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._tables: dict[str, Tensor | None] = {}
        self._keys_of: dict[str, list[str]] = defaultdict(list)
        with suppress(CorruptionError), reading(folder, INDEX):
            self._file = TensorFile(folder / INDEX)
            for key in self._file.entries:
                for name in key.split():
                    self._keys_of[name].append(key)

    def files_with(self, name: str, box: Box) -> set[str]:
        starts = torch.tensor([side.start for side in box])
        stops = torch.tensor([side.stop for side in box])
        ranks: list[int] = []
        for key in self._keys_of[name]:
            if key not in self._tables:
                self._tables[key] = self._read_table(key)
            if (table := self._tables[key]) is not None:
                rank, first, last = table.split([1, len(box), len(box)], dim=1)
                ranks += rank[((first < stops) & (last > starts)).all(1), 0].tolist()
        return set(map(shard_file, ranks))

    def _read_table(self, key: str) -> Tensor | None:
        with suppress(CorruptionError), reading(self._folder, INDEX):
            table = self._file.read(key)
            if tensor_checksum(table) == self._file.metadata.get(key):
                return table
        return None
