"""A fine-tuned run's files: what it keeps of its base, its model, and the result that stock tools load."""

import itertools
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig, Which
from gptlab.data.chat import Chat
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.hf.base import Base, library, loading, pretrained
from gptlab.hf.model import HFModel
from gptlab.hf.weights import adapter_config, add_adapters, load_weights, outline
from gptlab.model.accelerate import DTYPES
from gptlab.runs.checkpoints import load_for_use
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import RunRecord
from gptlab.staging import staged

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("adapter_model.safetensors", "model.safetensors")


def result_name(config: TrainConfig) -> str:
    return "model" if config.finetune.method == "full" else "adapter"


def keep_base(run: RunFolder, base: Base, chat: Chat) -> None:
    """Store the tokenizer, and a base that was a run, whose checkpoints will not stay."""
    if is_a_run(base.name) and not run.base.exists():
        with staged(run.base, folder=True) as partial:
            shutil.copytree(base.place, partial, dirs_exist_ok=True)
    if not run.tokenizer.exists():
        with staged(run.tokenizer, folder=True) as partial:
            chat.tokenizer.save_pretrained(partial)


def is_a_run(name: str) -> bool:
    return RunFolder(user_path(name)).has_begun


def stored_base(record: RunRecord, run: RunFolder | None) -> Base:
    stored = record.base
    assert stored
    copied = run is not None and stored.copied and run.base.exists()
    base = Base.open(stored.name, str(run.base) if run and copied else stored.place, stored.revision)
    if stored.digest != base.digest():
        raise UserError(
            f"The weights in {base.place} have changed since the run was tuned on them. Restore them."
        )
    return base


def base_of(run: RunFolder) -> tuple[Base, Chat]:
    base = stored_base(record := run.record(), run)
    if not run.tokenizer.exists():  # an upload of format 1 has none
        return base, Chat.choose(base.tokenizer(), base.end_tokens())
    with loading(f"the tokenizer in {run.tokenizer}"):
        tokenizer = pretrained("AutoTokenizer", run.tokenizer)
    return base, Chat(tokenizer, record.base.template if record.base else "")


def load_tuned(
    run: RunFolder, state_dict: Mapping[str, Tensor], device: str, *, merged: bool | None = None
) -> tuple[Any, Chat]:
    """On a CPU in fp32, elsewhere in the type that it was tuned in.

    Adapters are merged where that costs no accuracy. Given `merged`, a 4-bit base is loaded in full.
    """
    record, (base, chat) = run.record(), base_of(run)
    method = record.config.finetune.method
    dtype = DTYPES[record.execution.precision if record.execution and device == "cuda" else "fp32"]
    widened = merged is not None and method == "qlora"
    network = load_weights(base, "lora" if widened else method, dtype, device)
    wrapper = add_adapters(network, record.config.lora) if method != "full" else None
    HFModel(network).load_weights(state_dict)
    if wrapper is not None and (merged or (merged is None and method == "lora" and dtype == torch.float32)):
        network = wrapper.merge_and_unload()
    network.generation_config.eos_token_id = network.config.eos_token_id = chat.stop_id
    return network.eval(), chat


def write_result(run: RunFolder, which: Which) -> Path:
    """`adapter/` for stock peft, or `model/` after full fine-tuning, each with the tokenizer.

    An earlier result of this run is replaced file by file, so that what the user has added to it stays.
    """
    record, name = run.record(), result_name(run.record().config)
    names = (run.path / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    folder = next(own for own in names if not os.path.lexists(own) or _is_result_of(record, own))
    if folder.name != name:
        log.warning("%s is not this run's, so it is left alone. The result is %s.", run.path / name, folder)
    with staged(folder, folder=True, ours=lambda _: True) as partial:
        write_adapter(run, which, partial)
    return folder


def _is_result_of(record: RunRecord, folder: Path) -> bool:
    """Its weights carry the run's id."""
    for name in _WEIGHT_FILES:  # safetensors has errors of its own
        with suppress(Exception), library("safetensors").safe_open(folder / name, "pt") as file:
            stamp = (file.metadata() or {}).get("gptlab_run")
            return stamp == record.id or (stamp is None and record.unstamped_result)
    return folder.is_dir() and not any(own.name[0] != "." for own in folder.iterdir())


def write_adapter(run: RunFolder, which: Which, folder: Path) -> None:
    """The trained weights, which after full fine-tuning are the whole model."""
    record, (base, chat) = run.record(), base_of(run)
    state_dict = load_for_use(run, which)[1]["state_dict"]
    weights = {name.removeprefix("model."): tensor.contiguous() for name, tensor in state_dict.items()}
    chat.tokenizer.save_pretrained(folder)
    stops = {"eos_token_id": chat.stop_id, "pad_token_id": chat.stop_id}
    library("transformers").GenerationConfig(**stops).save_pretrained(folder)
    if full := record.config.finetune.method == "full":
        base.config.eos_token_id, base.config.dtype = chat.stop_id, torch.float32
        base.config.save_pretrained(folder)
    else:
        adapter_config(outline(base), record.config.lora, base.place, base.revision).save_pretrained(folder)
        weights = {f"base_model.model.{name.replace('.default.', '.')}": own for name, own in weights.items()}
    stamp = {"format": "pt", "gptlab_run": record.id}
    library("safetensors.torch").save_file(weights, folder / _WEIGHT_FILES[full], stamp)
