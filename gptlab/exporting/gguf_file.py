"""A model or a LoRA adapter as one GGUF file, for llama.cpp and Ollama, written a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gptlab.errors import UserError
from gptlab.exporting.gguf_families import NotCovered, converted, describe, family_of, with_rows_converted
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
    tensors = {
        key: _Tensor(value.shape, "f32", value.float) for key, value in describe(writer, config).items()
    }
    write_vocabulary(writer, shipped.chat, config.vocab_size, name, plain=shipped.plain)
    writer.add_chat_template(shipped.gguf_template)
    writer.add_sampling_temp(shipped.temperature)
    writer.add_sampling_top_k(0)
    writer.add_sampling_top_p(1.0)
    writer.add_sampling_min_p(0.0)

    def read(key: str, parameter: Tensor) -> Tensor:
        return converted(config, key, model.value(parameter))

    for key, gguf_name, parameter in _named(network, dict(network.named_parameters())):
        shape = parameter.shape
        if family.transposed and key.startswith("h."):
            shape = shape[::-1]
        stored_as = "f32" if len(shape) == 1 or gguf_name.startswith("position_embd") else gguf_type
        if stored_as == "q8_0" and shape[1] % _Q8_BLOCK:
            stored_as = "f16"
        tensors[gguf_name] = _Tensor(shape, stored_as, partial(read, key, parameter))
    _write(writer, tensors)


def write_gguf_adapter(path: Path, name: str, network: PreTrainedModel, gguf_type: str) -> None:
    """Write the LoRA matrices of a network that has peft's layers in it."""
    config, layers = network.config.get_text_config(), adapted_layers(network)
    writer = _gguf().GGUFWriter(path, family_of(config).arch)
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
    for key, gguf_name, layer in _named(network, {f"{key}.weight": layer for key, layer in layers.items()}):
        lora_a, lora_b = (side["default"].weight.detach() for side in (layer.lora_A, layer.lora_B))
        lora_b = with_rows_converted(config, key, lora_b * layer.scaling["default"])
        for side, matrix in (("a", lora_a), ("b", lora_b)):
            tensors[f"{gguf_name}.lora_{side}"] = _Tensor(matrix.shape, gguf_type, matrix.float)
    _write(writer, tensors)


def _named(network: PreTrainedModel, parts: Mapping[str, Part]) -> list[tuple[str, str, Part]]:
    """(name within the language model, name in llama.cpp, part) for each part of the language model."""
    gguf, config = _gguf(), network.config.get_text_config()
    arch = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family_of(config).arch)
    names, outer = gguf.get_tensor_name_map(arch, config.num_hidden_layers), network.base_model_prefix
    prefix, found = text_prefix(network) or f"{outer}.", []
    for name, part in parts.items():
        if name.startswith((prefix, "lm_head.")):
            key = name.removeprefix(prefix)
            gguf_name = names.get_name(name.replace(prefix, f"{outer}."), try_suffixes=(".weight", ".bias"))
            if not gguf_name:
                raise NotCovered(f"llama.cpp has no place for its {name}")
            found.append((key, gguf_name, part))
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
    gguf, parts = _gguf(), (rows.float().contiguous().numpy() for rows in tensor.split(_Q8_ROWS))
    return np.concatenate([gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0) for rows in parts])
