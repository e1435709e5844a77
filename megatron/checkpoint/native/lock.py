"""A lock that keeps a second job out of a run's folder, and that a dead job cannot hold.

`flock` is missing on some cluster file systems and in object storage, and on others it holds
within one host only. So the holder also rewrites a small file, which a new job watches.
"""

import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from megatron.errors import UserError
from megatron.storage.paths import Location

OWNER = ".owner"
_FLOCKED = ".lock"
HEARTBEAT_SECONDS = 3.0
SECONDS_UNTIL_DEAD = 15.0
_POLL_SECONDS = 0.25
_RACE_SECONDS = 1.0


class FolderTakenError(UserError):
    """The folder belongs to another job or run."""


class LockLostError(FolderTakenError):
    """Another job has taken over a lock that this one held."""


@contextmanager
def unless_unreachable() -> Iterator[None]:
    """Let only `FolderTakenError` through. Unreachable logs or uploads do not stop a run."""
    try:
        yield
    except FolderTakenError:
        raise
    except (OSError, UserError):
        pass


class _Holder(NamedTuple):
    """The fields of the owner file."""

    token: str = ""
    machine: str = ""
    process: str = ""
    heartbeat: str = ""


class FolderLock:
    """Takes the lock at once, and keeps it alive from a thread until `release`.

    A job locks its other folders after `save_lock`, and need not wait again for the job that it
    replaced there. Without `waits_for_race`, only the next `confirm` notices a job that raced it.
    """

    def __init__(
        self,
        root: Location,
        key: str = "save",
        save_lock: "FolderLock | None" = None,
        waits_for_race: bool = True,
    ) -> None:
        self._root, self._key, self._waits_for_race = root, key, waits_for_race
        token = save_lock._own.token if save_lock else uuid.uuid4().hex
        self._own: _Holder = _Holder(token, _machine(), str(os.getpid()))
        self._replaced: _Holder | None = save_lock._replaced if save_lock else None
        self._file: IO[str] | None = None
        self._mutex = threading.Lock()
        self._released = threading.Event()
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._device = _device_of(root)
            self._acquire()
        except OSError as error:
            raise UserError(f"{key}: cannot write to {root}: {error.strerror or error}") from None
        self._thread = threading.Thread(target=self._heartbeat, name=f"{key} lock", daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Check the lock before each change to the folder: a frozen job may have lost it."""
        with self._mutex:
            holder = self._holder()
            if holder is None:
                if _device_of(self._root) != self._device:
                    raise OSError(f"the file system that held {self._root} is not mounted")
                self._root.mkdir(parents=True, exist_ok=True)
            elif holder.token not in ("", self._own.token):
                raise LockLostError(self._taken_message(holder))
            self._write_owner()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(OSError, UserError):
            if (holder := self._holder()) and holder.token == self._own.token:
                (self._root / OWNER).unlink()
        if self._file:
            self._file.close()

    def _acquire(self) -> None:
        """Wait for the lock. Its holder is alive if the file changes, so no clocks are compared."""
        first, deadline = self._holder(), time.monotonic() + SECONDS_UNTIL_DEAD
        while True:
            flocked, holder = self._flock(), self._holder()
            is_gone = time.monotonic() > deadline or self._was_replaced(holder)
            # On this machine, a process that holds `flock` is alive, however silent.
            is_frozen = flocked is False and holder and holder.machine == self._own.machine
            if (holder and holder != first) or (is_gone and is_frozen):
                raise FolderTakenError(self._taken_message(holder))
            if is_gone or (flocked is not False and (not holder or self._is_dead(holder, flocked))):
                break
            time.sleep(_POLL_SECONDS)
        self._replaced = holder
        if flocked is False:
            self._renew_flock()
        self._write_owner()
        if (
            not flocked and self._waits_for_race
        ):  # of two that start at once, the last to write wins
            time.sleep(_RACE_SECONDS)
            self.confirm()

    def _flock(self) -> bool | None:
        """Try `flock`. Returns None where the file system has no locks."""
        if not isinstance(self._root, Path):
            return None
        self._file = self._file or (self._root / _FLOCKED).open("a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            return None
        return True

    def _renew_flock(self) -> None:
        """Lock a new file, since NFSv3 keeps a dead client's lock until that client reboots."""
        assert self._file is not None
        self._file.close()
        self._file = None
        (self._root / _FLOCKED).unlink(missing_ok=True)
        self._flock()

    def _was_replaced(self, holder: _Holder | None) -> bool:
        return bool(holder and self._replaced and holder.token == self._replaced.token != "")

    def _is_dead(self, holder: _Holder, flocked: bool | None) -> bool:
        """Whether the holder is certainly dead, which only its own machine can tell."""
        if holder.machine != self._own.machine or not holder.process.isdecimal():
            return False
        try:
            os.kill(int(holder.process), 0)
        except OSError as error:
            return bool(flocked) or isinstance(error, ProcessLookupError)
        return bool(flocked)

    def _heartbeat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, UserError):  # the next save meets the same error, and reports it
                self.confirm()

    def _holder(self) -> _Holder | None:
        """Read the owner file. Its fields are blank while it is being written."""
        try:
            words = (self._root / OWNER).read_bytes().decode(errors="replace").split()
        except FileNotFoundError:
            return None
        return _Holder(*words) if len(words) == len(_Holder._fields) else _Holder()

    def _write_owner(self) -> None:
        # In place and without a sync, so that a disk that is busy with a save does not delay it.
        words = self._own._replace(heartbeat=str(time.monotonic_ns()))
        (self._root / OWNER).write_bytes(" ".join(words).encode())

    def _taken_message(self, holder: _Holder | None) -> str:
        who = ""
        if holder and holder.token:
            who = f" (process {holder.process:.10} on {holder.machine.partition('/')[0]:.80})"
        return (
            f"{self._key}: another job{who} is writing to {self._root}. Stop it, or use another "
            "folder."
        )


def _machine() -> str:
    """An id of this process id namespace. Containers may share a host name or a kernel."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").stat().st_ino))
    return "/".join(parts).replace(" ", "-")


def _device_of(root: Location) -> int | None:
    if not isinstance(root, Path):
        return None
    return next(path for path in (root, *root.absolute().parents) if path.exists()).stat().st_dev
