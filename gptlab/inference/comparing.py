"""`evaluate` for a fine-tune beside its base, and for a model that gptlab did not train."""

import gc
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from gptlab.config.schema import EvaluateConfig, TrainConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.batch import batches_in_order
from gptlab.data.examples.lengths import NO_LIMIT, USUAL_LIMIT
from gptlab.data.examples.store import Examples
from gptlab.datasets.examples import ChatPrompter, ExampleDataset
from gptlab.datasets.other import other_answers, other_rows, room_of
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import TextModel
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.results import base_of
from gptlab.inference.api import MICRO_BATCH_TOKENS, Score, load_bare_base, rows_to_read, score
from gptlab.inference.verdict import FACT_TOKENS, Question, answer_rows, ask_base, every_question, forgetting
from gptlab.judging.matching import judged
from gptlab.model_sources.pretrained import give_first_weights, scoring_set
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import load_for_use
from gptlab.runs.resume import Start
from gptlab.tasks import task_for
from gptlab.tasks.forward import score_on_one_device
from gptlab.tasks.metric_sums import MetricSums, loss_in
from gptlab.tasks.task import Task
from gptlab.tasks.task_engine import TaskEngine

_BATCH_ROWS = 16  # as in a run's validation


def compare_run(
    run: RunFolder, config: EvaluateConfig, device: str, load: Callable[[], TextModel], size: int | None
) -> dict[str, Any]:
    """`load` gives the tuned model. It is called once the base has been let go."""
    record, (base, chat), given_size = run.record(), base_of(run), size
    task, settled, size = task_for(record.config), record.config, _size(record.config, size)
    assert record.base
    data: ExampleDataset | None = None  # for the task's metrics
    if config.data.path is not None or config.data.hub:
        examples = other_answers(config, settled, chat, rows_to_read(settled, config), room_of(run, base))
        if task.metrics and (rows := other_rows(config, settled, chat, task.rows)):
            data = ExampleDataset.to_validate(rows, base, chat, task.rows)
    else:
        of_run = task.data(Start.as_stored(run))
        examples, data = of_run.held_out_answers(), of_run if task.metrics else None
    questions = _questions(examples, base, chat) if config.answers else []
    kind = "facts" if record.data.answers_are_facts else None
    if kind:
        questions = [
            question._replace(most_tokens=max(question.most_tokens, FACT_TOKENS)) for question in questions
        ]
    model = load_bare_base(run, device, given_size, cuda_graphs=bool(config.gpu.cuda_graphs))
    base_loss, before = _score(model, base, settled, examples, size).loss, ask_base(model, questions)
    if data:
        if task.has_reference and base.adapter:
            first_weights = load_for_use(run, config.weights)[1]["gptlab"]["first_weights"]
            give_first_weights(model.model, base, settled, first_weights)
        _set_up(task, model.model, data, settled, size)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    model = load()
    found = asdict(_score(model, base, settled, examples, size))
    found |= {"base_loss": base_loss, "forgetting": forgetting(model, before)}
    if data and task.metrics:  # which `setup` may have found that this data cannot give
        found |= _task_metrics(task, _engine(task, model.model, data, settled, size))
    if questions:
        found |= judged(answer_rows(model, before), kind)
    return found


def _engine(
    task: Task[Any, Any], model: CausalLM, data: ExampleDataset, config: TrainConfig, size: int
) -> TaskEngine[ExampleDataset]:
    return TaskEngine(model, data, config, partial(score_on_one_device, task, model, size))


def _set_up(
    task: Task[Any, Any], reference: CausalLM, data: ExampleDataset, config: TrainConfig, size: int
) -> None:
    """The task sees each batch while the reference is loaded, and keeps the scores that it needs of it."""
    engine = _engine(task, reference, data, config, size)
    task.setup(engine)
    if task.has_reference:
        for batch in batches_in_order(data.val, _BATCH_ROWS):
            task.prepare_batch(batch, engine)


def _task_metrics(task: Task[Any, Any], engine: TaskEngine[ExampleDataset]) -> dict[str, float]:
    sums, loss, loss_terms = MetricSums(task.metrics), 0.0, 0
    for batch in batches_in_order(engine.data.val, _BATCH_ROWS):
        prepared = task.prepare_batch(batch, engine)
        result = engine.score(prepared)
        sums.add(result)
        loss += float(loss_in(result))
        loss_terms += prepared.loss_terms
    return {task.loss_key: loss / max(1, loss_terms), **sums.take()}


def score_base(base: Base, model: TextModel, config: EvaluateConfig, size: int | None) -> dict[str, Any]:
    """Its examples are read as `finetune` would read them."""
    assert isinstance(model.prompter, ChatPrompter)
    chat, settled = model.prompter.chat, TrainConfig(base=base.name)
    seq_len = min(USUAL_LIMIT, base.most_positions or USUAL_LIMIT)
    settled = replace(settled, train=replace(settled.train, seq_len=seq_len))
    examples = other_answers(
        config, settled, chat, rows_to_read(settled, config), base.most_positions or NO_LIMIT
    )
    questions = _questions(examples, base, chat) if config.answers else []
    found = asdict(_score(model, base, settled, examples, _size(settled, size)))
    if questions:
        found |= judged(answer_rows(None, ask_base(model, questions, general=False)))
    return found


def _score(model: TextModel, base: Base, config: TrainConfig, examples: Examples, size: int) -> Score:
    return score(model.model, scoring_set(model, base, config, examples, size), size)


def _size(config: TrainConfig, given: int | None) -> int:
    return given or max(1, MICRO_BATCH_TOKENS // int(config.train.seq_len))


def _questions(examples: Examples, base: Base, chat: Chat) -> list[Question]:
    """The run's limit on an example's length does not hold for these."""
    questions = every_question(examples.cut_at(base.most_positions or NO_LIMIT), chat)
    if not questions:
        raise UserError(
            "answers=true needs questions with their answers, and this data is plain text. Drop it."
        )
    return questions
