"""Running text, for pretraining.

Torch is imported inside the methods that need it, since `prepare` reads a corpus in little memory without it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from gptlab.config.schema import DataConfig
from gptlab.data.cache import cache_folder
from gptlab.data.chat.conversations import Message
from gptlab.data.documents import Watcher, normalise
from gptlab.data.examples.store import Tokens
from gptlab.data.readers.listing import MissingData
from gptlab.data.text.prepare import prepare
from gptlab.data.text.tokenizer import END_OF_TEXT, Tokenizer, UnknownCharacters, load_tokenizer
from gptlab.data.text.tokens import PreparedData
from gptlab.datasets.dataset import DataReport, Dataset, Samples, Table, spread, unused_line
from gptlab.errors import UserError
from gptlab.planning.hyperparameters import MAX_EPOCHS, TOKENS_PER_PARAMETER
from gptlab.planning.settings import Plan
from gptlab.planning.sizing import PRESETS, data_verdict, preset_shape
from gptlab.runs.record import RunRecord
from gptlab.runs.resume import Start, reads_as_before, same_data
from gptlab.units import format_count, format_number

if TYPE_CHECKING:
    from gptlab.data.batches import Steps, Validation

log = logging.getLogger(__name__)

ROW_TOKENS = 2**20  # a longer document takes several rows of a dump
_VERDICTS = {
    "enough": f"enough, within {MAX_EPOCHS} epochs",
    "short": "it will learn, but more text would help",
    "too little": "it would learn the text by heart",
}


@dataclass(frozen=True)
class PlainPrompter:
    tokenizer: Tokenizer
    start_token: int
    plain = True

    @property
    def stop_ids(self) -> Sequence[int]:
        return [self.tokenizer.eos_id]

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        """An empty prompt stands for the start of a document."""
        return self.tokenizer.encode(normalise(prompt)).tolist() or [self.start_token]

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        return self.prompt_ids("".join(message["content"] + "\n" for message in messages))

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        return self.tokenizer.decode(ids)


@dataclass(frozen=True)
class TextDataset(PreparedData, Dataset):
    @classmethod
    def read(cls, start: Start, watcher: Watcher, *, reread: bool = False) -> TextDataset:
        """A run that goes on, or that starts from another run's weights, keeps that run's tokenizer."""
        record, source = start.record, start.source
        earlier = start.run if record else source
        tokenizer = load_tokenizer(earlier.vocabulary) if earlier else None

        def read(config: DataConfig) -> TextDataset:
            return cls(**vars(prepare(config, watcher=watcher, reread=reread, tokenizer=tokenizer)))

        try:
            if record:
                return same_data(start, read, lambda: cls._from_cache(record), "init")
            return read(start.request.config.data)
        except UnknownCharacters as error:
            raise UserError(
                f"The data has {error.listed}, which the char tokenizer of init={source and source.path} "
                "lacks. Take that out of the data, or start from a run with data.tokenizer=byte or bpe."
            ) from error
        except MissingData as error:
            if not record:
                raise
            if reads_as_before(start) and (data := cls._from_cache(record)):
                log.warning("The run's text is no longer where it was, so its cached tokens are used.")
                return data
            raise UserError(f"{error} If the text has moved, give its new place as data.path.") from error

    @classmethod
    def _from_cache(cls, record: RunRecord) -> TextDataset | None:
        with suppress(OSError, ValueError, UserError):
            data = cls.open(cache_folder("prepared") / record.data_cache)
            if data.facts.fingerprint == record.data.fingerprint:
                return replace(data, facts=replace(data.facts, sources=record.data.sources))
        return None

    def describe(self) -> DataReport:
        facts, provenance = self.facts, self.provenance
        formats = "; ".join(
            f"{kind} ({files:,} files)" if files > 1 else kind for kind, files in provenance.formats.items()
        )
        skipped = ", ".join(f"{kind}: {count:,}" for kind, count in provenance.skipped.items())
        read = f"{format_number(facts.documents, 'document')} from {formats}"
        tokenizer = f"{facts.tokenizer}, {facts.vocab_size:,} tokens"
        if facts.tokenizer_reason:
            tokenizer += f" ({facts.tokenizer_reason})"
        trained, held_out = format_count(facts.train_tokens), format_count(facts.val_tokens)
        checklist = {
            "read": f"{read}; skipped {skipped}" if skipped else read,
            **unused_line(provenance),
            "data": f"{trained} tokens, and {held_out} held out",
            "tokenizer": tokenizer,
        }
        lines = {
            "read": formats,
            "documents": f"{facts.documents:,}, with {facts.characters:,} characters",
            "skipped": skipped or "nothing",
            **unused_line(provenance),
            "tokenizer": tokenizer,
            "tokens": f"{facts.train_tokens:,} to train on, at {facts.bytes_per_token:.2f} bytes per token",
            "held out": f"{facts.val_tokens:,} tokens: {provenance.validation}",
        }
        if len(facts.sources) > 1:
            lines["mix"] = ", ".join(
                f"{source.name} {source.weight:.0%} ({format_count(source.train_tokens)} tokens)"
                for source in facts.sources
            )
        lines["cache"] = f"{self.folder} (fingerprint {facts.fingerprint})"
        models, table = self._supported_models()
        values = {"bytes_per_token": facts.bytes_per_token, "models": models, "folder": str(self.folder)}
        return DataReport(checklist, lines, values, table=table)

    def _supported_models(self) -> tuple[list[dict[str, Any]], Table]:
        """Each preset against the text's size. The table ends with the first that is too large."""
        models, rows = list[dict[str, Any]](), []
        for name in PRESETS:
            count = preset_shape(name, self.facts.vocab_size).parameters
            ratio, verdict = self.facts.train_tokens / count, data_verdict(count, self.facts.train_tokens)
            if not any(model["verdict"] == "too little" for model in models):
                shown = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
                rows.append([name, format_count(count), shown, _VERDICTS[verdict]])
            models.append(
                {"model": name, "parameters": count, "tokens_per_parameter": ratio, "verdict": verdict}
            )
        title = f"Models that this data supports (about {TOKENS_PER_PARAMETER} tokens a parameter is ideal)"
        return models, Table(title, ["model", "parameters", "tokens for each", ""], rows)

    def dump(self) -> Iterator[dict[str, Any]]:
        """A row for each document."""
        tokenizer = self.tokenizer()
        end = getattr(tokenizer, "eos_token", END_OF_TEXT)
        splits = {"train": self.train(), "val": self.val()} if self.holds_out else {"train": self.train()}
        for split, tokens in splits.items():
            for ids in _documents(tokens, tokenizer):
                ending = end if ids[-1] == tokenizer.eos_id else ""
                yield {"split": split, "text": tokenizer.decode(ids) + ending}

    def steps(self, plan: Plan, first_sequence: int) -> Steps:
        from gptlab.data.batches import TrainingSteps

        return TrainingSteps(
            self,
            seq_len=plan.seq_len,
            seed=plan.seed,
            preload=plan.loader.preload,
            boundary_token=plan.boundary_token,
            global_batch_size=plan.global_batch_size,
            sequences=plan.length.max_sequences,
            first=first_sequence,
        )

    def validation(self, plan: Plan) -> Validation:
        from gptlab.data.batches import ValidationWindows

        return ValidationWindows(
            self.val(),
            seq_len=plan.seq_len,
            batch_size=plan.execution.micro_batch_size * plan.layout.ranks // plan.layout.tensor,
            part_tokens=plan.monitoring.val_part_tokens,
            boundary_token=plan.boundary_token,
            most_tokens=plan.monitoring.last_val_tokens,
        )

    def prompter(self) -> PlainPrompter:
        return PlainPrompter(self.tokenizer(), self.facts.start_token)

    def samples(self, tokens: int, seq_len: int) -> Samples:
        def windows(split: np.ndarray) -> list[Tokens]:
            numbers = spread(max(1, len(split) // seq_len), tokens / seq_len)
            rows = (np.array(split[number * seq_len :][:seq_len], dtype=np.int64) for number in numbers)
            return [Tokens(ids, np.ones(len(ids), dtype=bool)) for ids in rows]

        return Samples(windows(self.train()), windows(self.val()))


def _documents(tokens: np.ndarray, tokenizer: Tokenizer) -> Iterator[list[int]]:
    first = 0
    while first < len(tokens):
        block = tokens[first : first + ROW_TOKENS]
        ends = (np.flatnonzero(block == tokenizer.eos_id) + 1).tolist() or [
            _whole_characters(block, tokenizer)
        ]
        yield from (block[start:end].tolist() for start, end in pairwise([0, *ends]))
        first += ends[-1]


def _whole_characters(block: np.ndarray, tokenizer: Tokenizer) -> int:
    """Where to cut a long document. A character may take several tokens, and must not be cut in two."""
    for end in range(len(block), max(0, len(block) - 8), -1):
        if not tokenizer.decode(block[max(0, end - 8) : end].tolist()).endswith("\ufffd"):
            return end
    return len(block)
