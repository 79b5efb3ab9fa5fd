"""A teacher's work as a run's data. The run keeps it, so resuming needs neither the teacher nor the cache."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from gptlab.config.compose import Request
from gptlab.config.schema import DataConfig, FinetuningConfig, TrainConfig
from gptlab.data.chat.doubts import TOPICS
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher
from gptlab.data.examples.lengths import NO_LIMIT
from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.splits import PreparedExamples, Wanted, examples_for, prepare_examples
from gptlab.data.examples.tokenizing import tokenize_examples
from gptlab.data.facts import TeacherFacts
from gptlab.data.sources import whole_source
from gptlab.datasets.dataset import DataReport
from gptlab.datasets.examples import ExampleDataset, as_it_began
from gptlab.errors import UserError
from gptlab.files import read_versioned, write_json
from gptlab.hf.base import Base
from gptlab.model_sources.pretrained import base_and_chat, with_tokens_to_train
from gptlab.runs.folder import RunFolder
from gptlab.runs.resume import Start
from gptlab.staging import staged
from gptlab.teaching.local import LocalTeacher
from gptlab.teaching.rows import ROWS_FILE, HeldOutQuestion, Written, store_rows
from gptlab.teaching.scores import TeacherScores, shares_vocabulary, teacher_scores
from gptlab.teaching.teacher import Teacher
from gptlab.units import format_count, format_duration, format_number
from gptlab.urls import is_url

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of all the files in a run's teacher/
_FACTS_FILE, _SCORES_FILE = "teacher.json", "scores.bin"
_SHARE_OF_CONTEXT = (
    0.8  # that documents may take in a prompt, which leaves room for a question and its answer
)


class WriteRows(Protocol):
    def __call__(
        self, config: TrainConfig, teacher: Teacher, chat: Chat, watcher: Watcher, *, assumed: bool
    ) -> Written: ...


@dataclass(frozen=True, kw_only=True)
class TaughtDataset(ExampleDataset):
    rows_file: Path
    scores: TeacherScores | None = None
    held_out_questions: Sequence[HeldOutQuestion] = ()

    @classmethod
    def at(
        cls, start: Start, write_rows: WriteRows, watcher: Watcher, *, with_scores: bool, reread: bool
    ) -> Self:
        """For a new run, the teacher does its work, and is let go again. A diagnosis only estimates it."""
        if start.run and start.record:
            return cls._of_run(start, watcher)
        config, (base, chat) = start.request.config, base_and_chat(start)
        teacher = _open_teacher(start.request, watcher, only_plans=start.only_plans)
        try:
            written = write_rows(config, teacher, chat, watcher, assumed=start.only_plans)
            _report(written)
            rows_file = store_rows(written.rows)
            examples, scores = _read(config, rows_file, base, chat, watcher, resumed=False), None
            why_text = (
                _why_only_text(teacher, examples.chat)
                if with_scores
                else "it answers in the documents' words"
            )
            if isinstance(teacher, LocalTeacher) and not why_text:
                if start.only_plans:
                    teacher.seconds += teacher.seconds_for(examples.train.tokens + examples.val.tokens)
                else:
                    scores, why_text = _scores(teacher, config, rows_file, examples, watcher)
        finally:
            teacher.release()
        room = _SHARE_OF_CONTEXT * (base.most_positions or 0)
        facts = TeacherFacts(
            name=teacher.name,
            rows=written.by_teacher,
            given_rows=sum(row.split != "test" for row in written.rows) - written.by_teacher,
            left_out=dict(written.left_out),
            why_text=why_text,
            seconds=teacher.seconds,
            document_tokens=written.document_tokens,
            documents_fit_a_prompt=0 < written.document_tokens <= room,
        )
        data = cls._of(examples, facts, base, rows_file, scores, written.held_out)
        return with_tokens_to_train(start, data, reread)

    @classmethod
    def _of(
        cls,
        examples: PreparedExamples,
        teacher: TeacherFacts,
        base: Base,
        rows_file: Path,
        scores: TeacherScores | None,
        held_out: Sequence[HeldOutQuestion],
    ) -> Self:
        """The fields that were read are those of gptlab's file, and say nothing of the user's tables."""
        facts = replace(examples.facts, teacher=teacher, prompt_fields=[], answer_fields=[])
        fields = vars(replace(examples, facts=facts))
        return cls(**fields, base=base, rows_file=rows_file, scores=scores, held_out_questions=held_out)

    @classmethod
    def _of_run(cls, start: Start, watcher: Watcher) -> Self:
        run, record, (config, base, chat) = start.run, start.record, as_it_began(start)
        assert run and record and record.data.teacher
        damaged = UserError(
            f"{run.teacher} is missing or has changed, or so has data.val_fraction or data.split_seed. "
            f"Restore it, or start a new run from this one's weights with base={run.path}."
        )
        if not all((run.teacher / name).is_file() for name in (_FACTS_FILE, ROWS_FILE)):
            raise damaged
        stored = read_versioned(run.teacher / _FACTS_FILE, FORMAT_VERSION)
        examples, scores = _read(config, run.teacher / ROWS_FILE, base, chat, watcher, resumed=True), None
        if stored["top_k"]:
            scores = TeacherScores(run.teacher / _SCORES_FILE, stored["top_k"], examples.train, examples.val)
        if examples.facts.fingerprint != record.data.fingerprint or (scores and not scores.is_whole):
            raise damaged
        held_out = [HeldOutQuestion(**question) for question in stored["held_out"]]
        facts = replace(record.data.teacher, seconds=0.0)
        return cls._of(examples, facts, base, run.teacher / ROWS_FILE, scores, held_out)

    def keep(self, run: RunFolder) -> None:
        """The rows are there twice, so that mending the user's copy does the run no harm."""
        if run.teacher.exists():
            return
        if not run.teacher_rows.exists():
            with staged(run.teacher_rows) as partial:
                shutil.copyfile(self.rows_file, partial)
        with staged(run.teacher, folder=True) as partial:
            shutil.copyfile(self.rows_file, partial / ROWS_FILE)
            if self.scores:
                shutil.copyfile(self.scores.path, partial / _SCORES_FILE)
            facts = {
                "format_version": FORMAT_VERSION,
                "top_k": self.scores.top_k if self.scores else 0,
                "held_out": [question._asdict() for question in self.held_out_questions],
            }
            write_json(partial / _FACTS_FILE, facts)

    def describe(self) -> DataReport:
        report, teacher = super().describe(), self.facts.teacher
        assert teacher
        wrote = f"{teacher.name} wrote {format_number(teacher.rows, 'row')}"
        if teacher.seconds:
            wrote += f" in {format_duration(teacher.seconds)}"
        if teacher.given_rows:
            wrote += f"; {teacher.given_rows:,} had their answers"
        lines = {"teacher": wrote}
        if teacher.document_tokens:
            lines["documents"] = f"{format_count(teacher.document_tokens)} tokens"
            if teacher.documents_fit_a_prompt:
                lines["documents"] += ", which would simply fit in the base's prompt, with no training"
        elif teacher.why_text:
            lines["learns"] = f"the teacher's text, since {teacher.why_text}"
        else:
            lines["learns"] = "the teacher's distribution at each token"
        lines |= {label: line for label, line in report.lines.items() if label not in ("format", "unused")}
        return replace(report, checklist=lines, lines=lines)


def _open_teacher(request: Request[TrainConfig], watcher: Watcher, *, only_plans: bool) -> Teacher:
    if is_url(request.config.finetune.teacher or ""):
        from gptlab.teaching.server import ServerTeacher

        return ServerTeacher(request.config, watcher)
    return LocalTeacher(request, watcher, only_plans=only_plans)


def _report(written: Written) -> None:
    counts = "; ".join(f"{reason}: {count:,}" for reason, count in written.left_out.items())
    if not any(row.split == "train" for row in written.rows):
        cut = " Raise distill.max_tokens." if "distill.max_tokens" in counts else " Try another teacher."
        raise UserError(" ".join([f"No row is left to train on ({counts}).{cut}", *written.warnings]))
    for warning in dict.fromkeys(written.warnings):
        log.warning("%s", warning)
    if counts:
        log.warning("Left out, and never learned: %s.", counts)


def _reading(config: TrainConfig, rows_file: Path) -> TrainConfig:
    """The config that reads gptlab's file of rows. The user's keys for reading have been applied to it."""
    data, finetune = config.data, config.finetune
    has_split = data.val_path or finetune.task == "documents"  # which only `auto` would take
    val_fraction = "auto" if has_split and data.val_fraction != 0 else data.val_fraction
    return replace(
        config,
        data=DataConfig(path=str(rows_file), val_fraction=val_fraction, split_seed=data.split_seed),
        finetune=FinetuningConfig(system=finetune.system, drop="source"),
    )


def _read(
    config: TrainConfig, rows_file: Path, base: Base, chat: Chat, watcher: Watcher, *, resumed: bool
) -> PreparedExamples:
    wanted = Wanted(Rows.ANSWERS, holds_out=config.finetune.task != "documents", tells_of_named_splits=False)
    try:
        examples = prepare_examples(_reading(config, rows_file), base, chat, wanted, watcher, resumed=resumed)
    except UserError as error:
        raise UserError(f"The teacher's rows cannot be used. {error}") from error
    if examples.test and config.data.test_path:
        return replace(examples, test=replace(examples.test, requested=True))
    return examples


def _why_only_text(teacher: Teacher, student: Chat) -> str | None:
    if not teacher.keys.top_k:
        return "distill.top_k is 0"
    if not isinstance(teacher, LocalTeacher):
        return "a server gives nothing else"
    return None if shares_vocabulary(teacher.chat, student) else "the two have different vocabularies"


def _scores(
    teacher: LocalTeacher, config: TrainConfig, rows_file: Path, examples: PreparedExamples, watcher: Watcher
) -> tuple[TeacherScores | None, str | None]:
    """The scores, or else why there are none."""
    reading, twins = _reading(config, rows_file), []
    source = whole_source(replace(reading.data, skip_bad_rows=True))
    with suppress(UserError):  # the teacher's template may have no place for the rows' tools, say
        folder, _ = tokenize_examples(source, reading.finetune, teacher.chat, watcher, TOPICS)
        twins.append(examples_for(Rows.ANSWERS, folder, teacher.base.most_positions or NO_LIMIT)[0])
    splits = examples.train, examples.val
    scores = teacher_scores(teacher, examples.chat, splits, twins, examples.facts.fingerprint)
    unscored = scores.unscored_examples
    if unscored == len(examples.train) + len(examples.val):
        return None, "the two chat templates give its answers different tokens"
    if unscored:
        log.warning(
            "Only the text is learned of %s: too long for the teacher, or with other tokens in its template.",
            format_number(unscored, "example"),
        )
    return scores, None
