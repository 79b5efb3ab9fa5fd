"""Files that grow as a run goes on, and are cut back to the checkpoint when it resumes."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab.files import to_json, write_text

log = logging.getLogger(__name__)


class Journal:
    """What is written reaches the file at once. If the disk is full it is held, and training goes on."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab", buffering=0)
        self._held = bytearray()

    def write(self, content: bytes) -> None:
        was_stuck = bool(self._held)
        self._held += content
        try:
            while self._held:
                del self._held[: self._file.write(self._held)]
        except OSError as error:
            if not was_stuck:
                problem = f"Cannot write to {self._path}: {error.strerror}."
                log.warning("%s Its rows are held until there is room.", problem)

    def write_row(self, row: Any) -> None:
        self.write((to_json(row) + "\n").encode("utf-8"))

    def sync(self) -> None:
        """May be called from another thread."""
        with suppress(OSError, ValueError):  # the checkpoint that follows will meet the fault, and report it
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self._file.closed:
            self.write(b"")
            self._file.close()


def read_rows(path: Path, last_bytes: int | None = None) -> list[dict[str, Any]]:
    """The whole rows, of all the file or of its end. A run that was killed may have left half a row."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, path.stat().st_size - last_bytes))
        lines = file.read().splitlines()
    rows = []
    for line in lines:
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and "step" in row:
                rows.append(row)
    return rows


def rewind_rows(path: Path, last_step: int) -> None:
    if path.exists():
        write_text(path, "".join(to_json(row) + "\n" for row in read_rows(path) if row["step"] <= last_step))
