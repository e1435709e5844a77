"""Finding the step to load in a run's folder, and which run an upload in `s3_path` belongs to."""

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.corruption import CorruptCheckpoints, CorruptionError, reading
from megatron.checkpoint.native.format import (
    LATEST,
    STEP_NAME,
    Manifest,
    is_foreign,
    step_folders,
)
from megatron.checkpoint.native.lock import FolderTakenError
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import read_latest, save_folder
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.storage.paths import Location, locate, names_in


def own_progress(
    config: CheckpointConfig, faults: CorruptCheckpoints | None = None
) -> NativeCheckpoint | None:
    """The checkpoint in `save` that the same command, run again, resumes from."""
    faults = {} if faults is None else faults
    folder = chosen_step(locate(config.save), None, faults) if config.save else None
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
        "iteration to resume, or set save to a new folder to branch off."
    )


def is_inside(checkpoint: Checkpoint, folder: str | None) -> bool:
    return bool(folder and locate(checkpoint.location).resolve().parent == locate(folder).resolve())


def is_same(first: str | None, second: str | None) -> bool:
    return bool(first and second and locate(first).resolve() == locate(second).resolve())


def chosen_step(
    root: Location, iteration: int | None, faults: CorruptCheckpoints | None
) -> Location | None:
    steps = step_folders(root)
    if iteration is not None:
        if iteration not in steps:
            found = ", ".join(map(str, steps)) or "none"
            # It names no key, since `iteration` may come from a flag or from `cooldown_from`.
            raise UserError(
                f"{root} has no checkpoint of step {iteration}. Its steps are: {found}. To keep a "
                "step for later, list it in extra_save_iters before the run reaches it."
            )
        return steps[iteration]
    folders = [*steps.values()]
    latest = _latest(root, folders, faults)
    if latest is None or faults is None or is_foreign(latest):
        return latest
    earlier = folders[: folders.index(latest)] if latest in folders else []
    return _first_intact([latest, *reversed(earlier)], faults)


def _latest(
    root: Location, folders: list[Location], faults: CorruptCheckpoints | None
) -> Location | None:
    """The folder that `latest` names, or failing that the newest."""
    names = names_in(root)
    if LATEST not in names:
        # A kill may come between a run's first checkpoint and its first `latest`.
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


def _first_intact(folders: list[Location], faults: CorruptCheckpoints) -> Location:
    """The first folder whose manifest and tokenizer are intact. Loading checks the rest."""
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
        f"no checkpoint in {folders[0].parent} is intact: {'; '.join(faults.values())}. Restore "
        "one from a copy. To start afresh, use another folder."
    )


def as_own_upload(config: CheckpointConfig, source: Checkpoint | None) -> NativeCheckpoint | None:
    """Return `source` if loading it continues the run in `s3_path`, as after the loss of `save`."""
    if config.finetune or not isinstance(source, NativeCheckpoint):
        return None
    if not is_inside(source, config.s3_path):
        return None
    newest = max(step_folders(source.folder.parent), default=None)
    return source if config.iteration in (None, newest) else None


def check_upload(config: CheckpointConfig, run_id: str, start_step: int) -> None:
    """Raise `FolderTakenError` if uploading would go over another run's checkpoints."""
    assert config.save and config.s3_path
    for step, folder in reversed(step_folders(locate(config.s3_path)).items()):
        if is_foreign(folder):
            is_ours = step <= start_step  # GPT-NeoX's steps of a run that deepy continues
        else:
            try:
                is_ours = _is_of_run(Manifest.read(folder), config, run_id)
            except CorruptionError:
                continue
        if is_ours:
            return
        raise FolderTakenError(
            f"s3_path: {folder} is from a run that save ({config.save}) does not hold. To "
            f"resume it, mount its save folder, or set load to {config.s3_path} without finetune. "
            "For a new run, set another s3_path."
        )


def _is_of_run(uploaded: Manifest, config: CheckpointConfig, run_id: str) -> bool:
    assert config.save
    lineage = uploaded.lineage
    # Up to format 3, a run took a new id when it resumed from its upload.
    was_resumed = not lineage.origin and is_same(config.load, config.s3_path)
    return (
        lineage.run_id == run_id
        or (was_resumed and not config.finetune and config.iteration is None)
        or any(save_folder(locate(config.save)).manifests_of(lineage.run_id))
    )
