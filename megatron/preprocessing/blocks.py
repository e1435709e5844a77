"""Cutting a file into blocks of unparsed bytes, so that other processes can do the parsing."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from megatron.errors import UserError
from megatron.preprocessing import skips
from megatron.preprocessing.formats import (
    DECOMPRESSORS,
    UNSUPPORTED,
    Format,
    NamedKind,
    delimited,
    json_array,
    uncompressed_name,
)
from megatron.preprocessing.formats.archives import Member, tar_members, zip_members
from megatron.preprocessing.members import members_to_read
from megatron.preprocessing.records import InputBlock, as_text, parse
from megatron.preprocessing.skips import Skip, too_large

BLOCK_BYTES = 1 << 19  # at most the smallest limit, so only a block's last line can pass that
BLOCK_COST = 1 << 10  # in bytes, so that no number of empty files counts as nothing
_BUFFER_BYTES = 1 << 16
_TAKEN_AS_TEXT = "files were taken as source code or plain text, one document each"


def _block_of(skip: Skip) -> InputBlock:
    message = (skip.message or "").encode(errors="backslashreplace")
    return InputBlock("error" if message else "ignored", skip.place, message, cause=skip.cause)


def _error_block(cause: str, place: str, message: str) -> InputBlock:
    return _block_of(Skip(cause, place, message))


class BlockReader(NamedTuple):
    """A reader that cuts a file of any supported format into blocks."""

    keys: Sequence[str]
    max_mib: int
    optional_keys: Sequence[str] = ()
    stated: NamedKind | None = None
    """The format of all files but archives, whatever their names."""
    reads_hidden_lines: bool = False
    """Read all of an archive's JSON Lines but macOS's `._` files, as earlier releases did."""

    def read(self, source: str, form: Format | None, file: IO[bytes]) -> Iterator[InputBlock]:
        """Yield at least one block."""
        is_empty, only = True, ""
        for block in self._blocks(source, form, file):
            if is_empty and block.kind == "ignored" and block.source != source:
                only = only or f", only {block.cause} ({block.source})"
            else:
                is_empty = is_empty and block.holds_nothing
            yield block
        if is_empty:
            message = f"{source} holds no documents{only}. Leave it out"
            yield _error_block(skips.EMPTY_FILE, source, message)

    def has_keys(self, source: str, form: Format | None, file: IO[bytes]) -> bool | None:
        """Whether the first record has a text or a list under each key. None if it is no record."""
        for block in self._blocks(source, form, file):
            if block.kind != "ignored" and not block.holds_nothing:
                if block.kind in ("lines", "cells", "items"):
                    block = block._replace(data=block.data.lstrip().partition(b"\n")[0])
                records, _, bad = parse(block, self.keys, self.max_mib, lambda value, *_: value)
                if records:
                    return all(isinstance(value, str | bytes | list) for value in records[0])
                return False if bad and bad[0].cause == skips.MISSING_KEY else None
        return None

    def _blocks(self, source: str, form: Format | None, file: IO[bytes]) -> Iterator[InputBlock]:
        if form is None:
            yield _error_block(skips.UNSUPPORTED_FILE, source, f"{source} {UNSUPPORTED}")
            return
        try:
            stream = DECOMPRESSORS[form.compression](file)
            match form.kind:
                case "text" | "unknown":
                    yield self._text(source, form, _WholeStream(stream, file))
                case "jsonl":
                    yield from self._lines(source, _WholeStream(stream, file))
                case "json":
                    buffered = io.BufferedReader(_WholeStream(stream, file), _BUFFER_BYTES)
                    if json_array.OPENING.match(buffered.peek()):
                        items = json_array.items_as_json(source, buffered, self.max_mib)
                        yield from self._joined(InputBlock("items", source, b""), items)
                    else:
                        yield from self._lines(source, buffered)
                case "csv" | "tsv" | "raw-tsv":
                    buffered = io.BufferedReader(_WholeStream(stream, file), _BUFFER_BYTES)
                    options = form.kind, self.keys, self.optional_keys, self.max_mib << 20
                    rows = delimited.rows_as_json(source, buffered, *options)
                    yield from self._joined(InputBlock("cells", source, b""), rows)
                case "tar":
                    yield from self._members(source, tar_members(stream))
                case "zip":
                    yield from self._members(source, zip_members(stream))
                case "parquet" | "arrow":
                    yield from self._rows(source, form, stream)
        except Exception as error:
            yield _corruption(source, error)

    def _lines(self, source: str, stream: Any) -> Iterator[InputBlock]:
        limit, number, readable = self.max_mib << 20, 1, _ReadUntilError(stream.readinto1)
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

    def _joined(self, block: InputBlock, records: Iterable[bytes | Skip]) -> Iterator[InputBlock]:
        """Gather records that were converted to JSON into blocks like `block`."""
        lines: list[bytes] = []
        number, size, limit = 0, 0, self.max_mib << 20

        def gathered(last: int) -> InputBlock:
            return block._replace(data=b"\n".join(lines), first=last + 1 - len(lines))

        try:
            for number, record in enumerate(records, 1):
                if isinstance(record, Skip) or len(record) > limit:
                    yield gathered(number - 1)
                    if isinstance(record, Skip):
                        yield _block_of(record)
                    else:
                        yield self._oversized(block.place(number))
                    lines, size = [], 0
                    continue
                lines.append(record)
                if (size := size + len(record) + 1) >= BLOCK_BYTES:
                    yield gathered(number)
                    lines, size = [], 0
        except Exception as error:
            yield gathered(number)
            yield _corruption(block.place(number + 1), error)
        else:
            yield gathered(number)

    def _text(self, source: str, form: Format, stream: "_WholeStream") -> InputBlock:
        parts, size = [], 0
        while part := stream.read1(_BUFFER_BYTES):  # each call allocates that much
            parts.append(part)
            if form.may_be_binary and len(parts) == 2 and _is_binary(parts[0]):
                return _block_of(Skip(skips.BINARY, source))  # without reading all of it
            if (size := size + len(part)) > self.max_mib << 20:
                return self._oversized(source, form.kind == "unknown")
        cause = _TAKEN_AS_TEXT if form.kind == "unknown" else ""
        block = InputBlock("text", source, b"".join(parts), 1, cause, form.may_be_binary)
        if form.kind == "unknown" and self._is_json_lines(block):
            message = f"{source} holds JSON Lines. Rename it to .jsonl, or set --format jsonl"
            return _error_block(skips.UNSUPPORTED_FILE, source, message)
        return block

    def _is_json_lines(self, block: InputBlock) -> bool:
        """Whether it is records that lost their ending, as `split` and Spark leave them."""
        if not block.data.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
            return False
        line = InputBlock("lines", "", block.data.lstrip().partition(b"\n")[0])
        name = uncompressed_name(block.source)
        has_ending = name.rpartition(".")[2].isalpha() and "." in name
        keys = self.keys if has_ending else ()  # a notebook or a lock file is source code
        return bool(parse(line, keys, self.max_mib).records)

    def _oversized(self, place: str, may_be_records: bool = False) -> InputBlock:
        hint = ". If the file holds records, set --format" if may_be_records else ""
        return _error_block(skips.TOO_LARGE, place, too_large(place, self.max_mib) + hint)

    def _members(self, source: str, members: Iterator[Member]) -> Iterator[InputBlock]:
        options = self.stated, self.reads_hidden_lines, self.has_keys
        for member in members_to_read(source, members, *options):
            if isinstance(member, Skip):
                yield _block_of(member)
                continue
            is_empty = True
            for block in self._blocks(*member):
                is_empty = is_empty and block.holds_nothing
                yield block
            if is_empty:
                yield _block_of(Skip(skips.EMPTY_FILE, member[0]))

    def _rows(self, source: str, form: Format, file: IO[bytes]) -> Iterator[InputBlock]:
        from megatron.preprocessing.formats import tables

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


def _is_binary(start: bytes) -> bool:
    try:
        as_text(codecs.getincrementaldecoder("utf-8")().decode(start), "")
    except ValueError:
        return True
    return False


def _corruption(place: str, error: Exception) -> InputBlock:
    """An error block for whatever a decoder raised.

    A failure of the memory, the disk or the store is raised again: `--skip-bad` must not skip it.
    """
    if isinstance(error, MemoryError | UserError) or getattr(error, "errno", None):
        raise error
    reason = str(error).strip().partition("\n")[0]
    message = f"{place}: cannot read the file ({reason}). Fetch it again"
    return _error_block(skips.CORRUPT, place, message)


class _WholeStream(io.RawIOBase):
    """A decompressed stream that raises if it ends before the file under it does.

    xz and bzip2 take a later stream that starts badly for the file's end.
    """

    def __init__(self, stream: io.BufferedIOBase, under: IO[bytes]) -> None:
        self._stream, self._under = stream, under

    def readable(self) -> bool:
        return True

    def read1(self, size: int) -> bytes:
        return self._stream.read1(size) or self._end()

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(buffer) or len(self._end())

    readinto1 = readinto

    def _end(self) -> bytes:
        if self._under.read(1):
            raise EOFError("data follows the last whole stream")
        return b""


class _ReadUntilError(io.RawIOBase):
    """A stream that ends at its first error. A buffered read would lose the lines before it."""

    def __init__(self, readinto: Callable[[Any], int]) -> None:
        self._readinto = readinto
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.error else self._readinto(buffer)
        except Exception as error:
            self.error = error
            return 0
