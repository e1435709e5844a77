"""The input formats, and the file names that stand for them."""

import bz2
import gzip
import lzma
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any, Literal, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NamedKind = Literal["jsonl", "json", "csv", "tsv", "raw-tsv", "parquet", "arrow", "text"]
"""The values of `--format`. `json` is an array of records or JSON Lines, and `raw-tsv` is TSV in
which a quotation mark is an ordinary character."""
Kind = NamedKind | Literal["unknown", "tar", "zip"]


class Format(NamedTuple):
    kind: Kind
    compression: str = ""
    may_be_binary: bool = False
    """Whether a text that is not UTF-8 is skipped and counted. Otherwise it is an error."""

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "unknown")

    @property
    def is_archive(self) -> bool:
        return self.kind in ("tar", "zip")


# Large corpora are often packed with `zstd --long=31`, which the default window refuses.
_open_zstd = partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "": lambda file: file,
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_STREAMS: dict[str, Kind] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys([".txt", ".md", ".rst"], "text"),
    ".tar": "tar",
}
_PARQUET = (".parquet", ".pq", ".parq", ".pqt")
_FILES = {
    **dict.fromkeys(_PARQUET, Format("parquet")),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], Format("arrow")),
    ".tgz": Format("tar", ".gz"),
    ".zip": Format("zip"),
}
# In a.parquet.gzip, the last ending names the codec inside the file.
_CODECS = {*filter(None, DECOMPRESSORS), ".snappy", ".lz4", ".br", ".brotli"}
_DATA_ENDINGS = {*_FILES, *_CODECS, ".jsonl", ".ndjson", ".tar", ".csv", ".tsv", ".7z", ".rar"}
_DATA_ENDINGS |= {".xlsx", ".xls", ".ods", ".orc", ".avro"}
UNSUPPORTED = (
    "is in an unsupported format, by its name. If it is JSON Lines, JSON, CSV, TSV, Parquet, Arrow "
    "or plain text, say which with --format. If not, convert it or leave it out"
)
# LICENSE-MIT and README_zh.md are such names, and license-disputes.md is not.
_DESCRIPTION = re.compile(r"(?i:readme|licen[cs]e)(\.\w+){0,2}|(README|LICEN[CS]E)[-_.].*")


def endings_of(name: str) -> tuple[str, str]:
    """A name's last two endings, in lower case. A missing one is empty."""
    stem, dot, last = name.lower().rpartition(".")
    if not dot:
        return "", ""
    _, inner_dot, inner = stem.rpartition(".")
    return inner_dot and inner_dot + inner, dot + last


def format_of(name: str, stated: NamedKind | None = None) -> Format | None:
    """The format that a name stands for. `stated` overrides all but an archive's."""
    inner, last = endings_of(name)
    form = _FILES.get(last)
    if last in _STREAMS:
        form = Format(_STREAMS[last])
    elif inner in _PARQUET and last in _CODECS:
        form = Format("parquet")
    elif inner in _STREAMS and last in DECOMPRESSORS:
        form = Format(_STREAMS[inner], last)
    if not stated or (form and form.is_archive):
        return form
    compression = "" if stated == "parquet" else compression_of(name)
    return Format(stated, compression, may_be_binary=stated == "text")


def is_named_as_data(name: str) -> bool:
    """Whether one of its last two endings is a table's or an archive's, as in a.jsonl.1."""
    return not _DATA_ENDINGS.isdisjoint(endings_of(name))


def compression_of(name: str) -> str:
    """The ending that names a file's compression, as it is spelled in `DECOMPRESSORS`, or ""."""
    last = endings_of(name)[1]
    return last if last in DECOMPRESSORS else ""


def uncompressed_name(name: str) -> str:
    return name[: len(name) - len(compression_of(name))]


def is_description(name: str) -> bool:
    """Whether it is a README or a licence in Markdown, reStructuredText or no known format."""
    if not _DESCRIPTION.fullmatch(name):
        return False
    form = format_of(name)
    return not form or name.lower().removesuffix(form.compression).endswith((".md", ".rst"))
