"""Tokenize a corpus for pretraining, once, into the cache."""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np

from gptlab.config.schema import DataConfig
from gptlab.data.cache import build_once, cache_folder, cache_key, content_digest
from gptlab.data.documents import Watcher, reading_files, unwatched
from gptlab.data.facts import NOTHING_HELD_OUT, DataFacts, Provenance, SourceFacts
from gptlab.data.readers import RULES_VERSION, Tally, added_readers
from gptlab.data.readers.file_names import suffix_of
from gptlab.data.readers.listing import list_files
from gptlab.data.sources import Corpus, HubSet, Source, find_corpus
from gptlab.data.text import tokens
from gptlab.data.text.encoding import Written, encode_source
from gptlab.data.text.tokenizer import BUILT_IN, Tokenizer, load_pretrained, load_tokenizer
from gptlab.data.text.tokens import PreparedData, token_dtype
from gptlab.data.text.validation_split import MANY_DOCUMENTS, VAL_FRACTION, Split, held_documents, hold_out
from gptlab.data.text.vocabulary import Vocabulary, fit_vocabulary
from gptlab.data.text.vocabulary_sample import Sample
from gptlab.errors import UserError
from gptlab.files import file_sha256, to_json

log = logging.getLogger(__name__)

_END_MARGIN = 0.9  # the next vocabulary will cut the text at a slightly different place
MIN_TRAIN_TOKENS = 256
_COPIED_TOKENS = 2**14  # with nothing held out, validation scores a copy of this many training tokens
MAX_VAL_TOKENS = 2_000_000  # enough to know a loss within about 0.002


def prepare(
    data: DataConfig,
    watcher: Watcher = unwatched,
    *,
    tokenizer: Tokenizer | None = None,
    reread: bool = False,
) -> PreparedData:
    """The tokens of a corpus, from the cache if they are there: `prepare(DataConfig(path="book.txt"))`.

    A `tokenizer` replaces the config's. With `reread`, files are hashed even if they look untouched.
    """
    if data.vocab_size != "auto" and data.tokenizer not in ("auto", "bpe"):
        raise UserError(
            f"data.tokenizer={data.tokenizer} has its own vocabulary. Drop data.vocab_size, or use bpe."
        )
    if data.test_path is not None:
        raise UserError(
            "data.test_path checks a fine-tune's answers. Drop it, and score the finished run with "
            f"`evaluate data.path={data.test_path}`."
        )
    if data.val_path is not None and data.val_fraction != "auto":
        log.info("data.val_path is the validation split, so data.val_fraction is not used.")
    corpus = find_corpus(data)
    for source in corpus.sources:
        if isinstance(source.origin, HubSet) and not data.max_tokens:
            most = f"{source.max_tokens:,}"
            log.info("Of %s, up to %s tokens are read; data.max_tokens changes that.", source.name, most)
    pretrained = tokenizer or (None if data.tokenizer in BUILT_IN else load_pretrained(data.tokenizer))
    if tokenizer and _was_fitted(tokenizer, _cache_key(corpus, data, None, reread=False)):
        pretrained = None  # its tokens are filed under the settings that made it
    key = _cache_key(corpus, data, pretrained, reread=reread)
    folder, cached = build_once(
        "prepared",
        key,
        lambda folder: _write(folder, corpus, data, tokenizer or pretrained, watcher),
        check=lambda folder: PreparedData.open(folder, reread=reread),
        inputs_changed=lambda: _cache_key(corpus, data, pretrained, reread=False) != key,
    )
    prepared = PreparedData.open(folder)
    for warning in prepared.provenance.warnings:
        log.warning(warning)
    # Names and weights are no part of the tokens, so they are not cached.
    sources = zip(prepared.facts.sources, corpus.sources, strict=True)
    named = tuple(replace(facts, name=source.name, weight=source.weight) for facts, source in sources)
    return replace(prepared, cached=cached, facts=replace(prepared.facts, sources=named))


def _was_fitted(tokenizer: Tokenizer, key: str) -> bool:
    """Whether this is the tokenizer that was fitted to the data cached under that key."""
    try:
        cached = load_tokenizer(cache_folder("prepared") / key / tokens.TOKENIZER_FILE)
    except Exception:  # absent or damaged, in whatever way
        return False
    return (cached.kind, cached.contents()) == (tokenizer.kind, tokenizer.contents())


def _cache_key(corpus: Corpus, data: DataConfig, pretrained: Tokenizer | None, *, reread: bool) -> str:
    sources = [source_identity(source, reread=reread) for source in corpus.sources]
    split = corpus.validation and source_identity(corpus.validation, reread=reread)
    tokenizer = pretrained.contents() if pretrained else data.tokenizer
    settings = [sources, split or [data.val_fraction, data.split_seed], tokenizer, data.vocab_size]
    return cache_key(to_json([tokens.FORMAT_VERSION, *settings]))


def source_identity(source: Source, *, reread: bool) -> list[object]:
    """All that a source's text depends on: how it is read, and its files' contents but not their place."""
    data, origin = source.settings, source.origin
    identity: list[object] = [data.format, data.encoding, data.text_field, data.separator, data.skip_bad_rows]
    identity += [RULES_VERSION, source.split, source.max_tokens, *added_readers()]
    if isinstance(origin, HubSet):
        identity.append(asdict(origin))
        if not Path(origin.name).is_dir():
            return identity
        origin = list_files("data.hub", origin.name)
    with reading_files(source):
        digest = content_digest(origin.files, reread=reread)
    named = [(suffix_of(path.name), origin.splits.get(path)) for path in origin.files]
    return [*identity, digest, origin.alone, named, len(origin.about)]


def _write(folder: Path, corpus: Corpus, data: DataConfig, given: Tokenizer | None, watcher: Watcher) -> None:
    log.info("Tokenizing %s (once; the tokens are cached)", corpus.name)
    vocabulary = Vocabulary(given) if given else fit_vocabulary(corpus, data, watcher)
    while not _tokenize(folder, corpus, data, vocabulary, watcher):
        watcher("Learning the vocabulary again, without the held-out text", None)
        vocabulary.learn_again()


def _tokenize(
    folder: Path, corpus: Corpus, data: DataConfig, vocabulary: Vocabulary, watcher: Watcher
) -> bool:
    """Fill the folder. Returns False if the vocabulary was learned from text that proves to be held out.

    That text is then removed from the vocabulary's sample.
    """
    tokenizer, reason = vocabulary.tokenizer, vocabulary.reason
    started, tally = time.perf_counter(), Tally(data.skip_bad_rows)
    path, dtype = folder / tokens.TOKENS_FILE, token_dtype(tokenizer.vocab_size)
    with path.open("w+b") as file, TemporaryFile(dir=folder) as index, TemporaryFile(dir=folder) as spare:

        def encode(source: Source, among: Sequence[Source]) -> Written:
            return encode_source(source, tokenizer, file, index, tally, watcher, always_mark=len(among) > 1)

        written, left_out = [], []
        for source in corpus.sources:
            written.append(encode(source, corpus.sources))
            left_out.append(dict(tally.splits))
        kept = [part.tokens for part in written]  # each source's training tokens
        documents = sum(part.documents for part in written)
        held = corpus.held_out(left_out)
        if held.sources:
            written += [encode(source, held.sources) for source in held.sources]
            validation = held.title
        elif not data.val_fraction:
            size = min(_COPIED_TOKENS, sum(kept)) * dtype.itemsize
            file.seek(-size, os.SEEK_END)
            file.write(file.read(size))
            written.append(Written(0, tokens=size // dtype.itemsize))
            validation = NOTHING_HELD_OUT
        else:
            usual = min(VAL_FRACTION, MAX_VAL_TOKENS / max(1, sum(kept)))
            share = usual if data.val_fraction == "auto" else data.val_fraction
            split = hold_out(file, index, spare, written, share, dtype.itemsize)
            kept = split.train_tokens
            validation = "the end of the text" if split.held_buckets is None else "whole documents"
            file.flush()
            sample = vocabulary.sample
            if sample and _forget_held_out(sample, tokenizer, path, index, written, split):
                return False
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    train_tokens, val_tokens = sum(kept), sum(part.tokens for part in written) - sum(kept)
    _check_size(corpus, data, kept, val_tokens, tally)

    tokenizer.save(folder / tokens.TOKENIZER_FILE)
    facts = DataFacts(
        documents=documents,
        characters=sum(part.characters for part in written),
        text_bytes=sum(part.text_bytes for part in written),
        train_tokens=train_tokens,
        val_tokens=val_tokens,
        val_bytes=sum(len(tokenizer.decode(ids).encode()) for ids in _blocks(path, dtype, train_tokens)),
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer.kind,
        tokenizer_reason=reason,
        end_token=tokenizer.eos_id,
        start_token=_start_token(tokenizer, next(_blocks(path, dtype, 0)), documents),
        fingerprint=hashlib.sha256(f"{file_sha256(path)} {kept}".encode()).hexdigest()[:16],
        sources=tuple(SourceFacts("", count, 1.0) for count in kept),
    )
    warnings, unused = tally.warnings() + held.notices, list(tally.unused)
    provenance = Provenance(tally.formats, tally.skipped, warnings, validation, seconds, unused_fields=unused)
    PreparedData(folder, facts, provenance).save()
    return True


def _forget_held_out(
    sample: Sample, tokenizer: Tokenizer, path: Path, index: BinaryIO, parts: list[Written], split: Split
) -> bool:
    """Remove the held-out text from the vocabulary's sample. Returns whether the sample had any."""
    found, first_val_token = False, sum(split.train_tokens)
    for source, (part, train_tokens) in enumerate(zip(parts, split.train_tokens, strict=True)):
        val_tokens = part.tokens - train_tokens
        if split.held_buckets is not None and part.rows >= MANY_DOCUMENTS:
            # Documents are looked up by number too, since one that a limit cuts short has another hash.
            numbers = held_documents(index, part, split.held_buckets, sample.documents(source))
            found |= sample.leave_out_documents(source, split.held_buckets, numbers)
        else:
            held = _blocks(path, token_dtype(tokenizer.vocab_size), first_val_token, val_tokens)
            train_characters = part.characters - sum(len(tokenizer.decode(ids)) for ids in held)
            if sample.reaches(source, train_characters):
                sample.leave_out_end(source, int(_END_MARGIN * train_characters))
                found = True
        first_val_token += val_tokens
    return found


def _blocks(path: Path, dtype: np.dtype, first: int, count: int = sys.maxsize) -> Iterator[list[int]]:
    """The `count` stored tokens from `first` on, a block at a time."""
    with path.open("rb") as file:
        file.seek(first * dtype.itemsize)
        while block := file.read(min(count, 2**18) * dtype.itemsize):
            count -= len(block) // dtype.itemsize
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
    line_ends = (token for token in first_ids[:4096] if tokenizer.decode([token]).endswith("\n"))
    return next(line_ends, first_ids[0])
