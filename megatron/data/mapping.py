"""Memory maps that keep no file open, so that a blend can have thousands of files."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from weakref import WeakSet

import numpy as np

from megatron.errors import UserError

_LINUX_MAP_LIMIT = 65530
_SHARE_FOR_OPTIONAL_MAPS, _SHARE_FOR_ALL_MAPS = 0.5, 0.9  # PyTorch and NCCL need maps too

# Before Python 3.13, an `mmap.mmap` holds a file descriptor. Its `madvise` also holds the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """The owner of a read-only map, which lasts as long as any array that views it."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self._unmap = address, size, _libc.munmap
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._unmap(self._address, self._size)


_mappings: WeakSet[_Mapping] = WeakSet()


@cache
def map_limit() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return _LINUX_MAP_LIMIT


def map_file(path: str | Path, may_copy: bool = False) -> np.ndarray:
    """A file's bytes. With `may_copy` they are read instead, if they are few or maps run short."""
    with Path(path).open("rb", buffering=0) as file:
        size, share = os.fstat(file.fileno()).st_size, len(_mappings) / map_limit()
        if not size or (may_copy and (size < mmap.PAGESIZE or share >= _SHARE_FOR_OPTIONAL_MAPS)):
            return np.frombuffer(file.read(), np.uint8)
        if share >= _SHARE_FOR_ALL_MAPS:
            raise UserError(
                f"cannot map {path}: the token files need more than the {map_limit():,} memory "
                "maps that vm.max_map_count allows. Raise it, or join files with deepy merge-data"
            )
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno() or errno.ENOMEM
        raise OSError(number, os.strerror(number))
    mapping = _Mapping(address, size)
    _mappings.add(mapping)
    return np.asarray(mapping)


def prefetch(views: Iterable[np.ndarray]) -> None:
    """Ask for just these pages, all at once.

    Left to page faults, they come one at a time, each with a hundred times as much around it.
    """
    for view in views:
        address = view.ctypes.data
        into_page = address % mmap.PAGESIZE
        _libc.madvise(address - into_page, into_page + view.nbytes, mmap.MADV_WILLNEED)
