"""Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

MAX_ROWS = 1024  # a dictionary-coded column is larger than its file says
_PLAIN_TYPES = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}

Table = tuple[list[str], Iterable[pa.RecordBatch]]
"""The names of all columns, and the rows."""


def parquet_batches(file: IO[bytes], keys: Sequence[str], size: int) -> Table:
    # With the default buffers, a whole row group is held at once.
    table = parquet.ParquetFile(
        file, buffer_size=size, pre_buffer=False, page_checksum_verification=True
    )

    names = table.schema_arrow.names
    present = [key for key in keys if key in names]

    def batches() -> Iterator[pa.RecordBatch]:
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            rows = min(_rows_in(size, group.num_rows, group.total_byte_size), MAX_ROWS)
            yield from table.iter_batches(rows, [number], present, use_threads=False)

    return names, batches()


def arrow_batches(file: IO[bytes]) -> Table:
    """Arrow's file format, also called Feather, or its stream format, which `datasets` writes."""
    if file.seekable():
        try:
            table = pa.ipc.open_file(file)
            return table.schema.names, map(table.get_batch, range(table.num_record_batches))
        except pa.ArrowInvalid:  # both formats go by the name .arrow
            file.seek(0)
    reader = pa.ipc.open_stream(file)
    return reader.schema.names, reader


def serialized(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str], size: int
) -> Iterator[tuple[int, bytes]]:
    """Runs of rows of about `size` bytes, each with its length."""
    for batch in batches:
        columns = batch.select([key for key in keys if key in batch.schema.names])
        columns.validate()
        plain = pa.schema(map(_without_views, columns.schema))
        columns = columns if plain == columns.schema else columns.cast(plain)
        step = _rows_in(size, len(columns), columns.nbytes)
        for first in range(0, len(columns), step):
            rows, sink = columns.slice(first, step), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_batch(rows)
            yield len(rows), sink.getvalue().to_pybytes()


def _without_views(field: pa.Field) -> pa.Field:
    """Polars writes string views, and each slice of those would carry the whole batch's text."""
    kind = field.type
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_without_views, kind)))
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_without_views(kind.value_field)))
    return field.with_type(_PLAIN_TYPES.get(str(kind), kind))


def records_of(data: bytes) -> Iterator[Callable[[], dict[str, Any]]]:
    """Yield a function for each row, which reads it as the JSON record that it was made from.

    That function raises `ValueError` for a bad row, which leaves the other rows readable.
    """
    batch = pa.ipc.open_stream(data).read_next_batch()
    names, restorers = batch.schema.names, list(map(_restorer, batch.schema.types))
    for cells in zip(*batch.columns, strict=True):
        yield lambda cells=cells: {  # type: ignore[misc]
            name: restore(cell.as_py())
            for name, restore, cell in zip(names, restorers, cells, strict=True)
        }


def _restorer(kind: pa.DataType, in_struct: bool = False) -> Callable[[Any], Any]:
    """A function that undoes what giving all rows one type did to a value.

    A struct has every field that any row has, with nulls for the missing ones. Its integers
    become floats if any row has a float in that field.
    """
    restore: Callable[[Any], Any]
    if getattr(kind, "extension_name", None) == "arrow.json":
        restore = json.loads
    elif pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type, True) for field in kind}

        def restore(value: dict[str, Any]) -> dict[str, Any]:
            return {key: fields[key](each) for key, each in value.items() if each is not None}
    elif pa.types.is_map(kind):
        item = _restorer(kind.item_type, True)

        def restore(value: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: item(each) for key, each in value}
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _restorer(kind.value_type, in_struct)

        def restore(value: list[Any]) -> list[Any]:
            return list(map(item, value))
    elif in_struct and pa.types.is_floating(kind):

        def restore(value: float) -> float:
            return int(value) if value.is_integer() and abs(value) < 2**53 else value
    else:
        return lambda value: value
    return lambda value: None if value is None else restore(value)


def _rows_in(size: int, rows: int, their_size: int) -> int:
    return max(1, size * rows // max(their_size, 1))
