"""Parquet, and Arrow's files, which `save_to_disk` of `datasets` and `to_feather` of pandas write."""

import datetime
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gptlab.data.readers import DecimalNumber, Number, Row, Shown, Stream, Tally, numbered, reader
from gptlab.data.readers.file_names import suffix_of
from gptlab.data.readers.streams import seekable
from gptlab.errors import UserError

if TYPE_CHECKING:
    import pyarrow

_ARROW_FILE_START, _ARROW_STREAM_START = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_ARROW_BATCH_ROWS = 256
_PARQUET_BATCH_ROWS, _PARQUET_BATCH_BYTES = 1024, 2**22
_TEXT_AND_NUMBER_TYPES = re.compile(r"string|json|binary$|^(u?int|float|double|decimal|bool|date)")


def _is_parquet(stream: Stream) -> bool:
    """A text may begin with PAR1 too, so without the suffix the first byte of a page must follow."""
    return stream.head.startswith(b"PAR1" if suffix_of(stream.name) == ".parquet" else b"PAR1\x15")


def _is_arrow(stream: Stream) -> bool:
    if stream.head.startswith(_ARROW_FILE_START):
        return True
    return suffix_of(stream.name) in (".arrow", ".arrows") and stream.head.startswith(_ARROW_STREAM_START)


@reader("Parquet", _is_parquet)
def read_parquet(stream: Stream, tally: Tally) -> Iterator[Row]:
    """The rows are read a few at a time, however large the file's row groups are."""
    from pyarrow import parquet

    with _faults(stream, "Parquet", "Copy or download it again"), seekable(stream) as file:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns, metadata = _columns_to_read(table.schema_arrow, stream, tally), table.metadata
        total_bytes = sum(
            metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
        )
        fitting_rows = _PARQUET_BATCH_BYTES * metadata.num_rows // max(1, total_bytes)
        batch_rows = max(1, min(_PARQUET_BATCH_ROWS, fitting_rows))
        batches = table.iter_batches(batch_rows, columns=columns, use_threads=False)
        yield from numbered(row for batch in batches for row in _python_rows(batch))


@reader("Arrow", _is_arrow)
def read_arrow(stream: Stream, tally: Tally) -> Iterator[Row]:
    from pyarrow import ipc

    def rows_of(batch: "pyarrow.RecordBatch") -> Iterator[dict[str, Any]]:
        batch = batch.select(_columns_to_read(batch.schema, stream, tally))
        for start in range(0, len(batch), _ARROW_BATCH_ROWS):
            yield from _python_rows(batch.slice(start, _ARROW_BATCH_ROWS))

    with _faults(stream, "Arrow", "Copy or save it again"), seekable(stream) as file:
        if stream.head.startswith(_ARROW_STREAM_START):
            batches = ipc.open_stream(file)
        else:
            table = ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        yield from numbered(row for batch in batches for row in rows_of(batch))


@contextmanager
def _faults(stream: Stream, kind: str, remedy: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(". ")
        raise UserError(f"{stream.name} is not a whole {kind} file ({cause}). {remedy}.") from error


def _columns_to_read(schema: "pyarrow.Schema", stream: Stream, tally: Tally) -> list[str]:
    """The columns that can hold text or a number, and those that are needed. If there are none, all."""
    columns = [
        field.name
        for field in schema
        if _TEXT_AND_NUMBER_TYPES.search(str(field.type)) or stream.needs_column(field.name)
    ]
    for field in schema:
        if columns and field.name not in columns and str(field.type) != "null":
            tally.not_read(field.name)
    return columns or schema.names


def _python_rows(batch: "pyarrow.RecordBatch") -> list[dict[str, Any]]:
    """Numbers keep the spelling that a viewer shows: as a Python float, a float32's 0.1 is 0.10000000149."""
    rows = batch.to_pylist()
    for field, column in zip(batch.schema, batch.columns, strict=True):
        type_name = str(field.type)
        if type_name.startswith(("float", "decimal")):
            number = DecimalNumber if type_name.startswith("decimal") else Number
            for row, text in zip(rows, column.cast("string").to_pylist(), strict=True):
                row[field.name] = None if text is None else number(text)
        elif type_name.startswith(("date", "time")):
            for row in rows:
                if (value := row[field.name]) is not None:
                    row[field.name] = Shown.of(value, _time_text(value))
    return rows


def _time_text(value: datetime.date | datetime.time) -> str:
    """pandas saves a column of dates as timestamps at midnight, so those are shown as dates."""
    return str(value).removesuffix(" 00:00:00")
