"""A run's metrics on their way to `log_dir`. What that disk does not take is kept in `save`."""

from collections.abc import Callable
from contextlib import suppress

from megatron.checkpoint.native.lock import FolderLock, unless_unreachable
from megatron.errors import UserError
from megatron.storage.paths import content_of, locate, replace_content
from megatron.training.logging.async_logger import AsyncLogger
from megatron.training.logging.log_folder import LogFolder
from megatron.training.logging.metrics_file import MetricsFile
from megatron.training.run import Run

_SPILL_FILE = "unwritten_log.jsonl"


class RunLog:
    """Used on rank 0 only."""

    def __init__(self, run: Run, save_lock: FolderLock | None, say: Callable[[str], None]) -> None:
        self._say = say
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
                left_over = (
                    content_of(self._spill).decode(errors="replace").splitlines(keepends=True)
                )
        self._has_spilled = True  # an attempt that never saved may have left the file too
        self._has_saved = run.is_rerun
        self.file = MetricsFile(folder.path, run.start.counters.step, run.lineage.run_id, left_over)

        def open_file() -> MetricsFile:
            folder.claim(save_lock)
            return self.file.open()

        self._async_logger = AsyncLogger("metrics.jsonl", open_file, say)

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
        """Afterwards, every line so far is in `log_dir` or in `save`, if either takes it."""
        self._async_logger.flush(seconds)
        self._spill_unwritten()

    def close(self) -> None:
        if self._async_logger.close():  # otherwise the disk hangs, and so would this
            self._folder.release()
        is_kept = self._spill_unwritten()
        if not (lines := self.file.unwritten.copy()):
            return
        news = f"warning: {len(lines):,} lines could not be written to {self._folder.path}"
        if is_kept:
            self._say(f"{news}. They are in {self._spill}, and the next start adds them to the log")
        else:
            self._say(f"{news}:\n{''.join(lines)}")

    def _spill_unwritten(self) -> bool:
        """False if there is no `save`, or if it fails too."""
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
