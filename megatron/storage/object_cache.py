"""A folder of bounded size for what was fetched from a store, shared by a host's processes.

An entry is written under another name while its writer holds a lock on it, and is then renamed.
The cache is only a shortcut: where it is full, read-only or corrupt, the data is fetched again.
Entries are private to a user, even in a folder that others can use.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(cached|partial)")
_DIGEST_BYTES = 8

logger = logging.getLogger(__name__)


class ObjectCache:
    """At most `limit` bytes in `folder`. The entries that were used longest ago make room.

    A key is a hash of 32 hexadecimal digits that determines the entry's content.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._has_warned = False

    def get(self, key: str, size: int, fetch: Callable[[], bytearray]) -> memoryview:
        """The entry of `size` bytes. One process calls `fetch` while the others wait for it."""
        if (content := self._verified(key, size)) is not None:
            return content
        with ExitStack() as held:
            draft = None
            with self._optional():
                draft = held.enter_context(self._draft(key, waits=True))
            if (content := self._verified(key, size)) is not None:
                return content
            fetched = fetch()
            with self._optional():
                if draft:
                    parts = fetched, xxhash.xxh3_64_digest(fetched)
                    self._fill(key, draft, size + _DIGEST_BYTES, parts, is_synced=False)
        return memoryview(fetched)

    def put(self, key: str, size: int, blocks: Iterable[bytearray]) -> None:
        """Store a large entry for `open`, unless another process has done so or is doing so."""
        with self._optional(), suppress(BlockingIOError), self._draft(key, waits=False) as draft:
            if not self._path(key).exists():
                self._fill(key, draft, size, blocks, is_synced=True)

    def open(self, key: str, size: int) -> BinaryIO | None:
        """The entry's file, if it is there and has that size. This counts as a use."""
        path = self._path(key)
        with suppress(OSError):
            status = path.stat()
            if (status.st_size, status.st_uid) == (size, os.geteuid()):
                os.utime(path)
                return path.open("rb", buffering=0)
            path.unlink()
        return None

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.cached"

    def _verified(self, key: str, size: int) -> memoryview | None:
        if file := self.open(key, size + _DIGEST_BYTES):
            with file, suppress(OSError):
                stored = memoryview(file.read())
                if xxhash.xxh3_64_digest(stored[:size]) == stored[size:]:
                    return stored[:size]
        return None

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    "warning: cannot write to %s (%s), so ranks cannot share what they fetch. "
                    "Set object_cache_path to a folder on a local disk",
                    *(self.folder, error.strerror),
                )
            self._has_warned = True

    @contextmanager
    def _draft(self, key: str, waits: bool) -> Iterator[BinaryIO]:
        """The entry's unfinished file, locked. It is removed unless it has been renamed."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with _private_file(self.folder / "lock"):  # fail before leaving a draft behind
            path = self.folder / f"{key}.partial"
        while True:
            with _private_file(path) as file:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                if not _is_at(file, path):  # the lock's last holder renamed or removed it
                    continue
                try:
                    yield file
                finally:
                    if _is_at(file, path):
                        path.unlink(missing_ok=True)
                return

    def _fill(
        self,
        key: str,
        draft: BinaryIO,
        size: int,
        blocks: Iterable[bytes | bytearray],
        is_synced: bool,
    ) -> None:
        draft.truncate(0)
        with _private_file(self.folder / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._make_room(size):
                return
            draft.truncate(size)  # from now on, other processes count its whole size
        draft.writelines(blocks)
        draft.flush()
        if is_synced:  # an entry without a digest must be whole after a power cut too
            os.fsync(draft.fileno())
        self._path(key).with_suffix(".partial").replace(self._path(key))

    def _make_room(self, needed: int) -> bool:
        """Remove old entries until `needed` bytes fit. The cache leaves half of the free disk."""
        entries = self._entries()
        used = sum(size for _, size, _ in entries)
        limit = min(self.limit, (used + shutil.disk_usage(self.folder).free) // 2)
        for _, size, name in sorted(entries) if needed <= limit else ():
            is_draft = name.endswith(".partial")
            if is_draft or used + needed > limit:
                with suppress(OSError), (self.folder / name).open("r+b") as file:
                    if is_draft:  # a lock that can be had means that its writer was killed
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_at(file, self.folder / name):
                        (self.folder / name).unlink()
                        used -= size
        return used + needed <= limit

    def _entries(self) -> list[tuple[int, int, str]]:
        """Each file's time of last use, size and name. Drafts sort first."""
        entries = []
        for path in self.folder.iterdir():
            if _OWN_NAME.fullmatch(path.name):
                for now in (path, path.with_suffix(".cached")):  # it may just have been renamed
                    with suppress(FileNotFoundError):
                        status = now.stat()
                        used_at = 0 if now.suffix == ".partial" else status.st_mtime_ns
                        entries.append((used_at, status.st_size, now.name))
                        break
        return entries


@contextmanager
def _private_file(path: Path) -> Iterator[BinaryIO]:
    """Open or create a file that no other user can read."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")
    try:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "another user has files there")
        yield file
    finally:
        with suppress(OSError):  # closing repeats a write that a full disk has refused
            file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
