"""The folder that a run saves to. One rank of the job tends it."""

import fcntl
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megatron.checkpoint.format import (
    LATEST,
    MANIFEST,
    Manifest,
    is_ours,
    step_folder,
    step_folders,
)
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.files import replacing, sync

_SCRATCH_PATTERN = ".global_step*.partial"


def scratch_folder(root: Path, step: int) -> Path:
    """Where a checkpoint is written before it gets its name."""
    return root / f".global_step{step}.partial"


class SaveFolder:
    """Holds a lock on the folder, which ends with the process, however that ends."""

    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._lock = (root / ".lock").open("w")
        except OSError as error:
            raise UserError(f"save: cannot write to {root}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"save: another job is writing to {root}. Stop it, or choose another folder."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        for leftover in root.glob(_SCRATCH_PATTERN):
            shutil.rmtree(leftover, ignore_errors=True)

    def close(self) -> None:
        self._lock.close()

    def commit(self, manifest: Manifest) -> Path:
        """Give the step's finished scratch folder its name, then point `latest` at it."""
        step = manifest.progress.counters.step
        scratch, final = scratch_folder(self.root, step), step_folder(self.root, step)
        manifest.write(scratch / MANIFEST)
        for path in [*scratch.rglob("*"), scratch]:
            if path.name not in manifest.shards:  # each rank has synced its own
                sync(path)
        if final.exists() and is_ours(final):
            # A run that went back to an earlier step keeps what it had written before.
            final.rename(self.root / _unique(final, "superseded"))
        scratch.rename(final)
        sync(self.root)
        with replacing(self.root / LATEST) as latest:
            latest.write_text(final.name)
        return final

    def rotate(self, manifest: Manifest, config: CheckpointConfig) -> Iterator[str]:
        """Delete this run's older checkpoints beyond `keep_last_n_checkpoints`, and say so."""
        if not config.keep_last_n_checkpoints:
            return
        surplus = list(self._rolling(manifest, config))[: -config.keep_last_n_checkpoints]
        for folder in surplus:
            try:
                # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                shutil.rmtree(folder.rename(self.root / f".{_unique(folder, 'old')}.partial"))
                yield f"deleted {folder} (keep_last_n_checkpoints)"
            except OSError as error:
                yield f"warning: could not delete {folder}: {error}"

    def _rolling(self, newest: Manifest, config: CheckpointConfig) -> Iterator[Path]:
        for step, folder in step_folders(self.root).items():
            if step > newest.progress.counters.step or folder.is_symlink():
                continue
            with suppress(UserError):  # GPT-NeoX's, or damaged: not ours to delete
                stored = Manifest.read(folder)
                spared = step in (*config.extra_save_iters, *stored.settings["extra_save_iters"])
                if stored.lineage.run_id == newest.lineage.run_id and not spared:
                    yield folder


def _unique(folder: Path, label: str) -> str:
    return f"{folder.name}.{label}-{uuid.uuid4().hex[:8]}"
