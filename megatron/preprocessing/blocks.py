"""Cutting a file into blocks of unparsed bytes, so that other processes can do the parsing."""

import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from megatron.errors import UserError
from megatron.preprocessing import skips
from megatron.preprocessing.files import (
    DECOMPRESSORS,
    UNSUPPORTED,
    Format,
    Members,
    format_of,
    holds_records,
    is_description,
    may_be_text,
    tar_members,
    zip_members,
)

BLOCK_BYTES = 1 << 19  # at most the smallest limit, so only a block's last line can pass that
BLOCK_COST = 1 << 10  # in bytes, so that no number of empty files counts as nothing
_BUFFER_BYTES = 1 << 16
LOOKAHEAD_BYTES = 16 << 20
"""The bytes past an archive's README that are searched for records that it may describe."""

_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')

_Parts = tuple[str, ...]
"""The path of a member or a folder in an archive."""


class InputBlock(NamedTuple):
    """Whole JSON lines, Arrow rows, one document, an error message, or an ignored member."""

    kind: Literal["lines", "rows", "text", "error", "ignored"]
    source: str
    data: bytes
    first: int = 1
    """The number of its first line or row."""
    cause: str = ""
    """The summary's heading for an error or an ignored member."""

    @property
    def holds_nothing(self) -> bool:
        return self.kind == "lines" and not self.data.strip()


def _error_block(cause: str, place: str, message: str) -> InputBlock:
    return InputBlock("error", place, message.encode(errors="backslashreplace"), cause=cause)


def _ignored(cause: str, place: str) -> InputBlock:
    return InputBlock("ignored", place, b"", cause=cause)


def _unsupported(place: str) -> InputBlock:
    return _error_block(skips.UNSUPPORTED_FILE, place, f"{place} {UNSUPPORTED}")


def too_large(place: str, max_mib: int) -> str:
    return f"{place}: the document is over {max_mib} MiB. Split it, or raise --max-line-mib"


class BlockReader(NamedTuple):
    """A reader that cuts a file of any supported format into blocks."""

    keys: Sequence[str]
    max_mib: int
    optional_keys: Sequence[str] = ()
    reads_hidden_lines: bool = False
    """Read all of an archive's JSON Lines but macOS's `._` files, as earlier releases did."""

    def read(self, path: Path, is_unnamed_text: bool = False) -> Iterator[tuple[InputBlock, int]]:
        """Yield at least one block, each with the number of the file's bytes read so far."""
        is_empty, only = True, ""
        form = Format("unknown") if is_unnamed_text else format_of(path.name)
        try:
            with path.open("rb") as file:
                for block in self._blocks(str(path), form, file):
                    if is_empty and block.kind == "ignored":
                        only = only or f", only {block.cause} ({block.source})"
                    else:
                        is_empty = is_empty and block.holds_nothing
                    yield block, file.tell() if file.seekable() else 0
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        if is_empty:
            message = f"{path} holds no documents{only}. Leave it out"
            yield _error_block(skips.EMPTY_FILE, str(path), message), 0

    def _blocks(self, source: str, form: Format | None, file: IO[bytes]) -> Iterator[InputBlock]:
        if form is None:
            yield _unsupported(source)
            return
        try:
            stream = DECOMPRESSORS[form.compression](file)
            match form.kind:
                case "lines":
                    yield from self._lines(source, _ReadUntilError(stream, file))
                case "text":
                    yield self._text(source, _ReadUntilError(stream, file))
                case "unknown":  # `split` and Spark leave JSON Lines without an ending
                    block = self._text(source, _ReadUntilError(stream, file))
                    yield _unsupported(source) if _JSON_OBJECT.match(block.data) else block
                case "tar":
                    yield from self._members(source, tar_members(stream))
                case "zip":
                    yield from self._members(source, zip_members(stream))
                case "parquet" | "arrow":
                    yield from self._rows(source, form, stream)
        except Exception as error:
            yield _corruption(source, error)

    def _lines(self, source: str, readable: "_ReadUntilError") -> Iterator[InputBlock]:
        limit, number = self.max_mib << 20, 1
        reader = io.BufferedReader(readable, _BUFFER_BYTES)
        while data := reader.read(BLOCK_BYTES):
            start = data.rfind(b"\n") + 1
            last = data[start:] + reader.readline(limit + 1 - (len(data) - start))
            is_whole = len(last) <= limit and (last.endswith(b"\n") or not readable.error)
            data = b"".join([memoryview(data)[:start], last if is_whole else b""])
            yield InputBlock("lines", source, data, number)
            number += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            if len(last) > limit:
                yield self._oversized(f"{source}, line {number}")
                while last and not last.endswith(b"\n"):
                    last = reader.readline(BLOCK_BYTES)
                number += 1
        if readable.error:
            yield _corruption(f"{source}, line {number}", readable.error)

    def _text(self, source: str, stream: "_ReadUntilError") -> InputBlock:
        data = bytearray()
        while chunk := stream.read(_BUFFER_BYTES):  # each call allocates that much
            data += chunk
            if len(data) > self.max_mib << 20:
                return self._oversized(source)
        if stream.error:
            return _corruption(source, stream.error)
        return InputBlock("text", source, bytes(data))

    def _oversized(self, place: str) -> InputBlock:
        return _error_block(skips.TOO_LARGE, place, too_large(place, self.max_mib))

    def _members(self, source: str, members: Members) -> Iterator[InputBlock]:
        """An archive's blocks. READMEs and unknown files above records are no documents."""
        held: deque[tuple[_Parts | None, InputBlock]] = deque()
        held_bytes = 0
        described: set[_Parts] = set()
        data_sets: set[_Parts] = set()

        def settled(member: _Parts | None, block: InputBlock) -> InputBlock:
            if member is None:
                return block
            if not is_description(member[-1]):
                return _unsupported(block.source) if member[:-1] in data_sets else block
            is_described = member[:-1] in described
            return _ignored(skips.DESCRIPTION, block.source) if is_described else block

        try:
            for member, block in self._member_blocks(source, members):
                if block.kind == "lines":
                    folders = [member[:depth] for depth in range(len(member))]
                    described.update(folders)
                    data_sets.update(folders if holds_records(member[-1]) else ())
                is_undecided = (block.kind != "ignored" and is_description(member[-1])) or (
                    block.kind == "text" and not format_of(member[-1])
                )
                held.append((member if is_undecided else None, block))
                held_bytes += len(block.data) + BLOCK_COST
                while held and (held[0][0] is None or held_bytes > LOOKAHEAD_BYTES):
                    held_bytes -= len(held[0][1].data) + BLOCK_COST
                    yield settled(*held.popleft())
        except Exception as error:
            held.append((None, _corruption(source, error)))
        yield from (settled(*each) for each in held)

    def _member_blocks(self, source: str, members: Members) -> Iterator[tuple[_Parts, InputBlock]]:
        # In a.jsonl.zst.tar, members need no ending of their own.
        usual = format_of(Path(source).stem)
        usual = usual if usual and usual.kind == "lines" else None
        counted = set()
        for name, file in members:
            # Some Windows tools write backslashes. pathlib is too slow for millions of members.
            *folders, last = name.replace("\\", "/").split("/")
            member = (*(folder for folder in folders if folder != "."), last)
            place, form = f"{source}, member {name}", format_of(member[-1])
            holds_lines = form and form.kind == "lines" and not last.startswith("._")
            if not (self.reads_hidden_lines and holds_lines) and (ignored := _ignored_part(member)):
                if ignored not in counted:  # a hidden folder counts once
                    counted.add(ignored)
                    yield member, _ignored(ignored[0], f"{source}, member {ignored[1]}")
            elif file is None:
                yield member, _ignored(skips.REPEATED, place)
            elif not form and is_description(member[-1]):
                yield member, _ignored(skips.DESCRIPTION, place)
            elif not form or form.kind in ("lines", "text"):
                is_empty = True
                form = form or usual or (Format("unknown") if may_be_text(last) else None)
                for block in self._blocks(place, form, file):
                    is_empty = is_empty and block.holds_nothing
                    yield member, block
                if is_empty:
                    yield member, _ignored(skips.EMPTY_FILE, place)
            else:
                message = f"{place} cannot be read inside an archive. Unpack it"
                yield member, _error_block(skips.UNSUPPORTED_FILE, place, message)

    def _rows(self, source: str, form: Format, file: IO[bytes]) -> Iterator[InputBlock]:
        from megatron.preprocessing import tables

        wanted = list(dict.fromkeys([*self.keys, *self.optional_keys]))
        if form.kind == "parquet":
            columns, batches = tables.parquet_batches(file, wanted, BLOCK_BYTES)
        else:
            columns, batches = tables.arrow_batches(file)
        if missing := [key for key in self.keys if key not in columns]:
            message = f'{source} has no column "{missing[0]}", only {columns}. Set --jsonl-keys'
            yield _error_block(skips.MISSING_KEY, source, message)
            return
        number = 1
        try:
            for rows, data in tables.serialized(batches, wanted, BLOCK_BYTES):
                yield InputBlock("rows", source, data, number)
                number += rows
        except Exception as error:
            yield _corruption(f"{source}, row {number}", error)


def _ignored_part(parts: Sequence[str]) -> tuple[str, str] | None:
    """The cause for ignoring a member, and the path of the file or folder that has it."""
    for depth, part in enumerate(parts, 1):
        if part != ".." and (cause := skips.cause_to_ignore(part, depth < len(parts))):
            return cause, "/".join(parts[:depth])
    return None


def _corruption(place: str, error: Exception) -> InputBlock:
    """An error block for whatever a decoder raised. Memory and system errors are raised again."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        raise error
    reason = str(error).strip().partition("\n")[0]
    message = f"{place}: cannot read the file ({reason}). Fetch it again"
    return _error_block(skips.CORRUPT, place, message)


class _ReadUntilError(io.RawIOBase):
    """A stream that ends at its first error. A buffered read would lose the lines before it."""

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
