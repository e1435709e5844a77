"""Reading a deepy checkpoint on any layout."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.format import (
    TOKENIZER_FOLDER,
    Manifest,
    damaged,
    json_checksum,
    parse_block_key,
    tensor_checksum,
)
from megatron.config import ModelConfig
from megatron.mpu import Box
from megatron.mpu.sharding import box_shape, overlap, within


class NativeCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        self.location = str(folder)
        self.vocab_size = manifest.vocab_size
        self.settings = manifest.settings
        self.tokenizer = manifest.tokenizer.inside(folder / TOKENIZER_FOLDER)
        self.progress = manifest.progress

    def inherited(self, model: ModelConfig) -> dict[str, Any]:
        return self.manifest.lineage.inherited

    def tensors(self, model: ModelConfig) -> "ShardedTensors":
        return ShardedTensors(self.folder, self.manifest)


class _Block(NamedTuple):
    path: Path
    key: str
    box: Box
    checksum: str


class ShardedTensors:
    """Checks each block that it reads, and that the blocks fill what was asked for."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.shapes = manifest.shapes
        self._blocks: dict[str, list[_Block]] = defaultdict(list)
        for file_name, record in manifest.shards.items():
            path = folder / file_name
            try:
                if path.stat().st_size != record.size:
                    raise damaged(path, f"it has {path.stat().st_size} of {record.size} bytes")
                self._index(path, record.checksum)
            except (OSError, SafetensorError) as error:
                raise damaged(path, f"it cannot be read: {error}") from None

    def read(self, name: str, box: Box) -> Tensor:
        values = None
        filled = torch.zeros(box_shape(box), dtype=torch.bool)
        for block in self._blocks[name]:
            common = overlap(block.box, box)
            if common is not None:
                stored = _read_checked(block)
                values = stored.new_empty(filled.shape) if values is None else values
                values[within(common, box)] = stored[within(common, block.box)]
                filled[within(common, box)] = True
        if values is None or not filled.all():
            raise damaged(self.folder, f"no shard holds all of {name}")
        return values

    def _index(self, path: Path, checksum: str) -> None:
        with safe_open(path, "pt") as file:
            checksums = file.metadata() or {}
            if json_checksum(checksums) != checksum:
                raise damaged(path, "it is not the file that the manifest lists")
            for key, block_checksum in checksums.items():
                name, offsets = parse_block_key(key)
                sides = zip(offsets, file.get_slice(key).get_shape(), strict=False)
                box = tuple(slice(start, start + length) for start, length in sides)
                self._blocks[name].append(_Block(path, key, box, block_checksum))


def _read_checked(block: _Block) -> Tensor:
    # Opened for each block: pages of a mapping that stays open count against the process.
    with safe_open(block.path, "pt") as file:
        stored = file.get_tensor(block.key)
    if tensor_checksum(stored) != block.checksum:
        raise damaged(block.path, f"the checksum of {block.key} does not match")
    return stored
