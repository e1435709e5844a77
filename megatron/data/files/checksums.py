"""Checksums and verification of whole token files."""

import logging
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from megatron.data.cache import cache_beside
from megatron.data.files.token_file import OFFSET, TokenFile, chunks, record_path
from megatron.data.files.token_record import TokenRecord, read_record
from megatron.errors import UserError

SMALL_FILE_BYTES = 1 << 22  # quicker to read than to look up in the cache
ANNOUNCED_BYTES = 1 << 30
PROGRESS_SECONDS = 30
BLOCK_BYTES = 1 << 20

logger = logging.getLogger(__name__)


class Checksums:
    """The CRC-32 of each `.bin`, which is read only when its size or its times are new.

    `known` maps versions of files to their checksums, and is what a data plan stores. A run that
    knows none trusts the record of a file that is no newer than the record.
    """

    def __init__(self, cache_path: str | None, known: Mapping[str, int] | None = None) -> None:
        self.cache_path, self._known = cache_path, known
        self.found: dict[str, int] = {}
        """The same mapping, for the files that were asked about."""
        self._last_report = time.monotonic()

    def of(self, file: TokenFile) -> int:
        version = xxhash.xxh3_128_hexdigest(f"{file.sampled_hash} {file.stamp}".encode())
        if version not in self.found:
            known = (self._known or {}).get(version)
            self.found[version] = self._find(file, version) if known is None else known
        return self.found[version]

    def _find(self, file: TokenFile, version: str) -> int:
        record = read_record(file)
        if file.tokens.nbytes <= SMALL_FILE_BYTES:
            checksum = _read_checksum(file, self._report)
        elif record and not self._known and _predates_record(file):
            checksum = record.crc32
        else:
            arrays = cache_beside(file.prefix, self.cache_path).get(
                "checksum",
                version,
                lambda: {"crc": np.array([_read_checksum(file, self._report)])},
                prefers_locks=True,
            )
            checksum = arrays["crc"].item()
        if record and record.crc32 != checksum:
            raise UserError(
                f"{file.prefix}.bin or its index has changed since it was preprocessed: its "
                f"checksum is not the one in {record_path(file.prefix)}. Copy or preprocess it "
                "again. If another tool wrote the pair, delete the record"
            )
        return checksum

    def _report(self, file: TokenFile, bytes_read: int) -> None:
        """Log progress at the start of a large file, and then by the clock, for many small ones."""
        size, now = file.tokens.nbytes, time.monotonic()
        is_large_start = not bytes_read and size >= ANNOUNCED_BYTES
        if is_large_start or now - self._last_report >= PROGRESS_SECONDS:
            self._last_report = now
            logger.warning(
                "reading %s.bin once for its checksum: %.1f of %.1f GiB",
                *(file.prefix, bytes_read / 2**30, size / 2**30),
            )


def _predates_record(file: TokenFile) -> bool:
    with suppress(OSError):
        written = Path(f"{file.prefix}.bin").stat().st_mtime_ns
        return written <= record_path(file.prefix).stat().st_mtime_ns
    return False


def _read_checksum(file: TokenFile, report: Callable[[TokenFile, int], None]) -> int:
    """Compute a checksum without the memory map, where a shrinking file would kill the process."""
    path, checksum = Path(f"{file.prefix}.bin"), 0
    report(file, 0)
    try:
        with path.open("rb", buffering=0) as content:
            while block := content.read(BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
                report(file, content.tell())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Copy it again") from None
    try:
        check_index(file)
    except UserError:  # the offsets do not follow from the lengths, so they are content too
        checksum = zlib.crc32(file.offsets.data, checksum)
    return checksum


def check_index(file: TokenFile) -> None:
    """Check that each document starts where the one before it ends."""
    documents = end = 0
    for lengths, offsets in zip(chunks(file.lengths), chunks(file.offsets), strict=True):
        sizes = lengths.astype(OFFSET) * file.tokens.itemsize
        wrong = (sizes < 0) | (offsets != end + sizes.cumsum() - sizes)
        if wrong.any():
            raise UserError(
                f"{file.prefix}.idx is corrupt at document {documents + wrong.argmax()}. "
                "Copy or preprocess it again"
            )
        documents, end = documents + len(sizes), end + int(sizes.sum())


def checked_tokens(file: TokenFile, record: TokenRecord | None) -> Iterator[np.ndarray]:
    """All tokens, in chunks. After the last, they are compared with the record's checksum."""
    check_index(file)
    crc32 = 0
    for tokens in chunks(file.tokens):
        crc32 = zlib.crc32(tokens.data, crc32)
        yield tokens
    if record and record.crc32 != crc32:
        raise UserError(
            f"{file.prefix}.bin is corrupt: its checksum is not the one in "
            f"{record_path(file.prefix)}. Copy or preprocess it again"
        )


def id_range(file: TokenFile, record: TokenRecord | None) -> tuple[int, int]:
    """The smallest and the largest id of a file, which is verified on the way."""
    ranges = [(int(tokens.min()), int(tokens.max())) for tokens in checked_tokens(file, record)]
    if not ranges:
        raise UserError(f"{file.prefix}.bin holds no tokens. Preprocess the text again")
    return min(low for low, _ in ranges), max(high for _, high in ranges)
