"""The copy of a run's checkpoints under `s3_path`, which belongs to that run alone."""

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.corruption import CorruptionError
from megatron.checkpoint.native.format import Manifest, is_foreign, step_folders
from megatron.checkpoint.native.lock import FolderLock, FolderTakenError
from megatron.checkpoint.native.lookup import is_inside, is_same
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import save_folder
from megatron.config import CheckpointConfig
from megatron.storage.paths import locate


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


class UploadLock:
    """The lock on `s3_path`. It is taken as soon as the store answers."""

    def __init__(
        self, config: CheckpointConfig, run_id: str, start_step: int, save_lock: FolderLock
    ) -> None:
        self._config, self._run_id, self._start_step = config, run_id, start_step
        self._save_lock = save_lock
        self._lock: FolderLock | None = None

    def confirm(self) -> None:
        """Take or check the lock, before each change to the upload."""
        assert self._config.s3_path
        root = locate(self._config.s3_path)
        self._lock = self._lock or FolderLock(
            root, "s3_path", self._save_lock, waits_for_race=False
        )
        self._lock.confirm()
        check_upload(self._config, self._run_id, self._start_step)

    def release(self) -> None:
        if self._lock:
            self._lock.release()
