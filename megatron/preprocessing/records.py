"""Parsing a block into its texts, with errors that name the file and line."""

import json
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from typing import Any, Literal, NamedTuple

import orjson

from megatron.preprocessing import skips
from megatron.preprocessing.skips import Skip, too_large

# UTF-16 has a NUL in every Latin letter and every space. A stray one in web text is common.
_MOST_NULS_SHARE = 1 / 32
_UNITS = {"cells": "row", "rows": "row", "items": "item"}

Reader = Callable[[Any, str, Mapping[str, Any]], Any]
"""A function of a field's value, its key and its record. `ValueError` marks a bad record."""


class InputBlock(NamedTuple):
    """A piece of an input file that a worker can parse."""

    kind: Literal["lines", "cells", "items", "rows", "text", "error", "ignored"]
    """`lines`, `cells` and `items` are JSON Lines: as the file has them, made from the rows of a
    CSV, or made from a JSON array. `rows` is an Arrow stream, and `text` is one document."""
    source: str
    data: bytes
    first: int = 1
    """The number of its first line, row or item."""
    cause: str = ""
    """The summary's heading for an error, an ignored file, or a text of no known format."""
    may_be_binary: bool = False

    @property
    def holds_nothing(self) -> bool:
        return self.kind in ("lines", "cells", "items") and not self.data.strip()

    def place(self, number: int) -> str:
        return f"{self.source}, {_UNITS.get(self.kind, 'line')} {number}"


class Parsed(NamedTuple):
    records: list[list[Any]]
    """The values under the keys, for each good record. With no keys, the record itself."""
    numbers: list[int]
    """The records' line or row numbers."""
    skips: list[Skip]


class _RecordError(ValueError):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def as_text(value: object, key: str, record: object = None) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        if "\0" in value:
            _refuse_utf16(value)
        return value
    if isinstance(value, list) and value and all(isinstance(part, str) for part in value):
        raise ValueError(
            f'"{key}" is a list of strings, which may be one document or several. --join-lists '
            "reads it as one, with blank lines between them"
        )
    raise ValueError(f'"{key}" is {json.dumps(value, default=str):.40}, not a string')


def joining_lists(read: Reader) -> Reader:
    """Wrap `read` so that a list of strings is one text, with blank lines between its parts."""

    def read_joined(value: object, key: str, record: Mapping[str, Any]) -> Any:
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "\n\n".join(value)
        return read(value, key, record)

    return read_joined


def _refuse_utf16(text: str) -> None:
    if text.count("\0") > max(1, len(text) * _MOST_NULS_SHARE):
        raise _RecordError(
            skips.NOT_UTF8,
            "the text is full of NUL characters, so it is probably UTF-16 and not UTF-8 "
            "(`iconv -f UTF-16LE -t UTF-8` converts that)",
        )


def parse(block: InputBlock, keys: Sequence[str], max_mib: int, read: Reader = as_text) -> Parsed:
    match block.kind:
        case "lines" | "cells" | "items":
            return _parse_lines(block, keys, read)
        case "rows":
            return _parse_rows(block, keys, max_mib, read)
        case "text":
            return _parse_text(block, keys, read)
        case "error" | "ignored":  # only an error has a message
            return Parsed([], [], [Skip(block.cause, block.source, block.data.decode() or None)])


def is_document(text: str) -> bool:
    return bool(text) and not text.isspace()


def _parse_lines(block: InputBlock, keys: Sequence[str], read: Reader) -> Parsed:
    parsed = Parsed([], [], [])
    for number, line in enumerate(BytesIO(block.data), block.first):
        try:
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError:
                # orjson refuses blank lines, byte-order marks and NaN, all of which are usual.
                if not (content := line.decode("utf-8-sig").strip()):
                    continue
                _refuse_utf16(content)
                values = _values_of(record := json.loads(content), keys)
                json.dumps(values, ensure_ascii=False).encode()  # half of a surrogate pair fails
            try:
                values = [read(record[key], key, record) for key in keys]
                parsed.records.append(values or _values_of(record, keys))
            except (KeyError, TypeError):
                _values_of(record, keys)  # says what the record lacks
                raise
            parsed.numbers.append(number)
        except (ValueError, RecursionError) as error:
            parsed.skips.append(_skip_for(block, number, error))
    return parsed


def _parse_rows(block: InputBlock, keys: Sequence[str], max_mib: int, read: Reader) -> Parsed:
    from megatron.preprocessing.formats import tables

    parsed, limit = Parsed([], [], []), max_mib << 20
    for number, read_row in enumerate(tables.records_of(block.data), block.first):
        try:
            record = read_row()
            if len(block.data) > limit and any(_size(value) > limit for value in record.values()):
                place = block.place(number)
                parsed.skips.append(Skip(skips.TOO_LARGE, place, too_large(place, max_mib)))
                continue
            parsed.records.append([read(record[key], key, record) for key in keys] or [record])
            parsed.numbers.append(number)
        except ValueError as error:
            parsed.skips.append(_skip_for(block, number, error))
    return parsed


def _size(value: object) -> int:
    return len(value if isinstance(value, bytes) else str(value).encode())


def _parse_text(block: InputBlock, keys: Sequence[str], read: Reader) -> Parsed:
    if len(keys) > 1:
        message = f"{block.source} is plain text, with no fields. Set one --jsonl-keys"
        return Parsed([], [], [Skip(skips.MISSING_KEY, block.source, message)])
    try:
        text = block.data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        return Parsed([[read(text, keys[0], {})]], [1], [])
    except (UnicodeDecodeError, _RecordError) as error:
        if block.may_be_binary:
            return Parsed([], [], [Skip(skips.BINARY, block.source)])
        if isinstance(error, _RecordError):
            return Parsed([], [], [_skip_for(block, 1, error)])
        place = block.place(error.object.count(b"\n", 0, error.start) + 1)
        message = f"{place}: the text is not UTF-8. Convert it"
        return Parsed([], [], [Skip(skips.NOT_UTF8, place, message)])
    except ValueError as error:
        return Parsed([], [], [_skip_for(block, 1, error)])


def _values_of(record: object, keys: Sequence[str]) -> list[object]:
    if not isinstance(record, dict):
        example = f' such as {{"{keys[0]}": "..."}}' if keys else ""
        raise _RecordError(skips.NOT_JSON, f"expected an object{example}")
    try:
        return [record[key] for key in keys] or [record]
    except KeyError as error:
        others = f"{list(record)!s:.200} (see --jsonl-keys)"
        message = f'there is no key "{error.args[0]}", only {others}'
        raise _RecordError(skips.MISSING_KEY, message) from None


def _skip_for(block: InputBlock, number: int, error: Exception) -> Skip:
    place, (cause, problem) = block.place(number), _cause_and_problem(error)
    return Skip(cause, place, f"{place}: {problem}. Fix or remove it")


def _cause_and_problem(error: Exception) -> tuple[str, str]:
    match error:
        case _RecordError():
            return error.cause, str(error)
        case UnicodeDecodeError():
            return skips.NOT_UTF8, f"byte {error.start + 1} is not UTF-8"
        case UnicodeEncodeError():
            return skips.NOT_UTF8, "the text holds half of a surrogate pair"
        case json.JSONDecodeError(doc="["):
            hint = "name the file .json, or set --format json"
            return skips.NOT_JSON, f"a JSON array starts here, where JSON Lines belong ({hint})"
        case json.JSONDecodeError(doc="{"):
            return skips.NOT_JSON, (
                "a JSON object starts here and spans several lines. Records must be one to a line, "
                "or in one array (`jq -c` converts them). For source code, set --format text"
            )
        case json.JSONDecodeError():
            detail = f"{error.msg}: column {error.colno}"
            return skips.NOT_JSON, f"not one JSON object, as each line must be ({detail})"
    return skips.NOT_JSON if isinstance(error, RecursionError) else skips.BAD_VALUE, str(error)
