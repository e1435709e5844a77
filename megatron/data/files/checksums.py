"""Checksums and verification of whole token files."""

import logging
import random
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from megatron.data.cache import cache_beside
from megatron.data.files.content import chunks
from megatron.data.files.formats.base import check_offsets
from megatron.data.files.token_file import RECORD_ENDING, Documents, TokenFile, record_path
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

    An object in a store is not downloaded for its checksum: it has its record's, or none. Its ETag
    guards it instead, so `known` also maps each URL to a hash of the version that was there.
    """

    def __init__(self, cache_path: str | None, known: Mapping[str, int] | None = None) -> None:
        self.cache_path, self._known = cache_path, known or {}
        self.found: dict[str, int] = {}
        """The same mapping, for the files that were asked about."""
        self._last_report = time.monotonic()

    def of(self, documents: Documents, is_needed: bool = False) -> int | None:
        """The checksum. With `is_needed`, an object that has none is read for it."""
        files = documents.parts
        # Ranks take the files in different orders, and so share the work of reading them.
        shuffled = random.SystemRandom().sample(files, len(files))
        by_file = {file: self._of_file(file, is_needed) for file in shuffled}
        checksums = [by_file[file] for file in files]
        if len(checksums) == 1:
            return checksums[0]
        return None if None in checksums else zlib.crc32(np.array(checksums, "<u4").data)

    def _of_file(self, file: TokenFile, is_needed: bool) -> int | None:
        version, is_replaced = _hash(f"{file.sampled_hash} {file.stamp}"), False
        if file.is_remote:
            url, stamp = _hash(file.prefix), zlib.crc32(str(file.stamp).encode())
            self.found[url], is_replaced = stamp, self._known.get(url, stamp) != stamp
        checksum = self.found.get(version, self._known.get(version))
        if checksum is None:
            checksum = self._find(file, version, is_needed, is_replaced)
        if checksum is not None:
            self.found[version] = checksum
        return checksum

    def _find(
        self, file: TokenFile, version: str, is_needed: bool, is_replaced: bool
    ) -> int | None:
        record = read_record(file)
        if file.is_remote and not (record or is_needed):
            if is_replaced:
                raise UserError(
                    f"{file.prefix} does not hold what it held when the checkpoint was saved: its "
                    "ETag or time has changed. Restore it, or if the content is the same, copy it "
                    "to another name and use that"
                )
            return None
        if not file.is_remote and file.tokens.nbytes <= SMALL_FILE_BYTES:
            checksum = _read_checksum(file, self._report)
        elif record and not is_replaced and self._trusts_record(file):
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
                f"{file.data_path} or its index has changed since it was preprocessed: its "
                f"checksum is not the one in {file.prefix}{RECORD_ENDING}. Copy or preprocess it "
                "again. If another tool wrote the pair, delete the record"
            )
        return checksum

    def _trusts_record(self, file: TokenFile) -> bool:
        return file.is_remote or (not self._known and _predates_record(file))

    def _report(self, file: TokenFile, bytes_read: int) -> None:
        """Log progress at the start of a large file, and then by the clock, for many small ones."""
        size, now = file.tokens.nbytes, time.monotonic()
        is_large_start = not bytes_read and size >= ANNOUNCED_BYTES
        if is_large_start or now - self._last_report >= PROGRESS_SECONDS:
            self._last_report = now
            logger.warning(
                "reading %s once for its checksum: %.1f of %.1f GiB",
                *(file.data_path, bytes_read / 2**30, size / 2**30),
            )


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def _predates_record(file: TokenFile) -> bool:
    with suppress(OSError):
        written = Path(file.data_path).stat().st_mtime_ns
        return written <= record_path(file.prefix).stat().st_mtime_ns
    return False


def _read_checksum(file: TokenFile, report: Callable[[TokenFile, int], None]) -> int:
    checksum = 0
    for part in [file] if file.mask is None else [file, file.mask]:
        report(part, done := 0)
        for block in _blocks(part):
            checksum = zlib.crc32(block, checksum)
            report(part, done := done + len(block))
    try:
        check_offsets(file.index, file.index_path)
    except UserError:  # the offsets do not follow from the lengths, so they are content too
        checksum = zlib.crc32(file.offsets.data, checksum)
    return checksum


def _blocks(file: TokenFile) -> Iterator[bytes]:
    """The file's bytes, without the memory map, where a shrinking file would kill the process."""
    if file.is_remote:
        yield from (chunk.tobytes() for chunk in chunks(file.tokens))
        return
    try:
        with Path(file.data_path).open("rb", buffering=0) as content:
            while block := content.read(BLOCK_BYTES):
                yield block
    except OSError as error:
        raise UserError(f"cannot read {file.data_path}: {error.strerror}. Copy it again") from None


def checked_tokens(file: TokenFile, record: TokenRecord | None) -> Iterator[np.ndarray]:
    """All tokens, in chunks. After the last, they are compared with the record's checksum."""
    check_offsets(file.index, file.index_path)
    crc32 = 0
    for tokens in chunks(file.tokens):
        crc32 = zlib.crc32(tokens.data, crc32)
        yield tokens
    if record and record.crc32 != crc32:
        raise UserError(
            f"{file.data_path} is corrupt: its checksum is not the one in "
            f"{file.prefix}{RECORD_ENDING}. Copy or preprocess it again"
        )


def id_range(file: TokenFile, record: TokenRecord | None) -> tuple[int, int]:
    """The smallest and the largest id of a file, which is verified on the way."""
    ranges = [(int(tokens.min()), int(tokens.max())) for tokens in checked_tokens(file, record)]
    if not ranges:
        raise UserError(f"{file.data_path} holds no tokens. Preprocess the text again")
    return min(low for low, _ in ranges), max(high for _, high in ranges)
