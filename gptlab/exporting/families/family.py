"""The description of a family: its names in llama.cpp, and where llama.cpp differs from transformers.

Each `config` in this package is the config of a language model, without any image encoder.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

    # It takes a weight and transformers' name for it, as in `layers.0.mlp.up_proj.weight`.
    Conversion = Callable[[PreTrainedConfig, str, Tensor], Tensor]

TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class NotCovered(Exception):
    """Why gptlab cannot write this model as GGUF, as a clause. llama.cpp's converter may still be able to."""


def _unchanged(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Family:
    arch: str
    # Writes the GGUF keys that only this family has, or raises NotCovered.
    describe: Callable[[GGUFWriter, PreTrainedConfig], None] = lambda writer, config: None
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("default", "linear", "yarn")  # the RoPE scalings that llama.cpp has for it
    # A block's tensors that the gguf package cannot name. With several names, the rows are split evenly.
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rows: Conversion = _unchanged  # what acts on a layer's outputs, and so on LoRA's B matrix too
    columns: Conversion = _unchanged  # what acts on its inputs, and so on the A matrix too
    values: Conversion = _unchanged  # any other conversion
    slides: bool = False  # llama.cpp has its sliding window
    recurrent_kinds: tuple[str, ...] = ()  # `layer_types` that llama.cpp knows by their having no key heads
    takes_no_adapter: tuple[str, ...] = ()  # layers on which llama.cpp ignores an adapter
    # Releases from which on the programs run its files. None is given for a family that is long known.
    llama_cpp_from: str | None = None
    ollama_from: str | None = None


def expert_names(module: str) -> dict[str, tuple[str, ...]]:
    """transformers stacks the experts' gates on their other first matrices. llama.cpp takes them apart."""
    return {
        f"{module}.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        f"{module}.experts.down_proj": ("ffn_down_exps.weight",),
    }


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config for each layer. They differ in Gemma 4, whose layers have heads of two sizes."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers


def head_dim(config: PreTrainedConfig) -> int:
    """The width of a head in the last layer, which in Gemma 4 attends to all tokens."""
    return setting(layer_configs(config)[-1], "head_dim") or config.hidden_size // config.num_attention_heads


def attention_period(config: PreTrainedConfig) -> int:
    """Every so many layers comes one that attends to all tokens."""
    kinds = config.layer_types
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds) + 1
    if any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(kinds, 1)):
        raise NotCovered("its layers with full attention follow no regular pattern")
    return period


def setting(config: PreTrainedConfig, *names: str) -> Any:
    """The first of these attributes that is set. Families have different names for one setting."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
