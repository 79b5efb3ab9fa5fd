"""Make the files of a prepared corpus."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gptlab.config.schema import DataConfig
from gptlab.data import tokens
from gptlab.data.encoding import INDEX_ROW, Written, encode_source
from gptlab.data.readers.reading import Tally
from gptlab.data.sources import Corpus
from gptlab.data.split import Segment, Split, hold_out
from gptlab.data.tokenizer import Tokenizer
from gptlab.data.tokens import DataFacts, Provenance, SourceFacts, token_dtype
from gptlab.data.vocabulary import Vocabulary
from gptlab.data.watching import Watcher
from gptlab.errors import UserError
from gptlab.files import file_sha256

MIN_TRAIN_TOKENS = 256


def build(folder: Path, corpus: Corpus, data: DataConfig, vocabulary: Vocabulary, watcher: Watcher) -> None:
    started, tokenizer, tally = time.perf_counter(), vocabulary.tokenizer, Tally(data.skip_bad_rows)
    path, dtype = folder / tokens.TOKENS_FILE, token_dtype(tokenizer.vocab_size)
    with (
        path.open("w+b") as file,
        tempfile.TemporaryFile(dir=folder) as index,
        tempfile.TemporaryFile(dir=folder) as spare,
    ):
        written: list[Written] = []
        segments: list[Segment] = []
        for source in corpus.sources:
            before, mixed = index.tell(), len(corpus.sources) > 1
            written.append(encode_source(source, tokenizer, file, index, tally, watcher, always_mark=mixed))
            segments.append(Segment(written[-1].tokens, (index.tell() - before) // INDEX_ROW.itemsize))
        if corpus.validation:
            split = Split([segment.tokens for segment in segments], by_document=False)
            written.append(
                encode_source(corpus.validation, tokenizer, file, index, tally, watcher, always_mark=False)
            )
        else:
            split = hold_out(file, index, spare, segments, data.val_fraction, dtype.itemsize)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    total, train_tokens = sum(part.tokens for part in written), sum(split.train_tokens)
    _check_size(corpus, data, split.train_tokens, total - train_tokens, tally)

    tokenizer.save(folder / tokens.TOKENIZER_FILE)
    documents = sum(part.documents for part in written[: len(corpus.sources)])
    checksum = tokens.checksum(folder, reread=True)
    facts = DataFacts(
        documents=documents,
        characters=sum(part.characters for part in written),
        text_bytes=sum(part.text_bytes for part in written),
        train_tokens=train_tokens,
        val_tokens=total - train_tokens,
        val_bytes=sum(len(tokenizer.decode(ids).encode()) for ids in _blocks(path, dtype, train_tokens)),
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer.kind,
        tokenizer_reason=vocabulary.reason,
        end_token=tokenizer.eos_id,
        start_token=_start_token(tokenizer, next(_blocks(path, dtype, 0)), documents),
        fingerprint=hashlib.sha256(f"{file_sha256(path)} {split.train_tokens}".encode()).hexdigest()[:16],
        sources=tuple(SourceFacts("", count, 1.0) for count in split.train_tokens),
    )
    how = (
        "data.val_path"
        if corpus.validation
        else "whole documents"
        if split.by_document
        else "the end of the text"
    )
    provenance = Provenance(
        formats=tally.formats,
        skipped=tally.skipped,
        warnings=tally.warnings(),
        validation=how,
        tokenize_seconds=seconds,
    )
    tokens.describe(folder, facts, provenance, checksum)


def _blocks(path: Path, dtype: np.dtype, first: int) -> Iterator[list[int]]:
    with path.open("rb") as file:
        file.seek(first * dtype.itemsize)
        while block := file.read(2**18 * dtype.itemsize):
            yield np.frombuffer(block, dtype).tolist()


def _check_size(corpus: Corpus, data: DataConfig, kept: list[int], val_tokens: int, tally: Tally) -> None:
    for source, train_tokens in zip(corpus.sources, kept, strict=True):
        if train_tokens >= MIN_TRAIN_TOKENS:
            continue
        remedy = "Give a longer text: 100 kB or more is a fair start."
        if source.max_tokens and train_tokens + val_tokens >= source.max_tokens:
            remedy = "Raise data.max_tokens."
        elif len(kept) == 1 and train_tokens + val_tokens > 2 * MIN_TRAIN_TOKENS and not corpus.validation:
            remedy = "Lower data.val_fraction."
        skipped = "".join(
            f" Skipped {kind}: {count:,} (the first: {tally.first_skipped[kind].rstrip('.')})."
            for kind, count in tally.skipped.items()
        )
        raise UserError(
            f"{source.name} is too small: it gives {train_tokens} tokens to train on, and the least is "
            f"{MIN_TRAIN_TOKENS}.{skipped} {remedy}"
        )
    if val_tokens < 2:
        remedy = "Give a longer data.val_path." if corpus.validation else "Raise data.val_fraction."
        raise UserError(f"The validation split has fewer than 2 tokens, so nothing to predict. {remedy}")


def _start_token(tokenizer: Tokenizer, first_ids: list[int], documents: int) -> int:
    if documents > 1:
        return tokenizer.eos_id
    # A single text never shows the model an end-of-text token. A line's start is the nearest thing.
    return next(
        (token for token in first_ids[:4096] if tokenizer.decode([token]).endswith("\n")), first_ids[0]
    )
