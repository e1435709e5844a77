"""Safetensors files, written a tensor at a time. The library wants a whole file's in memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from megatron.checkpoint.huggingface.model_folder import INDEX_SUFFIX, SAFETENSORS_FILE, write_json
from megatron.checkpoint.native.tensor_file import Entry, bytes_of, header_of


def write_shards(
    folder: Path,
    entries: Sequence[Entry],
    values: Iterable[Tensor],
    max_shard_bytes: float,
    single_file: str,
) -> None:
    """`values` yields the entries' tensors in order. One over the limit gets its own file."""
    shards = _split(entries, max_shard_bytes)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else [single_file], shards, strict=True))
    tensors = iter(values)
    for name, shard in files.items():
        with (folder / name).open("wb") as file:
            file.write(header_of(shard, {"format": "pt"}))
            for _ in shard:
                file.write(bytes_of(next(tensors).contiguous()))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries)},
            "weight_map": {entry.name: name for name, shard in files.items() for entry in shard},
        }
        write_json(folder / (SAFETENSORS_FILE + INDEX_SUFFIX), index)


def _split(entries: Sequence[Entry], limit: float) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0.0
    for entry in entries:
        if entry.size > room:
            shards.append([])
            room = limit
        shards[-1].append(entry)
        room -= entry.size
    return shards
