"""Writing a run's metrics to `log_dir`. Lines that cannot be written there are kept in `save`."""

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
    """Owns the log folder, its files and their thread. Only rank 0 has one."""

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
