"""`prepare dump=FILE`: all that is trained on, decoded from the stored tokens, for a person to check."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gptlab.config.schema import DataConfig
from gptlab.data.readers.listing import Listing
from gptlab.data.seal import is_unchanged, write_sealed
from gptlab.data.sources import find_corpus
from gptlab.files import user_path
from gptlab.staging import staged

# Python's `splitlines` and some editors would break a row at these.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_dump(name: str, rows: Iterable[dict[str, Any]], data: DataConfig) -> int:
    """It replaces a dump that no one has edited, and no other file. Returns the number of rows."""

    def is_replaceable(path: Path) -> bool:
        corpus = find_corpus(data)
        origins = (source.origin for source in (*corpus.sources, corpus.validation) if source)
        files = (file for origin in origins if isinstance(origin, Listing) for file in origin.files)
        return not any(map(path.samefile, files)) and (not path.stat().st_size or is_unchanged(path))

    with staged(user_path(name), ours=is_replaceable) as partial:
        return write_sealed(
            partial, (json.dumps(row, ensure_ascii=False).translate(_ESCAPES) for row in rows)
        )
