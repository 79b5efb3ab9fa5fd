"""Parquet, a few rows at a time however large its row groups are."""

import re
from collections.abc import Iterator

from gptlab.data.readers.reading import Row
from gptlab.data.readers.streams import Stream, seekable
from gptlab.errors import UserError

MAGIC = b"PAR1\x15"
_BATCH_BYTES = 2**22
_READ_TYPES = re.compile(r"string|binary$|^(u?int|float|double|bool)")


def read_parquet(stream: Stream) -> Iterator[Row]:
    """Rows of the columns that can hold text or a number."""
    import pyarrow
    from pyarrow import parquet

    try:
        with seekable(stream) as file:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            schema, facts = table.schema_arrow, table.metadata
            columns = [field.name for field in schema if _READ_TYPES.search(str(field.type))]
            size = sum(facts.row_group(index).total_byte_size for index in range(facts.num_row_groups))
            rows = max(1, min(1024, _BATCH_BYTES * facts.num_rows // max(1, size)))
            number = 0
            for batch in table.iter_batches(rows, columns=columns or None, use_threads=False):
                for value in batch.to_pylist():
                    number += 1
                    yield Row(f"row {number}", value)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(". ")
        raise UserError(
            f"{stream.name} is not a whole Parquet file ({cause}). Copy or download it again."
        ) from error
