"""Which checkpoint `save` and `load` point to."""

from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.corruption import CorruptCheckpoints
from megatron.checkpoint.native.format import TOKENIZER_FOLDER, is_foreign, is_ours, step_folders
from megatron.checkpoint.native.lookup import chosen_step, is_same
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.storage.paths import locate, names_in


def open_checkpoint(
    location: str, iteration: int | None = None, faults: CorruptCheckpoints | None = None
) -> Checkpoint:
    """Open a run's folder, one step's folder, or a Hugging Face folder or name.

    Given `faults`, a run's corrupt steps are skipped, and added to it.
    """
    root = locate(location)
    step = chosen_step(root, iteration, faults)
    folder = step or root
    if is_ours(folder) or (step and not is_foreign(step)):
        return NativeCheckpoint(folder)
    if is_foreign(folder) and not isinstance(folder, Path):
        raise UserError(f"load: only deepy's checkpoints load from a URL. Download {folder} first.")
    if isinstance(folder, Path) and any(folder.glob("*_model_states.pt")):
        from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint

        return NeoxCheckpoint(folder)
    from megatron.checkpoint.huggingface import HuggingFaceCheckpoint

    if HuggingFaceCheckpoint.is_at(location):
        return HuggingFaceCheckpoint(location)
    raise UserError(
        f"load: there is no checkpoint at {location}. Name a deepy or GPT-NeoX run or step, "
        "or a Hugging Face folder or model."
    )


def starting_point(
    config: CheckpointConfig, faults: CorruptCheckpoints | None = None
) -> Checkpoint | None:
    """The checkpoint that `load` names, or None if the run has yet to write it."""
    if config.load is None:
        folder = chosen_step(locate(config.save), config.iteration, faults) if config.save else None
        return open_checkpoint(str(folder)) if folder else None
    root = locate(config.load)
    is_written_here = any(is_same(config.load, own) for own in (config.save, config.s3_path))
    may_be_empty = is_written_here and not (config.finetune or is_ours(root) or is_foreign(root))
    if may_be_empty and not chosen_step(root, config.iteration, faults):
        return None
    return open_checkpoint(config.load, config.iteration, faults)


def check_room_to_save(config: CheckpointConfig, steps: range) -> None:
    for step, folder in step_folders(locate(config.save)).items() if config.save else ():
        if step in steps and names_in(folder) - {TOKENIZER_FOLDER} and not is_ours(folder):
            raise UserError(
                f"save: {folder} was not written by deepy, and this run could need its name. "
                "Set save to a new folder."
            )


def is_under(location: str, folder: str | None) -> bool:
    """Whether `location` is `folder`, or lies anywhere below it."""
    inner, outer = (f"{locate(text).resolve()}/" for text in (location, folder or location))
    return bool(folder) and inner.startswith(outer)
