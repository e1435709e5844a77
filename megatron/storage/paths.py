"""Checkpoint locations: a local path, or a URL that `fsspec` opens."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from megatron.errors import UserError
from megatron.installation import install_command
from megatron.runtime import heartbeat
from megatron.storage.atomic import replacing, sync
from megatron.storage.credentials import NO_CREDENTIALS, holds_credential, without_credentials

_BYTES_IN_A_REQUEST = 32 * 2**20
_REQUESTS_AT_ONCE = 16
# NFS, Lustre and FUSE report these during an outage. Object stores' clients retry themselves.
_TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.ENOTCONN)
_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 15)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def is_url(text: str) -> bool:
    return "://" in text


@dataclass(frozen=True)
class RemotePath:
    """The part of `Path` that checkpoints use. It avoids fsspec calls that expand globs."""

    store: Any = field(compare=False, repr=False)
    key: str
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=f"{self.key}/{name}", url=f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.rpartition("/")[0], url=self.url.rpartition("/")[0])

    def resolve(self) -> "RemotePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        if "s3" not in self.store.protocol:  # there it would try to create the bucket
            with self.client() as store:
                store.makedirs(self.key, exist_ok=True)

    def read_bytes(self) -> bytes:
        with self.client() as store:
            return store.cat_file(self.key)

    def write_bytes(self, content: bytes) -> None:
        with self.client() as store:
            store.pipe_file(self.key, content)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self.client() as store:
            store.rm_file(self.key)

    def copy_tree(self, target: "RemotePath") -> None:
        """Copy a folder within the store, so that nothing is downloaded."""

        def copy(name: str) -> None:
            (target / name).parent.mkdir()
            with self.client() as store:
                store.cp_file((self / name).key, (target / name).key)

        self._for_each_file(copy)

    def remove_tree(self) -> None:
        self._for_each_file(lambda name: (self / name).unlink())
        with self.client() as store:  # some stores have real folders
            for folder, _, _ in reversed(list(store.walk(self.key))):
                with suppress(OSError):
                    store.rmdir(folder)

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Yield the fsspec client. Its errors become `UserError`, and never a missing file."""
        try:
            with heartbeat.phase("storage"):
                self.store.invalidate_cache()
                yield self.store
        except FileNotFoundError:
            raise
        except Exception as error:  # each store's client has errors of its own
            reason = without_credentials(f"{type(error).__name__}: {error}")
            raise UserError(
                f"cannot use {self} ({reason}). Check the URL, the network and the credentials."
            ) from None

    def _for_each_file(self, action: Callable[[str], None]) -> None:
        with self.client() as store:
            names = [key.removeprefix(f"{self.key}/") for key in store.find(self.key)]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(action, names))


Location = Path | RemotePath


def locate(text: str) -> Location:
    if not is_url(text):
        return Path(text)
    if holds_credential(text):
        raise UserError(f"{NO_CREDENTIALS}.")
    import fsspec

    try:
        store, key = fsspec.url_to_fs(text.rstrip("/"))
    except (ImportError, ValueError) as error:
        remedy = f". Run: {install_command('s3')}" if text.startswith("s3") else ""
        raise UserError(f"{text}: {error}{remedy}") from None
    return Path(key) if "file" in store.protocol else RemotePath(store, key, text.rstrip("/"))


def _with_retries(read: Callable[_P, _T]) -> Callable[_P, _T]:
    """Retry transient I/O errors: the outage that caused a restart is often not over yet."""

    @wraps(read)
    @heartbeat.phase("storage")
    def retrying(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for pause in _SECONDS_BETWEEN_TRIES:
            try:
                return read(*args, **kwargs)
            except OSError as error:
                if error.errno not in _TRANSIENT_ERRORS:
                    raise
            time.sleep(pause)
        return read(*args, **kwargs)

    return retrying


def names_in(folder: Location) -> set[str]:
    """The names in a folder, or none if it does not exist."""
    try:
        if isinstance(folder, Path):
            return _names_on_disk(folder)
        with folder.client() as store:
            keys = {key.rstrip("/") for key in store.ls(folder.key, detail=False)}
        return {key.rpartition("/")[2] for key in keys - {folder.key}}
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from None


@_with_retries
def _names_on_disk(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


@_with_retries
def content_of(path: Location) -> bytes:
    return path.read_bytes()


@_with_retries
def size_of(path: Location) -> int:
    if isinstance(path, Path):
        return path.stat().st_size
    with path.client() as store:
        return store.size(path.key)


@_with_retries
def read_into(path: Location, start: int, target: memoryview) -> None:
    """Fill `target` from offset `start`. No mmap: a failing disk would then raise SIGBUS."""
    if isinstance(path, Path):
        with path.open("rb") as file:
            file.seek(start)
            filled = file.readinto(target)
    else:
        filled = 0
        for at in range(0, len(target), _BYTES_IN_A_REQUEST):
            stop = min(at + _BYTES_IN_A_REQUEST, len(target))
            with path.client() as store:
                content = store.cat_file(path.key, start=start + at, end=start + stop)
            target[at : at + len(content)] = content
            filled += len(content)
            heartbeat.add_remote_bytes(len(content))
    if filled != len(target):
        raise EOFError("it is cut short")


@heartbeat.phase("storage")
def write_durably(path: Location, parts: Iterable[bytes | memoryview]) -> None:
    if isinstance(path, Path):
        with path.open("wb") as file:
            file.writelines(parts)
        sync(path)
        return
    with path.client() as store, store.open(path.key, "wb") as upload:
        for part in parts:
            for at in range(0, len(part), _BYTES_IN_A_REQUEST):  # it copies what it is given
                chunk = part[at : at + _BYTES_IN_A_REQUEST]
                upload.write(chunk)
                heartbeat.add_remote_bytes(len(chunk))


@heartbeat.phase("storage")
def replace_content(path: Location, content: bytes) -> None:
    """Replace a file's content atomically."""
    if isinstance(path, Path):
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    else:
        path.write_bytes(content)
