"""Which checkpoint `save` and `load` point to."""

from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.corruption import CorruptionError, Faults, reading
from megatron.checkpoint.native.format import (
    LATEST,
    STEP_NAME,
    TOKENIZER_FOLDER,
    Manifest,
    is_foreign,
    is_ours,
    step_folders,
)
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import read_latest
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.storage.paths import Location, locate, names_in


def open_checkpoint(
    location: str, iteration: int | None = None, faults: Faults | None = None
) -> Checkpoint:
    """A run's folder, one step's folder, or a Hugging Face folder or name.

    Given `faults`, a run's corrupt steps are passed over: those in it, and those that it gains.
    """
    root = locate(location)
    step = _chosen_step(root, iteration, faults)
    folder = step or root
    if is_ours(folder) or (step and not is_foreign(step)):
        return NativeCheckpoint(folder)
    if is_foreign(folder) and not isinstance(folder, Path):
        raise UserError(f"load: only deepy's checkpoints load from a URL. Download {folder} first.")
    if isinstance(folder, Path) and any(folder.glob("*_model_states.pt")):
        from megatron.checkpoint.neox import NeoxCheckpoint

        return NeoxCheckpoint(folder)
    from megatron.checkpoint.huggingface import HuggingFaceCheckpoint

    if HuggingFaceCheckpoint.is_at(location):
        return HuggingFaceCheckpoint(location)
    raise UserError(
        f"load: there is no checkpoint at {location}. Name a deepy or GPT-NeoX run or step, "
        "or a Hugging Face folder or model."
    )


def own_progress(config: CheckpointConfig, faults: Faults | None = None) -> NativeCheckpoint | None:
    """The checkpoint in `save` that the same command, run again, carries on from."""
    faults = {} if faults is None else faults
    folder = _chosen_step(locate(config.save), None, faults) if config.save else None
    if folder is None or is_foreign(folder):
        return None
    newest = NativeCheckpoint(folder)
    asked = config.iteration
    if asked in (None, newest.manifest.lineage.branched_at):
        return newest
    if is_same(config.load, config.save) and asked == newest.manifest.step:
        return newest
    raise UserError(
        f"iteration: {asked} asks for another start than {folder}, the progress in save. Remove "
        "iteration to carry on, or set save to a new folder to branch off."
    )


def starting_point(config: CheckpointConfig, faults: Faults | None = None) -> Checkpoint | None:
    """What `load` names. None, to start from scratch, if the run has yet to write it."""
    if config.load is None:
        folder = (
            _chosen_step(locate(config.save), config.iteration, faults) if config.save else None
        )
        return open_checkpoint(str(folder)) if folder else None
    root = locate(config.load)
    is_written_here = any(is_same(config.load, own) for own in (config.save, config.s3_path))
    may_be_empty = is_written_here and not (config.finetune or is_ours(root) or is_foreign(root))
    if may_be_empty and not _chosen_step(root, config.iteration, faults):
        return None
    return open_checkpoint(config.load, config.iteration, faults)


def is_inside(checkpoint: Checkpoint, folder: str | None) -> bool:
    return bool(folder and locate(checkpoint.location).resolve().parent == locate(folder).resolve())


def check_room_to_save(config: CheckpointConfig, steps: range) -> None:
    for step, folder in step_folders(locate(config.save)).items() if config.save else ():
        if step in steps and names_in(folder) - {TOKENIZER_FOLDER} and not is_ours(folder):
            raise UserError(
                f"save: {folder} was not written by deepy, and this run could need its name. "
                "Set save to a new folder."
            )


def is_same(first: str | None, second: str | None) -> bool:
    return bool(first and second and locate(first).resolve() == locate(second).resolve())


def is_under(location: str, folder: str | None) -> bool:
    """True for the folder itself too."""
    inner, outer = (f"{locate(text).resolve()}/" for text in (location, folder or location))
    return bool(folder) and inner.startswith(outer)


def _chosen_step(root: Location, iteration: int | None, faults: Faults | None) -> Location | None:
    steps = step_folders(root)
    if iteration is not None:
        if iteration not in steps:
            found = ", ".join(map(str, steps)) or "none"
            raise UserError(f"iteration: {root} has no step {iteration}. Its steps are: {found}.")
        return steps[iteration]
    folders = [*steps.values()]
    latest = _latest(root, folders, faults)
    if latest is None or faults is None or is_foreign(latest):
        return latest
    earlier = folders[: folders.index(latest)] if latest in folders else []
    return _first_whole([latest, *reversed(earlier)], faults)


def _latest(root: Location, folders: list[Location], faults: Faults | None) -> Location | None:
    """The folder that `latest` names, or failing that the newest."""
    names = names_in(root)
    if LATEST not in names:
        # A kill may fall between a run's first checkpoint and its first `latest`.
        if folders and faults is not None:
            faults.setdefault(LATEST, f"{root / LATEST} is missing")
        return folders[-1] if folders else None
    try:
        with reading(root, LATEST):
            name = read_latest(root)
        is_other_folder = name in names and names_in(root / name)
        if root / name in folders or (is_other_folder and not STEP_NAME.fullmatch(name)):
            if faults is not None and root / name in folders[:-1]:
                note = f"{root / LATEST} names {name}, and not the last step, {folders[-1].name}"
                faults.setdefault(LATEST, note)
            return root / name
        fault = f"{root / LATEST} names {name!r:.80}, which is not there"
    except CorruptionError as error:
        fault = error.fault
    if faults is None or not folders or is_foreign(folders[-1]):
        found = ", ".join(folder.name for folder in folders) or "none"
        raise UserError(f"{fault}. Write in it one of the steps that are: {found}.")
    faults.setdefault(LATEST, fault)
    return folders[-1]


def _first_whole(folders: list[Location], faults: Faults) -> Location:
    """As far as the manifest and the tokenizer show. The rest is checked as it is loaded."""
    run_id = None
    for folder in folders:
        if is_foreign(folder):
            continue
        try:
            own_id = Manifest.read(folder).lineage.run_id
            run_id = run_id or own_id
            if own_id == run_id and folder.name not in faults:
                NativeCheckpoint(folder)
                return folder
        except CorruptionError as error:
            faults.setdefault(folder.name, error.fault)
    raise UserError(
        f"no checkpoint in {folders[0].parent} is whole: {'; '.join(faults.values())}. Restore one "
        "from a copy. To start afresh, use another folder."
    )
