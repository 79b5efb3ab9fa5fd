"""A model or a LoRA adapter as one GGUF file, for llama.cpp and Ollama, written a tensor at a time."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from gptlab.hf.saving import narrowed
from gptlab.hf.streaming import Streamed

OWN_TYPES = ("f32", "f16", "bf16", "q8_0")  # which the gguf package makes; the rest need llama.cpp
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_Q8_BLOCK, _Q8_ROWS = 32, 4096


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    read: Callable[[], Tensor]


class _Checked(np.ndarray):
    """numpy's own `tofile` loses the error of its last write, so a full disk would cut the file short."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(np.ascontiguousarray(self).data)


def _gguf() -> Any:
    return require("gguf", "A GGUF file", extra="export")


def write_gguf(path: Path, name: str, model: Streamed, shipped: Shipped, kind: str) -> None:
    """If it raises NotCovered, it does so before anything is written."""
    gguf, network = _gguf(), model.network
    config = network.config.get_text_config()
    writer = gguf.GGUFWriter(path, (family := family_of(config)).arch)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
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

    for key, stored, parameter in _named(network, dict(network.named_parameters())):
        shape = parameter.shape[:: -1 if family.transposed and key.startswith("h.") else 1]
        stored_as = "f32" if len(shape) == 1 or stored.startswith("position_embd") else kind
        if stored_as == "q8_0" and shape[1] % _Q8_BLOCK:
            stored_as = "f16"
        tensors[stored] = _Tensor(shape, stored_as, partial(read, key, parameter))
    _write(writer, tensors)


def write_gguf_adapter(path: Path, name: str, network: Any, kind: str) -> None:
    """Of a network with peft's layers in it."""
    config, layers = network.config.get_text_config(), adapted_layers(network)
    writer = _gguf().GGUFWriter(path, family_of(config).arch)
    writer.add_name(name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0.0)  # no scale, since each layer's own is in its second matrix
    trained = {key for key, weight in network.named_parameters() if weight.requires_grad}
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if any(layer in ends for layer in layers.values()) or not all(
        key.endswith((".lora_A.default.weight", ".lora_B.default.weight")) for key in trained
    ):
        raise UserError(
            "llama.cpp takes plain LoRA on the blocks, and this adapter has more. Use format=gguf."
        )
    tensors = {}
    for key, stored, layer in _named(network, {f"{key}.weight": layer for key, layer in layers.items()}):
        first, second = (side["default"].weight.detach() for side in (layer.lora_A, layer.lora_B))
        second = with_rows_converted(config, key, second * layer.scaling["default"])
        for side, matrix in (("a", first), ("b", second)):
            tensors[f"{stored}.lora_{side}"] = _Tensor(matrix.shape, kind, matrix.float)
    _write(writer, tensors)


def _named(network: Any, parts: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Those of the language model, each after its name within that and its name in llama.cpp."""
    gguf, config = _gguf(), network.config.get_text_config()
    arch = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family_of(config).arch)
    names, outer = gguf.get_tensor_name_map(arch, config.num_hidden_layers), network.base_model_prefix
    prefix, found = text_prefix(network) or f"{outer}.", []
    for name, part in parts.items():
        if name.startswith((prefix, "lm_head.")):
            key = name.removeprefix(prefix)
            stored = names.get_name(name.replace(prefix, f"{outer}."), try_suffixes=(".weight", ".bias"))
            if not stored:
                raise NotCovered(f"llama.cpp has no place for its {name}")
            found.append((key, stored, part))
    return found


def _write(writer: Any, tensors: Mapping[str, _Tensor]) -> None:
    gguf = _gguf()
    for name, (shape, kind, _) in tensors.items():
        stored = gguf.GGMLQuantizationType[kind.upper()]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, in_bytes, np.dtype("u1"), int(np.prod(in_bytes)), stored)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(_bytes(tensor.read(), tensor.kind).view(_Checked))


def _bytes(tensor: Tensor, kind: str) -> np.ndarray:
    if kind in _FLOATS:
        return narrowed(tensor, _FLOATS[kind]).contiguous().view(torch.uint8).numpy()
    gguf, parts = _gguf(), (rows.float().contiguous().numpy() for rows in tensor.split(_Q8_ROWS))
    return np.concatenate([gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0) for rows in parts])
