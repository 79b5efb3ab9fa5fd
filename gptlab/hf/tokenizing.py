"""Tokenize examples once, into the cache."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from gptlab.config.schema import FinetuningConfig
from gptlab.data.cache import cache_error, cache_folder, locked, workplace
from gptlab.data.conversations import Example, read_examples
from gptlab.data.digests import content_digest
from gptlab.data.examples import (
    FACTS_FILE,
    FORMAT_VERSION,
    INDEX_FILE,
    INDEX_ROW,
    LABELLED,
    TOKENS_FILE,
    Tokens,
)
from gptlab.data.prepare import source_identity
from gptlab.data.readers.reading import Tally
from gptlab.data.sources import Source
from gptlab.data.watching import Watcher
from gptlab.errors import UserError
from gptlab.files import read_versioned, remove_folder, to_json, write_json
from gptlab.hf.chat import Chat

log = logging.getLogger(__name__)

NO_ANSWER = "rows with no answer"
_BATCH_ROWS = 256


def tokenize_examples(
    source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher
) -> tuple[Path, dict[str, Any]]:
    """The folder of the tokens, uncut, and the facts about them."""
    tokenizer = chat.tokenizer
    model = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    fields = [keys.messages_field, keys.prompt_field, keys.answer_field]
    template = [tokenizer.chat_template, chat.prompt_ids("a", raw=True), chat.stop_id]
    identity = to_json([FORMAT_VERSION, source_identity(source, reread=False), fields, model, template])
    folder = cache_folder("examples") / hashlib.sha256(identity.encode()).hexdigest()[:24]
    try:
        with locked(folder):
            if folder.exists():
                with suppress(OSError, KeyError, UserError):
                    facts = read_versioned(folder / FACTS_FILE, FORMAT_VERSION)
                    if facts["checksum"] == _checksum(folder):
                        return folder, facts | {"cached": True}
                log.warning("The prepared examples in %s are damaged, and are made again.", folder)
                remove_folder(folder)
            with workplace(folder) as partial:
                facts = _write(partial, source, keys, chat, watcher)
                write_json(partial / FACTS_FILE, facts)
                partial.rename(folder)
    except OSError as error:
        raise cache_error(error) from error
    return folder, facts | {"cached": False}


def _checksum(folder: Path) -> str:
    return content_digest([folder / TOKENS_FILE, folder / INDEX_FILE])


def _write(
    folder: Path, source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher
) -> dict[str, Any]:
    tally, rows, characters, start = Tally(source.settings.skip_bad_rows), 0, 0, 0
    examples, full = read_examples(source, keys, tally), False
    with (folder / TOKENS_FILE).open("wb") as tokens, (folder / INDEX_FILE).open("wb") as index:
        while not full and (batch := list(islice(examples, _BATCH_ROWS))):
            watcher(f"Tokenizing {source.name}", None)
            for example, sequences in _encode(batch, chat, tally):
                if full := bool(source.max_tokens and start >= source.max_tokens):
                    break
                content = to_json(example.content)
                rows, characters = rows + 1, characters + len(content)
                row_hash = int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest(), "little")
                for ids, labelled in sequences:
                    tokens.write((ids + LABELLED * labelled).astype("<u4").data)
                    entry = (
                        start,
                        len(ids),
                        1 + labelled[1:].argmax(),
                        row_hash,
                        isinstance(example.content, str),
                    )
                    index.write(np.array([entry], INDEX_ROW).tobytes())
                    start += len(ids)
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())
    if not rows:
        skipped = "".join(f" Skipped {kind}: {count:,}." for kind, count in tally.skipped.items())
        raise UserError(
            f"{source.name} holds no example with an answer.{skipped} Check the file and its fields."
        )
    read = {key: value for key, value in asdict(tally).items() if key in ("formats", "skipped")}
    return {
        "format_version": FORMAT_VERSION,
        "rows": rows,
        "characters": characters,
        **read,
        "warnings": tally.warnings(),
        "checksum": _checksum(folder),
    }


def _encode(batch: list[Example], chat: Chat, tally: Tally) -> Iterator[tuple[Example, list[Tokens]]]:
    rendered: list[tuple[Example, list[tuple[str, str]]]] = []
    texts: list[str] = []
    for example in batch:
        content = example.content
        try:
            turns = [] if isinstance(content, str) else list(chat.turns(content))
        except TemplateError as error:
            tally.bad_row(example.name, example.place, f"the model's chat template refuses it ({error})")
            continue
        own = [content] if isinstance(content, str) else [text for p, a in turns for text in (p, p + a)]
        if not "".join(own).strip():
            tally.skip(NO_ANSWER, f"{example.name}, {example.place}")
        elif lacking := chat.lacks(own[-1]):
            tally.bad_row(
                example.name, example.place, f"the base's tokenizer has no {lacking}", "Use another base"
            )
        else:
            rendered.append((example, turns))
            texts += own
    encoded = iter(chat.encode(texts))
    for example, turns in rendered:
        yield example, chat.label(turns, encoded) if turns else [chat.plain(next(encoded))]
