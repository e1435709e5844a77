"""Cutting a file into blocks of unparsed bytes, so that other processes can do the parsing."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from megatron.data.corpus.archives import Members, tar_members, zip_members
from megatron.data.corpus.files import DECOMPRESSORS, UNSUPPORTED, Format, format_of
from megatron.errors import UserError

BLOCK_BYTES = 1 << 19  # at most the smallest limit, so only a block's last line can pass that


class Block(NamedTuple):
    """Whole JSON lines, Arrow rows, one document, or the message of a fault in the file."""

    kind: Literal["lines", "rows", "text", "fault"]
    source: str
    data: bytes
    first: int = 1
    """The number of its first line or row."""


def fault(message: str) -> Block:
    return Block("fault", "", message.encode(errors="backslashreplace"))


def too_large(place: str, max_mib: int) -> str:
    return f"{place}: the document is over {max_mib} MiB. Split it, or raise --max-line-mib"


class BlockReader(NamedTuple):
    keys: Sequence[str]
    max_mib: int
    optional_keys: Sequence[str] = ()

    def read(self, path: Path) -> Iterator[tuple[Block, int]]:
        """At least one block, each with the bytes of the file that have been read so far."""
        is_empty = True
        try:
            with path.open("rb") as file:
                for block in self._blocks(str(path), format_of(path.name), file):
                    is_empty = is_empty and block.kind == "lines" and not block.data.strip()
                    yield block, file.tell() if file.seekable() else 0
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        if is_empty:
            yield fault(f"{path} holds no documents. Leave it out"), 0

    def _blocks(self, source: str, form: Format | None, file: IO[bytes]) -> Iterator[Block]:
        if form is None:
            yield fault(f"{source} {UNSUPPORTED}")
            return
        try:
            stream = DECOMPRESSORS[form.compression](file)
            match form.kind:
                case "lines":
                    yield from self._lines(source, _UpToDamage(stream, file))
                case "text":
                    yield self._text(source, _UpToDamage(stream, file))
                case "tar":
                    yield from self._members(source, tar_members(stream))
                case "zip":
                    yield from self._members(source, zip_members(stream))
                case "parquet" | "arrow":
                    yield from self._rows(source, form, stream)
        except Exception as error:
            yield _damage(source, error)

    def _lines(self, source: str, readable: "_UpToDamage") -> Iterator[Block]:
        limit, number = self.max_mib << 20, 1
        reader = io.BufferedReader(readable, 1 << 16)
        while data := reader.read(BLOCK_BYTES):
            start = data.rfind(b"\n") + 1
            last = data[start:] + reader.readline(limit + 1 - (len(data) - start))
            is_whole = len(last) <= limit and (last.endswith(b"\n") or not readable.error)
            data = b"".join([memoryview(data)[:start], last if is_whole else b""])
            yield Block("lines", source, data, number)
            number += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            if len(last) > limit:
                yield fault(too_large(f"{source}, line {number}", self.max_mib))
                while last and not last.endswith(b"\n"):
                    last = reader.readline(BLOCK_BYTES)
                number += 1
        if readable.error:
            yield _damage(f"{source}, line {number}", readable.error)

    def _text(self, source: str, stream: "_UpToDamage") -> Block:
        data = bytearray()
        while chunk := stream.read(BLOCK_BYTES):
            data += chunk
            if len(data) > self.max_mib << 20:
                return fault(too_large(source, self.max_mib))
        return _damage(source, stream.error) if stream.error else Block("text", source, bytes(data))

    def _members(self, source: str, members: Members) -> Iterator[Block]:
        # In a.jsonl.zst.tar, members need no ending of their own.
        usual = format_of(Path(source).stem)
        usual = usual if usual and usual.kind == "lines" else Format("text")
        for name, file in members:
            member, place = PurePosixPath(name), f"{source}, member {name}"
            if member.name.startswith(("._", ".DS_Store")):  # macOS adds these
                continue
            form = format_of(member.name) or usual
            if form.kind in ("lines", "text"):
                yield from self._blocks(place, form, file)
            else:
                yield fault(f"{place} cannot be read inside an archive. Unpack it")

    def _rows(self, source: str, form: Format, file: IO[bytes]) -> Iterator[Block]:
        from megatron.data.corpus import tables  # pyarrow is slow to import

        wanted = list(dict.fromkeys([*self.keys, *self.optional_keys]))
        if form.kind == "parquet":
            columns, batches = tables.parquet_batches(file, wanted, BLOCK_BYTES)
        else:
            columns, batches = tables.arrow_batches(file)
        if missing := [key for key in self.keys if key not in columns]:
            yield fault(f'{source} has no column "{missing[0]}", only {columns}. Set --jsonl-keys')
            return
        number = 1
        try:
            for rows, data in tables.serialized(batches, wanted, BLOCK_BYTES):
                yield Block("rows", source, data, number)
                number += rows
        except Exception as error:
            yield _damage(f"{source}, row {number}", error)


def _damage(place: str, error: Exception) -> Block:
    """Decoders raise almost anything on bad bytes. A failing machine is not the file's fault."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        raise error
    reason = str(error).strip().partition("\n")[0]
    return fault(f"{place}: cannot read the file ({reason}). Fetch it again")


class _UpToDamage(io.RawIOBase):
    """Ends where its stream fails. A buffered read would lose the lines just before that."""

    def __init__(self, stream: io.BufferedIOBase, under: IO[bytes]) -> None:
        self._stream, self._under = stream, under
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = 0 if self.error else self._stream.readinto1(buffer)
            # xz and bzip2 take a later stream that starts badly for the file's end.
            if not (size or self.error) and self._under.read(1):
                raise EOFError("data follows the last whole stream")
            return size
        except Exception as error:
            self.error = error
            return 0
