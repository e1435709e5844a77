"""Telling a corrupt file from one that is only out of reach."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.errors import UserError
from megatron.storage.paths import Location

Faults = dict[str, str]
"""What is wrong in a run's folder, by the name of the step's folder, or `latest`."""

_SIGNS_OF_CORRUPTION = (errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)


class CorruptionError(UserError):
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
    """A file that may not be read, say, is no reason to throw the steps up to it away."""
    try:
        yield
    except FileNotFoundError:
        raise corrupt(folder, file_name, "it is missing") from None
    except (ValueError, EOFError) as error:
        raise corrupt(folder, file_name, str(error)) from None
    except OSError as error:
        if error.errno in _SIGNS_OF_CORRUPTION and _is_in_reach(folder):
            raise corrupt(folder, file_name, f"it cannot be read: {error.strerror}") from None
        raise UserError(f"cannot read {folder / file_name}: {error.strerror}") from None


def _is_in_reach(folder: Location) -> bool:
    """A bad sector and a server that is away give the same error. No cache answers `statvfs`."""
    try:
        return isinstance(folder, Path) and bool(os.statvfs(folder.parent))
    except OSError:
        return False


damaged = corrupt  # TODO(rename)
