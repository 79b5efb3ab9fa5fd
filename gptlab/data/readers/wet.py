"""Common Crawl's WET files: the text of one web page in each record."""

from collections.abc import Iterator

from gptlab.data.readers import reading
from gptlab.data.readers.reading import NotText, Row, Tally
from gptlab.data.readers.streams import Stream
from gptlab.errors import UserError

MAGIC = (b"WARC/1.", b"WARC/0.")


def read_wet(stream: Stream, tally: Tally) -> Iterator[Row]:
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    number = 0
    try:
        for number, record in enumerate(ArchiveIterator(stream.file, no_record_parse=True), 1):
            place = f"record {number}"
            if record.rec_type == "response":
                raise NotText(f"{stream.name} holds pages as they were crawled. Give the crawl's WET files.")
            if record.rec_type != "conversion":
                continue
            if (record.length or 0) > reading.MAX_RECORD_CHARACTERS:
                tally.bad_row(stream.name, place, reading.too_long(), "Remove it")
                continue
            content = record.raw_stream.read(record.length or 0)
            if record.length is None or len(content) < record.length:
                tally.bad_row(stream.name, place, "it is cut short", "Download the file again")
            else:
                yield Row(place, content)
    except ArchiveLoadFailed as error:
        raise UserError(
            f"{stream.name}, record {number + 1}: it is not a WARC record. Download the file again."
        ) from error
