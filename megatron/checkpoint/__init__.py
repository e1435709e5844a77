"""The sharded store, and other frameworks' checkpoints behind the same interface."""

from megatron.checkpoint.base import Checkpoint, Counters, Progress
from megatron.checkpoint.compatibility import check_same_model, config_with
from megatron.checkpoint.damage import DamagedError, Faults
from megatron.checkpoint.format import Lineage, Manifest
from megatron.checkpoint.locate import open_checkpoint, own_progress, starting_point
from megatron.checkpoint.reader import NativeCheckpoint
from megatron.checkpoint.run_store import Amendment, NotFiniteError, SaveError
from megatron.checkpoint.state import load_optimizer, load_weights
from megatron.checkpoint.writer import CheckpointWriter

__all__ = [
    "Amendment",
    "Checkpoint",
    "CheckpointWriter",
    "Counters",
    "DamagedError",
    "Faults",
    "Lineage",
    "Manifest",
    "NativeCheckpoint",
    "NotFiniteError",
    "Progress",
    "SaveError",
    "check_same_model",
    "config_with",
    "load_optimizer",
    "load_weights",
    "open_checkpoint",
    "own_progress",
    "starting_point",
]
