"""Score a model with a checker: in the verdict of a run that learned from one, and in `evaluate`."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gptlab.config.schema import EvaluateConfig
from gptlab.data.table_files import write_table
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.prompts import USUAL_ANSWER_TOKENS, PromptDataset, columns_of, prompt_of
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Completion, Sampling, TextModel
from gptlab.errors import UserError
from gptlab.inference.answer_form import ANSWER_FORM, AnswerForm
from gptlab.inference.api import conversation_prompt_ids, load_bare_base
from gptlab.inference.tables import came_from_excel, free_names, open_table
from gptlab.inference.verdict import ask_base, every_question, forgetting
from gptlab.judging.checker import Answer, CheckedRow, Checker, total_rewards
from gptlab.judging.matching import VERDICT_VERSION, judged
from gptlab.runs.folder import RunFolder
from gptlab.runs.resume import Start
from gptlab.tasks import task_for

_VERDICT_ROWS = 8


class Asked(NamedTuple):
    row: CheckedRow
    ids: list[int]


class Checked(NamedTuple):
    """A model's greedy answers to some rows."""

    completions: list[Completion]
    texts: list[str]
    rewards: np.ndarray  # (rows, functions)

    @property
    def totals(self) -> list[float | None]:
        return [None if math.isnan(total) else total for total in total_rewards(self.rewards).tolist()]


def checked_answers(
    model: TextModel, asked: Sequence[Asked], checker: Checker, max_tokens: int, batch_size: int | None = None
) -> Checked:
    sampling = Sampling(max_tokens=max_tokens, temperature=0)
    completions = model.continue_all(
        [ids for _, ids in asked], sampling, rows=batch_size, progress="Answering"
    )
    answers = [
        Answer(row, model.prompter.decode(completion.token_ids, special=False), completion.all_token_ids)
        for (row, _), completion in zip(asked, completions, strict=True)
    ]
    at_once = 64  # as in a step, so that the same time limit suits
    rewards = [checker(answers[first : first + at_once]) for first in range(0, len(answers), at_once)]
    return Checked(completions, [answer.text for answer in answers], np.concatenate(rewards))


def _mean(values: Sequence[float | None]) -> float | None:
    numbers = [value for value in values if value is not None and not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else None


def _answer_rows(asked: Sequence[Asked], tuned: Checked, base: Checked) -> list[dict[str, Any]]:
    rewards, base_rewards = tuned.totals, base.totals
    return [
        {
            "prompt": row.question,
            "expected": row.expected or "",
            "answer": tuned.texts[number].strip(),
            "base_answer": base.texts[number].strip(),
            "reward": rewards[number],
            "base_reward": base_rewards[number],
            "confidence": math.exp(tuned.completions[number].logprob),
            "stop": tuned.completions[number].stop,
            "base_stop": base.completions[number].stop,
        }
        for number, (row, _) in enumerate(asked)
    ]


def _held_out(data: ExampleDataset) -> list[Asked]:
    if isinstance(data, PromptDataset):
        return [Asked(row, prompt_of(example)) for row, example in zip(data.val_rows, data.val, strict=True)]
    asked = []
    for number, question in enumerate(every_question(data.held_out_answers(), data.chat), 1):
        columns = {"answer": question.expected}
        asked.append(
            Asked(
                CheckedRow(f"held-out row {number}", question.text, columns, question.expected), question.ids
            )
        )
    return asked


def reward_verdict(model: CausalLM, data: PromptDataset, *, limit: int, cuda_graphs: bool) -> dict[str, Any]:
    """Keys of a finished run's summary: its `forgetting`, and a few answers beside its base's."""
    began, text_model = time.perf_counter(), TextModel(model, data.prompter(), cuda_graphs=cuda_graphs)
    asked = _held_out(data)[:_VERDICT_ROWS] if limit else []
    with model.as_base():
        general = ask_base(text_model, [])
        base = checked_answers(text_model, asked, data.checker, limit) if asked else None
    verdict: dict[str, Any] = {
        "format_version": VERDICT_VERSION,
        "examples": len(data.train),
        "memorized": False,
        "kind": "long",  # no answer is expected word for word
        "form": ANSWER_FORM.dump(AnswerForm()),
    }
    if base:
        rows = _answer_rows(asked, checked_answers(text_model, asked, data.checker, limit), base)
        side = judged([row | {"match": False, "cut": False} for row in rows], "long")
        verdict["held_out" if data.holds_out else "trained"] = side | {"total": len(data.val)}
    nats = forgetting(text_model, general)
    return {"forgetting": nats, "verdict": verdict | {"seconds": time.perf_counter() - began}}


def evaluate_rewards(
    run: RunFolder | None,
    config: EvaluateConfig,
    reward: str,
    load: Callable[[], TextModel],
    *,
    device: str,
    batch_size: int | None,
    target: Path | None,
) -> dict[str, Any]:
    """`load` gives the model to score. A fine-tune's base is scored first, and let go before that."""
    record = run.record() if run else None
    max_tokens = config.grpo.max_tokens
    if max_tokens == "auto" and record:
        max_tokens = record.config.grpo.max_tokens
    limit = USUAL_ANSWER_TOKENS if max_tokens == "auto" else max_tokens
    has_base = bool(record and record.base)
    if run and has_base:
        model = load_bare_base(run, device, batch_size, cuda_graphs=bool(config.gpu.cuda_graphs))
    else:
        model = load()
    asked = _rows_to_ask(run, config, model)
    rows = [row for row, _ in asked]
    checker = Checker(reward, config.finetune.reward_seconds, columns_of(rows))
    checker.try_on(rows)
    tuned = base = checked_answers(model, asked, checker, limit, batch_size)
    scores: dict[str, Any] = {}
    if has_base:
        general = ask_base(model, [])
        del model
        gc.collect()
        torch.cuda.empty_cache()
        model = load()
        tuned = checked_answers(model, asked, checker, limit, batch_size)
        scores["forgetting"] = forgetting(model, general)
    scores |= {
        "reward": _mean(tuned.totals),
        "base_reward": _mean(base.totals),
        "rewards": {
            name: _mean(column.tolist()) for name, column in zip(checker.names, tuned.rewards.T, strict=True)
        },
        "rows": len(asked),
        "rewarded_rows": sum(total is not None for total in tuned.totals),
        "cut_share": sum(completion.stop == "length" for completion in tuned.completions) / len(asked),
    }
    answers = _answer_rows(asked, tuned, base)
    if config.answers:
        scores["answers"] = answers
    if target:
        for_excel = config.data.path is not None and came_from_excel(config.data)
        scores |= _write(rows, answers, target, for_excel=for_excel)
    return scores


def _rows_to_ask(run: RunFolder | None, config: EvaluateConfig, model: TextModel) -> list[Asked]:
    if config.data.path is not None or config.data.hub:
        rows = (row for row in open_table(config.data, config.finetune, run) if row.prompt)
        asked = [
            Asked(CheckedRow.of(row), conversation_prompt_ids(model, row.prompt, system=None, raw=False))
            for row in rows
            if row.prompt
        ]
    else:
        assert run
        data = task_for(run.record().config).data(Start.as_stored(run))
        asked = _held_out(data) if isinstance(data, ExampleDataset) else []
    if not asked:
        raise UserError(
            "A checker scores answers to prompts, and this data has none. Give data.path, a table of prompts."
        )
    return asked


def _write(
    rows: Sequence[CheckedRow], answers: Sequence[dict[str, Any]], target: Path, *, for_excel: bool
) -> dict[str, Any]:
    taken, added = columns_of(rows), ("answer", "reward", "confidence")
    names = free_names(added, taken)
    table = [
        {**row.columns, **{name: answer[key] for name, key in zip(names, added, strict=True)}}
        for row, answer in zip(rows, answers, strict=True)
    ]
    formula_cells = write_table(target, [*taken, *names], lambda: table, for_excel=for_excel)
    return {"to": str(target), "added_columns": names, "formula_cells": formula_cells}
