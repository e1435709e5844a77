"""Reading examples from files of records, with errors that name the file and the line."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import orjson

from megatron.config import Config
from megatron.errors import UserError
from megatron.preprocessing.blocks import BlockReader
from megatron.preprocessing.files import input_files, list_inputs, matching, split_names
from megatron.preprocessing.formats import format_of
from megatron.preprocessing.reading import MAX_LINE_MIB, read_files
from megatron.preprocessing.records import InputBlock, is_document, parse
from megatron.preprocessing.remote import Source, on_disk
from megatron.preprocessing.skips import UNSUPPORTED_FILE
from megatron.tasks import Record
from megatron.tokenizer import Tokenizer

# Earlier releases skipped any file or folder with such a name.
_STARTS = ("readme", "license", "_success", "__macosx")
_ENDINGS = ("~", ".bin", ".idx", ".meta.json", ".partial")
_FORMATS = "Examples need JSON Lines, a JSON array, CSV, TSV, Parquet or Arrow"
_PYTHON_MESSAGES = re.compile(r"\[?\{'(role|content|from|value)': ")
_FLAG_REMEDY = re.compile(r", or (raise|set) --[\w-]+( json)?|\. [^.]*, (set|use) --format [\w-]+")

logger = logging.getLogger(__name__)


def read_records(
    paths: Sequence[Source],
    keys: Sequence[str],
    reads_hidden_lines: bool = False,
    label_keys: Sequence[str] = (),
) -> Iterator[list[Record]]:
    """Yield blocks of records. In a CSV, cells under `label_keys` may spell numbers and lists."""
    reader = BlockReader(keys, MAX_LINE_MIB, reads_hidden_lines=reads_hidden_lines)
    for _, block in read_files(reader, paths):
        if records := _records_in(block, keys):
            for record in records if block.kind == "cells" else ():
                record.values.update({key: _label_in(record.values[key]) for key in label_keys})
            yield records


def read_whole_records(paths: Sequence[Source], wanted: Sequence[str]) -> Iterator[list[Record]]:
    """Like `read_records`, but a record has those of the `wanted` fields that its file gives it."""
    for _, block in read_files(BlockReader((), MAX_LINE_MIB, optional_keys=wanted), paths):
        if records := _records_in(block, ()):
            for record in records if block.kind == "cells" else ():
                _refuse_python_messages(record)
            yield records


def _refuse_python_messages(record: Record) -> None:
    """`to_csv` of pandas and `datasets` writes lists as Python does, which would pass for text."""
    for key, cell in record.values.items():
        if _PYTHON_MESSAGES.match(cell):
            raise UserError(
                f'{record.place}: "{key}" holds messages in Python\'s notation, which is not JSON. '
                "Save the examples as JSON Lines or Parquet"
            )


def _label_in(cell: str) -> Any:
    """The JSON value that a cell spells, such as 4.5, TRUE or [1, 2], or else its text."""
    with suppress(orjson.JSONDecodeError):
        value = orjson.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
        if isinstance(value, int | float | list):
            return value
    return cell


def _records_in(block: InputBlock, keys: Sequence[str]) -> list[Record]:
    if block.kind == "text":
        raise UserError(f"{block.source} is plain text. {_FORMATS}")
    if block.cause == UNSUPPORTED_FILE and "--format" in block.data.decode():
        raise UserError(f"{block.source} is in an unsupported format, by its name. {_FORMATS}")
    parsed = parse(block, keys, MAX_LINE_MIB, read=lambda value, *_: value)
    if error := next((skip.message for skip in parsed.skips if skip.message), None):
        # The remedies name the flags of `deepy preprocess`.
        error = error.replace("--jsonl-keys", "text_key, label_key or positive_key")
        raise UserError(_FLAG_REMEDY.sub("", error))
    return [
        Record(block.place(number), dict(zip(keys, values, strict=True)) if keys else values[0])
        for number, values in zip(parsed.numbers, parsed.records, strict=True)
    ]


class TextEncoder:
    """Tokenizes texts and truncates them to `seq_length`. No end-of-text token is added."""

    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self._tokenizer = tokenizer
        self._limit, self._key = config.seq_length, config.task.text_key
        self._cuts = config.task.long_examples == "cut"
        self._ending = _closing_tokens(tokenizer)
        self.cut = 0
        """The number of texts that were longer than `seq_length`."""

    def records(self, paths: Sequence[Source]) -> Iterator[list[Record]]:
        """Read the records that `deepy predict` scores."""
        return read_records(paths, [self._key])

    def sequences(self, records: Sequence[Record]) -> list[list[list[int]]]:
        """Return, for each of those records, a list of its one sequence."""
        return [[ids] for ids in self.encode(records, self._key)]

    def encode(self, records: Sequence[Record], key: str) -> list[list[int]]:
        sequences = self._tokenizer.tokenize_batch([_text_of(record, key) for record in records])
        for record, ids in zip(records, sequences, strict=True):
            if not ids:
                raise UserError(f'{record.place}: "{key}" gives no tokens. Fix or remove it')
            if len(ids) > self._limit:
                if not self._cuts:
                    raise UserError(
                        f'{record.place}: "{key}" has {len(ids):,} tokens, and seq_length is '
                        f"{self._limit:,}. Shorten it, raise seq_length, or set long_examples: cut"
                    )
                del ids[max(self._limit - self._ending, 0) : len(ids) - self._ending]
                self.cut += 1
        return sequences


def _closing_tokens(tokenizer: Tokenizer) -> int:
    """Count the tokens added after every text. Truncation keeps them, as in `transformers`."""
    pairs = zip(reversed(tokenizer.tokenize("")), reversed(tokenizer.tokenize("a")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _text_of(record: Record, key: str) -> str:
    text = record.values[key]
    if isinstance(text, str) and is_document(text):
        return text
    is_empty = text is None or isinstance(text, str)
    problem = "is empty" if is_empty else f"is {text!r:.40}, not a string"
    raise UserError(f'{record.place}: "{key}" {problem}. Give it a text, or remove the example')


def example_files(paths: Sequence[str], count_before: int | None) -> list[Source]:
    """List the files. A resumed run had `count_before`, and its data plan checks their content."""
    listing = list_inputs(paths)
    for warning in listing.warnings:
        logger.warning("warning: %s", warning)
    files = listing.of_examples()
    if count_before in (None, len(files)):
        return files
    earlier = [file for name in split_names(paths) for file in _as_in_earlier_releases(name)]
    if len(earlier) != count_before:
        return files
    first = min(set(files) - set(earlier), key=str, default=None)
    logger.warning(
        "%d files stay out, as the run began without them; the first is %s",
        *(len(files) - len(earlier), first),
    )
    return [*earlier]


def records_in(
    file: Source, keys: Sequence[str], count_before: int | None, label_keys: Sequence[str] = ()
) -> Iterator[list[Record]]:
    """Read a file's records, with an archive's hidden members if the run began with them."""
    form = format_of(file.name)
    has_fewer = False
    if count_before and form and form.is_archive:
        has_fewer = sum(map(len, read_records([file], keys))) < count_before
    return read_records([file], keys, has_fewer, label_keys)


def _as_in_earlier_releases(name: str) -> Iterator[Path]:
    named = Path(name)
    matches = set() if named.exists() else set(matching(name))
    for file in on_disk(input_files([name])):
        for path in (file, *file.parents):
            if path != named and _was_skipped(path.name):
                break
            if path == named or path in matches:
                yield file
                break


def _was_skipped(name: str) -> bool:
    name, form = name.lower(), format_of(name)
    is_prose = not form or name.removesuffix(form.compression).endswith((".md", ".rst"))
    return name.endswith(_ENDINGS) or (name.startswith(_STARTS) and is_prose)
