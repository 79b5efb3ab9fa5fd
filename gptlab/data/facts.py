"""What is known of prepared data, whether it is pretraining's text or fine-tuning's examples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from gptlab.data.order import windows_in
from gptlab.files import Serializer

NOTHING_HELD_OUT = "nothing is held out, so validation scores a part of the training data"


@dataclass(frozen=True)
class SourceFacts:
    name: str
    train_tokens: int
    weight: float  # its share of the sequences


@dataclass(frozen=True, kw_only=True)
class TeacherFacts:
    name: str
    rows: int  # that it wrote, and that were kept
    given_rows: int  # that came with their answers
    left_out: Mapping[str, int]  # by the reason
    why_text: str | None  # why only its text is learned, and not its distribution
    seconds: float  # that it worked for the command that began the run; in a diagnosis, an estimate
    document_tokens: int = 0  # of the files that it wrote questions on
    documents_fit_a_prompt: bool = False


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    documents: int
    characters: int
    text_bytes: int  # as UTF-8
    train_tokens: int
    val_tokens: int
    val_bytes: int
    vocab_size: int
    tokenizer: str
    tokenizer_reason: str | None
    end_token: int
    start_token: int  # what comes before a document, and so what an empty prompt stands for
    fingerprint: str  # of the tokens and the split, not of the path
    sources: tuple[SourceFacts, ...]
    # Of a fine-tune, in which only the answers' tokens are predicted and `val_bytes` counts those.
    examples: int | None = None
    val_targets: int | None = None
    has_checker: bool = False  # a loss is then a reward, negated
    bad_share: float = 0.0  # of the training examples, that are rated bad
    # Where a table's prompts and answers were found. Several answer fields are the keys of a JSON object.
    prompt_fields: Sequence[str] = ()
    answer_fields: Sequence[str] = ()
    preferences: bool = False  # a loss is then no measure of how well text is predicted
    teacher: TeacherFacts | None = None

    def epoch_sequences(self, seq_len: int) -> int:
        return self.examples or windows_in(self.train_tokens, seq_len)

    @classmethod
    def assumed(cls, tokens: int, val_tokens: int, vocab_size: int, examples: int | None = None) -> Self:
        """For a plan with no data to read: four bytes to a token, and no more than a plan needs."""
        return cls(
            documents=examples or 1,
            characters=4 * tokens,
            text_bytes=4 * tokens,
            train_tokens=tokens,
            val_tokens=val_tokens,
            val_bytes=4 * val_tokens,
            vocab_size=vocab_size,
            tokenizer="hf",
            tokenizer_reason=None,
            end_token=0,
            start_token=0,
            fingerprint="",
            sources=(SourceFacts("", tokens, 1.0),),
            examples=examples,
        )

    @property
    def bytes_per_token(self) -> float:
        return self.text_bytes / (self.train_tokens + self.val_tokens)

    @property
    def loss_is_per_token(self) -> bool:
        """Whether a loss says how well text is predicted."""
        is_a_divergence = self.teacher and not self.teacher.why_text
        return not (self.preferences or self.has_checker or is_a_divergence)

    @property
    def answers_are_facts(self) -> bool:
        """Whether the answers are sentences from documents, which hold a right answer among other words."""
        return bool(self.teacher and self.teacher.document_tokens)

    @property
    def teacher_seconds(self) -> float:
        return self.teacher.seconds if self.teacher else 0.0

    def bits_per_byte(self, val_loss: float) -> float | None:
        """A validation loss in a unit that compares across tokenizers."""
        if not self.loss_is_per_token:
            return None
        return val_loss / math.log(2) * (self.val_targets or self.val_tokens) / max(1, self.val_bytes)


@dataclass(frozen=True)
class Provenance:
    """How the text was read."""

    formats: dict[str, int]
    skipped: dict[str, int]
    warnings: list[str]
    validation: str
    tokenize_seconds: float
    cut: int = 0  # examples, by the length limit
    dropped: int = 0
    unused_fields: Sequence[str] = ()


FACTS = Serializer(
    DataFacts,
    "documents characters text_bytes train_tokens val_tokens val_bytes vocab_size tokenizer tokenizer_reason "
    "end_token start_token fingerprint sources examples val_targets preferences "
    "has_checker bad_share prompt_fields answer_fields",
    sources=Serializer(SourceFacts, "name train_tokens weight"),
    teacher=Serializer(
        TeacherFacts, "name rows given_rows left_out why_text seconds document_tokens documents_fit_a_prompt"
    ),
)
PROVENANCE = Serializer(
    Provenance, "formats skipped warnings validation tokenize_seconds cut dropped unused_fields"
)


class TaskData(Protocol):
    """What every task's prepared data has. Only the task looks further into it."""

    @property
    def folder(self) -> Path: ...
    @property
    def facts(self) -> DataFacts: ...
    @property
    def provenance(self) -> Provenance: ...
