"""Writing the files of one checkpoint, and the index that says which file holds a block.

The index lets a rank open few of a large job's files. Format 1 has none, and format 2 no checksum
of it. Where it gives no answer, the reader looks in every file.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from megatron.checkpoint.corruption import CorruptionError, reading
from megatron.checkpoint.native.format import (
    INDEX,
    MANIFEST,
    TOKENIZER_FOLDER,
    FileRecord,
    Manifest,
    bytes_checksum,
    pieces_checksum,
    shard_file,
    tensor_checksum,
)
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.native.tensor_file import TensorFile, bytes_of, header_of
from megatron.config import TokenizerConfig
from megatron.mpu import Box
from megatron.storage.paths import Location, names_in, write_durably
from megatron.tokenizer import Tokenizer

_Corners = tuple[int, ...]
"""A block's start along each dimension, then its stop along each."""
Contents = dict[str, tuple[_Corners, ...]]
"""A file's blocks. Tensors sharded alike, as every layer's are, share a key: their names."""


class WrittenShard(NamedTuple):
    """One shard file's entries in the manifest and the index."""

    rank: int
    record: FileRecord
    shapes: dict[str, tuple[int, ...]]
    contents: Contents


class TokenizerFiles(NamedTuple):
    config: TokenizerConfig
    contents: dict[str, bytes]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenizerFiles":
        with tempfile.TemporaryDirectory() as scratch:
            config = tokenizer.save(Path(scratch))
            return cls(config, {path.name: path.read_bytes() for path in Path(scratch).iterdir()})


def write_shard(folder: Location, rank: int, blocks: Iterable[HostBlock]) -> WrittenShard:
    ordered = sorted(blocks, key=lambda block: -block.entry.dtype.itemsize)  # keeps all aligned
    checksums = {
        block.entry.name: pieces_checksum(block.entry.dtype, block.entry.shape, block.pieces)
        for block in ordered
    }
    header = header_of([block.entry for block in ordered], checksums)
    values = [bytes_of(piece) for block in ordered for piece in block.pieces]
    write_durably(folder / shard_file(rank), [header, *values])
    record = FileRecord(size=len(header) + sum(map(len, values)), checksum=bytes_checksum(header))
    shapes = {block.name: block.whole_shape for block in ordered}
    return WrittenShard(rank, record, shapes, contents_of(ordered))


def write_description(
    folder: Location, manifest: Manifest, shards: Sequence[WrittenShard], tokenizer: TokenizerFiles
) -> None:
    """Write the index, the tokenizer, and last the manifest, which lists all the other files."""
    records = {shard_file(shard.rank): shard.record for shard in shards}
    if unseen := sorted(records.keys() - names_in(folder)):
        raise OSError(f"{unseen[0]} is not visible here; all hosts must share the folder")
    files = {INDEX: encode_index({shard.rank: shard.contents for shard in shards})}
    files |= {f"{TOKENIZER_FOLDER}/{name}": text for name, text in tokenizer.contents.items()}
    (folder / TOKENIZER_FOLDER).mkdir()
    for name, content in files.items():
        write_durably(folder / name, [content])
    listed = {
        "tokenizer": tokenizer.config,
        "shapes": {name: shape for shard in shards for name, shape in shard.shapes.items()},
        "shards": records,
        "files": {
            name: FileRecord(size=len(content), checksum=bytes_checksum(content))
            for name, content in files.items()
        },
    }
    write_durably(folder / MANIFEST, [manifest.model_copy(update=listed).encode()])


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
