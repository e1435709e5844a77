"""Reading documents from JSON Lines files, with errors that name the file and line."""

import gzip
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from megatron.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_MIB = 64
BATCH_BYTES = 1 << 18


def _open_zstd(path: Path) -> BufferedIOBase:
    # Large corpora are often packed with `zstd --long=31`, which the default window refuses.
    return zstd.ZstdFile(path, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Callable[[Path], BufferedIOBase]] = {
    "": lambda path: path.open("rb"),
    ".zst": _open_zstd,
    ".gz": gzip.GzipFile,
    ".xz": lzma.LZMAFile,
}
OPENERS = {
    extension + compression: opener
    for extension in (".jsonl", ".json")
    for compression, opener in DECOMPRESSORS.items()
}


class Lines(NamedTuple):
    """Consecutive lines of a file, not parsed yet, so that another process can do that."""

    path: Path
    first_number: int
    lines: list[bytes]

    def texts(self, key: str) -> Iterator[str]:
        """The field `key` of each line that is not blank."""
        for number, line in enumerate(self.lines, self.first_number):
            try:
                if content := line.decode("utf-8-sig").strip():
                    yield _text_of(json.loads(content), key)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self.path}, line {number}: {_explain(error)}. Mend or remove the line"
                ) from None


def input_files(names: str) -> list[Path]:
    """The files of a comma-separated list. All are checked before any work starts."""
    paths = [Path(name) for name in names.split(",")]
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder; list its files, separated by commas")
        if not path.exists():
            raise UserError(f"there is no file {path}")
        _opener(path)
    return paths


def read_lines(path: Path, max_line_mib: int = MAX_LINE_MIB) -> Iterator[Lines]:
    """The file in batches of about `BATCH_BYTES`."""
    limit = max_line_mib << 20
    lines: list[bytes] = []
    first_number, size = 1, 0
    try:
        with _opener(path)(path) as file:
            while line := file.readline(limit + 1):
                if len(line) > limit:
                    raise UserError(
                        f"{path}, line {first_number + len(lines)}: the line is over "
                        f"{max_line_mib} MiB. Split the document, or raise --max-line-mib"
                    )
                lines.append(line)
                size += len(line)
                if size >= BATCH_BYTES:
                    yield Lines(path, first_number, lines)
                    first_number, lines, size = first_number + len(lines), [], 0
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(
            f"{path}, line {first_number + len(lines)}: cannot read the file ({error})"
        ) from None
    yield Lines(path, first_number, lines)


def read_texts(paths: Sequence[Path], key: str, max_line_mib: int = MAX_LINE_MIB) -> Iterator[str]:
    """Every document of the files, in one process."""
    for path in paths:
        documents = 0
        for lines in read_lines(path, max_line_mib):
            for text in filter(is_document, lines.texts(key)):
                documents += 1
                yield text
        require_documents(path, key, documents)


def is_document(text: str) -> bool:
    return bool(text) and not text.isspace()


def require_documents(path: Path, key: str, documents: int) -> None:
    if not documents:
        raise UserError(f'{path} holds no documents: no line has any text under "{key}"')


def _opener(path: Path) -> Callable[[Path], BufferedIOBase]:
    for ending, opener in OPENERS.items():
        if path.name.lower().endswith(ending):
            return opener
    raise UserError(
        f"{path} is in an unsupported format. Convert it to JSON Lines, one object a line, "
        f"in a file that ends in one of: {', '.join(OPENERS)}"
    )


def _text_of(record: object, key: str) -> str:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"{key}": "..."}}')
    if key not in record:
        raise ValueError(f'there is no key "{key}", only {list(record)} (see --jsonl-keys)')
    text = record[key]
    if isinstance(text, list) and all(isinstance(paragraph, str) for paragraph in text):
        text = "\n\n".join(text)
    if not isinstance(text, str):
        raise ValueError(f'"{key}" is {json.dumps(text)[:40]}, not a string')
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def _explain(error: Exception) -> str:
    match error:
        case UnicodeDecodeError():
            return f"byte {error.start + 1} is not UTF-8"
        case UnicodeEncodeError():
            return "the text holds half of a surrogate pair"
        case json.JSONDecodeError():
            return f"not one JSON object, as each line must be ({error.msg}: column {error.colno})"
    return str(error)
