"""Capture of a rank's output, for its log file and the launcher's console."""

import os
import pty
import re
import selectors
import struct
import sys
import termios
import threading
import tty
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from pathlib import Path

from megatron.errors import UserError
from megatron.launch.ipc.channel import in_background
from megatron.launch.ipc.signals import GRACE_SECONDS

_CHUNK = 2**16
_CHUNKS_IN_A_FULL_PIPE = 64
_PAUSE_SECONDS = 0.1
_TERMINAL_CODES = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]|\r")
_MAX_BUFFERED_BYTES = 2**25


class AsyncWriter:
    """Writes from a thread, so that a full, hung or unread file costs lines and never the run."""

    def __init__(self, may_drop: bool = True) -> None:
        self._may_drop = may_drop
        self._held: deque[tuple[Callable[[bytes], object], bytes]] = deque()
        self._size = 0
        self._is_stuck = self._is_closed = False
        self._change = threading.Condition()
        in_background(self._run)

    def put(self, write: Callable[[bytes], object], data: bytes) -> None:
        with self._change:
            self._change.wait_for(lambda: self._may_drop or self._size < _MAX_BUFFERED_BYTES)
            if self._size < _MAX_BUFFERED_BYTES:
                self._held.append((write, data))
                self._size += len(data)
                self._change.notify_all()

    def flush(self) -> None:
        """Wait for the queued writes. A writer that may drop gives up once they stall."""
        with self._change:
            while self._held and not self._is_stuck:
                self._is_stuck = not self._change.wait(GRACE_SECONDS) and self._may_drop

    def close(self) -> None:
        """Flush, and let the thread end."""
        self.flush()
        with self._change:
            self._is_closed = True
            self._change.notify_all()

    def _run(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._held or self._is_closed)
                if not self._held:
                    return
                write, data = self._held[0]
            with suppress(OSError):
                write(data)
            with self._change:
                self._held.popleft()
                self._size -= len(data)
                self._is_stuck = False
                self._change.notify_all()


def write_all(stream: str, data: bytes) -> None:
    descriptor = (sys.stdout if stream == "stdout" else sys.stderr).fileno()
    while data:
        data = data[os.write(descriptor, data) :]


class RankLog:
    """A rank's log file, opened for appending. Terminal codes are removed."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise UserError(f"log_dir: cannot write {path}: {error.strerror}") from None
        self.writer = AsyncWriter()

    def write(self, data: bytes) -> None:
        self.writer.put(self._file.write, _TERMINAL_CODES.sub(b"", data))

    def close(self) -> None:
        self.writer.put(lambda _: self._file.close(), b"")
        self.writer.close()


class OutputReader:
    """Forwards what a child writes to `write_fd`: whole lines, or a prompt after a pause."""

    def __init__(self, receiver: Callable[[bytes], None], terminal: list[int] | None) -> None:
        self._read_fd, self.write_fd = pty.openpty() if terminal else os.pipe()
        if terminal:
            tty.setraw(self.write_fd)
            ioctl(self.write_fd, termios.TIOCSWINSZ, struct.pack("4H", *reversed(terminal), 0, 0))
        self._selector = selectors.DefaultSelector()  # `select` refuses descriptors above 1023
        self._selector.register(self._read_fd, selectors.EVENT_READ)
        self._receiver = receiver
        self._child_is_gone = threading.Event()
        self._thread = in_background(self._run)

    def drain(self) -> None:
        """Read what is left, without waiting for EOF: the child's daemons may hold the pipe."""
        self._child_is_gone.set()
        self._thread.join()

    def _run(self) -> None:
        held, reads_left = b"", _CHUNKS_IN_A_FULL_PIPE
        while reads_left:
            is_gone = self._child_is_gone.is_set()
            reads_left -= is_gone
            data = self._read()
            if data == b"" or (data is None and is_gone):
                break
            held += data or b""
            cut = held.rfind(b"\n") + 1
            if data is None or len(held) - cut > _CHUNK:
                cut = len(held)
            if cut:
                self._receiver(held[:cut])
                held = held[cut:]
        if held:
            self._receiver(held)
        self._selector.close()
        os.close(self._read_fd)

    def _read(self) -> bytes | None:
        """The next bytes, or None after a pause."""
        if not self._selector.select(_PAUSE_SECONDS):
            return None
        try:
            return os.read(self._read_fd, _CHUNK)
        except OSError:  # how a terminal ends
            return b""
