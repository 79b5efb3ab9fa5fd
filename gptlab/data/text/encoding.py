"""Tokenize a source into a file, then hold tokens out for validation, in flat memory."""

import hashlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import BinaryIO

import numpy as np

from gptlab.data.documents import Documents, Watcher
from gptlab.data.readers import Tally, batched
from gptlab.data.sources import Source
from gptlab.data.text.tokenizer import Tokenizer
from gptlab.data.text.tokens import token_dtype

BATCH_CHARACTERS = 2**21
INDEX_ROW = np.dtype([("tokens", "<u8"), ("hash", "<u8")])
MANY_DOCUMENTS = 10
VAL_FRACTION = 0.1
BUCKETS = 2**18

_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**20


@dataclass
class Written:
    """One source's part of the token file and of the index."""

    first_row: int
    rows: int = 0  # of the index: one for each document that gave a token
    documents: int = 0
    characters: int = 0
    text_bytes: int = 0
    tokens: int = 0


def text_hasher(source: Source) -> hashlib.blake2b:
    return hashlib.blake2b(digest_size=8, key=str(source.settings.split_seed).encode())


def bucket_of(digest: bytes) -> int:
    return int.from_bytes(digest, "little") % BUCKETS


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
        for (starts, text), ids in zip(batch, encoded, strict=True):
            if starts:
                end_document(marked=True)
            if (room := limit - written.tokens) <= 0:
                break
            if len(ids) > room:
                ids, text = ids[:room], tokenizer.decode(ids[:room].tolist())
            text_hash.update(content := text.encode("utf-8"))
            file.write(ids.astype(dtype).data)
            written.documents += starts
            written.characters += len(text)
            written.text_bytes += len(content)
            written.tokens += len(ids)
        watcher(f"Tokenizing {source.name}", max(documents.share_read(), written.tokens / limit))
        if written.tokens >= limit:
            break
    end_document(marked=always_mark or written.documents > 1)
    return written


def _tokenized(documents: Documents, tokenizer: Tokenizer, size: int) -> Iterator[tuple[list, list]]:
    """The tokenizer lets go of the interpreter, so one batch is written and the next read while it works."""
    # A tiny piece costs more than its text.
    batches = batched(documents, lambda piece: len(piece[1]) + 64, size)
    with ThreadPoolExecutor(2) as pool:
        jobs = ((own, pool.submit(tokenizer.encode_batch, [text for _, text in own])) for own in batches)
        for job, _next_job in pairwise(chain(jobs, [None])):
            assert job
            yield job[0], job[1].result()


def hold_out(
    file: BinaryIO, index: BinaryIO, spare: BinaryIO, parts: Sequence[Written], share: float, token_bytes: int
) -> tuple[list[int], np.ndarray | None]:
    """Move the validation tokens to the end of `file`, in place. `spare` holds them meanwhile.

    Returns each source's training tokens, and any buckets that were held out. Documents fall into
    buckets by a seeded hash of their text, and whole buckets are held out. So copies of a document are always
    on the same side, wherever they stand in the corpus.
    """
    sizes = np.zeros(BUCKETS, dtype=np.int64)
    for part in parts:
        for lengths, buckets in _index_blocks(index, part) if part.rows >= MANY_DOCUMENTS else ():
            np.add.at(sizes, buckets, lengths)
    chosen = choose_buckets(sizes, share)

    def stretches(part: Written) -> Iterator[tuple[int, bool]]:
        """The length of each run of tokens on one side, and whether it is held out."""
        if chosen is None or part.rows < MANY_DOCUMENTS:
            kept = int(part.tokens * (1 - share))
            yield from ((kept, False), (part.tokens - kept, True))
            return
        for lengths, buckets in _index_blocks(index, part):
            held = chosen[buckets]
            starts = np.flatnonzero(np.diff(held, prepend=~held[0]))
            yield from zip(np.add.reduceat(lengths, starts).tolist(), held[starts], strict=True)

    # One pass through the file: what is kept moves up over the gaps that held-out tokens leave.
    train_tokens, read_at, write_at = [0] * len(parts), 0, 0
    for number, part in enumerate(parts):
        for tokens, held_out in stretches(part):
            size = tokens * token_bytes
            for done in range(0, size, _BLOCK_BYTES) if held_out or read_at != write_at else ():
                file.seek(read_at + done)
                block = file.read(min(_BLOCK_BYTES, size - done))
                file.seek(write_at + done)
                (spare if held_out else file).write(block)
            read_at += size
            if not held_out:
                write_at += size
                train_tokens[number] += tokens
    file.seek(write_at)
    spare.seek(0)
    shutil.copyfileobj(spare, file)
    return train_tokens, chosen


def held_documents(index: BinaryIO, part: Written, chosen: np.ndarray, numbers: np.ndarray) -> list[int]:
    """Those of that part's documents with these numbers that lie in the `chosen` buckets."""
    held = []
    for block, (_, buckets) in enumerate(_index_blocks(index, part)):
        held += np.intersect1d(block * _BLOCK_ROWS + np.flatnonzero(chosen[buckets]), numbers).tolist()
    return held


def _index_blocks(index: BinaryIO, part: Written) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The lengths and the buckets of its documents."""
    index.seek(part.first_row * INDEX_ROW.itemsize)
    for done in range(0, part.rows, _BLOCK_ROWS):
        block = np.frombuffer(index.read(min(_BLOCK_ROWS, part.rows - done) * INDEX_ROW.itemsize), INDEX_ROW)
        yield block["tokens"].astype(np.int64), (block["hash"] % BUCKETS).astype(np.int64)


def choose_buckets(sizes: np.ndarray, share: float) -> np.ndarray | None:
    """None if whole documents cannot make a split of about that share."""
    total, used = int(sizes.sum()), np.flatnonzero(sizes)
    target, taken, chosen = share * total, 0, np.zeros(len(sizes), dtype=bool)
    for bucket, size in zip(used.tolist(), sizes[used].tolist(), strict=True):
        if taken >= target:
            break
        if taken + size <= min(1.25 * target, (target + total) / 2):
            chosen[bucket], taken = True, taken + size
    if taken < target / 2:  # what is left is all too large, so take the least
        left = used[~chosen[used]]
        if len(left) < 2 or taken + sizes[left].min() > max(total / 2, target):
            return None
        chosen[left[sizes[left].argmin()]] = True
    return chosen if chosen.any() else None
