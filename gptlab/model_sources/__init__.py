"""Where a run's model comes from: the native GPT, or a pretrained transformers model."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from gptlab.config.compose import FINETUNE, TRAIN, Request, Verb
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.files import user_path

if TYPE_CHECKING:
    from gptlab.model_sources.source import ModelSource
    from gptlab.runs.folder import RunFolder


def source_for(config: TrainConfig) -> "ModelSource[Any]":
    """Each is imported when it is first used, since a pretrained model's brings torch."""
    name = "pretrained:PretrainedSource" if config.base else "native:NativeSource"
    return resolve_name(f"gptlab.model_sources.{name}")(config)


def verb_for(base: object) -> Verb[TrainConfig]:
    """The command that trains a run with that `base`."""
    return FINETUNE if base else TRAIN


def check_verb(config: TrainConfig, verb: Verb[TrainConfig]) -> None:
    if verb.name == verb_for(config.base).name:
        return
    if config.base:
        raise UserError("base is for fine-tuning. Use `finetune`, or init= to go on pretraining a run.")
    raise UserError(
        "finetune needs a model to start from. Give base=, as in base=HuggingFaceTB/SmolLM2-135M."
    )


def confirm_base(run: "RunFolder", base: str | None) -> None:
    """A `base` that is given beside a run says where that run's base is now."""
    if not base:
        return
    if not (recorded := run.record().base):
        raise UserError(f"{run.path} was not fine-tuned, so it has no base. Drop base={base}.")
    from gptlab.model_sources.bases import note_place

    note_place(recorded, base)


def with_import(request: Request[TrainConfig]) -> Request[TrainConfig]:
    """If `init` names a Hugging Face model, convert that to a native run, and name the run instead."""
    config = request.config
    if not config.init or config.base or config.resume not in (None, "auto"):
        return request
    path = user_path(config.init)
    is_local = path.exists() or (path.parent != Path() and path.parent.exists())
    if is_local and not (path / "config.json").exists():
        return request  # a run, or a mistake in the path of one
    from gptlab.hf.importing import import_model

    return replace(request, config=replace(config, init=str(import_model(config.init))))
