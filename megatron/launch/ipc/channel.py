"""Messages over a socket, as lines of JSON. End of file means that the other process is gone."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from megatron.launch.ipc.messages import Message

_MAX_MESSAGE_BYTES = 2**26
_SIZE_DIGITS = 10
# A host that has lost its power closes no connection. It counts as lost after two silent minutes.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 9,
    "TCP_USER_TIMEOUT": 120_000,  # no probe is sent while data waits, and Linux would wait 15 min
}


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in (_KEEPALIVE | {"TCP_NODELAY": 1}).items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message) -> None:
        """Send a message. A broken channel raises nothing here, and shows in `receive`."""
        line = encode(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(line)

    def receive(self, longest: int = _MAX_MESSAGE_BYTES) -> Message | None:
        """The next message. None at end of file, and for data that is not a message."""
        try:
            return decode(self._lines.readline(longest))
        except OSError:
            return None

    def deliver_to(self, receiver: Callable[[Message | None], object]) -> threading.Thread:
        """Call `receiver` from a thread with each message, and at the end with None."""

        def deliver() -> None:
            while message := self.receive():
                receiver(message)
            receiver(None)

        return in_background(deliver)

    def shut(self, direction: int = socket.SHUT_RDWR) -> None:
        with suppress(OSError):
            self.socket.shutdown(direction)

    def close(self) -> None:
        """Close this process's copy of the socket, without shutting the connection down."""
        self._lines.close()
        self.socket.close()


def encode(message: Message) -> bytes:
    return (json.dumps([type(message).__name__, vars(message)], default=str) + "\n").encode()


def decode(line: bytes) -> Message | None:
    try:
        kind, fields = json.loads(line)
        return Message.kinds[kind](**fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def sized(message: Message) -> bytes:
    """A length-prefixed message, for a stream in which other data follows."""
    line = encode(message)
    return b"%0*d" % (_SIZE_DIGITS, len(line)) + line


def read_sized(descriptor: int) -> Message | None:
    """Read a length-prefixed message, and no byte beyond it."""

    def read(count: int) -> bytes:
        data = bytearray()
        while len(data) < count and (part := os.read(descriptor, count - len(data))):
            data += part
        return bytes(data)

    size = read(_SIZE_DIGITS)
    return decode(read(int(size))) if size.isdigit() else None


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
