"""The checkpoint that a run started from, and whether a config's `load` still names it."""

import os
from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.locate import open_checkpoint
from megatron.checkpoint.native.format import Origin, bytes_checksum
from megatron.checkpoint.native.lookup import is_same
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.storage.paths import locate, names_in

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
_SAMPLED_BYTES = 2**16


def origin_of(config: CheckpointConfig, source: Checkpoint | None) -> Origin:
    if source is None:
        return Origin()
    return Origin(load=config.load, fingerprint=_fingerprint(source))


def stored_origin(own: NativeCheckpoint) -> Origin:
    """What the run started from. Formats 1 to 3 know only the `load` of their own job."""
    return own.manifest.lineage.origin or Origin(load=own.settings.get("load"))


def loads_another_model(config: CheckpointConfig, own: NativeCheckpoint) -> bool:
    """Whether `load` names neither the run itself, nor its origin or a copy of that."""
    load, origin = config.load, stored_origin(own)
    known = (origin.load, own.settings.get("load"), own.location, config.save, config.s3_path)
    if load is None or any(is_same(load, location) for location in known):
        return False
    try:
        if not (origin.fingerprint and names_in(locate(load))):
            return True
        return _fingerprint(open_checkpoint(load, config.iteration)) != origin.fingerprint
    except UserError:
        return True


def _fingerprint(checkpoint: Checkpoint) -> str | None:
    """An id that survives copying the weights, and does not read them all."""
    if isinstance(checkpoint, NativeCheckpoint):
        return f"{checkpoint.manifest.lineage.run_id}/{checkpoint.manifest.step}"
    folder = Path(checkpoint.location)
    names = sorted(name for name in names_in(folder) if name.endswith(_WEIGHT_SUFFIXES))
    # Pickles of training arguments and the like lie beside the weights.
    names = [name for name in names if "model" in name]
    if not names:  # a name on the Hugging Face hub
        return None
    try:
        with (folder / names[len(names) // 2]).open("rb") as file:
            file.seek(os.fstat(file.fileno()).st_size // 2)
            return bytes_checksum(file.read(_SAMPLED_BYTES))
    except OSError:  # the loader reports it
        return None
