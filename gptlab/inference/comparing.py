"""`evaluate` for a fine-tune beside its base, and for a model that gptlab did not train."""

import gc
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, cast

import torch

from gptlab.config.schema import EvaluateConfig, TrainConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.splits import USUAL_LIMIT
from gptlab.data.examples.store import Examples
from gptlab.engine.generation import TextModel
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.model import HFModel
from gptlab.hf.results import base_of
from gptlab.inference.api import MICRO_BATCH_TOKENS, Score, load_base, score
from gptlab.inference.matching import judged
from gptlab.inference.verdict import Question, answer_rows, ask_base, every_question, forgetting
from gptlab.runs.folder import RunFolder
from gptlab.tasks import task_for
from gptlab.tasks.sft import SFT, ChatPrompter, read_other, room_of


def compare_run(
    run: RunFolder, config: EvaluateConfig, device: str, load: Callable[[], TextModel], size: int | None
) -> dict[str, Any]:
    """`load` gives the tuned model. It is called once the base has been let go."""
    record, (base, chat) = run.record(), base_of(run)
    task, settled = task_for(record.config), record.config
    assert isinstance(task, SFT) and record.base
    other = config.data.path is not None or config.data.hub
    examples = (
        read_other(config, settled, chat, room=room_of(run, base)) if other else task.answers_held_out(run)
    )
    questions = _questions(examples, base, chat) if config.answers else []
    # In the type that the tuned model has, so that only the tuning differs.
    precision = record.execution.precision if record.execution and device == "cuda" else "fp32"
    network = load_base(base.bare(), device, precision, settled.finetune.method)
    model = TextModel(network, ChatPrompter(chat, record.base.plain))
    base_loss, before = _score(task, model, base, settled, examples, size).loss, ask_base(model, questions)
    compare = task.comparison(run, config, network, _size(settled, size))
    del model, network
    gc.collect()
    torch.cuda.empty_cache()
    found = asdict(_score(task, model := load(), base, settled, examples, size))
    found |= {"base_loss": base_loss, "forgetting": forgetting(model, before)}
    found |= compare(cast(HFModel, model.model))
    return found | (judged(answer_rows(model, before)) if questions else {})


def score_base(base: Base, model: TextModel, config: EvaluateConfig, size: int | None) -> dict[str, Any]:
    """Its examples are read as `finetune` would read them."""
    assert isinstance(model.prompter, ChatPrompter)
    chat, settled = model.prompter.chat, TrainConfig(base=base.name)
    seq_len = min(USUAL_LIMIT, base.most_positions or USUAL_LIMIT)
    settled = replace(settled, train=replace(settled.train, seq_len=seq_len))
    examples = read_other(config, settled, chat, room=base.most_positions or 2**31)
    questions = _questions(examples, base, chat) if config.answers else []
    found = asdict(_score(SFT(), model, base, settled, examples, size))
    return found | (judged(answer_rows(None, ask_base(model, questions, general=False))) if questions else {})


def _score(
    task: SFT, model: TextModel, base: Base, config: TrainConfig, examples: Examples, size: int | None
) -> Score:
    size = _size(config, size)
    return score(task, model, *task.scoring(model, base, config, examples, size), size)


def _size(config: TrainConfig, given: int | None) -> int:
    return given or max(1, MICRO_BATCH_TOKENS // int(config.train.seq_len))


def _questions(examples: Examples, base: Base, chat: Chat) -> list[Question]:
    """The run's limit on an example's length does not hold for these."""
    questions = every_question(examples.cut_at(base.most_positions or 2**31), chat)
    if not questions:
        raise UserError(
            "answers=true needs questions with their answers, and this data is plain text. Drop it."
        )
    return questions
