"""Reading a deepy checkpoint on any layout."""

import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.corruption import CorruptionError, corrupt, reading
from megatron.checkpoint.lora import merged
from megatron.checkpoint.native.contents import BlockIndex
from megatron.checkpoint.native.format import (
    INDEX,
    TOKENIZER_FOLDER,
    FileRecord,
    Manifest,
    bytes_checksum,
    json_checksum,
    parse_block_key,
    tensor_checksum,
)
from megatron.checkpoint.native.tensor_file import TensorFile
from megatron.config import ModelConfig
from megatron.config.launch import RankInfo
from megatron.errors import UserError
from megatron.mpu import Box
from megatron.mpu.sharding import box_shape, overlap, within
from megatron.storage.atomic import user_cache
from megatron.storage.paths import (
    Location,
    content_of,
    names_in,
    replace_content,
    size_of,
    write_durably,
)

_MISMATCH = "it is not the file that the manifest lists"


class NativeCheckpoint(Checkpoint):
    """One step's folder in deepy's own format."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        self.location = str(folder)
        self.vocab_size = manifest.vocab_size
        self.settings = manifest.settings
        self.tokenizer = manifest.tokenizer.inside(self._tokenizer_folder())
        self.progress = manifest.progress
        self.plugins = manifest.plugins
        self.generation = manifest.lineage.generation

    def inherited(self, model: ModelConfig) -> dict[str, Any]:
        # These override the config, where another key could name a class or a command to run.
        dictated = self.manifest.lineage.inherited
        return {key: value for key, value in dictated.items() if key in ModelConfig.model_fields}

    def tensors(self, model: ModelConfig) -> Tensors:
        return merged(self.stored(), self, model)

    def stored(self) -> "ShardedTensors":
        """The tensors as they were saved, with any LoRA adapters not merged."""
        return ShardedTensors(self.folder, self.manifest)

    def _tokenizer_folder(self) -> Path:
        """Verify the tokenizer's files, and return a local folder. Formats 1 and 2 list none."""
        folder, listed = self.folder / TOKENIZER_FOLDER, self.manifest.files
        names = [name for name in listed if name != INDEX]
        if not (listed or isinstance(folder, Path)):
            names = [f"{TOKENIZER_FOLDER}/{name}" for name in sorted(names_in(folder))]
        contents = {name: _read_file(self.folder, name, listed.get(name)) for name in names}
        if isinstance(folder, Path):
            return folder
        checksums = {name: bytes_checksum(content) for name, content in contents.items()}
        copy = user_cache() / "tokenizers" / json_checksum(checksums)
        try:
            _cache_files(copy, {Path(name).name: content for name, content in contents.items()})
        except OSError as error:
            raise UserError(
                f"cannot copy the tokenizer of {self.folder} to {copy}: {error.strerror}. Set "
                "XDG_CACHE_HOME to a writable folder."
            ) from None
        return copy


class _StoredBlock(NamedTuple):
    file: TensorFile
    key: str
    box: Box


class ShardedTensors:
    """Reads global tensors from the shard files. It checks each block, and that none is missing."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder = folder
        self.shapes = manifest.shapes
        self._manifest = manifest
        self._unread = set(manifest.shards)
        """The files whose headers have not been needed yet."""
        self._index: BlockIndex | None = None
        self._blocks: dict[str, list[_StoredBlock]] = defaultdict(list)

    def check_files(self, rank: int = 0, ranks: int = 1, values: bool = False) -> None:
        """Check this rank's share of the files: their sizes, and with `values` their checksums."""
        if rank == 0 and INDEX in self._manifest.files:
            _read_file(self.folder, INDEX, self._manifest.files[INDEX])
        for file_name in [*self._manifest.shards][rank::ranks]:
            self._check_size(file_name)
            if values:
                for _, block in self._blocks_in(file_name):
                    self._read_block(block)

    def read(self, name: str, box: Box) -> Tensor:
        if self._index is None:
            place = RankInfo.from_environment()
            self.check_files(place.rank, place.world_size)
            self._index = BlockIndex(self.folder)
        for file_names in (self._index.files_with(name, box), self._unread):
            for file_name in sorted(self._unread & file_names):
                self._check_size(file_name)
                for owner, block in self._blocks_in(file_name):
                    self._blocks[owner].append(block)
                self._unread.remove(file_name)
            if (values := self._assemble(name, box)) is not None:
                return values
        problem = f"{self.folder} is corrupt: no shard holds all of {name}"
        raise CorruptionError(self.folder.name, problem)

    def _assemble(self, name: str, box: Box) -> Tensor | None:
        parts = [
            (b, common) for b in self._blocks[name] if (common := overlap(b.box, box)) is not None
        ]
        for block, common in parts:
            if common == box:
                return self._read_block(block)[within(box, block.box)].contiguous()
        values = None
        filled = torch.zeros(box_shape(box), dtype=torch.bool)
        for block, common in parts:
            stored = self._read_block(block)
            values = stored.new_empty(filled.shape) if values is None else values
            values[within(common, box)] = stored[within(common, block.box)]
            filled[within(common, box)] = True
            del stored  # before the next is read
        return values if filled.all() else None

    def _blocks_in(self, file_name: str) -> list[tuple[str, _StoredBlock]]:
        with reading(self.folder, file_name):
            file = TensorFile(self.folder / file_name)
        # Formats 1 and 2 have the checksum of the header's table of checksums.
        checksums = (bytes_checksum(file.header), json_checksum(file.metadata))
        is_listed = self._manifest.shards[file_name].checksum in checksums
        if not is_listed or file.entries.keys() != file.metadata.keys():
            raise corrupt(self.folder, file_name, _MISMATCH)
        blocks = []
        for key, entry in file.entries.items():
            name, offsets = parse_block_key(key)
            if len(offsets) != len(entry.shape):
                raise corrupt(self.folder, file_name, _MISMATCH)
            box = tuple(slice(at, at + n) for at, n in zip(offsets, entry.shape, strict=True))
            blocks.append((name, _StoredBlock(file, key, box)))
        return blocks

    def _read_block(self, block: _StoredBlock) -> Tensor:
        file_name = block.file.path.name
        with reading(self.folder, file_name):
            stored = block.file.read(block.key)
        if tensor_checksum(stored) != block.file.metadata[block.key]:
            raise corrupt(self.folder, file_name, f"the checksum of {block.key} does not match")
        return stored

    def _check_size(self, file_name: str) -> None:
        with reading(self.folder, file_name):
            size, listed = size_of(self.folder / file_name), self._manifest.shards[file_name].size
        if size != listed:
            raise corrupt(self.folder, file_name, f"it has {size} of {listed} bytes")


def _cache_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Write the files that differ. On NFS, a replaced file goes stale for hosts that read it."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            for name, content in contents.items():
                write_durably(draft / name, [content])
            with suppress(OSError):  # another rank's folder is there, and stays
                draft.rename(folder)
    for name, content in contents.items():
        path = folder / name
        if not path.is_file() or content_of(path) != content:
            replace_content(path, content)


def _read_file(folder: Location, name: str, record: FileRecord | None) -> bytes:
    with reading(folder, name):
        content = content_of(folder / name)
    if record and bytes_checksum(content) != record.checksum:
        raise corrupt(folder, name, _MISMATCH)
    return content
