"""A fine-tuned run's files: what it keeps of its base, its model, and the result that stock tools load."""

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig, Which
from gptlab.data.chat.tokenizer import Chat, date_for
from gptlab.engine.causal_lm import DTYPES
from gptlab.extras import library
from gptlab.files import user_path
from gptlab.hf.adapters import adapter_config, add_adapters, merge_adapters
from gptlab.hf.base import Base, loading, pretrained
from gptlab.hf.base_places import open_recorded
from gptlab.hf.layers import outline, text_part
from gptlab.hf.streaming import Stock, StoredModel, Streamed, as_stored
from gptlab.hf.token_rows import token_adapter, without_rows
from gptlab.hf.weights import as_causal_lm, dequantized, is_quantized, load_weights
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import StoredWeights, load_for_use
from gptlab.runs.record import RunRecord
from gptlab.staging import staged

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

_ADAPTER_FILE, _MODEL_FILE = "adapter_model.safetensors", "model.safetensors"


def result_name(config: TrainConfig) -> str:
    return "model" if config.finetune.method == "full" else "adapter"


def keep_base(run: RunFolder, base: Base, chat: Chat) -> None:
    """Store the tokenizer, and a base that was a run, whose checkpoints will not stay."""
    if base.copied and not run.base.exists():
        with staged(run.base, folder=True) as partial:
            shutil.copytree(base.place, partial, dirs_exist_ok=True)
    if not run.tokenizer.exists():
        with staged(run.tokenizer, folder=True) as partial:
            chat.tokenizer.save_pretrained(partial)


def is_a_run(name: str) -> bool:
    return RunFolder(user_path(name)).has_begun


def run_behind(name: str) -> RunFolder | None:
    """The run that `base=` names, itself or by the folder of its result."""
    path = user_path(name)
    is_result = path.is_dir() and path.name.partition("-")[0] in ("adapter", "model")
    run = RunFolder(path.parent if is_result and not is_a_run(name) else path)
    return run if run.has_begun else None


def stored_base(record: RunRecord, run: RunFolder | None) -> Base:
    stored = record.base
    assert stored
    copied = run is not None and stored.copied and run.base.exists()
    return replace(
        open_recorded(stored, str(run.base) if run and copied else stored.place),
        text_only=stored.text_only,
        copied=copied,
        adapter=stored.adapter,
        vocab_size=stored.vocab_size,
        trained_tokens=tuple(stored.trained_tokens),
        experts_in_4_bits=stored.experts_in_4_bits,
    )


def base_of(run: RunFolder) -> tuple[Base, Chat]:
    base = stored_base(record := run.record(), run)
    if not run.tokenizer.exists():  # an upload of format 1 has none
        return base, Chat.choose(base.tokenizer(), base.end_tokens())
    with loading(f"the tokenizer in {run.tokenizer}"):
        tokenizer = pretrained("AutoTokenizer", run.tokenizer)
    assert record.base
    date = record.base.date or date_for(tokenizer.chat_template)
    return base, Chat(tokenizer, record.base.template, date).with_system_turns()


def load_tuned(
    run: RunFolder, state_dict: Mapping[str, Tensor], device: str, *, merged: bool | None = None
) -> tuple[Any, Chat]:
    """The tuned model: on a CPU in fp32, and elsewhere in the type that it was tuned in.

    Adapters are merged where that costs no accuracy. Given `merged`, a 4-bit base is dequantized.
    """
    record, (base, chat) = run.record(), base_of(run)
    method = record.config.finetune.method
    dtype = DTYPES[record.execution.precision if record.execution and device == "cuda" else "fp32"]
    dtype = torch.float32 if method == "full" else dtype
    network = load_weights(base, method, dtype, device)
    if merged is not None:
        network = dequantized(network, base, dtype)
    elif base.text_only:
        text_part(network)
    if method == "full":
        _put(network, state_dict)
    else:
        wrapper = add_adapters(network, base, record.config.lora)
        _put(network, state_dict)
        if merged or (merged is None and not is_quantized(network) and dtype == torch.float32):
            network = merge_adapters(wrapper)
    network = as_causal_lm(network, base) if merged or method == "full" else network
    network.generation_config.eos_token_id = network.config.get_text_config().eos_token_id = _stops(chat)
    return network.eval(), chat


def stream_tuned(run: RunFolder, trained: StoredWeights) -> Stock:
    """What `load_tuned` gives on a CPU, merged, but a tensor at a time."""
    config, (base, chat) = run.record().config, base_of(run)
    stored = StoredModel(base, config.finetune.method)
    if config.finetune.method == "full":
        ours = stored.streamed(
            lambda name: (
                trained.read(f"model.{name}") if f"model.{name}" in trained.names else stored.read(name)
            )
        )
        merged = ours
    else:
        ours = with_adapters(stored, base, config, trained)
        merged = stored.streamed(_merging(ours))
        if _has_more_than_layers(ours.network):  # the embeddings may have to be untied, in a whole model
            merged = Streamed(load_tuned(run, trained.all(), "cpu", merged=True)[0])
    if merged.sources:
        merged.network = as_causal_lm(merged.network, base)
    network = merged.network
    network.generation_config.eos_token_id = network.config.get_text_config().eos_token_id = _stops(chat)
    return Stock(merged, chat.tokenizer, ours.logits)


def with_adapters(stored: StoredModel, base: Base, config: TrainConfig, trained: StoredWeights) -> Streamed:
    model = stored.streamed()
    add_adapters(model.network, base, config.lora)
    _put(model.network, weights := trained.all())
    for name in weights:  # an adapter may train some of the base's own, such as biases
        model.sources.pop(model.network.get_parameter(name.removeprefix("model.")), None)
    return model


def adapted_layers(network: "PreTrainedModel") -> dict[str, Any]:
    kind = library("peft").tuners.tuners_utils.BaseTunerLayer
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, kind)}


def _has_more_than_layers(network: "PreTrainedModel") -> bool:
    """Whether an adapter has copies of whole modules, LoRA on an embedding, or rows that part tied ones."""
    ends = embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    copies = library("peft").utils.other.ModulesToSaveWrapper
    tied = without_rows(head).weight is without_rows(embedding).weight
    if tied and (rows := token_adapter(head)) and not rows.tied_adapter:
        return True
    return any(layer in ends for layer in adapted_layers(network).values()) or any(
        isinstance(module, copies) for module in network.modules()
    )


def _merging(model: Streamed) -> Callable[[str], Tensor]:
    """Reads the base's weights, each with its adapter merged in by peft."""
    wrappers: dict[Any, list[Any]] = {}
    for layer in adapted_layers(model.network).values():
        wrappers.setdefault(layer.get_base_layer(), []).append(layer)
    named = model.network.named_parameters()
    parameters = {
        name.replace(".base_layer", "").replace(".token_adapter", ""): weight for name, weight in named
    }
    owners = {weight: layer for layer in wrappers for weight in layer.parameters()}

    @torch.no_grad()
    def read(name: str) -> Tensor:
        if (layer := owners.get(wanted := parameters[name])) is None:
            return model.value(wanted)
        kept = {weight: weight.data for weight in layer.parameters()}
        try:
            for weight in kept:
                weight.data = model.value(weight).to(torch.float32, copy=True)
            for wrapper in wrappers[layer]:
                wrapper.merge()
                wrapper.merged_adapters.clear()
            return wanted.data
        finally:
            for weight, data in kept.items():
                weight.data = data

    return read


def _stops(chat: Chat) -> int | list[int]:
    return chat.stop_ids if len(chat.stop_ids) > 1 else chat.stop_id


def _put(network: "PreTrainedModel", state_dict: Mapping[str, Tensor]) -> None:
    """Load the trained weights. A checkpoint has no others: no buffers, and no encoder of images."""
    parameters = dict(network.named_parameters())
    for name, tensor in state_dict.items():
        parameter = parameters[name.removeprefix("model.")]
        parameter.data = tensor.to(parameter.device)


def write_result(run: RunFolder, which: Which) -> Path:
    """`adapter/` for stock peft, or `model/` after full fine-tuning, each with the tokenizer.

    An earlier result of this run is replaced file by file, so that what the user has added to it stays.
    """
    record, name = run.record(), result_name(run.record().config)
    names = (run.path / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    folder = next(path for path in names if not os.path.lexists(path) or is_result_of(record, path))
    if folder.name != name:
        log.warning("%s is not this run's, so it is left alone. The result is %s.", run.path / name, folder)
    with staged(folder, folder=True, ours=lambda _: True) as partial:
        write_adapter(run, which, partial)
    return folder


def is_result_of(record: RunRecord, folder: Path) -> bool:
    """A result's weights carry the id of the run that wrote them."""
    for name in (_ADAPTER_FILE, _MODEL_FILE):
        # safetensors raises errors of its own kinds.
        with suppress(Exception), library("safetensors").safe_open(folder / name, "pt") as file:
            stamp = (file.metadata() or {}).get("gptlab_run")
            return stamp == record.id or (stamp is None and record.unstamped_result)
    return folder.is_dir() and not any(not path.name.startswith(".") for path in folder.iterdir())


def write_adapter(run: RunFolder, which: Which, folder: Path) -> None:
    """Write the trained weights, which after full fine-tuning are the whole model."""
    record, (base, chat) = run.record(), base_of(run)
    state_dict = load_for_use(run, which)[1]["state_dict"]
    chat.tokenizer.save_pretrained(folder)
    stops = {"eos_token_id": _stops(chat), "pad_token_id": chat.stop_id}
    library("transformers").GenerationConfig(**stops).save_pretrained(folder)
    full = record.config.finetune.method == "full"
    if full:
        # In its stored type the base is mapped from disk, so only what was not trained is ever read.
        network = load_weights(base, "full", "auto", "cpu")
        _put(network, state_dict)
        network = as_causal_lm(network, base)
        config = network.config
        config.architectures, config.dtype = [type(network).__name__], torch.float32
        config.get_text_config().eos_token_id, config.get_text_config().dtype = _stops(chat), torch.float32
        config.save_pretrained(folder)
        distinct = dict(network.named_parameters()).keys() | dict(network.named_buffers()).keys()
        weights = {name: weight for name, weight in network.state_dict().items() if name in distinct}
        weights = as_stored(network, weights)
    else:
        adapter_config(base, record.config.lora).save_pretrained(folder)
        weights = {f"base_model.{name}": weight for name, weight in state_dict.items()}
        wrapper = add_adapters(outline(base), base, record.config.lora)
        weights = library("peft").get_peft_model_state_dict(wrapper, weights, save_embedding_layers=False)
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    stamp = {"format": "pt", "gptlab_run": record.id}
    library("safetensors.torch").save_file(weights, folder / (_MODEL_FILE if full else _ADAPTER_FILE), stamp)
