"""Runs and transformers: a run as a base, a fine-tuned run's model, and the result that stock tools load."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from gptlab.config.options import parse
from gptlab.config.schema import LoraConfig
from gptlab.data.cache import cache_error, cache_folder, locked, workplace
from gptlab.data.tokenizer import load_tokenizer
from gptlab.errors import UserError
from gptlab.files import remove_folder, user_path
from gptlab.hf.base import Base, library, loading
from gptlab.hf.chat import Chat
from gptlab.hf.native import stock_model, stock_tokenizer
from gptlab.hf.weights import adapter_config, add_adapters, load_weights, put_trained_weights
from gptlab.model.shape import GPTShape
from gptlab.runs.checkpoints import load_checkpoint
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex

Which = Literal["latest", "best"]


def find_base(name: str) -> Base:
    """A gptlab run is first written out as a transformers model, in the cache."""
    run = RunFolder(user_path(name))
    if not run.has_begun:
        return Base.open(name)
    entry, checkpoint = load_checkpoint(CheckpointIndex(run.checkpoints))
    key = hashlib.sha256(f"{run.record()['id']} {entry.step} {entry.sha256}".encode()).hexdigest()[:24]
    folder = cache_folder("bases") / key
    try:
        with locked(folder):
            if not folder.exists():
                with workplace(folder) as partial:
                    for part in as_stock(run, checkpoint):
                        part.save_pretrained(partial)
                    partial.rename(folder)
    except OSError as error:
        raise cache_error(error) from error
    return Base.open(name, str(folder))


def as_stock(run: RunFolder, checkpoint: dict[str, Any]) -> tuple[Any, Any]:
    """Any run's model, with adapters merged, and its tokenizer."""
    if run.record().get("base"):
        model, _, chat = load_tuned(run, checkpoint["state_dict"], "cpu", merged=True)
        return model, chat.tokenizer
    tokenizer, shape = load_tokenizer(run.vocabulary), GPTShape(**checkpoint["gptlab"]["shape"])
    weights = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
    return stock_model(shape, weights, tokenizer.eos_id), stock_tokenizer(tokenizer)


def keep_base(run: RunFolder, base: Base, chat: Chat, *, plain: bool) -> dict[str, Any]:
    """Store what the run needs of its base, and return the entry for `run.json`."""
    if RunFolder(user_path(base.name)).has_begun and not run.base.exists():  # whose checkpoints will not stay
        with workplace(run.base) as partial:
            shutil.copytree(base.place, partial, dirs_exist_ok=True)
            partial.rename(run.base)
    if not run.tokenizer.exists():
        with workplace(run.tokenizer) as partial:
            chat.tokenizer.save_pretrained(partial)
            partial.rename(run.tokenizer)
    return {
        "name": base.name,
        "place": base.place,
        "revision": base.source["revision"],
        "digest": base.digest(),
        "template": chat.origin,
        "plain": plain,
    }


def base_of(run: RunFolder) -> tuple[Base, Chat]:
    stored = run.record()["base"]
    base = Base.open(
        stored["name"], str(run.base) if run.base.exists() else stored["place"], stored["revision"]
    )
    if stored["digest"] != base.digest():
        raise UserError(
            f"The weights in {base.place} have changed since {run.path} was tuned on them. Restore them."
        )
    if not run.tokenizer.exists():  # an upload has none
        return base, Chat.choose(base.tokenizer(), base.end_tokens())
    with loading(f"the tokenizer in {run.tokenizer}"):
        return base, Chat(
            library("transformers").AutoTokenizer.from_pretrained(run.tokenizer), stored["template"]
        )


def load_tuned(
    run: RunFolder, state_dict: Mapping[str, Tensor], device: str, *, merged: bool | None = None
) -> tuple[Any, Base, Chat]:
    """On a CPU in fp32, elsewhere in the type that it was tuned in.

    Adapters are merged where that costs no accuracy. Given `merged`, a 4-bit base is loaded in full.
    """
    record, (base, chat) = run.record(), base_of(run)
    method, precision = record["settled"]["finetune"]["method"], record["execution"]["precision"]
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
        precision if device == "cuda" else "", torch.float32
    )
    model = load_weights(base, "lora" if merged is not None and method == "qlora" else method, dtype, device)
    wrapper = add_adapters(model, parse(LoraConfig, record["settled"]["lora"])) if method != "full" else None
    put_trained_weights(model, state_dict)
    if wrapper is not None and (merged or (merged is None and method == "lora" and dtype == torch.float32)):
        model = wrapper.merge_and_unload()
    model.generation_config.eos_token_id = model.config.eos_token_id = chat.stop_id
    return model.eval(), base, chat


def write_result(run: RunFolder, which: Which) -> Path:
    """`adapter/` for stock peft, or `model/` after full fine-tuning, each with the tokenizer."""
    folder = run.path / ("model" if run.record()["settled"]["finetune"]["method"] == "full" else "adapter")
    with workplace(folder) as partial:
        write_adapter(run, which, partial)
        remove_folder(folder)
        partial.rename(folder)
    return folder


def write_adapter(run: RunFolder, which: Which, folder: Path) -> None:
    """The trained weights, which after full fine-tuning are the whole model."""
    record, (base, chat), transformers = run.record(), base_of(run), library("transformers")
    state_dict = load_checkpoint(CheckpointIndex(run.checkpoints), which)[1]["state_dict"]
    weights = {name.removeprefix("model."): tensor.contiguous() for name, tensor in state_dict.items()}
    full = record["settled"]["finetune"]["method"] == "full"
    save_file = library("safetensors.torch").save_file
    chat.tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=chat.stop_id, pad_token_id=chat.stop_id).save_pretrained(
        folder
    )
    if full:
        base.config.eos_token_id, base.config.dtype = chat.stop_id, torch.float32
        base.config.save_pretrained(folder)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    else:
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(base.config)
        adapter_config(
            outline, parse(LoraConfig, record["settled"]["lora"]), base.place, base.source["revision"]
        ).save_pretrained(folder)
        named = {
            f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in weights.items()
        }
        save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
