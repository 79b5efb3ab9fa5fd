"""The cache of a teacher's replies. Each is committed as it comes, so a kill loses none that was finished."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gptlab.data.cache import cache_folder, cache_key, locked, writing_to_cache
from gptlab.data.chat.conversations import Conversation
from gptlab.errors import UserError

FORMAT_VERSION = 1  # it is in the file's name, so a gptlab with another format starts anew


@dataclass(frozen=True)
class Ask:
    """All that a reply depends on, apart from the teacher."""

    conversation: Conversation
    max_tokens: int
    temperature: float = 0.0
    draw: int = 0  # tells the several replies to one conversation apart
    top_p: float = 1.0

    @cached_property
    def key(self) -> bytes:
        settings = f" {self.max_tokens} {self.temperature} {self.draw} {self.top_p}".encode()
        return hashlib.blake2b(self.conversation.key() + settings, digest_size=16).digest()

    @property
    def seed(self) -> int:
        """It follows from the ask alone, so work that was interrupted gives the same replies."""
        return int.from_bytes(self.key[:4], "little") >> 1


class Reply(NamedTuple):
    text: str
    is_cut: bool = False
    refusal: str | None = None  # why there is no text. Such a reply is not cached, since its cause may pass

    @property
    def problem(self) -> str | None:
        """Why it must not be learned, in words that a count can follow."""
        if self.refusal:
            return "prompts that the teacher refused"
        if self.is_cut:
            return "answers cut at distill.max_tokens"
        return None if self.text.strip() else "empty answers"


class Replies:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA synchronous = OFF")  # the system still writes what a killed process left
        database.execute("CREATE TABLE IF NOT EXISTS replies (ask BLOB PRIMARY KEY, text TEXT, cut INTEGER)")

    def get(self, ask: Ask) -> Reply | None:
        found = self._database.execute("SELECT text, cut FROM replies WHERE ask = ?", [ask.key]).fetchone()
        return found and Reply(found[0], bool(found[1]))

    def put(self, ask: Ask, reply: Reply) -> None:
        if not reply.refusal:
            self._database.execute(
                "REPLACE INTO replies VALUES (?, ?, ?)", [ask.key, reply.text, reply.is_cut]
            )


@contextmanager
def replies_of(teacher_identity: str) -> Iterator[Replies]:
    """Other commands with that teacher wait meanwhile, so the jobs of a sweep ask it once."""
    path = cache_folder("teachers") / f"{cache_key(f'{FORMAT_VERSION} {teacher_identity}')}.sqlite"
    with writing_to_cache():
        lock = locked(path)
    try:
        with lock, closing(sqlite3.connect(path, isolation_level=None)) as database:
            yield Replies(database)
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot write to {path}: {error}. Set GPTLAB_CACHE to a folder with room."
        ) from error
    except sqlite3.DatabaseError as error:
        raise UserError(f"The teacher's cached answers are damaged: {error}. Delete {path}.") from error
