"""The kinds of training. A new one is a subclass of `Task` and a line in `TASKS`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from gptlab.config.schema import TrainConfig
from gptlab.config.teachers import check_teacher
from gptlab.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from gptlab.datasets.dataset import Dataset
    from gptlab.runs.resume import Start
    from gptlab.tasks.task import Task

# By the name that `finetune.task` takes. A class that is given as text is imported when it is first used.
TASKS: dict[str, "type[Task[Any, Any]] | str"] = {
    "sft": "gptlab.tasks.sft:SFT",
    "dpo": "gptlab.tasks.dpo:DPO",
    "kto": "gptlab.tasks.kto:KTO",
    "grpo": "gptlab.tasks.grpo:GRPO",
    "distill": "gptlab.tasks.distill:Distill",
    "documents": "gptlab.tasks.documents:Documents",
}


def task_for(config: TrainConfig, data: "Dataset | None" = None) -> "Task[Any, Any]":
    """`finetune.task=auto` is settled by the `data`. Before that, SFT reads any rows that have no reward."""
    name = config.finetune.task
    if name == "auto" and config.finetune.teacher:
        name = "distill"
    elif name == "auto" and data:
        name = data.rows.value
    elif name == "auto":
        name = "grpo" if config.finetune.reward else "sft"
    if name not in TASKS:
        raise UserError(
            f"There is no finetune.task={name}.{did_you_mean(name, TASKS)} Choices: auto, {', '.join(TASKS)}."
        )
    task = TASKS[name]
    _check_teacher_for(name, config)
    if not config.base:
        task = "gptlab.tasks.pretrain:Pretrain"
    elif config.finetune.memorize and name != "documents":  # which does so anyway
        if name == "grpo":
            raise UserError("finetune.memorize does not go with finetune.reward. Drop one of them.")
        if name != "sft":
            raise UserError(f"finetune.memorize does not go with finetune.task={name}. Drop one of them.")
        task = "gptlab.tasks.memorize:Memorize"
    return (resolve_name(task) if isinstance(task, str) else task)()


def _check_teacher_for(name: str, config: TrainConfig) -> None:
    keys = config.finetune
    check_teacher(keys)
    if name == "distill" and not keys.teacher:
        raise UserError(
            "finetune.task=distill needs a teacher. Give a model, a run or a URL as finetune.teacher."
        )
    if keys.teacher and name in ("sft", "dpo", "kto", "grpo"):
        remedy = (
            "Drop the task; distill.top_k=0 learns only the teacher's text" if name == "sft" else "Drop one"
        )
        raise UserError(f"finetune.teacher does not go with finetune.task={name}. {remedy}.")
    if keys.reward and name == "documents":
        raise UserError("finetune.reward does not go with finetune.task=documents. Drop it.")


def task_at(start: "Start") -> "Task[Any, Any]":
    """The task that reads a run's data. A run that has begun has settled which that is."""
    return task_for(start.record.config if start.record else start.request.config)
