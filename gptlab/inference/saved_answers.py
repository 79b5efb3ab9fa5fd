"""The answers that a table has got so far, kept beside its file so that a stopped job can go on.

For `filled.csv` they are in the folder `.filled.csv.unfinished/`. It has one file for each model with its
settings, and each line there names the prompt that it answers. So no answer is ever taken for another's.
"""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from gptlab.errors import UserError
from gptlab.staging import write_errors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # it is in the files' names, so a gptlab with another format starts anew
_LOCK, _ANSWER_FILES = "lock", "answers-*.jsonl"


class Answer(NamedTuple):
    text: str
    confidence: float
    cut: bool  # by `max_tokens`


class SavedAnswers:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    def keep_those_for(self, prompts: Iterable[Sequence[int]]) -> int:
        """Keep the answers up to the first that is damaged or is for another prompt, and count them."""
        count, kept_bytes = 0, 0
        with self._path.open("rb") as file:
            for line, ids in zip(file, prompts, strict=False):
                try:
                    stored = json.loads(line)
                    whole = line.endswith(b"\n") and stored.keys() == {"prompt", *Answer._fields}
                except (ValueError, AttributeError):  # a kill can cut the last line short
                    break
                if not whole:
                    break
                if stored["prompt"] != _digest(ids):
                    log.info("The prompts have changed from number %s on.", f"{count + 1:,}")
                    break
                count, kept_bytes = count + 1, kept_bytes + len(line)
        self._file.truncate(kept_bytes)
        return count

    def add(self, prompt: Sequence[int], answer: Answer) -> None:
        with write_errors(self._path):
            self._file.write(json.dumps({"prompt": _digest(prompt), **answer._asdict()}).encode() + b"\n")
            self._file.flush()

    def __iter__(self) -> Iterator[Answer]:
        with self._path.open("rb") as file:
            for stored in map(json.loads, file):
                yield Answer(stored["text"], stored["confidence"], stored["cut"])


def _digest(ids: Sequence[int]) -> str:
    return hashlib.blake2b(array("q", ids).tobytes(), digest_size=12).hexdigest()


def folder_for(target: Path) -> Path:
    return target.with_name(f".{target.name}.unfinished")


@contextmanager
def saved_answers(target: Path, job: str) -> Iterator[SavedAnswers]:
    """The answers for `target`, which are deleted when the block ends well.

    `job` spells out all that the answers depend on, other than their prompts.
    """
    folder = folder_for(target)
    path = folder / f"answers-{FORMAT_VERSION}-{hashlib.sha256(job.encode()).hexdigest()[:24]}.jsonl"
    with write_errors(target):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another process is filling {target}. Wait for it, or give another name."
            ) from None
    try:
        with lock:
            if not path.exists() and any(folder.glob(_ANSWER_FILES)):
                log.warning(
                    "The answers that were saved for %s are from another model or other settings, so all "
                    "rows are answered anew.",
                    target,
                )
            with write_errors(target):
                file = path.open("ab")
            try:
                yield SavedAnswers(path, file)
            finally:
                with suppress(OSError):  # on a full disk, closing fails as the write before it did
                    file.close()
                if not path.stat().st_size:
                    path.unlink()
            for finished in folder.glob(_ANSWER_FILES):
                finished.unlink()
    finally:
        if not any(folder.glob(_ANSWER_FILES)):
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
