"""The kinds of training. A new one is a subclass of `Task` and a line in `TASKS`."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from gptlab.config.compose import FINETUNE, TRAIN, Request, Verb
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError, did_you_mean
from gptlab.files import user_path

if TYPE_CHECKING:
    from gptlab.runs.folder import RunFolder
    from gptlab.tasks.task import Task

# By the name that `finetune.task` takes. A class that is given as text is imported when it is first used.
TASKS: dict[str, "type[Task] | str"] = {
    "sft": "gptlab.tasks.sft:SFT",
    "dpo": "gptlab.tasks.preference:DPO",
    "kto": "gptlab.tasks.preference:KTO",
}
_PRETRAIN, _MEMORIZE = "gptlab.tasks.pretrain:Pretrain", "gptlab.tasks.memorize:Memorize"


def task_for(config: TrainConfig, data: Any = None) -> "Task":
    """`auto` is settled by the `data`, which SFT can read for any fine-tune."""
    name = getattr(data, "task", "sft") if config.finetune.task == "auto" else config.finetune.task
    if name not in TASKS:
        raise UserError(
            f"There is no finetune.task={name}.{did_you_mean(name, TASKS)} Choices: auto, {', '.join(TASKS)}."
        )
    if config.finetune.memorize and config.base and name != "sft":
        raise UserError(f"finetune.memorize does not go with finetune.task={name}. Drop one of them.")
    kind = _PRETRAIN if not config.base else _MEMORIZE if config.finetune.memorize else TASKS[name]
    return (resolve_name(kind) if isinstance(kind, str) else kind)()


def verb_for(base: object) -> Verb[TrainConfig]:
    """The command that trains a run with that `base`."""
    return FINETUNE if base else TRAIN


def check_verb(config: TrainConfig, verb: Verb[TrainConfig]) -> None:
    if verb.name != verb_for(config.base).name:
        raise UserError(
            "base is for fine-tuning. Use `finetune`, or init= to go on pretraining a run."
            if config.base
            else "finetune needs a model to start from. Give base=, as in base=HuggingFaceTB/SmolLM2-135M."
        )


def confirm_base(run: "RunFolder", base: str | None) -> None:
    """A `base` that is given beside a run says where the run's own base is now."""
    if not base:
        return
    if not (recorded := run.record().base):
        raise UserError(f"{run.path} was not fine-tuned, so it has no base. Drop base={base}.")
    from gptlab.tasks.bases import note_place

    note_place(recorded, base)


def with_import(request: Request[TrainConfig]) -> Request[TrainConfig]:
    """An `init` that names a Hugging Face model now names its native copy."""
    config = request.config
    if not config.init or config.base or config.resume not in (None, "auto"):
        return request
    path = user_path(config.init)
    if not (path / "config.json").exists() and (
        path.exists() or (path.parent != Path() and path.parent.exists())
    ):
        return request  # a run, or a mistake in the path of one
    from gptlab.hf.importing import import_model

    return replace(request, config=replace(config, init=str(import_model(config.init))))
