"""Hugging Face data sets, streamed: only as much is fetched as is read."""

from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.data.readers.reading import Row
from gptlab.errors import UserError, one_line

DEFAULT_TOKENS = 1_000_000_000  # some data sets hold trillions


@dataclass(frozen=True)
class HubSet:
    name: str  # on the Hub, or a folder laid out as there
    config: str | None
    split: str
    revision: str | None

    def rows(self) -> Iterator[Row]:
        try:
            import datasets

            datasets.disable_progress_bars()
            stream = datasets.load_dataset(
                self.name, self.config, split=self.split, revision=self.revision, streaming=True
            )
            for number, value in enumerate(stream.decode(False) if stream.features else stream, 1):
                yield Row(f"row {number}", value)
        except Exception as error:  # the library, the Hub's client and the network each have their own
            cause = one_line(error)[:300].rstrip(".")
            raise UserError(
                f"Cannot stream the data set {self.name}: {cause}. Check the network, data.hub, "
                "data.hub_config and data.hub_split, or download its files and give data.path."
            ) from error
