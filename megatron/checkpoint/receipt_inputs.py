"""What a command's receipt records of the checkpoint that it read, and which files those are."""

from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.native.format import LATEST, TOKENIZER_FOLDER
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.storage.outputs import digest, file_stamp
from megatron.storage.paths import is_url

_MODEL_ENDINGS = (".safetensors", ".bin", ".pt", "config.json", "tokenizer.json")


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """A hash that changes with the weights, and does not read them."""
    if isinstance(checkpoint, NativeCheckpoint):
        return digest({name: shard.checksum for name, shard in checkpoint.manifest.shards.items()})
    folder = _local_folder(checkpoint)
    if folder is None:
        return digest(checkpoint.location)
    files = [path for path in folder.iterdir() if path.name.endswith(_MODEL_ENDINGS)]
    stamps = {path.name: file_stamp(path.resolve()) for path in files if path.exists()}
    return digest(folder.resolve(), stamps)


def checkpoint_inputs(checkpoint: Checkpoint) -> list[Path]:
    """The local files and folders that hold it."""
    folder = _local_folder(checkpoint)
    return [folder, folder / TOKENIZER_FOLDER, folder.parent / LATEST] if folder else []


def _local_folder(checkpoint: Checkpoint) -> Path | None:
    folder = Path(checkpoint.location)
    return folder if not is_url(checkpoint.location) and folder.is_dir() else None
