"""Writing the files of one checkpoint into a folder."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.checkpoint.native.format import (
    INDEX,
    MANIFEST,
    TOKENIZER_FOLDER,
    FileRecord,
    Manifest,
    bytes_checksum,
    pieces_checksum,
    shard_file,
)
from megatron.checkpoint.native.index import Contents, contents_of, encode_index
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.native.tensor_file import bytes_of, header_of
from megatron.config import TokenizerConfig
from megatron.storage.paths import Location, names_in, write_durably
from megatron.tokenizer import Tokenizer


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
