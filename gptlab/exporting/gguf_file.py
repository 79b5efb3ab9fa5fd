"""A model or a LoRA adapter as one GGUF file, for llama.cpp and Ollama, written a tensor at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gptlab.errors import UserError
from gptlab.exporting.families.family import NotCovered
from gptlab.exporting.gguf_families import converted, describe, family_of
from gptlab.exporting.gguf_vocabulary import write_vocabulary
from gptlab.exporting.shipped import Shipped
from gptlab.extras import require
from gptlab.hf.layers import text_prefix
from gptlab.hf.results import adapted_layers
from gptlab.hf.saving import downcast
from gptlab.hf.streaming import Streamed

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedModel

Part = TypeVar("Part")

DIRECT_TYPES = ("f32", "f16", "bf16", "q8_0")  # the gguf package writes these; the rest need llama-quantize
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_Q8_BLOCK = 32  # q8_0 needs rows whose length is a multiple of this
_Q8_ROWS = 4096  # quantized at a time, to bound the memory
# llama.cpp computes with these in fp32 only, and a rounded router would choose other experts.
_ALWAYS_F32 = re.compile(r"position_embd|ffn_gate_inp|norm\.|conv(1d)?\.weight|ssm_[ad]$")


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    gguf_type: str
    read: Callable[[], Tensor]


class _CheckedArray(np.ndarray):
    """numpy's `tofile` loses the error of its last write, so a full disk would cut the file short."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(np.ascontiguousarray(self).data)


def _gguf() -> ModuleType:
    return require("gguf", "A GGUF file", extra="export")


def write_gguf(path: Path, name: str, model: Streamed, shipped: Shipped, gguf_type: str) -> None:
    """Raises NotCovered, before anything is written, for a model that gptlab cannot describe."""
    gguf, network = _gguf(), model.network
    config = network.config.get_text_config()
    family = family_of(config)
    writer = gguf.GGUFWriter(path, family.arch)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if gguf_type == "f32" else f"MOSTLY_{gguf_type.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors = dict(_weights(model, gguf_type))
    shapes = {gguf_name: tensor.shape for gguf_name, tensor in tensors.items()}
    for gguf_name, value in describe(writer, config, shapes).items():
        tensors[gguf_name] = _Tensor(value.shape, "f32", value.float)
    write_vocabulary(writer, shipped, config.vocab_size, name)
    writer.add_chat_template(shipped.gguf_template)
    writer.add_sampling_temp(shipped.temperature)
    writer.add_sampling_top_k(0)
    writer.add_sampling_top_p(1.0)
    writer.add_sampling_min_p(0.0)
    _write(writer, tensors)


def _weights(model: Streamed, gguf_type: str) -> Iterator[tuple[str, _Tensor]]:
    """The model's weights and stored buffers, by llama.cpp's names. None is read yet."""
    network = model.network
    config, stored = network.config.get_text_config(), network.state_dict(keep_vars=True)
    distinct = (*network.named_parameters(), *network.named_buffers())

    def read(key: str, weight: Tensor, parts: int, index: int) -> Tensor:
        return _split_rows(converted(config, key, model.value(weight)), parts)[index]

    for key, gguf_names, weight in _named(network, {name: part for name, part in distinct if name in stored}):
        shape = _split_rows(converted(config, key, weight.detach().to("meta")), len(gguf_names))[0].shape
        for index, gguf_name in enumerate(gguf_names):
            stored_as = "f32" if len(shape) == 1 or _ALWAYS_F32.search(gguf_name) else gguf_type
            if stored_as == "q8_0" and shape[-1] % _Q8_BLOCK:
                stored_as = "f16"
            yield gguf_name, _Tensor(shape, stored_as, partial(read, key, weight, len(gguf_names), index))


def _split_rows(tensor: Tensor, parts: int) -> tuple[Tensor, ...]:
    """A matrix, or a stack of them, that holds several one below the other."""
    return tensor.chunk(parts, dim=-2) if parts > 1 else (tensor,)


def write_gguf_adapter(path: Path, name: str, network: PreTrainedModel, gguf_type: str) -> None:
    """Write the LoRA matrices of a network that has peft's layers in it."""
    config, layers = network.config.get_text_config(), adapted_layers(network)
    family = family_of(config)
    writer = _gguf().GGUFWriter(path, family.arch)
    writer.add_name(name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0.0)  # no scale: each layer's is folded into its B matrix
    trained = {key for key, weight in network.named_parameters() if weight.requires_grad}
    embeddings = network.get_input_embeddings(), network.get_output_embeddings()
    if any(layer in embeddings for layer in layers.values()) or not all(
        key.endswith((".lora_A.default.weight", ".lora_B.default.weight")) for key in trained
    ):
        raise UserError(
            "llama.cpp takes plain LoRA on the blocks, and this adapter has more. Use format=gguf."
        )
    tensors = {}
    by_weight = {_adapted_weight(key, layer): layer for key, layer in layers.items()}
    for key, gguf_names, layer in _named(network, by_weight):
        if (layer_name := key.split(".")[-2]) in family.takes_no_adapter:
            raise UserError(
                f"llama.cpp ignores an adapter on {layer_name}, and this run has one. Use format=gguf, or "
                "train with lora.targets that leave that layer out."
            )
        lora_a, lora_b = _factors(layer)
        lora_a, lora_b = family.columns(config, key, lora_a), family.rows(config, key, lora_b)
        for gguf_name, rows in zip(gguf_names, _split_rows(lora_b, len(gguf_names)), strict=True):
            for side, matrix in (("a", lora_a), ("b", rows)):
                tensors[f"{gguf_name}.lora_{side}"] = _Tensor(matrix.shape, gguf_type, matrix.float)
    _write(writer, tensors)


def _adapted_weight(path: str, layer: Any) -> str:
    """The name of the weight that an adapter changes. Those on one module's experts wrap each other."""
    return f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A and the scaled B, whose product B @ A the adapter adds. For experts, each is a stack."""
    lora_a, lora_b = layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach()
    if hasattr(
        layer, "parameter_name"
    ):  # peft holds A as (experts * rank, in), and B as (out, rank * experts)
        lora_a = lora_a.unflatten(0, (layer.num_experts, -1))
        lora_b = lora_b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    return lora_a, lora_b * layer.scaling["default"]


def _named(network: PreTrainedModel, parts: Mapping[str, Part]) -> list[tuple[str, list[str], Part]]:
    """(name within the language model, names in llama.cpp, part) for each part of the language model."""
    gguf, config = _gguf(), network.config.get_text_config()
    family = family_of(config)
    arch = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family.arch)
    names, outer = gguf.get_tensor_name_map(arch, config.num_hidden_layers), network.base_model_prefix
    prefix, found = text_prefix(network) or f"{outer}.", []
    for name, part in parts.items():
        if not name.startswith((prefix, "lm_head.")):
            continue
        key = name.removeprefix(prefix)
        in_block = re.fullmatch(r"layers\.(\d+)\.(.+)", key)
        if in_block and in_block[2] in family.names:
            gguf_names = [f"blk.{in_block[1]}.{ending}" for ending in family.names[in_block[2]]]
        elif usual := names.get_name(name.replace(prefix, f"{outer}."), try_suffixes=(".weight", ".bias")):
            gguf_names = [usual]
        else:
            raise NotCovered(f"llama.cpp has no place for its {name}")
        found.append((key, gguf_names, part))
    return found


def _write(writer: GGUFWriter, tensors: Mapping[str, _Tensor]) -> None:
    gguf = _gguf()
    for name, tensor in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[tensor.gguf_type.upper()]
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, ggml_type)
        writer.add_tensor_info(name, byte_shape, np.dtype("u1"), int(np.prod(byte_shape)), ggml_type)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(_bytes(tensor.read(), tensor.gguf_type).view(_CheckedArray))


def _bytes(tensor: Tensor, gguf_type: str) -> np.ndarray:
    if gguf_type in _FLOATS:
        return downcast(tensor, _FLOATS[gguf_type]).contiguous().view(torch.uint8).numpy()
    gguf, parts = (
        _gguf(),
        (rows.float().contiguous().numpy() for rows in tensor.flatten(0, -2).split(_Q8_ROWS)),
    )
    return np.concatenate([gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0) for rows in parts])
