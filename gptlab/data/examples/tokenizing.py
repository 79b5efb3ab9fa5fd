"""Tokenize fine-tuning examples once, into the cache, with loss on what the model must produce."""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gptlab.config.schema import FinetuningConfig
from gptlab.data.cache import build_once, cache_key, content_digest
from gptlab.data.chat.conversations import Conversation, Refusal
from gptlab.data.chat.doubts import Doubts
from gptlab.data.chat.layouts import Example, ExampleFields, read_examples
from gptlab.data.chat.named_fields import dropped_fields
from gptlab.data.chat.template import Template
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Documents, Watcher, normalise
from gptlab.data.examples.encoder import Encoder
from gptlab.data.examples.store import (
    FACTS_FILE,
    FORMAT_VERSION,
    INDEX_FILE,
    INDEX_ROW,
    LABELLED,
    RATING_ROW,
    RATINGS_FILE,
    TOKENS_FILE,
    common_length,
    read_index,
)
from gptlab.data.readers import Tally
from gptlab.data.sources import Source
from gptlab.data.text.prepare import source_identity
from gptlab.errors import UserError
from gptlab.files import read_versioned, to_json, write_json

_INDEX_ROW = struct.Struct("<QIIQB")  # as `INDEX_ROW`
_RATING_ROW = struct.Struct("<BIII")


@dataclass
class Habits:
    """What the examples have in common, which the saved template should do by default."""

    chats: int = 0
    system: str | None = None  # that every chat has
    answers: int = 0
    thinking: int = 0  # of those answers
    preformatted: int = 0  # plain texts that are written in the template already

    def count(self, content: Conversation | str, template: Template) -> None:
        if isinstance(content, str):
            self.preformatted += (
                len(template.opening) > 4 and template.opening in content and "<" in template.opening
            )
            return
        self.system = content.system if not self.chats or content.system == self.system else None
        self.chats += 1
        for turn in content.turns:
            if turn.role == "assistant" and turn.learned:
                self.answers, self.thinking = self.answers + 1, self.thinking + turn.has_reasoning


def tokenize_examples(
    source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher, accepted: Collection[str] = ()
) -> tuple[Path, dict[str, Any]]:
    """The folder of the tokens, uncut, and the facts about them. Doubts on the `accepted` topics pass."""
    tokenizer = chat.tokenizer
    model = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    fields = [
        keys.messages_field,
        keys.prompt_field,
        keys.answer_field,
        keys.rejected_field,
        keys.label_field,
        keys.system,
        sorted(dropped_fields(keys.drop)),
    ]
    template = [chat.template.bare, chat.date, chat.prompt_ids("a", raw=True), chat.stop_id]
    identity = to_json([FORMAT_VERSION, source_identity(source, reread=False), fields, model, template])
    doubts = Doubts(accepted)
    try:
        folder, cached = build_once(
            "examples",
            cache_key(identity),
            lambda into: _write(into, source, keys, chat, watcher, doubts),
            check=open_examples,
        )
        stored = read_versioned(folder / FACTS_FILE, FORMAT_VERSION)
        for topic, message in stored.get("doubts", {}).items():  # which an earlier command accepted
            doubts.add(topic, message)
    except Refusal as refusal:
        raise refusal.keeping(keys.drop) from None
    return folder, stored | {"cached": cached}


def open_examples(folder: Path) -> dict[str, Any]:
    """The facts about a folder of tokens, which is checked to be whole."""
    if (stored := read_versioned(folder / FACTS_FILE, FORMAT_VERSION))["checksum"] != _checksum(folder):
        raise ValueError(f"{folder} is not whole")
    return stored


def _checksum(folder: Path) -> str:
    return content_digest([folder / TOKENS_FILE, folder / INDEX_FILE, *folder.glob(RATINGS_FILE)])


def joined(folders: Sequence[Path]) -> Path:
    """One folder with the examples of several, in their order."""

    def write(into: Path) -> None:
        with (into / TOKENS_FILE).open("wb") as tokens, (into / INDEX_FILE).open("wb") as index:
            for folder in folders:
                rows = np.fromfile(folder / INDEX_FILE, INDEX_ROW)
                rows["start"] += tokens.tell() // 4
                index.write(rows.tobytes())
                with (folder / TOKENS_FILE).open("rb") as stored:
                    shutil.copyfileobj(stored, tokens)
        if any((folder / RATINGS_FILE).exists() for folder in folders):
            ratings = [
                read_index(folder)[list(RATING_ROW.names or ())].astype(RATING_ROW) for folder in folders
            ]
            np.concatenate(ratings).tofile(into / RATINGS_FILE)
        write_json(into / FACTS_FILE, {"format_version": FORMAT_VERSION, "checksum": _checksum(into)})

    if len(folders) == 1:
        return folders[0]
    key = cache_key(" ".join(folder.name for folder in folders))
    return build_once("examples", key, write, check=open_examples)[0]


def store_prompts(prompts: Sequence[Sequence[int]], stop_id: int) -> Path:
    """A folder of examples, each of which is a prompt and a labelled stop token."""
    examples = [np.array([*ids, stop_id | LABELLED], "<u4").tobytes() for ids in prompts]

    def write(into: Path) -> None:
        start = 0
        with (into / TOKENS_FILE).open("wb") as tokens, (into / INDEX_FILE).open("wb") as index:
            for ids, stored in zip(prompts, examples, strict=True):
                tokens.write(stored)
                index.write(_INDEX_ROW.pack(start, len(ids) + 1, len(ids), _row_hash(stored), False))
                start += len(ids) + 1
        write_json(into / FACTS_FILE, {"format_version": FORMAT_VERSION, "checksum": _checksum(into)})

    key = cache_key(f"prompts {hashlib.sha256(b''.join(examples)).hexdigest()}")
    return build_once("examples", key, write, check=open_examples)[0]


def _row_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _write(
    folder: Path, source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher, doubts: Doubts
) -> None:
    tally, habits, rows, characters, start = Tally(source.settings.skip_bad_rows), Habits(), 0, 0, 0
    documents, text_field = Documents(source, tally), source.settings.text_field
    examples = documents.read(
        ExampleFields(keys, text_field),
        lambda name, kind, rows: read_examples(name, kind, rows, keys, text_field, tally, doubts),
        lambda name, number, chunks: Example(name, f"document {number}", normalise("".join(chunks))),
    )
    rated = False
    with (
        (folder / TOKENS_FILE).open("wb") as tokens,
        (folder / INDEX_FILE).open("wb") as index,
        (folder / RATINGS_FILE).open("wb") as ratings,
    ):
        for example, sequences, rejected in Encoder(chat, tally).encode(examples):
            content, bad = example.content, example.bad
            if source.max_tokens and start >= source.max_tokens:
                break
            if not rows % 64:
                watcher(f"Tokenizing {source.name}", documents.share_read() or None)
            habits.count(content, chat.template)
            key = json.dumps(content).encode() if isinstance(content, str) else content.key()
            rows, characters = rows + 1, characters + len(key)
            row_hash = _row_hash(key)
            for ids, first_label in sequences:
                tokens.write(ids.data)
                index.write(_INDEX_ROW.pack(start, len(ids), first_label, row_hash, isinstance(content, str)))
                start += len(ids)
                for other, other_label in rejected:
                    tokens.write(other.data)
                    parting = common_length(ids % LABELLED, other % LABELLED)
                    ratings.write(_RATING_ROW.pack(False, len(other), other_label, parting))
                    start += len(other)
                if not rejected:
                    ratings.write(_RATING_ROW.pack(bad, 0, 0, 0))
            rated = rated or bad or bool(rejected)
        for file in (tokens, index, ratings):
            file.flush()
            os.fsync(file.fileno())
    if not rated:
        (folder / RATINGS_FILE).unlink()
    if documents.refusal and not tally.formats:
        raise documents.refusal
    if not rows:
        skipped = "".join(f" Skipped {kind}: {count:,}." for kind, count in tally.skipped.items())
        raise UserError(
            f"{source.name} holds no example with an answer.{skipped} Check the file and its fields."
        )
    facts = {
        "rows": rows,
        "characters": characters,
        "formats": tally.formats,
        "skipped": tally.skipped,
        "warnings": tally.warnings(),
        "doubts": doubts.found,
        "prompt_fields": tally.prompt_fields,
        "answer_fields": tally.answer_fields,
        "unused_fields": list(tally.unused),
        "splits": tally.splits,
        "habits": vars(habits),
        "checksum": _checksum(folder),
    }
    write_json(folder / FACTS_FILE, {"format_version": FORMAT_VERSION, **facts})
