"""Prompts with no answers to learn, for training against a checker. Each keeps its row's other columns."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gptlab.config.schema import DataConfig, TrainConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher
from gptlab.data.examples.lengths import NO_LIMIT
from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.store import Examples, Tokens, held_out, read_index
from gptlab.data.examples.tokenizing import Habits, store_prompts
from gptlab.data.facts import NOTHING_HELD_OUT, DataFacts, Provenance, SourceFacts
from gptlab.data.prompt_table import PromptRow, PromptTable
from gptlab.data.readers.listing import MissingData
from gptlab.data.sources import Source, find_corpus
from gptlab.datasets.dataset import DataReport, Samples, spread
from gptlab.datasets.examples import ExampleDataset, as_it_began, marked
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.judging.checker import CheckedRow, Checker
from gptlab.runs.resume import Start, same_data
from gptlab.units import format_count, format_number

log = logging.getLogger(__name__)

USUAL_ANSWER_TOKENS, LEAST_ANSWER_TOKENS = 256, 8
VAL_FRACTION, MOST_VAL_PROMPTS = 0.1, 64  # every validation writes an answer to each
MOST_PROMPTS = 1_000_000  # their rows are held in memory


class ReadPrompts(NamedTuple):
    rows: list[PromptRow]
    skipped: Counter[str]
    warnings: list[str]
    other_splits: dict[str, str]
    plain_texts: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class PromptDataset(ExampleDataset):
    """An example is a prompt and a stop token, which stands in for the answer that the model will write."""

    train_rows: Sequence[CheckedRow]
    val_rows: Sequence[CheckedRow]
    reward: str
    reward_seconds: float

    @classmethod
    def read(
        cls, config: TrainConfig, base: Base, chat: Chat, watcher: Watcher, *, resumed: bool = False
    ) -> Self:
        """In a new run, a system prompt that every row has becomes the template's default."""
        _check_keys(config)
        corpus = find_corpus(config.data)
        if len(corpus.sources) > 1:
            raise UserError(
                "Training against a checker cannot weigh sources. Give the files as data.path, not data.mix."
            )
        read, name = read_prompts(corpus.sources[0], config, watcher), corpus.name
        named = corpus.held_out([read.other_splits])
        val_read = (
            read_prompts(named.sources[0], config, watcher)
            if named.sources
            else ReadPrompts([], Counter(), [], {})
        )
        habits = Habits()
        for row in read.rows:
            habits.count(row.prompt or "", chat.template)
        if not resumed and habits.system is not None:
            chat = chat.with_defaults(habits.system, thinking=True)
        rows, skipped = read.rows + val_read.rows, read.skipped + val_read.skipped
        prompts = [_prompt_ids(row, chat) for row in rows]
        folder = store_prompts(prompts, chat.stop_id)
        index, seq_len = read_index(folder), _length_limit(config, base, max(map(len, prompts)))

        limit = config.grpo.max_tokens
        least_room = LEAST_ANSWER_TOKENS if limit == "auto" else min(LEAST_ANSWER_TOKENS, limit)
        has_room = index["first_label"] + least_room <= seq_len
        is_train, is_val, validation = _split(index, has_room, len(read.rows), config.data, named.title)
        if not is_train.any() or not is_val.any():
            remedy = "Give more different ones" if has_room.all() else "Shorten them, or raise train.seq_len"
            usable = format_number(int(has_room.sum()), "usable prompt")
            raise UserError(f"{name} has {usable}, too few to train and validate on. {remedy}.")
        warnings = [*read.warnings, *val_read.warnings, *named.notices]
        warnings += [
            f"Left out {format_number(count, 'row')}: {problem}." for problem, count in skipped.items()
        ]
        if dropped := int((~has_room).sum()):
            warnings.append(
                f"{seq_len:,} tokens leave {format_number(dropped, 'prompt')} no room for an answer."
            )
        for warning in dict.fromkeys(warnings):
            log.warning(warning)

        train, val = (Examples(folder, index[chosen], seq_len) for chosen in (is_train, is_val))
        train_rows, val_rows = (
            [CheckedRow.of(rows[number]) for number in np.flatnonzero(chosen)]
            for chosen in (is_train, is_val)
        )
        identity = hashlib.sha256(f"{folder.name} {seq_len}".encode() + is_train.tobytes() + is_val.tobytes())
        for row in rows:  # a checker's rewards depend on the other columns
            identity.update(repr(row.cells).encode())
        characters = sum(len(turn.text) for row in read.rows if row.prompt for turn in row.prompt.turns)
        facts = replace(
            DataFacts.assumed(train.tokens, val.tokens, len(chat.tokenizer), len(train)),
            documents=len(read.rows),
            characters=characters,
            text_bytes=characters,
            end_token=chat.stop_id,
            start_token=chat.stop_id,
            fingerprint=identity.hexdigest()[:16],
            sources=(SourceFacts(name, train.tokens, 1.0),),
            has_checker=True,
        )
        return cls(
            folder=folder,
            facts=facts,
            provenance=Provenance({}, dict(skipped), warnings, validation, 0.0, dropped=dropped),
            chat=chat,
            train=train,
            val=val,
            seq_len=seq_len,
            cached=False,
            habits=habits,
            mix=(),
            rows=Rows.PROMPTS,
            base=base,
            train_rows=train_rows,
            val_rows=val_rows,
            reward=config.finetune.reward or "",
            reward_seconds=config.finetune.reward_seconds,
        )

    @classmethod
    def of_resumed_run(cls, start: Start, watcher: Watcher) -> "PromptDataset":
        config, base, chat = as_it_began(start)

        def read(data: DataConfig) -> PromptDataset:
            return cls.read(replace(config, data=data), base, chat, watcher, resumed=True)

        try:
            return same_data(start, read, lambda: None, "base")
        except MissingData as error:
            raise UserError(f"{error} If the prompts have moved, give their place as data.path.") from error

    @cached_property
    def checker(self) -> Checker:
        return Checker(self.reward, self.reward_seconds, columns_of([*self.train_rows, *self.val_rows]))

    @property
    def plain(self) -> bool:
        return False

    def describe(self) -> DataReport:
        held = (
            f"{len(self.val):,} held out ({self.provenance.validation})"
            if self.holds_out
            else "none held out"
        )
        lines = {
            "task": f"grpo, which learns from its answers' rewards ({', '.join(self.checker.names)})",
            "prompts": f"{len(self.train):,} with {format_count(self.facts.train_tokens)} tokens, and {held}",
            "columns": ", ".join(columns_of(self.train_rows)),
            "limit": f"{self.seq_len:,} tokens, with the answer; dropped: {self.provenance.dropped:,}",
            "template": f"{self.chat.origin}; answers end with {self.chat.tokenizer.eos_token}",
        }
        ids = prompt_of(self.train[0])
        example = marked(self.chat, Tokens(np.array(ids), np.zeros(len(ids), dtype=bool)))
        return DataReport(lines, lines, {}, example=f"{example}«the model's own answers»")

    def dump(self) -> Iterator[dict[str, Any]]:
        splits = {"train": (self.train, self.train_rows), "val": (self.val, self.val_rows)}
        for split in splits if self.holds_out else ["train"]:
            for example, row in zip(*splits[split], strict=True):
                text = self.chat.tokenizer.decode(prompt_of(example), clean_up_tokenization_spaces=False)
                yield {"split": split, "text": text, "learned": [], "expected": row.expected}

    def held_out_answers(self) -> Examples:
        raise UserError(
            "The run learned from a checker, so it has no answers to score. Use `evaluate run=…`."
        )

    def samples(self, tokens: int, seq_len: int) -> Samples:
        """The prompts, as texts that carry loss throughout."""

        def some_of(examples: Examples) -> list[Tokens]:
            chosen = (
                examples[number].ids[:-1]
                for number in spread(len(examples), tokens / examples.lengths.mean())
            )
            return [Tokens(ids, np.ones(len(ids), dtype=bool)) for ids in chosen]

        return Samples(some_of(self.train), some_of(self.val))


def prompt_of(example: Tokens) -> list[int]:
    return example.ids[:-1].tolist()


def columns_of(rows: Sequence[CheckedRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))


def _check_keys(config: TrainConfig) -> None:
    data = config.data
    if not config.finetune.reward:
        raise UserError(
            "finetune.task=grpo needs a checker. Give finetune.reward, as in check.py:score or number."
        )
    if data.test_path:
        raise UserError(
            "data.test_path counts right answers, and a checker gives rewards. Drop it, and score the "
            f"finished run with `evaluate data.path={data.test_path}`."
        )
    if not (data.path or data.hub or data.mix):
        raise UserError("Training against a checker takes its prompts from data.path or data.hub. Give one.")


def read_prompts(source: Source, config: TrainConfig, watcher: Watcher) -> ReadPrompts:
    table, rows, skipped = PromptTable(source, config.finetune), [], Counter[str]()
    first_problem = None
    for number, row in enumerate(table):
        if not number % 1024:
            watcher("Reading the prompts", None)
        if row.prompt:
            rows.append(row)
        else:
            skipped[row.problem or ""] += 1
            first_problem = first_problem or f"{row.place}: {row.problem}"
        if len(rows) > MOST_PROMPTS:
            raise UserError(
                f"{source.name} has over {MOST_PROMPTS:,} prompts, which is the limit. Give fewer."
            )
    if not rows:
        raise UserError(f"No row has a prompt ({first_problem}). Name the column with finetune.prompt_field.")
    return ReadPrompts(rows, skipped, table.warnings(), table.other_splits, table.plain_texts)


def _prompt_ids(row: PromptRow, chat: Chat) -> list[int]:
    assert row.prompt
    try:
        return chat.conversation_ids(row.prompt)
    except UserError as error:
        raise UserError(f"{row.place}: {error}") from error


def _length_limit(config: TrainConfig, base: Base, longest_prompt: int) -> int:
    """For a prompt with its answer."""
    positions, seq_len, answer_tokens = (
        base.most_positions or NO_LIMIT,
        config.train.seq_len,
        config.grpo.max_tokens,
    )
    if seq_len == "auto":
        return min(
            positions, longest_prompt + (USUAL_ANSWER_TOKENS if answer_tokens == "auto" else answer_tokens)
        )
    if seq_len > positions:
        raise UserError(
            f"train.seq_len={seq_len} is more than base={base.name} takes. Give {positions} or less."
        )
    return seq_len


def _split(
    index: np.ndarray, usable: np.ndarray, count: int, data: DataConfig, val_title: str
) -> tuple[np.ndarray, np.ndarray, str]:
    """Which prompts train, which validate, and why. Those after the first `count` were given to validate."""
    is_train = usable & (np.arange(len(index)) < count)
    if count < len(index):
        is_val = usable & ~is_train
        copies = np.isin(index["hash"], index["hash"][is_val])
        return (is_train & ~copies if (is_train & ~copies).any() else is_train), is_val, val_title
    numbers, is_val = np.flatnonzero(is_train), np.zeros_like(is_train)
    if data.val_fraction == "auto":
        wanted = max(1, min(MOST_VAL_PROMPTS, round(VAL_FRACTION * len(numbers))))
    else:
        wanted = max(1, round(data.val_fraction * len(numbers))) if data.val_fraction else 0
    if wanted and len(np.unique(index["hash"][numbers])) > 1:
        is_val[numbers[held_out(index[numbers], wanted, data.split_seed)]] = True
        return is_train & ~is_val, is_val, "whole rows"
    is_val[numbers[:: max(1, -(-len(numbers) // MOST_VAL_PROMPTS))]] = True
    return is_train, is_val, NOTHING_HELD_OUT
