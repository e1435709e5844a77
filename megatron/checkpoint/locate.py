"""Which checkpoint `save` and `load` point to."""

import re
from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.format import LATEST, is_ours, step_folders
from megatron.checkpoint.reader import NativeCheckpoint
from megatron.config import CheckpointConfig
from megatron.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def open_checkpoint(location: str, iteration: int | None = None) -> Checkpoint:
    """A run's folder, one step's folder, or a Hugging Face folder or name."""
    root = Path(location)
    folder = _chosen_step(root, iteration) or root
    if is_ours(folder):
        return NativeCheckpoint(folder)
    if any(folder.glob("*_model_states.pt")):
        from megatron.checkpoint.neox import NeoxCheckpoint

        return NeoxCheckpoint(folder)
    if (folder / "config.json").is_file() or _is_hub_name(location):
        from megatron.checkpoint.huggingface import HuggingFaceCheckpoint

        return HuggingFaceCheckpoint(location)
    raise UserError(
        f"load: there is no checkpoint at {location}. Name a deepy or GPT-NeoX run or step, "
        "or a Hugging Face folder or model."
    )


def own_progress(config: CheckpointConfig) -> NativeCheckpoint | None:
    """The checkpoint in `save` that the same command, run again, carries on from."""
    folder = _chosen_step(Path(config.save), None) if config.save else None
    if folder is None or not is_ours(folder):
        return None
    newest = NativeCheckpoint(folder)
    asked = config.iteration
    if asked in (None, newest.manifest.lineage.branched_at):
        return newest
    if _loads_from_save(config) and asked == newest.manifest.progress.counters.step:
        return newest
    raise UserError(
        f"iteration: {asked} asks for another start than {folder}, the progress in save. Remove "
        "iteration to carry on, or set save to a new folder to branch off."
    )


def starting_point(config: CheckpointConfig) -> Checkpoint | None:
    """What `load` names. None, to start from scratch, if it is unset or a `save` still empty."""
    if config.load is None:
        folder = _chosen_step(Path(config.save), None) if config.save else None
        return open_checkpoint(str(folder)) if folder else None
    is_empty = _loads_from_save(config) and not _chosen_step(Path(config.load), config.iteration)
    if is_empty and not config.finetune and not _holds_a_model(Path(config.load)):
        return None
    return open_checkpoint(config.load, config.iteration)


def _loads_from_save(config: CheckpointConfig) -> bool:
    if config.load is None or config.save is None:
        return False
    return Path(config.load).resolve() == Path(config.save).resolve()


def _is_hub_name(location: str) -> bool:
    """`owner/name[@revision]`. Under a folder that exists here, it is a mistyped path instead."""
    return bool(_HUB_NAME.fullmatch(location)) and not Path(location.partition("/")[0]).exists()


def _holds_a_model(folder: Path) -> bool:
    return is_ours(folder) or (folder / "config.json").exists() or any(folder.glob("*_states.pt"))


def _chosen_step(root: Path, iteration: int | None) -> Path | None:
    steps = step_folders(root)
    if iteration is not None:
        if iteration not in steps:
            found = ", ".join(map(str, steps)) or "none"
            raise UserError(f"iteration: {root} has no step {iteration}. Its steps are: {found}.")
        return steps[iteration]
    if not (root / LATEST).is_file():
        # A kill may fall between a run's first checkpoint and its first `latest`.
        return steps[max(steps)] if steps else None
    name = (root / LATEST).read_text("utf-8-sig", errors="replace").strip()
    if name not in {path.name for path in root.iterdir() if path.is_dir()}:
        found = ", ".join(folder.name for folder in steps.values()) or "none"
        raise UserError(
            f"{root / LATEST} names {name!r:.80}, which is not there. Write in it one of the "
            f"steps that are: {found}."
        )
    return root / name
