"""Writing files so that a kill or a power cut leaves the old content or the new, whole."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron.errors import UserError

SCRATCH_ENDING = ".deepy.partial"
_LOCK = "lock"


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "deepy")  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        replace_durably(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def replace_durably(draft: Path, path: Path) -> None:
    """Rename a finished file. One that it replaces passes on its permissions."""
    sync(draft)
    with suppress(OSError):  # there is none, or the file system has no permissions
        shutil.copymode(path, draft)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def locked(folder: Path, output: object) -> Iterator[None]:
    """Create a folder for unfinished work, and keep other commands out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"another job is writing {output}. Wait for it, or name another output"
                ) from None
        yield


@contextmanager
def scratch_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder beside a command's output, and remove it afterwards.

    What a killed command left for the same output is removed first.
    """
    outer = output.with_name(f".{output.name}{SCRATCH_ENDING}")
    folder, is_ours = outer / "work", False
    try:
        with locked(outer, output):
            is_ours = True
            # `replacing` and earlier releases give their scratch files random names.
            leftover = re.compile(rf"\.{re.escape(output.name)}\.[a-z0-9_]{{8}}\.partial")
            for path in [
                folder,
                *(p for p in outer.parent.iterdir() if leftover.fullmatch(p.name)),
            ]:
                _remove(path)
            folder.mkdir()
            try:
                yield folder
            finally:
                _remove(folder)
    finally:
        if is_ours:  # only now, since NFS cannot remove the folder of an open file
            with suppress(OSError):
                (outer / _LOCK).unlink()
                outer.rmdir()


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def check_writable(path: Path, key: str) -> None:
    """Before the work, so that none is lost to a mistyped name."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir():
        raise UserError(f"{key}: {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise UserError(f"{key}: {path} is a device or a pipe. Name a plain file.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{key}: cannot write {path} under {folder}. Name another place.")
