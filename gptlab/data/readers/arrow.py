"""Arrow's own files, which `save_to_disk` of `datasets` and `to_feather` of pandas write."""

from collections.abc import Iterator
from typing import Any

from gptlab.data.readers import Row, Stream, Tally, numbered, reader
from gptlab.data.readers.formats import python_rows, text_columns
from gptlab.data.readers.streams import seekable, suffix_of
from gptlab.errors import UserError

_FILE_START, _STREAM_START = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_BATCH_ROWS = 256


def _is_arrow(stream: Stream) -> bool:
    named = suffix_of(stream.name) in (".arrow", ".arrows")
    return stream.head.startswith(_FILE_START) or (named and stream.head.startswith(_STREAM_START))


@reader("Arrow", _is_arrow)
def read_arrow(stream: Stream, tally: Tally) -> Iterator[Row]:
    import pyarrow

    def batches(file: Any) -> Iterator[Any]:
        if stream.head.startswith(_STREAM_START):
            return iter(pyarrow.ipc.open_stream(file))
        table = pyarrow.ipc.open_file(file)
        return map(table.get_batch, range(table.num_record_batches))

    try:
        with seekable(stream) as file:
            tables = (batch.select(text_columns(batch.schema, stream, tally)) for batch in batches(file))
            slices = (
                table.slice(at, _BATCH_ROWS) for table in tables for at in range(0, len(table), _BATCH_ROWS)
            )
            yield from numbered(row for part in slices for row in python_rows(part))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(". ")
        raise UserError(
            f"{stream.name} is not a whole Arrow file ({cause}). Copy or save it again."
        ) from error
