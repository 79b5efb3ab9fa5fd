"""Tokenize a corpus once, into the cache."""

import hashlib
import logging
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

from gptlab.config.schema import DataConfig
from gptlab.data import tokens
from gptlab.data.build import build
from gptlab.data.cache import cache_error, cache_folder, locked, workplace
from gptlab.data.digests import content_digest
from gptlab.data.hub import HubSet
from gptlab.data.pretrained import BUILT_IN, load_pretrained
from gptlab.data.readers.listing import list_files
from gptlab.data.readers.streams import suffix_of
from gptlab.data.sources import Corpus, Source, find_corpus
from gptlab.data.tokenizer import Tokenizer, load_tokenizer
from gptlab.data.tokens import PreparedData
from gptlab.data.vocabulary import Vocabulary, fit_vocabulary
from gptlab.data.watching import Watcher, unwatched
from gptlab.errors import UserError
from gptlab.files import to_json

log = logging.getLogger(__name__)


def prepare(
    data: DataConfig,
    watcher: Watcher = unwatched,
    *,
    tokenizer: Tokenizer | None = None,
    reread: bool = False,
) -> PreparedData:
    """A `tokenizer` replaces the config's. With `reread`, files are hashed even if they look untouched."""
    if data.vocab_size != "auto" and data.tokenizer not in ("auto", "bpe"):
        raise UserError(
            f"data.tokenizer={data.tokenizer} has its own vocabulary. Drop data.vocab_size, or use bpe."
        )
    if data.val_path is not None and data.val_fraction != "auto":
        log.info("data.val_path is the validation split, so data.val_fraction is not used.")
    corpus = find_corpus(data)
    for source in corpus.sources:
        if isinstance(source.origin, HubSet) and not data.max_tokens:
            log.info(
                "Of %s, up to %s tokens are read; data.max_tokens changes that.",
                source.name,
                f"{source.max_tokens:,}",
            )
    pretrained = tokenizer or (None if data.tokenizer in BUILT_IN else load_pretrained(data.tokenizer))
    if tokenizer and _was_fitted(tokenizer, _cache_key(corpus, data, None, reread=False)):
        pretrained = None  # its tokens are filed under the settings that made it
    key = _cache_key(corpus, data, pretrained, reread=reread)
    folder = cache_folder("prepared") / key
    try:
        with locked(folder):
            prepared = _open_if_whole(folder, reread=reread)
            if prepared is None:
                log.info("Tokenizing %s (once; the tokens are cached)", corpus.name)
                with workplace(folder) as partial:
                    given = tokenizer or pretrained
                    vocabulary = Vocabulary(given) if given else fit_vocabulary(corpus, data, watcher)
                    build(partial, corpus, data, vocabulary, watcher)
                    if _cache_key(corpus, data, pretrained, reread=False) != key:
                        log.warning(
                            "%s changed while it was read, so it will be read again next time.", corpus.name
                        )
                        folder = folder.with_name(f"{key}-{time.time_ns()}")  # which no key leads to
                    partial.rename(folder)
                prepared = replace(PreparedData.open(folder), cached=False)
    except OSError as error:
        raise cache_error(error) from error
    for warning in prepared.provenance.warnings:
        log.warning(warning)
    # Names and weights are no part of the tokens, so they are not cached.
    sources = zip(prepared.facts.sources, corpus.sources, strict=True)
    named = tuple(replace(facts, name=source.name, weight=source.weight) for facts, source in sources)
    return replace(prepared, facts=replace(prepared.facts, sources=named))


def _was_fitted(tokenizer: Tokenizer, key: str) -> bool:
    try:
        cached = load_tokenizer(cache_folder("prepared") / key / tokens.TOKENIZER_FILE)
    except Exception:  # absent or damaged, in whatever way
        return False
    return (cached.kind, cached.contents()) == (tokenizer.kind, tokenizer.contents())


def _cache_key(corpus: Corpus, data: DataConfig, pretrained: Tokenizer | None, *, reread: bool) -> str:
    settings = [
        tokens.FORMAT_VERSION,
        [source_identity(source, reread=reread) for source in corpus.sources],
        source_identity(corpus.validation, reread=reread)
        if corpus.validation
        else [data.val_fraction, data.split_seed],
        pretrained.contents() if pretrained else data.tokenizer,
        data.vocab_size,
    ]
    return hashlib.sha256(to_json(settings).encode()).hexdigest()[:24]


def source_identity(source: Source, *, reread: bool) -> list[object]:
    how, origin = source.settings, source.origin
    identity: list[object] = [
        how.format,
        how.encoding,
        how.text_field,
        how.separator,
        how.skip_bad_rows,
        source.max_tokens,
    ]
    if isinstance(origin, HubSet):
        identity.append(asdict(origin))
        if not Path(origin.name).is_dir():
            return identity
        origin = list_files("data.hub", origin.name)
    try:
        digest = content_digest(origin.files, reread=reread)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its rights."
        ) from error
    return [*identity, digest, origin.alone, [suffix_of(path.name) for path in origin.files]]


def _open_if_whole(folder: Path, *, reread: bool) -> PreparedData | None:
    if not folder.exists():
        return None
    try:
        return PreparedData.open(folder, reread=reread)
    except (OSError, ValueError, UserError):
        log.warning("The prepared tokens in %s are damaged, and are made again.", folder)
        shutil.rmtree(folder)
        return None
