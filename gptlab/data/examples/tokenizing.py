"""Tokenize fine-tuning examples once, into the cache, with loss on what the model must produce."""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from gptlab.config.schema import FinetuningConfig
from gptlab.data.cache import build_once, cache_key, content_digest
from gptlab.data.chat.conversations import Conversation, Refusal, Unsupported
from gptlab.data.chat.doubts import LABEL, Doubts
from gptlab.data.chat.layouts import Example, ExampleFields, read_examples
from gptlab.data.chat.named_fields import dropped_fields
from gptlab.data.chat.template import SYSTEM_AS_USER, Template
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Documents, Watcher, normalise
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
from gptlab.data.readers import BAD_ROWS, NO_ANSWER, Tally, batched
from gptlab.data.sources import Source
from gptlab.data.text.prepare import source_identity
from gptlab.errors import UserError, one_line
from gptlab.files import read_versioned, to_json, write_json

BATCH_CHARACTERS = 2**18
_ANCHOR_CHARACTERS = 32
# What data that was written for another model ends its answers with.
_USUAL_ENDS = (
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"),
    "<｜end▁of▁sentence｜>",
)
_INDEX_ROW = struct.Struct("<QIIQB")  # as `INDEX_ROW`
_RATING_ROW = struct.Struct("<BIII")

# The text of one sequence: a prompt and its answer, then what lies before the next answer, and so on.
Pieces = list[str]
Sequences = list[tuple[np.ndarray, int]]  # as they are stored, each with the place of its first label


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
    doubts = Doubts((*accepted, LABEL) if keys.task == "kto" else accepted)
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
        for (_, _, content, _, bad), sequences, rejected in _Encoder(chat, tally).encode(examples):
            if source.max_tokens and start >= source.max_tokens:
                break
            if not rows % 64:
                watcher(f"Tokenizing {source.name}", documents.share_read() or None)
            habits.count(content, chat.template)
            key = json.dumps(content).encode() if isinstance(content, str) else content.key()
            rows, characters = rows + 1, characters + len(key)
            row_hash = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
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
    read = {"formats": tally.formats, "skipped": tally.skipped, "warnings": tally.warnings()}
    read |= {
        "doubts": doubts.found,
        "prompt_fields": tally.prompt_fields,
        "answer_fields": tally.answer_fields,
    }
    read |= {"unused_fields": list(tally.unused), "splits": tally.splits, "habits": vars(habits)}
    facts = {"rows": rows, "characters": characters, **read, "checksum": _checksum(folder)}
    write_json(folder / FACTS_FILE, {"format_version": FORMAT_VERSION, **facts})


class _Encoder:
    """Each piece of text is tokenized once. A prompt gets the very ids that it gets in generation."""

    def __init__(self, chat: Chat, tally: Tally) -> None:
        self._chat, self._template, self._tally = chat, chat.template, tally
        self._start, self._special = chat.start_ids(), set(chat.tokenizer.all_special_ids)
        self._special -= {chat.tokenizer.unk_token_id} - {chat.stop_id}
        self._anchor_ids = lru_cache(64)(lambda anchor: chat.encode_all([anchor])[0])
        self._joins_system = SYSTEM_AS_USER in chat.template.bare
        # Most pieces follow one of these texts, and nothing before its last special token bears on them.
        ends = (self._template.ending.stop, self._template.call_ending.stop, chat.tokenizer.eos_token)
        self._ends = tuple({*filter(None, ends), *_USUAL_ENDS})
        self._anchors = {
            ending: ending[
                max((found.start() for found in self._template.special.finditer(ending)), default=0) :
            ]
            for ending in (self._template.opening, *ends)
            if ending and len(ending) > 4
        }

    def encode(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Sequences, Sequences]]:
        """Each usable example with its sequences, and with the one of any rejected side."""
        rendered = ((example, sides) for example in examples if (sides := self._sides(example))[0])

        def size(item: tuple[Example, list[list[Pieces]]]) -> int:
            return sum(len(text) + 64 for side in item[1] for texts in side for text in texts)

        for batch in batched(rendered, size, BATCH_CHARACTERS):
            everything = [pieces for _, sides in batch for side in sides for pieces in side]
            head, anchor = self._shared_head([pieces[0] for pieces in everything if len(pieces) > 1])
            anchored = []  # the text whose ids come before the piece's own, its end, and what is tokenized
            for pieces in everything:
                shares = len(pieces) > 1 and head
                anchored.append(
                    (head, anchor, anchor + pieces[0][len(head) :]) if shares else ("", "", pieces[0])
                )
                for last, text in pairwise(pieces):
                    anchored.append(("", end := self._anchor(last), end + text))
            encoded = zip(anchored, self._chat.encode_all([text for *_, text in anchored]), strict=True)
            for example, sides in batch:
                chosen, rejected = (
                    [sequence for pieces in side for sequence in self._sequences(pieces, encoded)]
                    for side in sides
                )
                if rejected and len(chosen) + len(rejected) > 2:
                    notice = "The chat template rewrites earlier turns, so a pair is compared only on the"
                    self._tally.notices.setdefault(
                        "parted", f"{notice} answer at which it parts, as in {example.name}, {example.place}."
                    )
                yield example, chosen[:1] if rejected else chosen, rejected[:1]

    def _sides(self, example: Example) -> list[list[Pieces]]:
        chosen = self._render(example)
        paired = chosen and example.rejected
        return [chosen, self._render(example._replace(content=paired)) if paired else []]

    def _sequences(self, pieces: Pieces, encoded: Iterator[Any]) -> Iterable[tuple[np.ndarray, int]]:
        if len(pieces) == 1:
            return [(self._whole_text(pieces[0], next(encoded)[1]), 1)]
        return self._labelled(pieces, encoded)

    def _shared_head(self, prompts: list[str]) -> tuple[str, str]:
        """What all these begin with, such as a system prompt, up to a special token; and that token."""
        first, last = min(prompts, default=""), max(prompts, default="")
        shared = (
            token
            for token in self._template.special.finditer(first)
            if last.startswith(first[: token.end() + 1])
        )
        *_, found = None, *islice(shared, 16)
        return (first[: found.end()], found[0]) if found else ("", "")

    def _anchor(self, before: str) -> str:
        """The end of a piece. The next is tokenized behind it, since a text's start may get other tokens."""
        for ending, anchor in self._anchors.items():
            if before.endswith(ending):
                return anchor
        return before[-_ANCHOR_CHARACTERS:]

    def _labelled(
        self, pieces: Pieces, encoded: Iterator[tuple[tuple[str, str, str], np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, int]]:
        parts: list[np.ndarray] = []
        forced = False  # whether a token spanned the last boundary, which generation cannot undo
        for number, text in enumerate(pieces):
            (head, anchor, _), ids = next(encoded)
            known = self._anchor_ids(anchor)
            fits = ids[: len(known)].data == known.data
            if number % 2:
                parts.append((ids[len(known) :] if fits else self._chat.encode_all([text])[0]) | LABELLED)
                forced = not fits
            elif not number:
                parts = (
                    [np.concatenate([self._anchor_ids(head), ids[len(known) :]])]
                    if fits
                    else self._chat.encode_all([text])
                )
            elif fits and not forced:
                parts.append(ids[len(known) :])
            else:  # the next prompt has other tokens for what was said, so it starts a sequence of its own
                yield np.concatenate(parts), len(parts[0])
                parts = self._chat.encode_all(["".join(pieces[: number + 1])])
        yield np.concatenate(parts), len(parts[0])

    def _whole_text(self, text: str, ids: np.ndarray) -> np.ndarray:
        """A text that was written in a template has its start and its end already."""
        start = self._start if ids[:1].tolist() != self._start else []
        if text[-1].isspace() and text.rstrip()[-1] == ">":
            bare = self._chat.encode_all([text.rstrip()])[0]
            ids = bare if bare[-1] in self._special else ids
        end = [] if ids[-1] in self._special else [self._chat.stop_id]
        return np.concatenate([np.array(start, "<u4"), ids, np.array(end, "<u4")]) | LABELLED

    def _render(self, example: Example) -> list[Pieces]:
        """Empty if the example is left out. A plain text is one piece."""
        name, place, content, *_ = example
        where, tally = f"{name}, {place}", self._tally
        try:
            if isinstance(content, str):
                sequences = [[content]] if content.strip() else []
            else:
                sequences = self._chat_text(content, where)
            if not sequences:
                tally.skip(NO_ANSWER, where)
            elif lacking := self._chat.lacks(sequences[-1]):
                raise TemplateError(f"the base's tokenizer has no {lacking}. Use another base")
        except Unsupported as error:
            raise error.at(name, place) from None
        except TemplateError as error:
            cause = one_line(error)
            if not cause.startswith("the base's"):
                cause = (
                    f"the chat template refuses it ({cause}). Correct it, or give another finetune.template"
                )
            if not tally.skip_bad_rows:
                raise UserError(f"{where}: {cause}.") from None
            tally.skip(BAD_ROWS, f"{where}: {cause}")
            return []
        return sequences

    def _without_ends(self, conversation: Conversation) -> Conversation:
        """The template ends each answer, so an end that its text has already would be learned twice."""
        turns = list(conversation.turns)
        for at, turn in enumerate(turns):
            while turn.role == "assistant" and (text := turns[at].text.rstrip()).endswith(self._ends):
                end = max(filter(text.endswith, self._ends), key=len)
                if end == "</s>" != self._chat.tokenizer.eos_token and "<s>" in text:  # it is HTML
                    break
                turns[at] = turn._replace(text=text.removesuffix(end).rstrip())
        return replace(conversation, turns=turns)

    def _written_out(self, conversation: Conversation) -> Pieces | None:
        """A prompt that is in the template already is not put into it again."""
        opening, turns, tokenizer = self._template.opening, conversation.turns, self._chat.tokenizer
        if [turn.role for turn in turns] != ["user", "assistant"] or not conversation.answers():
            return None
        prompt, answer = turns[0].text.rstrip(), turns[1]
        if not (prompt.endswith(opening.rstrip()) and self._template.special.search(opening)):
            return None
        if conversation.tools or answer.calls:
            return None
        if self._start and not prompt.startswith(tokenizer.bos_token):
            prompt = tokenizer.bos_token + prompt
        spacing = opening.removeprefix(opening.rstrip())
        return [prompt + spacing, answer.thought_inline().text + tokenizer.eos_token]

    def _chat_text(self, conversation: Conversation, where: str) -> list[Pieces]:
        template, notices = self._template, self._tally.notices
        conversation = self._without_ends(conversation)
        if written_out := self._written_out(conversation):
            return [written_out]
        conversation, lost = template.adapted(conversation)
        if lost:
            notices.setdefault(
                "call text",
                f"The chat template shows no text beside a tool call, so that is left out, as in {where}.",
            )
        if self._joins_system and conversation.system is not None:
            notices.setdefault(
                "system",
                "The chat template has no system turn, so a system prompt opens the first user turn.",
            )
        turns, tools, answers = conversation.turns, conversation.tools, conversation.answers()
        messages = template.messages(turns)

        def exchange(first: int, at: int) -> tuple[str, str]:
            return template.exchange(turns[first : at + 1], messages[first : at + 1], tools)

        if len(answers) == 1:
            return [list(exchange(0, answers[0]))]
        long = (
            len(answers) > 2 and sum(len(turn.text) + 64 for turn in turns) * len(answers) > BATCH_CHARACTERS
        )
        return _long_sequences(answers, exchange) if long else _sequences(exchange(0, at) for at in answers)


def _sequences(exchanges: Iterable[tuple[str, str]]) -> list[Pieces]:
    """Answers share one sequence as long as each prompt starts with the exchange before.

    A template that rewrites earlier turns, as Qwen3's does, gets a sequence for each.
    """
    sequences: list[Pieces] = []
    said = None
    for prompt, answer in exchanges:
        if said is not None and prompt.startswith(said):
            sequences[-1] += prompt[len(said) :], answer
        else:
            sequences.append([prompt, answer])
        said = prompt + answer
    return sequences


def _long_sequences(answers: list[int], exchange: Callable[[int, int], tuple[str, str]]) -> list[Pieces]:
    """What `_sequences` gives, in linear time: rendering every answer after its whole history is quadratic.

    What an answer adds to its sequence is found with only the exchange before it as history. The sequence is
    then rendered once, whole, and must end with just that text. If it does not, as under a template that
    numbers its turns, it is made the slow way.
    """
    runs: list[tuple[list[int], Pieces]] = []  # the answers of each sequence, and its pieces but the first
    try:
        for number, at in enumerate(answers):
            first = answers[number - 2] + 1 if number > 1 else 0
            *_, last = _sequences(
                exchange(first, answer) for answer in answers[max(0, number - 1) : number + 1]
            )
            if len(last) == 2:
                runs.append(([at], last[1:]))
            else:
                runs[-1][0].append(at)
                runs[-1][1].extend(last[2:])
    except (TemplateError, Unsupported):  # it will not have a conversation start in the middle
        runs = [(answers, [])]
    sequences = []
    for run, pieces in runs:
        whole, tail = "".join(exchange(0, run[-1])), "".join(pieces)
        if tail and whole.endswith(tail):
            sequences.append([whole[: -len(tail)], *pieces])
        else:
            sequences += _sequences(exchange(0, at) for at in run)
    return sequences
