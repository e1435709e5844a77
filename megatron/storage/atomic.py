"""Atomic writes: a kill or a power cut leaves either the old content or the new."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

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
    """Rename a finished file, keeping the permissions of the file that it replaces."""
    sync(draft)
    with suppress(OSError):  # there is none, or the file system has no permissions
        shutil.copymode(path, draft)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def locked(folder: Path, output: object) -> Iterator[None]:
    """Create a folder for unfinished work, and keep other commands out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:  # no soft lock, which would outlive a killed job
            held.enter_context(FileLock(folder / _LOCK, blocking=False, fallback_to_soft=False))
        except Timeout:
            text = f"another job is writing {output}. Wait for it, or name another output"
            raise UserError(text) from None
        except OSError:  # some cluster file systems have no locks
            pass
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
            leftovers = [path for path in outer.parent.iterdir() if leftover.fullmatch(path.name)]
            for path in [folder, *leftovers]:
                _remove(path)
            folder.mkdir()
            try:
                yield folder
            finally:
                _remove(folder)
    finally:
        if is_ours:  # only now, since NFS cannot remove the folder of an open file
            with suppress(OSError):
                (outer / _LOCK).unlink(missing_ok=True)
                outer.rmdir()


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def check_writable(path: Path, key: str) -> None:
    """Raise `UserError` if `path` cannot be written. Call it before the work that it would lose."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir():
        raise UserError(f"{key}: {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise UserError(f"{key}: {path} is a device or a pipe. Name a plain file.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{key}: cannot write {path} under {folder}. Name another place.")
