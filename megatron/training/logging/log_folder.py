"""A run's `log_dir`: which run owns it, and writing the metrics to it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from megatron.checkpoint import NativeCheckpoint
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.native.lock import FolderLock, FolderTakenError, unless_unreachable
from megatron.checkpoint.native.lookup import is_same
from megatron.checkpoint.native.save_folder import save_folder
from megatron.errors import UserError
from megatron.storage.paths import content_of, locate, replace_content
from megatron.training.logging.async_logger import AsyncLogger
from megatron.training.logging.metrics_file import RUN_ID_FILE, MetricsFile
from megatron.training.rerun import FREE_KEYS
from megatron.training.run import Run

_OWNER_FILE = "run_identity.json"
_CONFIG_FILE = "run_config.json"
_CONFIG_OPENING = re.compile(rb'{\s*"version": \d+,\s*"config": ')
_SAVED_LINE = re.compile(r"saved (.+)/global_step\d+\n")
_SPILL_FILE = "unwritten_log.jsonl"


class _Owner(BaseModel, defer_build=True):
    version: int = 1
    run_id: str
    save: str | None
    has_saved: bool
    finished_with: dict[str, Any] = {}
    """The keys that define a run which has finished without `save`. Its log is all that it left."""

    def last_saved_step(self) -> int:
        """The run's newest step in `save`, or -1 if there is none or the folder is unreachable."""
        with suppress(OSError, UserError):
            manifests = self.save and save_folder(locate(self.save)).manifests_of(self.run_id)
            return max((manifest.step for manifest in manifests or ()), default=-1)
        return -1


class LogFolder:
    """Rank 0's claim on `log_dir`. Only a run that stopped before its first save gives it up."""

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
        """Raise `FolderTakenError` if the log is that of another run which saved or finished."""
        owner, own = self._recorded_owner() or self._owner_by_console_copy(), self._own
        if owner is None:
            return
        if changes := describe_differences(self._defining_keys(), owner.finished_with):
            raise FolderTakenError(
                f"log_dir: {self.path} holds the log of a finished run with another config: "
                f"{'; '.join(changes):.300}. Set another log_dir, or delete that folder."
            )
        # A kill may come between a run's first checkpoint and the record of it here.
        if not owner.has_saved and owner.last_saved_step() < 0:
            return
        if is_same(owner.save, own.save):
            if owner.run_id == own.run_id or self._starts_from_neox:
                return
            raise FolderTakenError(
                f"log_dir: {self.path} holds the log of a run that has saved in {owner.save}, "
                "but that run's checkpoints are not there. Mount the file system that has them. "
                "For a new run, set another log_dir, or delete this one."
            )
        # A copy of the run's `save` folder is another run once the original has overtaken it.
        if owner.run_id != own.run_id or owner.last_saved_step() > self._run.start.counters.step:
            raise FolderTakenError(
                f"log_dir: {self.path} holds the log of another run, which has saved in "
                f"{owner.save or 'another folder'}. Set another log_dir for this run."
            )

    def claim(self, save_lock: FolderLock | None) -> None:
        """Lock the folder, and record this run as its owner. Does nothing the second time."""
        if self._is_claimed:
            return
        if not (self._lock or is_same(str(self.path), self._own.save)):
            self._lock = FolderLock(
                self.path, "log_dir", save_lock, waits_for_race=not self._run.is_rerun
            )
        try:
            self.check()
        except FolderTakenError:
            self.release()
            raise
        self._record()
        self._record_config()
        self._is_claimed = True

    def note_saved(self) -> None:
        self._own = self._own.model_copy(update={"has_saved": True})
        self._record()

    def note_finished(self) -> None:
        if not self._own.save:
            self._own = self._own.model_copy(update={"finished_with": self._defining_keys()})
            self._record()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _record(self) -> None:
        replace_content(self.path / _OWNER_FILE, self._own.model_dump_json(indent=1).encode())

    def _record_config(self) -> None:
        """Store the config for `deepy report`, unless a file of the user's has that name."""
        path = self.path / _CONFIG_FILE
        if not path.exists() or (path.is_file() and _CONFIG_OPENING.match(path.read_bytes())):
            stored = {"version": 1, "config": self._run.config.resolved()}
            replace_content(path, json.dumps(stored, indent=1).encode())

    def _defining_keys(self) -> dict[str, Any]:
        free = {*FREE_KEYS} - {"load", "iteration", "finetune", "no_load_optim"}
        return {key: value for key, value in self._run.config.resolved().items() if key not in free}

    def _recorded_owner(self) -> _Owner | None:
        try:
            return _Owner.model_validate_json((self.path / _OWNER_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _owner_by_console_copy(self) -> _Owner | None:
        """The owner of an earlier release's log, whose console copy shows whether it saved."""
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


class RunLog:
    """Rank 0's writer of the log. Lines that `log_dir` does not take are kept in `save`."""

    def __init__(self, run: Run, save_lock: FolderLock | None, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._folder = folder = LogFolder(run)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if not run.is_saved:  # a new run's is mistyped; a resumed run's may come back
                raise UserError(f"log_dir: cannot create {folder.path}: {error.strerror}") from None
        with unless_unreachable():
            folder.claim(save_lock)
        save = run.config.checkpoint.save
        self._spill = locate(save) / _SPILL_FILE if save else None
        left_over = []
        if self._spill and run.is_rerun:
            with suppress(FileNotFoundError):
                spilled = content_of(self._spill).decode(errors="replace")
                left_over = spilled.splitlines(keepends=True)
        self._has_spilled = True  # an attempt that never saved may have left the file too
        self._has_saved = run.is_rerun
        self.file = MetricsFile(folder.path, run.start.counters.step, run.lineage.run_id, left_over)

        def open_file() -> MetricsFile:
            folder.claim(save_lock)
            return self.file.open()

        self._async_logger = AsyncLogger("metrics.jsonl", open_file, warn)

    def add(self, record: Callable[[MetricsFile], object]) -> None:
        record(self.file)
        self._async_logger.send_unless_waiting(MetricsFile.write)

    def note_saved(self) -> None:
        if not self._has_saved:
            self._has_saved = True
            self._async_logger.send(lambda _: self._folder.note_saved())

    def note_finished(self) -> None:
        self._async_logger.send(lambda _: self._folder.note_finished())

    def flush(self, seconds: float) -> None:
        """Write every line so far to `log_dir` or, if that fails, to `save`."""
        self._async_logger.flush(seconds)
        self._spill_unwritten()

    def close(self) -> None:
        if self._async_logger.close():  # otherwise the disk hangs, and so would this
            self._folder.release()
        is_kept = self._spill_unwritten()
        if not (lines := self.file.unwritten.copy()):
            return
        text = f"warning: {len(lines):,} lines could not be written to {self._folder.path}"
        if is_kept:
            self._warn(
                f"{text}. They are in {self._spill}, and the next start adds them to the log"
            )
        else:
            self._warn(f"{text}:\n{''.join(lines)}")

    def _spill_unwritten(self) -> bool:
        """Keep the unwritten lines in `save`. Returns false if that is unset, or fails too."""
        if not self._spill:
            return False
        try:
            if text := "".join(self.file.unwritten.copy()):
                replace_content(self._spill, text.encode())
            elif self._has_spilled:
                self._spill.unlink(missing_ok=True)
        except (OSError, UserError):
            return False
        self._has_spilled = bool(text)
        return True
