"""Telling a corrupt file from one that is only unreachable."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.errors import UserError
from megatron.storage.paths import Location

CorruptCheckpoints = dict[str, str]
"""What is wrong in a run's folder, by the name of the step's folder, or `latest`."""

_SIGNS_OF_CORRUPTION = (errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)


class CorruptionError(UserError):
    """A checkpoint's file is corrupt, so a resume falls back to an earlier step."""

    def __init__(self, folder_name: str, fault: str) -> None:
        super().__init__(folder_name, fault)
        self.folder_name = folder_name
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault}. Restore it from a copy, or load an earlier step."


def corrupt(folder: Location, file_name: str, reason: str) -> CorruptionError:
    return CorruptionError(folder.name, f"{folder / file_name} is corrupt: {reason}")


@contextmanager
def reading(folder: Location, file_name: str) -> Iterator[None]:
    """Wrap a read, and raise `CorruptionError` only for corruption, not for a permission error."""
    try:
        yield
    except FileNotFoundError:
        raise corrupt(folder, file_name, "it is missing") from None
    except (ValueError, EOFError) as error:
        raise corrupt(folder, file_name, str(error)) from None
    except OSError as error:
        if error.errno in _SIGNS_OF_CORRUPTION and _is_reachable(folder):
            raise corrupt(folder, file_name, f"it cannot be read: {error.strerror}") from None
        raise UserError(f"cannot read {folder / file_name}: {error.strerror}") from None


def _is_reachable(folder: Location) -> bool:
    """Whether the file system answers. A bad sector and a lost server give the same errno."""
    try:
        return isinstance(folder, Path) and bool(os.statvfs(folder.parent))  # never cached
    except OSError:
        return False
