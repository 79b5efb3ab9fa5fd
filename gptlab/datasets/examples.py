"""Examples, for fine-tuning: conversations, preferences or plain texts in a base's own tokens."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from gptlab.config.schema import DataConfig, FinetuningConfig, TrainConfig
from gptlab.data.batches import ExampleSteps, Validation, ValidationExamples
from gptlab.data.chat.conversations import Message, Refusal
from gptlab.data.chat.named_fields import dropped_fields
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher, normalise
from gptlab.data.examples.preferences import Preferences, Rows
from gptlab.data.examples.splits import PreparedExamples, Wanted, cached_examples, prepare_examples
from gptlab.data.examples.store import Examples, Tokens
from gptlab.data.examples.tokenizing import Habits
from gptlab.data.facts import DataFacts, Provenance
from gptlab.data.readers.listing import MissingData
from gptlab.datasets.dataset import DataReport, Dataset, Samples, spread, unused_line
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.results import base_of, run_behind
from gptlab.planning.settings import Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.resume import Start, same_data
from gptlab.units import format_count

log = logging.getLogger(__name__)

_QUESTIONS, _OPENING_TOKENS = 2, 8
_SHOWN_CHARACTERS, _SHOWN_TOKENS = 400, 8
_LESSONS = {
    Rows.PAIRS: "dpo, which learns to prefer the chosen answers (finetune.task=sft would learn only those)",
    Rows.RATINGS: "kto, which learns from good and bad answers (finetune.task=sft would learn only the good)",
}


@dataclass(frozen=True)
class ChatPrompter:
    chat: Chat
    plain: bool
    system: str | None = None  # in place of the template's default

    @property
    def stop_ids(self) -> Sequence[int]:
        return self.chat.stop_ids

    @cached_property
    def vocab_size(self) -> int:
        return len(self.chat.tokenizer)

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        return self.chat.prompt_ids(normalise(prompt), raw=raw or self.plain, first=self._first)

    @property
    def _first(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": normalise(self.system)}]

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        self.prompt_ids(messages[-1]["content"])  # which names any character that the tokenizer lacks
        if self.plain:
            return self.prompt_ids("".join(message["content"] + "\n" for message in messages))
        return self.chat.encode([normalise(self.chat.render([*self._first, *messages]))])[0]

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        return self.chat.tokenizer.decode(ids, skip_special_tokens=not special)


@dataclass(frozen=True, kw_only=True)
class ExampleDataset(PreparedExamples, Dataset):
    base: Base  # whose tokenizer made the examples

    @classmethod
    def prepare(cls, config: TrainConfig, base: Base, chat: Chat, wanted: Wanted, watcher: Watcher) -> Self:
        """For a new run."""
        return cls(**vars(prepare_examples(config, base, chat, wanted, watcher)), base=base)

    @classmethod
    def of_run(cls, start: Start, wanted: Wanted, watcher: Watcher) -> Self:
        """The examples of a run that has begun, which are checked to be the same as before."""
        record, (config, base, chat) = start.record, as_it_began(start)
        assert record

        def read(data: DataConfig, keys: FinetuningConfig = config.finetune) -> PreparedExamples:
            try:
                asked = replace(config, data=data, finetune=keys)
                return prepare_examples(asked, base, chat, wanted, watcher, resumed=True)
            except Refusal as refusal:  # of something that the first release left out without a word
                if dropped_fields(refusal.drop) <= dropped_fields(keys.drop):
                    raise
                log.warning(
                    "The run goes on without %s, as it began. A new run would stop: %s", refusal.drop, refusal
                )
                return read(data, replace(keys, drop=f"{keys.drop or ''},{refusal.drop}"))

        def cached() -> PreparedExamples | None:
            return cached_examples(config, base, chat, wanted, record.data_cache, record.data.fingerprint)

        try:
            return cls(**vars(same_data(start, read, cached, "base")), base=base)
        except MissingData as error:
            raise UserError(f"{error} If the examples have moved, give their place as data.path.") from error

    @classmethod
    def to_validate(cls, examples: Examples, base: Base, chat: Chat, rows: Rows) -> Self:
        """Examples from outside the run, as a validation split with nothing to train on."""
        return cls(
            folder=Path(),
            facts=DataFacts.assumed(0, examples.tokens, len(chat.tokenizer)),
            provenance=Provenance({}, {}, [], "other data", 0.0),
            chat=chat,
            train=examples.subset(slice(0)),
            val=examples,
            seq_len=examples.seq_len,
            cached=False,
            habits=Habits(),
            mix=(),
            rows=rows,
            base=base,
        )

    @property
    def has_answers(self) -> bool:
        return not self.plain

    @property
    def continues_text(self) -> bool:
        """Whether prompts are to go unwrapped. A chat model stays one, though it is tuned on plain text."""
        if not self.plain or self.chat.origin.startswith("a plain one"):
            return self.plain
        # The result of a run on plain text has a template too, which it never learned.
        earlier = run_behind(self.base.adapter_place or self.base.name)
        return bool(earlier and (stored := earlier.record().base) and stored.plain)

    def keep(self, run: RunFolder) -> None:
        """Store in the run whatever cannot be read again from the user's files."""

    def describe(self) -> DataReport:
        provenance = self.provenance
        lines = {"format": "; ".join(provenance.formats)}
        if self.rows in _LESSONS:
            lines["task"] = _LESSONS[self.rows]
        lines |= unused_line(provenance)
        trained = f"{len(self.train):,} with {format_count(self.facts.train_tokens)} tokens"
        held_out = (
            f"{len(self.val):,} held out ({provenance.validation})" if self.holds_out else "none held out"
        )
        lines["pairs" if self.rows is Rows.PAIRS else "examples"] = f"{trained}, and {held_out}"
        if self.test:
            lines["test"] = f"{len(self.test.examples):,} to score once, on the result"
        if len(self.mix) > 1:
            sources = zip(self.facts.sources, self.mix, strict=True)
            lines["mix"] = ", ".join(
                f"{source.name} {weight:.0%} ({count:,})" for source, (count, weight) in sources
            )
        skipped = "".join(f", {kind}: {count:,}" for kind, count in provenance.skipped.items())
        lines["limit"] = (
            f"{self.seq_len:,} tokens; cut: {provenance.cut:,}, dropped: {provenance.dropped:,}{skipped}"
        )
        ending = f"answers end with {self.chat.tokenizer.eos_token}"
        if not self.plain:
            lines["template"] = f"{self.chat.origin}; {ending}"
        elif self.continues_text:
            lines["template"] = f"none, for plain text; {ending}"
        else:
            lines["template"] = f"none round the texts, and {self.chat.origin} round a prompt; {ending}"
            lines["note"] = (
                "plain text teaches a manner and not facts; for those, add finetune.task=documents"
            )
        if self.base.trained_tokens:
            lines["tokens"] = self._new_tokens_line()
        if self.habits.system is not None:
            lines["system"] = "every row has the same prompt, which is now the template's default"
        return DataReport(lines, lines, {}, example=self._short_example())

    def _new_tokens_line(self) -> str:
        names = self.chat.tokenizer.convert_ids_to_tokens(list(self.base.trained_tokens))
        shown = ", ".join(names[:_SHOWN_TOKENS])
        if len(names) > _SHOWN_TOKENS:
            shown += f" and {len(names) - _SHOWN_TOKENS:,} more"
        return f"{shown}: the base has not learned them, so their rows are trained"

    def _short_example(self) -> str:
        number = int(self.train.lengths.argsort(kind="stable")[len(self.train) // 4])
        example = marked(self.chat, self.train[number])
        if not isinstance(self.train, Preferences):
            return example
        rated = self.train.rated(number)
        if self.rows is Rows.RATINGS:
            return f"{example}\nis {'good' if rated.good else 'bad'}"
        rejected = marked(self.chat, rated.other)
        return f"{example}\nis preferred to\n{rejected[rejected.find('«') :]}"

    def dump(self) -> Iterator[dict[str, Any]]:
        """A row for each sequence or pair, as the length limit leaves it. A bad answer is only `rejected`."""

        def decoded(example: Tokens) -> tuple[str, list[str]]:
            spans = labelled_spans(self.chat, example)
            return "".join(text for text, _ in spans), [text for text, carries_loss in spans if carries_loss]

        splits = {"train": self.train, "val": self.val} if self.holds_out else {"train": self.train}
        for split, examples in splits.items():
            for number, example in enumerate(examples):
                text, learned = decoded(example)
                row = {"split": split, "text": text, "learned": learned}
                if isinstance(examples, Preferences) and examples.rejected_lengths[number]:
                    row["rejected"] = decoded(examples.rated(number).other)[1]
                elif examples.index["bad"][number]:
                    row |= {"learned": [], "rejected": learned}
                yield row

    def steps(self, plan: Plan, first_sequence: int) -> ExampleSteps:
        if plan.loader.preload:
            self.train.preload()
        return ExampleSteps(
            self.train,
            seed=plan.seed,
            fingerprint=self.facts.fingerprint,
            mix=self.mix,
            global_batch_size=plan.global_batch_size,
            sequences=plan.length.max_sequences,
            first=first_sequence,
        )

    def validation(self, plan: Plan) -> Validation:
        return ValidationExamples(self.val)

    def prompter(self) -> ChatPrompter:
        return ChatPrompter(self.chat, self.continues_text)

    def questions(self) -> list[list[int]]:
        """The shortest held-out prompts; of a plain text, its opening."""
        shortest = self.val.index["first_label"].argsort(kind="stable")[:_QUESTIONS]
        prompts = []
        for ids, labelled in (self.val[number] for number in shortest):
            length = int(labelled.argmax()) or min(_OPENING_TOKENS, len(ids) - 1)
            prompts.append(ids[:length].tolist())
        return prompts

    def held_out_answers(self) -> Examples:
        """The good ones. If only bad ones were held out, some that were trained on stand in."""
        return self.val.good() or self.train.good().subset(slice(len(self.val)))

    def samples(self, tokens: int, seq_len: int) -> Samples:
        def some_of(examples: Examples) -> list[Tokens]:
            return [examples[number] for number in spread(len(examples), tokens / examples.lengths.mean())]

        return Samples(some_of(self.train.good()), some_of(self.held_out_answers()))


def as_it_began(start: Start) -> tuple[TrainConfig, Base, Chat]:
    """The config, the base and the template with which a run that has begun reads its data again."""
    run, record, config = start.run, start.record, start.request.config
    assert run and record
    base, chat = base_of(run)
    if record.base and not CheckpointIndex(run.checkpoints).entries:
        base = replace(base, adapter_place=record.base.adapter_place)
    return replace(config, train=replace(config.train, seq_len=record.config.train.seq_len)), base, chat


def marked(chat: Chat, example: Tokens) -> str:
    """An example's text, with «these marks» round what carries loss."""
    parts = []
    for text, carries_loss in labelled_spans(chat, example):
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"«{text}»" if carries_loss else text)
    return "".join(parts)


def labelled_spans(chat: Chat, example: Tokens) -> list[tuple[str, bool]]:
    """An example's text, cut wherever loss begins or ends."""

    def decode(ids: np.ndarray) -> str:
        return chat.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    spans, start = [], 0
    for carries_loss, group in groupby(example.labelled.tolist()):
        end = start + len(list(group))
        # Some tokenizers drop the space that a text starts with, so a span is decoded behind a token.
        before, text = (
            decode(example.ids[max(0, start - 1) : start]),
            decode(example.ids[max(0, start - 1) : end]),
        )
        spans.append(
            (text[len(before) :] if text.startswith(before) else decode(example.ids[start:end]), carries_loss)
        )
        start = end
    return spans
