"""Reading all of a token file, to find the damage that opening it cannot see."""

import zlib
from collections.abc import Iterator

import numpy as np

from megatron.data.chunks import chunks
from megatron.data.files.token_file import OFFSET, TokenFile, record_path
from megatron.data.files.token_record import TokenRecord
from megatron.errors import UserError


def check_index(file: TokenFile) -> None:
    """Each document must start where the one before it ends."""
    documents = end = 0
    for lengths, offsets in zip(chunks(file.lengths), chunks(file.offsets), strict=True):
        sizes = lengths.astype(OFFSET) * file.tokens.itemsize
        wrong = (sizes < 0) | (offsets != end + sizes.cumsum() - sizes)
        if wrong.any():
            raise UserError(
                f"{file.prefix}.idx is damaged at document {documents + wrong.argmax()}. "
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
            f"{file.prefix}.bin is damaged: its checksum is not the one in "
            f"{record_path(file.prefix)}. Copy or preprocess it again"
        )


def id_range(file: TokenFile, record: TokenRecord | None) -> tuple[int, int]:
    """The smallest and the largest id of a file that is whole."""
    ranges = [(int(tokens.min()), int(tokens.max())) for tokens in checked_tokens(file, record)]
    if not ranges:
        raise UserError(f"{file.prefix}.bin holds no tokens. Preprocess the text again")
    return min(low for low, _ in ranges), max(high for _, high in ranges)
