"""Fill a table with a model's answers, or write out the answers that `evaluate` checked.

`fill_table` goes over the rows three times, and never holds more than a few of them:

1. It reads and tokenizes them into a scratch file, so a broken row is found before any answer is paid for.
2. It answers those that have no saved answer yet, and saves each answer as it comes.
3. It writes the rows with their answers.
"""

import heapq
import logging
import math
import pickle
import signal
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import IO, Any, NamedTuple

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.chat.conversations import Conversation
from gptlab.data.prompt_table import NO_PROMPT, PromptRow, PromptTable
from gptlab.data.readers.listing import Listing
from gptlab.data.sources import whole_source
from gptlab.data.table_files import cell_text, check_room, write_table
from gptlab.datasets.other import names_fields, reading_keys
from gptlab.engine.generation import Sampling, TextModel
from gptlab.errors import Interrupted, UserError
from gptlab.inference.answer_form import ANSWER_FORM, AnswerForm
from gptlab.inference.saved_answers import Answer, SavedAnswers, folder_for, saved_answers
from gptlab.runs.folder import RunFolder
from gptlab.runs.resume import Start
from gptlab.staging import write_errors
from gptlab.tasks import task_for
from gptlab.units import format_number

log = logging.getLogger(__name__)

SUFFIX = "_model"  # of an added column whose name the table has already
_DOUBTFUL_ROWS = 5
_EXCEL_STARTS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"PK\x03\x04")  # byte order marks, and a workbook


def open_table(data: DataConfig, given: FinetuningConfig, run: RunFolder | None) -> PromptTable:
    """The rows of `data.path`, read as the run read its own. Fields that are `given` replace the run's."""
    if run is None:
        return PromptTable(data, given)
    record = run.record()
    keys = reading_keys(given, record.config.finetune)
    if names_fields(given):
        return PromptTable(data, keys)
    return PromptTable(data, keys, record.data.prompt_fields, record.data.answer_fields)


def trained_form(run: RunFolder | None) -> AnswerForm:
    """The form of a run's answers. A run whose verdict does not have it is known by its examples."""
    if run is None or not run.record().base or run.record().data.has_checker:
        return AnswerForm()
    verdict = run.stored_summary().get("verdict")
    if isinstance(verdict, dict) and isinstance(verdict.get("form"), dict):
        return ANSWER_FORM.load(verdict["form"])
    from gptlab.inference.verdict import form_of_answers, kind_of_answers  # it imports transformers

    try:
        data = task_for(run.record().config).data(Start.as_stored(run))
    except UserError as error:
        log.warning("The run's examples cannot be read, so no answer is checked against them. %s", error)
        fields = run.record().data.answer_fields
        return AnswerForm(is_json=True, fields=fields) if len(fields) > 1 else AnswerForm()
    return form_of_answers(data, kind_of_answers(data))


def came_from_excel(data: DataConfig) -> bool:
    """Whether the table was saved by a spreadsheet program, so that its result will be opened in one."""
    if data.encoding != "auto":
        return True
    origin = whole_source(data).origin
    if not (isinstance(origin, Listing) and origin.files and origin.files[0].is_file()):
        return False
    with origin.files[0].open("rb") as file:
        return file.read(4).startswith(_EXCEL_STARTS)


def free_names(wanted: Sequence[str], taken: Iterable[str]) -> list[str]:
    """A name for each added column. One that is taken, in any letter case, gets a suffix."""
    used, names = {name.casefold() for name in taken}, []
    for name in wanted:
        free, attempt = name, 1
        while free.casefold() in used:
            free = f"{name}{SUFFIX}" if attempt == 1 else f"{name}{SUFFIX}_{attempt}"
            attempt += 1
        used.add(free.casefold())
        names.append(free)
    return names


def _rounded(confidence: float) -> float:
    return float(f"{confidence:.6g}")


@dataclass(frozen=True)
class Answerer:
    """A model, with all that decides its answers."""

    model: TextModel
    identity: str  # of its weights
    sampling: Sampling
    prompt_ids: Callable[[Conversation], list[int]]  # raises UserError for a prompt that it cannot take
    form: AnswerForm
    batch_size: int | None = None


class _Row(NamedTuple):
    cells: dict[str, Any]
    prompt_ids: list[int] | None
    problem: str | None  # why it has no `prompt_ids`


class _Added(NamedTuple):
    """What a row gains."""

    cells: list[Any]  # one for each of the form's columns
    confidence: float | None
    problems: dict[str, str]  # by kind

    def values(self) -> list[Any]:
        return [*self.cells, self.confidence, "; ".join(self.problems.values()) or None]


class _Scratch:
    """The table's rows, in a file that has no name and that only this process can read back."""

    def __init__(self, file: IO[bytes], rows: Iterable[PromptRow], answerer: Answerer) -> None:
        self._file = file
        self.columns: dict[str, None] = {}  # in the order in which they were met
        self.count = self.asked = self.longest_cell = 0
        for row in rows:
            ids, problem = None, row.problem
            try:
                ids = answerer.prompt_ids(row.prompt) if row.prompt else None
            except UserError as error:
                problem = str(error)
            pickle.dump(_Row(row.cells, ids, problem), file)
            self.columns |= dict.fromkeys(row.cells)
            self.longest_cell = max(
                [self.longest_cell, *(len(cell_text(cell)) for cell in row.cells.values())]
            )
            self.count += 1
            if ids is not None:
                self.asked += 1
        file.flush()

    def __iter__(self) -> Iterator[_Row]:
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)

    def prompts(self) -> Iterator[list[int]]:
        return (row.prompt_ids for row in self if row.prompt_ids is not None)


def fill_table(
    rows: Iterable[PromptRow], answerer: Answerer, target: Path, *, for_excel: bool = False
) -> dict[str, Any]:
    """Write the rows to `target` with their answers, and return what `generate json=true` prints."""
    job = f"{answerer.identity} {answerer.sampling}"
    # The scratch file lies beside the target, since the system's temporary folder may be held in memory.
    with (
        saved_answers(target, job) as saved,
        write_errors(target),
        tempfile.TemporaryFile(dir=folder_for(target)) as file,
    ):
        table = _Scratch(file, rows, answerer)
        names = free_names([*answerer.form.columns, "confidence", "problem"], table.columns)
        columns = [*table.columns, *names]
        check_room(target, rows=table.count, columns=len(columns), longest_cell=table.longest_cell)
        reused = _answer_the_rest(table, answerer, saved)

        def filled() -> Iterator[dict[str, Any]]:
            for row, added in _with_answers(table, saved, answerer):
                yield row.cells | dict(zip(names, added.values(), strict=True))

        formula_cells = write_table(target, columns, filled, for_excel=for_excel)
        review = _review(added for _, added in _with_answers(table, saved, answerer))
    return {
        "to": str(target),
        "rows": table.count,
        "added_columns": names,
        "reused_answers": reused,
        "formula_cells": formula_cells,
        **review,
    }


def _answer_the_rest(table: _Scratch, answerer: Answerer, saved: SavedAnswers) -> int:
    """Answer the prompts that have no saved answer, and return how many had one."""
    done = reused = saved.keep_those_for(table.prompts())
    if reused:
        log.info("Going on after %s of %s.", f"{reused:,}", format_number(table.asked, "answer"))
    to_ask, asked = tee(islice(table.prompts(), reused, None))
    completions = answerer.model.stream(
        to_ask,
        answerer.sampling,
        first_number=reused,
        rows=answerer.batch_size,
        progress="Answering",
        count=table.asked - reused,
    )
    try:
        for completion, ids in zip(completions, asked, strict=True):
            confidence = _rounded(math.exp(completion.logprob))
            saved.add(ids, Answer(completion.text, confidence, completion.stop == "length"))
            done += 1
    except KeyboardInterrupt:
        progress = f"{done:,} of {format_number(table.asked, 'answer')} are saved"
        raise Interrupted(f"{progress}. The same command goes on from there.", signal.SIGINT) from None
    return reused


def _with_answers(table: _Scratch, saved: SavedAnswers, answerer: Answerer) -> Iterator[tuple[_Row, _Added]]:
    answers, form = iter(saved), answerer.form
    for row in table:
        if row.prompt_ids is None:
            kind = "no_prompt" if row.problem == NO_PROMPT else "not_asked"
            yield row, _Added([None for _ in form.columns], None, {kind: row.problem or NO_PROMPT})
            continue
        answer = next(answers)
        cells, problems = form.read(answer.text)
        if answer.cut and not answerer.model.prompter.plain:  # a text that is continued has no end to miss
            problems = {"cut": f"cut short by max_tokens={answerer.sampling.max_tokens}", **problems}
        yield row, _Added(cells, answer.confidence, problems)


def _review(rows: Iterable[_Added]) -> dict[str, Any]:
    """How many rows have each kind of problem, and the rows whose answers are the least likely."""
    problems = Counter[str]()

    def answered() -> Iterator[dict[str, Any]]:
        for number, added in enumerate(rows, 1):
            problems.update(added.problems.keys())
            if added.confidence is not None:
                yield {"row": number, "cells": added.cells, "confidence": added.confidence}

    doubtful = heapq.nsmallest(_DOUBTFUL_ROWS, answered(), key=lambda row: row["confidence"])
    return {"problems": dict(problems), "least_confident": doubtful}


def write_checked(
    scores: Mapping[str, Any],
    table: PromptTable | None,
    form: AnswerForm | None,
    target: Path,
    *,
    for_excel: bool = False,
) -> dict[str, Any]:
    """Write a row for each of `evaluate`'s answers. With no `form`, the expected answers give the columns."""
    answers = scores["answers"]
    if form is None:
        form = replace(AnswerForm.of((answer["expected"] for answer in answers), scores["kind"]), labels={})
    rows = _rows_behind(answers, table) if table else None
    if rows is None:
        rows = [({"prompt": answer["prompt"], "expected": answer["expected"]}, answer) for answer in answers]
    taken = list(dict.fromkeys(column for cells, _ in rows for column in cells))
    verdict_columns = ["right", "wrong_fields"] if "fields" in scores else ["right"]
    names = free_names([*form.columns, *verdict_columns, "confidence", "problem"], taken)

    def added(answer: Mapping[str, Any] | None) -> list[Any]:
        if answer is None:
            return [*(None for _ in names[:-1]), "not asked, since it lacks a prompt or an answer"]
        cells, problems = form.read(answer["answer"])
        cells.append(answer["match"])
        if "fields" in scores:
            cells.append(", ".join(answer["wrong_fields"]) or None)
        if answer["stop"] == "length":
            problems = {"cut": "cut short", **problems}
        return _Added(cells, _rounded(answer["confidence"]), problems).values()

    checked = [cells | dict(zip(names, added(answer), strict=True)) for cells, answer in rows]
    formula_cells = write_table(target, [*taken, *names], lambda: checked, for_excel=for_excel)
    return {"to": str(target), "rows": len(checked), "added_columns": names, "formula_cells": formula_cells}


def _rows_behind(
    answers: Sequence[Mapping[str, Any]], table: PromptTable
) -> list[tuple[dict[str, Any], Mapping[str, Any] | None]] | None:
    """The table's own rows, each with its answer if it has one. None if they do not pair up one to one."""

    def is_for(answer: Mapping[str, Any], prompt: Conversation) -> bool:
        """A template may strip a question's spaces, or put the system prompt before it."""
        return "".join(prompt.turns[-1].text.split()) in "".join(answer["prompt"].split())

    try:
        rows = list(table)
    except UserError:  # `evaluate` has read the file, so only finding a prompt in each row can have failed
        rows = []
    asked = {number: row.prompt for number, row in enumerate(rows) if row.prompt and row.expected}
    if len(asked) != len(answers) or not all(map(is_for, answers, asked.values())):
        log.info("The rows do not hold one question each, so the file has a row for each question instead.")
        return None
    answer_of = dict(zip(asked, answers, strict=True))
    return [(row.cells, answer_of.get(number)) for number, row in enumerate(rows)]
