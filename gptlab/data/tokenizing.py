"""Tokenize fine-tuning examples once, into the cache, with loss on the answers and their stop token."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from gptlab.config.schema import FinetuningConfig
from gptlab.data.cache import build_once, cache_key, content_digest
from gptlab.data.chat import Chat
from gptlab.data.conversations import Example, Message, read_examples
from gptlab.data.documents import Watcher
from gptlab.data.examples import FACTS_FILE, FORMAT_VERSION, INDEX_FILE, INDEX_ROW, LABELLED, TOKENS_FILE
from gptlab.data.prepare import source_identity
from gptlab.data.readers import Tally, batched
from gptlab.data.sources import Source
from gptlab.errors import UserError
from gptlab.files import read_versioned, to_json, write_json

BATCH_CHARACTERS = 2**18

Turn = tuple[str, str]  # a prompt and its answer


def tokenize_examples(
    source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher
) -> tuple[Path, dict[str, Any]]:
    """The folder of the tokens, uncut, and the facts about them."""
    tokenizer = chat.tokenizer
    model = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    fields = [keys.messages_field, keys.prompt_field, keys.answer_field]
    template = [tokenizer.chat_template, chat.prompt_ids("a", raw=True), chat.stop_id]
    identity = to_json([FORMAT_VERSION, source_identity(source, reread=False), fields, model, template])
    folder, cached = build_once(
        "examples", cache_key(identity), lambda into: _write(into, source, keys, chat, watcher), check=_check
    )
    return folder, read_versioned(folder / FACTS_FILE, FORMAT_VERSION) | {"cached": cached}


def _check(folder: Path) -> None:
    if read_versioned(folder / FACTS_FILE, FORMAT_VERSION)["checksum"] != _checksum(folder):
        raise ValueError(f"{folder} is not whole")


def _checksum(folder: Path) -> str:
    return content_digest([folder / TOKENS_FILE, folder / INDEX_FILE])


def _write(folder: Path, source: Source, keys: FinetuningConfig, chat: Chat, watcher: Watcher) -> None:
    tally, rows, characters, start = Tally(source.settings.skip_bad_rows), 0, 0, 0
    with (folder / TOKENS_FILE).open("wb") as tokens, (folder / INDEX_FILE).open("wb") as index:
        for example, sequences in _encode(read_examples(source, keys, tally), chat, tally):
            if source.max_tokens and start >= source.max_tokens:
                break
            watcher(f"Tokenizing {source.name}", None)
            content, plain = to_json(example.content).encode(), isinstance(example.content, str)
            rows, characters = rows + 1, characters + len(content)
            row_hash = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
            for ids in sequences:
                tokens.write(ids.data)
                first_label = 1 + (ids[1:] >= LABELLED).argmax()
                index.write(np.array([(start, len(ids), first_label, row_hash, plain)], INDEX_ROW).tobytes())
                start += len(ids)
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())
    if not rows:
        skipped = "".join(f" Skipped {kind}: {count:,}." for kind, count in tally.skipped.items())
        raise UserError(
            f"{source.name} holds no example with an answer.{skipped} Check the file and its fields."
        )
    read = {"formats": tally.formats, "skipped": tally.skipped, "warnings": tally.warnings()}
    facts = {"rows": rows, "characters": characters, **read, "checksum": _checksum(folder)}
    write_json(folder / FACTS_FILE, {"format_version": FORMAT_VERSION, **facts})


def _encode(
    examples: Iterator[Example], chat: Chat, tally: Tally
) -> Iterator[tuple[Example, Iterable[np.ndarray]]]:
    """Each usable example with its sequences as they are stored. Use those before asking for the next."""
    start = np.array(chat.start_ids(), "<u4")
    for batch in batched(examples, _cost, BATCH_CHARACTERS):
        rendered = [(row, turns) for row in batch if (turns := _render(row, chat, tally)) is not None]
        texts = iter(chat.encode_all([row.content for row, _ in rendered if isinstance(row.content, str)]))
        encoded = _turn_ids((turn for _, turns in rendered for turn in turns), chat)
        for row, turns in rendered:
            if isinstance(row.content, str):
                yield row, [np.concatenate([start, next(texts), [np.uint32(chat.stop_id)]]) | LABELLED]
            else:
                yield row, _label(islice(encoded, len(turns))) if turns else _label_long(row.content, chat)


def _answers(messages: list[Message]) -> list[int]:
    """For each answer that is learned, how many messages there are up to and with it."""
    turns = enumerate(messages[1:], 2)
    return [end for end, turn in turns if turn["role"] == "assistant" and turn["content"].strip()]


def _cost(example: Example) -> int:
    """About the characters to tokenize, when each answer comes with all that was said before it."""
    if isinstance(example.content, str):
        return len(example.content) + 64
    return sum(len(turn["content"]) + 64 for turn in example.content) * (len(example.content) // 2 or 1)


def _render(example: Example, chat: Chat, tally: Tally) -> list[Turn] | None:
    """None if the example is left out. A plain text has no turns, and a long chat's are rendered later."""
    content, name, place = example.content, example.name, example.place
    ends = [] if isinstance(content, str) else _answers(content)
    long = len(ends) > 1 and _cost(example) > BATCH_CHARACTERS
    try:
        turns = [] if isinstance(content, str) else [chat.turn(content[:end]) for end in ends[-long:]]
    except TemplateError as error:
        tally.bad_row(name, place, f"the model's chat template refuses it ({error})")
        return None
    text = content if isinstance(content, str) else "".join(turns[-1]) if turns else ""
    if not text or text.isspace():
        tally.skip("rows with no answer", f"{name}, {place}")
    elif lacking := chat.lacks(text):
        tally.bad_row(name, place, f"the base's tokenizer has no {lacking}", "Use another base")
    else:
        return [] if long else turns
    return None


def _turn_ids(turns: Iterable[Turn], chat: Chat) -> Iterator[tuple[int, np.ndarray]]:
    """For each turn, the number of its prompt's tokens, and the ids of that prompt with its answer."""
    for batch in batched(turns, lambda turn: 2 * len(turn[0]) + len(turn[1]), BATCH_CHARACTERS):
        encoded = chat.encode_all([text for prompt, answer in batch for text in (prompt, prompt + answer)])
        for (_, answer), prompt_ids, ids in zip(batch, encoded[::2], encoded[1::2], strict=True):
            if not _starts_with(ids, prompt_ids):  # a token spans the boundary, and generation cannot undo it
                ids = np.concatenate([prompt_ids, *chat.encode_all([answer])])
            yield len(prompt_ids), ids


def _label(turns: Iterable[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
    """Turns share one sequence as long as each prompt starts with the turn before.

    A template that rewrites earlier turns, as Qwen3's does, gets a sequence for each.
    """
    sequence = np.array([], "<u4")
    for prompt_tokens, ids in turns:
        if _starts_with(ids[:prompt_tokens], sequence):
            ids[: len(sequence)] = sequence
        else:
            yield sequence
        ids[prompt_tokens:] |= LABELLED
        sequence = ids
    yield sequence


def _label_long(messages: list[Message], chat: Chat) -> Iterator[np.ndarray]:
    """What `_label` gives, in linear time: rendering every answer after its whole history is quadratic.

    What a turn adds to its sequence is found with only the turn before it as history. A sequence is then
    tokenized once, whole, and must end with just those tokens. If it does not, as under a template that
    numbers its turns, it is labelled the slow way.
    """

    def turn_ids(first: int, ends: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        return _turn_ids((chat.turn(messages[first:end]) for end in ends), chat)

    ends = _answers(messages)
    sequences: list[tuple[list[int], bytearray]] = []  # the answers of each, and its ids from the first on
    try:
        for number, end in enumerate(ends):
            first = ends[number - 2] if number > 1 else 0
            *before, (prompt_tokens, ids) = turn_ids(first, ends[max(0, number - 1) : number + 1])
            if not (joins := before and _starts_with(ids[:prompt_tokens], before[0][1])):
                sequences.append(([], bytearray()))
            ids[prompt_tokens:] |= LABELLED
            sequences[-1][0].append(end)
            sequences[-1][1].extend(ids[len(before[0][1]) if joins else prompt_tokens :].data)
    except TemplateError:  # it will not have a conversation start in the middle
        sequences = [(ends, bytearray())]
    for own_ends, added in sequences:
        (_, ids), tail = next(turn_ids(0, own_ends[-1:])), np.frombuffer(added, "<u4")
        if len(tail) and _starts_with(ids[::-1], tail[::-1]):
            ids[-len(tail) :] = tail
            yield ids
        else:
            yield from _label(turn_ids(0, own_ends))


def _starts_with(ids: np.ndarray, start: np.ndarray) -> bool:
    """Whichever of the tokens of `start` carry loss."""
    return np.array_equal(ids[: len(start)], start % LABELLED)
