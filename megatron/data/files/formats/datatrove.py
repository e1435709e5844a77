"""datatrove's token files: NAME.ds, and NAME.ds.index with the token at which each document ends.

The optional NAME.ds.metadata starts with the line `TOKENIZER|BYTES_PER_TOKEN`.
"""

import numpy as np

from megatron.data.files.content import exists, small_file
from megatron.data.files.formats.base import (
    OFFSET,
    Index,
    IndexFile,
    TokenFormat,
    documents_between,
)
from megatron.errors import UserError

_DTYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<i4")}
_NO_NAME = "Unknown Tokenizer"


class Datatrove(TokenFormat):
    prefix_ending, data_ending, index_ending, mask_ending = ".ds", "", ".index", ".loss"

    def read_index(self, file: IndexFile) -> Index:
        if len(file.content) % OFFSET.itemsize:
            raise UserError(f"{file.path} is cut short. Copy or preprocess it again")
        ends = file.content.view(OFFSET)
        tokens = int(ends[-1]) if len(ends) else 0
        width = _metadata(file.prefix)[1] or (4 if file.data_bytes > 2 * tokens else 2)
        arrays = file.cached(lambda: documents_between(np.append(0, ends), width, file.path))
        return Index(_DTYPES[width], arrays["lengths"], arrays["offsets"], len(ends))

    def tokenizer_name(self, prefix: str) -> str | None:
        return _metadata(prefix)[0]


def _metadata(prefix: str) -> tuple[str | None, int | None]:
    """The tokenizer's name and the bytes of a token. Early releases wrote only the name."""
    if not exists(path := f"{prefix}.metadata"):
        return None, None
    name, *rest = small_file(path).decode(errors="replace").partition("\n")[0].strip().split("|")
    widths = [width for width in _DTYPES if rest[-1:] == [str(width)]]
    return name if name not in ("", _NO_NAME) else None, next(iter(widths), None)
