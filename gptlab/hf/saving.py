"""Write a streamed model as the folder that transformers loads, with one block in memory at a time."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hf.streaming import Stock, Streamed, as_stored

_TYPE_NAMES = {
    **{torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"},
    **{torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"},
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")


def write_model(stock: Stock, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    network = stock.model.network
    config = copy.deepcopy(network.config)
    config.architectures = [type(network).__name__]
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
    generation_config(stock).save_pretrained(folder)
    stock.tokenizer.save_pretrained(folder)
    _write_weights(stock.model, folder / "model.safetensors", dtype)


def generation_config(stock: Stock) -> Any:
    """The base's generation config, without settings that have no effect: transformers refuses those."""
    config = copy.deepcopy(stock.model.network.generation_config)
    config.pad_token_id = stock.tokenizer.eos_token_id
    if not config.do_sample:
        config.update(**dict.fromkeys(_SAMPLING))
    try:
        config.validate(strict=True)
    except ValueError:
        tokens = {key: getattr(config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return library("transformers").GenerationConfig(**tokens)
    return config


def downcast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in that type, unless it would overflow."""
    if (
        dtype == torch.float16
        and not tensor.is_meta
        and max(-tensor.min(), tensor.max()) > torch.finfo(dtype).max
    ):
        raise UserError("Some of this model's weights are too large for fp16. Use dtype=bf16.")
    return tensor.to(dtype)


def _write_weights(model: Streamed, path: Path, dtype: torch.dtype) -> None:
    """safetensors' own writer takes all tensors at once. Its file is a table of them, then their bytes."""
    network = model.network
    distinct = dict(network.named_parameters()).keys() | dict(network.named_buffers()).keys()
    # A family's files may fuse several tensors of one block.
    block_of = {tensor: block for block in model.blocks for tensor in (*block.parameters(), *block.buffers())}
    groups: dict[Any, dict[str, Tensor]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        if name in distinct:
            groups.setdefault(block_of.get(tensor, name), {})[name] = tensor

    def typed(owner: Tensor, value: Tensor) -> Tensor:
        return downcast(value, dtype) if isinstance(owner, torch.nn.Parameter) else value

    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for group in groups.values():
        shapes = {name: typed(tensor, tensor.detach().to("meta")) for name, tensor in group.items()}
        for name, tensor in as_stored(network, shapes).items():
            span = [end, end + tensor.nbytes]
            end += tensor.nbytes
            table[name] = {
                "dtype": _TYPE_NAMES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": span,
            }
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for group in groups.values():
            weights = as_stored(
                network, {name: typed(tensor, model.value(tensor)) for name, tensor in group.items()}
            )
            for name in list(weights):
                file.write(weights.pop(name).contiguous().view(-1).view(torch.uint8).numpy().data)
