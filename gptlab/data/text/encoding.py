"""Tokenize a source into a file of tokens and an index of its documents, in flat memory."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gptlab.data.documents import Documents, Piece, Watcher
from gptlab.data.readers import Tally, batched
from gptlab.data.sources import Source
from gptlab.data.text.tokenizer import Tokenizer
from gptlab.data.text.tokens import token_dtype

BATCH_CHARACTERS = 2**21
INDEX_ROW = np.dtype([("tokens", "<u8"), ("hash", "<u8")])


@dataclass
class Written:
    """One source's part of the token file and of the index."""

    first_row: int  # in the index
    rows: int = 0  # in the index: one for each document that gave a token
    documents: int = 0
    characters: int = 0
    text_bytes: int = 0
    tokens: int = 0


def text_hasher(source: Source) -> hashlib.blake2b:
    return hashlib.blake2b(digest_size=8, key=str(source.settings.split_seed).encode())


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
    """Append each document to `file`, with the end-of-text token after it, and give it a row in `index`.

    One text alone has no end to mark, unless `always_mark` is set.
    """
    limit, dtype = source.max_tokens or sys.maxsize, token_dtype(tokenizer.vocab_size)
    seeded = text_hasher(source)
    written, text_hash, started_at = Written(index.tell() // INDEX_ROW.itemsize), seeded.copy(), 0

    def end_document(*, marked: bool) -> None:
        nonlocal text_hash, started_at
        if written.tokens == started_at:
            return
        if marked and written.tokens < limit:
            file.write(tokenizer.eos_id.to_bytes(dtype.itemsize, "little"))
            written.tokens += 1
        index.write((written.tokens - started_at).to_bytes(8, "little") + text_hash.digest())
        written.rows += 1
        text_hash, started_at = seeded.copy(), written.tokens

    # A char tokenizer knows only the characters up to the limit.
    documents = Documents(source, tally, source.max_tokens if tokenizer.kind == "char" else None)
    for batch, encoded in _tokenized(documents, tokenizer, min(BATCH_CHARACTERS, limit // 4)):
        for (starts_document, text), ids in zip(batch, encoded, strict=True):
            if starts_document:
                end_document(marked=True)
            if (room := limit - written.tokens) <= 0:
                break
            if len(ids) > room:
                ids, text = ids[:room], tokenizer.decode(ids[:room].tolist())
            content = text.encode("utf-8")
            text_hash.update(content)
            file.write(ids.astype(dtype).data)
            if starts_document:
                written.documents += 1
            written.characters += len(text)
            written.text_bytes += len(content)
            written.tokens += len(ids)
        watcher(f"Tokenizing {source.name}", max(documents.share_read(), written.tokens / limit))
        if written.tokens >= limit:
            break
    end_document(marked=always_mark or written.documents > 1)
    return written


def _tokenized(
    documents: Documents, tokenizer: Tokenizer, batch_characters: int
) -> Iterator[tuple[list[Piece], list[np.ndarray]]]:
    """Batches with their ids. The tokenizer releases the GIL, so it works on one while another is written."""
    overhead = 64  # a tiny piece costs more than its text
    waiting: deque[tuple[list[Piece], Future[list[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batched(documents, lambda piece: len(piece.text) + overhead, batch_characters):
            waiting.append((batch, pool.submit(tokenizer.encode_batch, [piece.text for piece in batch])))
            if len(waiting) > 1:
                earlier, job = waiting.popleft()
                yield earlier, job.result()
        for last, job in waiting:
            yield last, job.result()
