"""Tokenize a source into a file, then hold tokens out for validation, in flat memory."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gptlab.config.options import Auto
from gptlab.data.documents import Documents, Watcher
from gptlab.data.readers import Tally, batched
from gptlab.data.sources import Source
from gptlab.data.tokenizer import Tokenizer
from gptlab.data.tokens import token_dtype

BATCH_CHARACTERS = 2**21
INDEX_ROW = np.dtype([("tokens", "<u8"), ("hash", "<u8")])
VAL_FRACTION = 0.1
MAX_VAL_TOKENS = 2_000_000  # enough to know a loss within about 0.002
MANY_DOCUMENTS = 10

_BUCKETS = 2**18
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**20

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
    size = min(BATCH_CHARACTERS, limit // 4) if limit else BATCH_CHARACTERS
    batches = batched(
        documents, lambda piece: len(piece[1]) + 64, size
    )  # a tiny one costs more than its text
    # The tokenizer lets go of the interpreter, so one batch is written and the next read while it works.
    with ThreadPoolExecutor(2) as pool:
        pending = None
        for batch in batches:
            texts = [text for _, text in batch]
            earlier, pending = pending, (batch, pool.submit(tokenizer.encode_batch, texts))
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


@dataclass(frozen=True)
class Segment:
    """One source's part of the token file and of the index."""

    tokens: int
    index_rows: int


@dataclass(frozen=True)
class Split:
    train_tokens: list[int]  # of each source
    by_document: bool


def hold_out(
    file: BinaryIO,
    index: BinaryIO,
    spare: BinaryIO,
    segments: Sequence[Segment],
    fraction: float | Auto,
    token_bytes: int,
) -> Split:
    """Rearrange `file` in place so that the validation tokens come last. `spare` holds them meanwhile.

    Documents fall into buckets by a seeded hash of their text, and whole buckets are held out. So copies of
    a document are always on the same side, wherever they stand in the corpus.
    """
    total = sum(segment.tokens for segment in segments)
    share = min(VAL_FRACTION, MAX_VAL_TOKENS / max(1, total)) if fraction == "auto" else fraction
    first_rows = np.cumsum([0, *(segment.index_rows for segment in segments)]).tolist()
    many = [segment.index_rows >= MANY_DOCUMENTS for segment in segments]

    sizes = np.zeros(_BUCKETS, dtype=np.int64)
    for segment, first_row, by_document in zip(segments, first_rows, many, strict=False):
        for lengths, buckets in _index_blocks(index, first_row, segment.index_rows * by_document):
            np.add.at(sizes, buckets, lengths)
    chosen = _choose_buckets(sizes, share)

    mover, train_tokens = _Mover(file, spare, token_bytes), []
    for segment, first_row, by_document in zip(segments, first_rows, many, strict=False):
        before = mover.kept
        if by_document and chosen is not None:
            for lengths, buckets in _index_blocks(index, first_row, segment.index_rows):
                held = chosen[buckets]
                starts = np.flatnonzero(np.diff(held, prepend=~held[0]))  # of runs on one side
                for start, tokens in zip(starts, np.add.reduceat(lengths, starts).tolist(), strict=True):
                    mover.move(tokens, held_out=held[start])
        else:
            kept = int(segment.tokens * (1 - share))
            mover.move(kept, held_out=False)
            mover.move(segment.tokens - kept, held_out=True)
        train_tokens.append(mover.kept - before)
    file.seek(mover.kept * token_bytes)
    spare.seek(0)
    shutil.copyfileobj(spare, file)
    return Split(train_tokens, chosen is not None)


def _index_blocks(index: BinaryIO, first_row: int, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    index.seek(first_row * INDEX_ROW.itemsize)
    for done in range(0, rows, _BLOCK_ROWS):
        block = np.frombuffer(index.read(min(_BLOCK_ROWS, rows - done) * INDEX_ROW.itemsize), INDEX_ROW)
        yield block["tokens"].astype(np.int64), (block["hash"] % _BUCKETS).astype(np.int64)


def _choose_buckets(sizes: np.ndarray, share: float) -> np.ndarray | None:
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


class _Mover:
    """Goes through the file once: what is kept moves up over the gaps that held-out tokens leave."""

    def __init__(self, file: BinaryIO, spare: BinaryIO, token_bytes: int) -> None:
        self._file, self._spare, self._token_bytes = file, spare, token_bytes
        self.kept = self._passed = 0

    def move(self, tokens: int, *, held_out: bool) -> None:
        size, source, target = (count * self._token_bytes for count in (tokens, self._passed, self.kept))
        for done in range(0, size if held_out or source != target else 0, _BLOCK_BYTES):
            self._file.seek(source + done)
            block = self._file.read(min(_BLOCK_BYTES, size - done))
            if held_out:
                self._spare.write(block)
            else:
                self._file.seek(target + done)
                self._file.write(block)
        self._passed += tokens
        self.kept += 0 if held_out else tokens
