"""Which run a `log_dir` belongs to. No run changes the log of another that runs or has saved."""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from megatron.checkpoint import NativeCheckpoint
from megatron.checkpoint.format import step_folders
from megatron.checkpoint.locate import is_same
from megatron.checkpoint.lock import FolderLock, FolderTakenError
from megatron.locations import locate, replace_content
from megatron.training.metrics_file import RUN_ID_FILE
from megatron.training.run import Run

_OWNER_FILE = "run_identity.json"
_SAVED_LINE = re.compile(r"saved (.+)/global_step\d+\n")


class _Owner(BaseModel, defer_build=True):
    version: int = 1
    run_id: str
    save: str | None
    has_saved: bool


class LogFolder:
    """Used on rank 0 only."""

    def __init__(self, run: Run) -> None:
        assert run.config.reporting.log_dir
        self.path = Path(run.config.reporting.log_dir)
        self._run = run
        self._lock: FolderLock | None = None
        self._is_claimed = False
        save = run.config.checkpoint.save
        # A step of GPT-NeoX's in `save` carries no id, so a run that starts there gets a new one.
        self._starts_from_neox = run.is_saved and not run.is_rerun
        self._own = _Owner(
            run_id=run.lineage.run_id,
            save=save and str(locate(save).resolve()),
            has_saved=run.is_rerun,
        )

    def check(self) -> None:
        """Raise `FolderTakenError` if the log is that of another run which has saved."""
        owner, own = self._recorded_owner() or self._owner_by_console_copy(), self._own
        if not (owner and owner.has_saved):
            return
        if is_same(owner.save, own.save):
            if owner.run_id == own.run_id or self._starts_from_neox:
                return
            raise FolderTakenError(
                f"log_dir: {self.path} holds the log of a run that has saved in {owner.save}, "
                "but that run's checkpoints are not there. Mount the file system that has them. "
                "For a new run, set another log_dir, or delete this one."
            )
        if owner.run_id != own.run_id or self._is_behind(owner):
            raise FolderTakenError(
                f"log_dir: {self.path} holds the log of another run, which has saved in "
                f"{owner.save or 'another folder'}. Set another log_dir for this one."
            )

    def claim(self, save_lock: FolderLock | None) -> None:
        """Lock the folder, and record this run as its owner. Does nothing the second time."""
        if self._is_claimed:
            return
        if not (self._lock or is_same(str(self.path), self._own.save)):
            self._lock = FolderLock(self.path, "log_dir", save_lock, pauses=not self._run.is_rerun)
        try:
            self.check()
        except FolderTakenError:
            self.release()
            raise
        self._record()
        self._is_claimed = True

    def note_saved(self) -> None:
        self._own = self._own.model_copy(update={"has_saved": True})
        self._record()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _record(self) -> None:
        replace_content(self.path / _OWNER_FILE, self._own.model_dump_json(indent=1).encode())

    def _is_behind(self, owner: _Owner) -> bool:
        """True for a copy of the run's `save` folder that the original has overtaken."""
        steps = step_folders(locate(owner.save)) if owner.save else {}
        return max(steps, default=0) > self._run.start.counters.step

    def _recorded_owner(self) -> _Owner | None:
        try:
            return _Owner.model_validate_json((self.path / _OWNER_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _owner_by_console_copy(self) -> _Owner | None:
        """Earlier releases recorded only the id. Their console copy shows whether it saved."""
        try:
            run_id = (self.path / RUN_ID_FILE).read_text(errors="replace")
        except FileNotFoundError:
            return None
        if run_id == self._own.run_id:
            return None
        save = next(filter(None, map(_last_save_in, self.path.glob("*_stdout.txt"))), None)
        source = self._run.source
        is_parent = (
            isinstance(source, NativeCheckpoint) and source.manifest.lineage.run_id == run_id
        )
        return _Owner(run_id=run_id, save=save, has_saved=bool(save) or is_parent)


def _last_save_in(console_copy: Path) -> str | None:
    """The `save` folder of the last run in it, if that run has saved."""
    save = None
    with console_copy.open(errors="replace") as lines:
        for line in lines:
            if line.startswith("starting from "):
                save = None
            elif match := _SAVED_LINE.fullmatch(line):
                save = match[1]
    return save
