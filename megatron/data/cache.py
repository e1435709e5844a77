"""Arrays that are slow to compute, kept on disk under a hash of all that they depend on."""

import fcntl
import glob
import io
import json
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from megatron.data.mapping import map_file
from megatron.runtime import heartbeat
from megatron.storage.atomic import user_cache
from megatron.storage.paths import is_url

Arrays = dict[str, np.ndarray]

FORMAT = 1  # raise it when the same inputs come to give other arrays
_NPY_HEADER_BYTES = 256

logger = logging.getLogger(__name__)


class ArrayCache:
    """A disk cache of arrays. On each file system one process builds an entry, and others wait.

    Where `folder` is not writable the user's cache folder serves, and failing that, memory.
    """

    def __init__(self, folder: Path) -> None:
        self._folders = [folder, user_cache() / "index_cache"]

    @heartbeat.phase("preparing")
    def get(
        self, label: str, inputs: object, build: Callable[[], Arrays], prefers_locks: bool = False
    ) -> Arrays:
        """Load the arrays, or build and store them. `inputs`, as JSON, must determine them.

        With `prefers_locks`, the user's cache folder also serves where `folder` has no locks.
        """
        name = f"{label}_{xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, inputs]).encode())}"
        build_once = cache(build)
        for folder in self._folders:
            with suppress(OSError):
                stored = _load(folder, name, _content(folder / f"{name}.json"))
                needs_lock = prefers_locks and folder != self._folders[-1]
                return stored or _load_or_store(folder, name, build_once, needs_lock)
        logger.warning(
            "cannot write to %s or %s, so every process computes its own sample orders and "
            "checksums; set data_cache_path to a writable folder",
            *self._folders,
        )
        return build_once()


def cache_beside(prefix: str, data_cache_path: str | None) -> ArrayCache:
    """The cache for a data path, which may be a URL or a glob."""
    if data_cache_path:
        return ArrayCache(Path(data_cache_path))
    folder = user_cache() if is_url(prefix) else Path(prefix).parent
    while glob.has_magic(str(folder)) and not folder.is_dir():
        folder = folder.parent
    return ArrayCache(folder / "index_cache")


def _load_or_store(
    folder: Path, name: str, build: Callable[[], Arrays], needs_lock: bool
) -> Arrays:
    """Load or build an entry under its lock. The lock file also holds the arrays' checksums.

    An NFS client remembers for up to a minute that a name was absent, so a waiter would not find
    the JSON file. What it reads under a lock is current, and it has not looked up the arrays yet.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.lock").open("a+b") as lock:
        try:  # Not `filelock`, which polls: every rank of a job can wait here for a minute.
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # Some cluster file systems have no locks: all build, and one stores.
            if needs_lock:
                raise
        lock.seek(0)
        listing = lock.readline().rstrip()
        if arrays := _load(folder, name, listing):
            if _content(folder / f"{name}.json") not in (None, listing):
                _publish_listing(folder, name, listing)
            return arrays
        arrays = build()
        checksums = _checksums(arrays)
        for key, array in arrays.items():
            is_right = partial(_holds, checksum=checksums[key])
            _publish(_array_path(folder, name, key), partial(np.save, arr=array), is_right)
        listing = json.dumps(checksums).encode()
        _publish_listing(folder, name, listing)
        lock.truncate(0)
        lock.write(listing + b"\n")
    # Mapped files are shared by the processes of a host, and can be paged out.
    return _load(folder, name, listing) or arrays


def _publish_listing(folder: Path, name: str, listing: bytes) -> None:
    path = folder / f"{name}.json"
    _publish(path, lambda file: file.write(listing), lambda _: _content(path) == listing)


def _publish(
    path: Path, write: Callable[[BinaryIO], object], is_right: Callable[[Path], bool]
) -> None:
    """Create a file, or replace a wrong one. On NFS, a replaced file goes stale for its readers.

    It is not synced, which would be most of a large blend's start. The checksums cover a power cut.
    """
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with scratch.open("wb") as file:
            write(file)
        try:
            os.link(scratch, path)  # the server decides whether the name is free
        except OSError:  # it is taken, or the file system has no hard links
            if not is_right(path):
                scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _load(folder: Path, name: str, listing: bytes | None) -> Arrays | None:
    """The arrays whose checksums `listing` gives, unless any is missing or corrupt."""
    try:
        checksums = json.loads(listing or b"")
        arrays = {key: _mapped(_array_path(folder, name, key)) for key in checksums}
    except Exception:  # NumPy parses a header as Python, so corruption there raises anything
        return None
    return arrays if _checksums(arrays) == checksums else None


def _holds(path: Path, checksum: str) -> bool:
    try:
        return _checksum(_mapped(path)) == checksum
    except Exception:
        return False


def _mapped(path: Path) -> np.ndarray:
    """An .npy file's array. `np.load` would keep the file open."""
    content = map_file(path, may_copy=True)
    head = io.BytesIO(content[:_NPY_HEADER_BYTES].tobytes())
    np.lib.format.read_magic(head)
    shape, _, dtype = np.lib.format.read_array_header_1_0(head)
    return content[head.tell() :].view(dtype).reshape(shape)


def _array_path(folder: Path, name: str, key: str) -> Path:
    return folder / f"{name}_{key}_idx.npy"


def _checksums(arrays: Arrays) -> dict[str, str]:
    return {key: _checksum(array) for key, array in arrays.items()}


def _checksum(array: np.ndarray) -> str:
    return f"{array.dtype.str} {xxhash.xxh3_64_hexdigest(array.data)}"
