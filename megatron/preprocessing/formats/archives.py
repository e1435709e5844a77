"""The members of zip and tar archives."""

import io
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple


class Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None
    """The open file, which is valid until the next member. A link has none."""


def zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield Member(member.filename, 0, None)
            elif not member.is_dir():
                with archive.open(member) as content:
                    yield Member(member.filename, member.file_size, content)


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if missing or corrupt, which `tarfile` takes for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None


def tar_members(stream: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if not member.isdir():
                content = archive.extractfile(member) if member.isfile() else None
                yield Member(member.name, member.size, content)
        # Only at the end of its stream does a decompressor compare the checksum.
        while padding := archive.fileobj.read(tarfile.RECORDSIZE):
            if any(padding):
                raise tarfile.ReadError("data follows the archive's end")


class CopiedMember:
    """A member's content in memory, with the error that ended it, if any."""

    def __init__(self, content: Any) -> None:
        parts, self._error = [], None
        try:
            while part := content.read1(1 << 16):
                parts.append(part)
        except Exception as error:
            self._error = error
        self._data = b"".join(parts)

    def open(self) -> IO[bytes]:
        if self._error:
            return io.BufferedReader(_FailingAtEnd(self._data, self._error))
        return io.BytesIO(self._data)


class _FailingAtEnd(io.RawIOBase):
    def __init__(self, data: bytes, error: Exception) -> None:
        self._data, self._error = io.BytesIO(data), error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._data.readinto(buffer):
            return size
        raise self._error
