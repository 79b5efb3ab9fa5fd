"""Tokenize a source into a file, with an index on disk of its documents."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gptlab.data.documents import Documents
from gptlab.data.readers.reading import Tally
from gptlab.data.sources import Source
from gptlab.data.tokenizer import Tokenizer
from gptlab.data.tokens import token_dtype
from gptlab.data.watching import Watcher

BATCH_CHARACTERS = 2**21
INDEX_ROW = np.dtype([("tokens", "<u8"), ("hash", "<u8")])

Batch = list[tuple[bool, str]]


@dataclass
class Written:
    documents: int = 0
    characters: int = 0
    text_bytes: int = 0
    tokens: int = 0


class _Writer:
    """Each document is followed by the end-of-text token, and gets a row in the index."""

    def __init__(self, file: BinaryIO, index: BinaryIO, tokenizer: Tokenizer, source: Source) -> None:
        self._file, self._index, self._tokenizer, self._limit = file, index, tokenizer, source.max_tokens
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._end = np.array([tokenizer.eos_id], self._dtype).tobytes()
        self._seeded = hashlib.blake2b(digest_size=8, key=str(source.settings.split_seed).encode())
        self._hash, self._started_at = self._seeded.copy(), 0
        self.written = Written()

    @property
    def full(self) -> bool:
        return self._limit is not None and self.written.tokens >= self._limit

    def write(self, batch: Batch, encoded: list[np.ndarray]) -> None:
        written = self.written
        for (starts, text), ids in zip(batch, encoded, strict=True):
            if starts and written.documents:
                self.end_document(marked=True)
            if self.full:
                return
            written.documents += starts
            if self._limit and len(ids) > self._limit - written.tokens:
                ids = ids[: self._limit - written.tokens]
                text = self._tokenizer.decode(ids.tolist())
            content = text.encode("utf-8")
            self._hash.update(content)
            self._file.write(ids.astype(self._dtype).data)
            written.characters += len(text)
            written.text_bytes += len(content)
            written.tokens += len(ids)

    def end_document(self, *, marked: bool) -> None:
        if self.written.tokens == self._started_at:
            return
        if marked and not self.full:
            self._file.write(self._end)
            self.written.tokens += 1
        self._index.write(
            (self.written.tokens - self._started_at).to_bytes(8, "little") + self._hash.digest()
        )
        self._hash, self._started_at = self._seeded.copy(), self.written.tokens


def encode_source(
    source: Source,
    tokenizer: Tokenizer,
    file: BinaryIO,
    index: BinaryIO,
    tally: Tally,
    watcher: Watcher,
    *,
    always_mark: bool,
) -> Written:
    """Append to `file` and `index`. One text alone has no end to mark, unless `always_mark` is set."""
    limit, writer = source.max_tokens, _Writer(file, index, tokenizer, source)
    # A char tokenizer knows only the characters up to the limit.
    documents = Documents(source, tally, limit if tokenizer.kind == "char" else None)
    batches = _batches(documents, min(BATCH_CHARACTERS, limit // 4) if limit else BATCH_CHARACTERS)
    # The tokenizer lets go of the interpreter, so one batch is written and the next read while it works.
    with ThreadPoolExecutor(2) as pool:
        pending = None
        for batch in batches:
            earlier, pending = (
                pending,
                (batch, pool.submit(tokenizer.encode_batch, [text for _, text in batch])),
            )
            if earlier:
                writer.write(earlier[0], earlier[1].result())
            if writer.full:
                break
            share = max(documents.share_read(), writer.written.tokens / limit if limit else 0)
            watcher(f"Tokenizing {source.name}", share)
        if pending:
            writer.write(pending[0], pending[1].result())
    writer.end_document(marked=always_mark or writer.written.documents > 1)
    return writer.written


def _batches(pieces: Iterable[tuple[bool, str]], characters: int) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[1]) + 64  # a tiny document costs more memory than its text
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
