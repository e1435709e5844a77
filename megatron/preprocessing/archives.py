"""The files in an archive, in its order. Nothing is unpacked to the disk."""

import stat
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

Members = Iterator[tuple[str, IO[bytes] | None]]
"""Each file's name and content. A link has none."""


def zip_members(file: IO[bytes]) -> Members:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield member.filename, None
            elif not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or broken header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None


def tar_members(stream: IO[bytes]) -> Members:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if not member.isdir():
                yield member.name, archive.extractfile(member) if member.isfile() else None
        # Only at the end of its stream does a decompressor compare the checksum.
        while padding := archive.fileobj.read(tarfile.RECORDSIZE):
            if any(padding):
                raise tarfile.ReadError("data follows the archive's end")
