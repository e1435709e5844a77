"""CSV and TSV files, as JSON Lines. Every cell is text, so that NA and 007 stay as they are.

The `csv` module reads them. pyarrow's reader needs each row to fit in a block of a fixed size, and
accepts a quotation mark that is never closed.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

import orjson

from megatron.preprocessing import skips
from megatron.preprocessing.formats import Kind
from megatron.preprocessing.skips import Skip

_LONGEST_HEADER = 1 << 20
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)  # Excel's convention
_SAVE_AS_UTF8 = 'Save the file as "CSV UTF-8", or convert it with `iconv -f {} -t UTF-8`'


class _Header(NamedTuple):
    columns: dict[str, int]
    dialect: dict[str, Any]


def rows_as_json(
    source: str,
    stream: IO[bytes],
    kind: Kind,
    keys: Sequence[str],
    optional_keys: Sequence[str],
    max_bytes: int,
) -> Iterator[bytes | Skip]:
    """Yield one thing for each row, as a spreadsheet numbers them. An empty row is empty bytes."""
    # The reader loses its place at its own limit, so a cell that is a little too long stays under.
    csv.field_size_limit(min(2 * max_bytes, 2**31 - 1))
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    lines = iter(partial(text.readline, 4 * max_bytes), "")
    separators, blank = ",;\t|" if kind == "csv" else "\t,;|", 0
    for line in lines:
        if line.count("\0") > 1 or line.startswith(_UTF16_MARKS):
            message = f"{source} is probably UTF-16. {_SAVE_AS_UTF8.format('UTF-16')}"
            yield Skip(skips.NOT_UTF8, source, message)
            return
        if stated := _SEPARATOR_LINE.fullmatch(line):
            separators = stated[1].strip('"') or separators
        elif line.strip(f'{separators}" \n'):
            break
        blank += 1
        yield b""
    else:
        return
    header = _header_in(source, line, separators, kind, keys, optional_keys)
    if isinstance(header, Skip):
        yield header
    else:
        rows = csv.reader(chain([line], lines), strict=True, **header.dialect)
        yield from _rows(source, rows, header, kind, blank)


def _rows(
    source: str, rows: Any, header: _Header, kind: Kind, blank: int
) -> Iterator[bytes | Skip]:
    number, width, columns = blank, 0, list(header.columns.items())

    def error(cause: str, problem: str) -> Skip:
        place = f"{source}, row {number}"
        return Skip(cause, place, f"{place}: {problem}")

    while True:
        number, first_line = number + 1, rows.line_num + 1
        try:
            cells = next(rows)
            if number == blank + 1:
                width = len(cells)
                yield b""
            elif not any(map(str.strip, cells)):
                yield b""
            elif len(cells) == width:
                yield orjson.dumps({key: cells[column] for key, column in columns})
            else:
                yield error(skips.BAD_ROW, _wrong_width(len(cells), width, header))
        except StopIteration:
            return
        except orjson.JSONEncodeError:
            remedy = _SAVE_AS_UTF8.format("cp1252")
            yield error(skips.NOT_UTF8, f"the text is not UTF-8, and may be Windows-1252. {remedy}")
        except csv.Error as reason:
            if "field limit" in str(reason):
                problem = "a quotation mark is never closed, or a cell is far over --max-line-mib"
                yield error(skips.CORRUPT, f"{problem}, so the rest cannot be read. Fix the row")
                return
            remedy = "Fix the row"
            if kind == "tsv":
                remedy += ". If the file does not quote its cells, use --format raw-tsv"
            problem = f"a quotation mark is out of place or never closed ({str(reason)!r:.60})"
            yield error(skips.BAD_ROW, f"{problem}. {remedy}")
            for _ in range(rows.line_num - first_line):  # each of them may have been a row
                number += 1
                yield Skip(skips.AFTER_QUOTE, f"{source}, row {number}")


def _wrong_width(cells: int, width: int, header: _Header) -> str:
    problem = f"the header has {width} cells, and this row has {cells}"
    remedy = f"Quote each text that holds {header.dialect['delimiter']!r} or a line break"
    if width == 1:
        remedy += ". If the separator is another, such as ';', add the first line `sep=;`"
    return f"{problem}. {remedy}"


def _header_in(
    source: str,
    line: str,
    separators: str,
    kind: Kind,
    keys: Sequence[str],
    optional_keys: Sequence[str],
) -> _Header | Skip:
    """The keys' columns. The separator is the first one that leaves the keys as whole cells."""
    quoting = csv.QUOTE_NONE if kind == "raw-tsv" else csv.QUOTE_MINIMAL
    wanted = [*keys, *optional_keys]
    for separator in separators:
        dialect = {"delimiter": separator, "quoting": quoting}
        names = _cells(line, **dialect)
        found = {key: _columns_named(key, names) for key in wanted}
        if all(found[key] for key in keys) and any(found.values()):
            if repeated := next((key for key, columns in found.items() if columns[1:]), None):
                message = f'{source} has several columns named "{repeated}". Rename the others'
                return Skip(skips.MISSING_KEY, source, message)
            return _Header({key: columns[0] for key, columns in found.items() if columns}, dialect)
    names = max((_cells(line, delimiter=each) for each in separators), key=len)
    missing = next((key for key in wanted if not _columns_named(key, names)), wanted[0])
    message = (
        f'{source} has no column "{missing}": its first row is {names!s:.200}. If that is not the '
        "header, put the header first. Otherwise set --jsonl-keys"
    )
    return Skip(skips.MISSING_KEY, source, message)


def _cells(line: str, **dialect: Any) -> list[str]:
    # A name keeps its leading space, as in `id, text`, since each text below it would have one too.
    return [cell.rstrip() for cell in next(csv.reader([line[:_LONGEST_HEADER]], **dialect))]


def _columns_named(key: str, names: list[str]) -> list[int]:
    exact = [column for column, name in enumerate(names) if name == key.rstrip()]
    folded = key.rstrip().casefold()
    return exact or [column for column, name in enumerate(names) if name.casefold() == folded]
