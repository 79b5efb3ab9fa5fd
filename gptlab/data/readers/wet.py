"""Common Crawl's WET files, which have the text of one web page in each record."""

from collections.abc import Iterator

from gptlab.data import readers
from gptlab.data.readers import NotText, Row, Stream, Tally, reader
from gptlab.errors import UserError


@reader("WET", lambda stream: stream.head.startswith((b"WARC/1.", b"WARC/0.")))
def read_wet(stream: Stream, tally: Tally) -> Iterator[Row]:
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    number, records = 0, ArchiveIterator(stream.file, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            place = f"record {number}"
            if record.rec_type is None:
                raise _damaged(stream, number, "it is not a WARC record")
            if record.rec_type == "response":
                raise NotText(f"{stream.name} holds pages as they were crawled. Give the crawl's WET files.")
            if record.rec_type != "conversion":
                continue
            if (record.length or 0) > readers.MAX_RECORD_CHARACTERS:
                tally.bad_row(stream.name, place, readers.too_long(), "Remove it")
                continue
            content = record.raw_stream.read(record.length or 0)
            if record.length is None or len(content) < record.length:
                tally.bad_row(stream.name, place, "it is cut short", "Download the file again")
            elif records.reader.readline(2).strip(b"\r\n"):  # warcio would drop the rest with a warning
                raise _damaged(stream, number, "it is not as long as it says, as after saving in an editor")
            else:
                yield Row(place, content)
    except ArchiveLoadFailed as error:
        raise _damaged(stream, number + 1, "it is not a WARC record") from error


def _damaged(stream: Stream, number: int, cause: str) -> UserError:
    """The error for a record that cannot be skipped, since no later one could be found."""
    return UserError(f"{stream.name}, record {number}: {cause}. Download the file again.")
