"""Hybrid families, in which tokens also meet outside attention. Each has a module here.

A module has `MODEL_TYPES`, the class names of its `LAYERS` that mix tokens, `mix` to compute such a layer
through a `Mixing`, and `sizes` for the planner. All else in the model is left to transformers.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gptlab.engine.attention import uncompiled
from gptlab.engine.mixing import Mixing
from gptlab.hf.families import lfm2, qwen3_5
from gptlab.model.hybrid import HybridSizes

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FAMILIES = (lfm2, qwen3_5)
_MIX = {name: family.mix for family in _FAMILIES for name in family.LAYERS}


def hybrid_sizes(config: PreTrainedConfig) -> HybridSizes | None:
    """None for a model of any other family."""
    text = config.get_text_config()
    family: ModuleType | None = next((it for it in _FAMILIES if text.model_type in it.MODEL_TYPES), None)
    return family.sizes(text) if family else None


def mixing_forwards(network: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """For each of those layers, a `forward` that uses the `mixing` that the network is called with."""
    # As methods, since the compiler would make a graph for each `partial`, and so for each layer.
    return {layer: MethodType(_forward, layer) for layer in network.modules() if type(layer).__name__ in _MIX}


# The compiler cannot trace a mixing's loops or `fla-core`. Breaking off inside the layer would leave it many
# small pieces, each to be compiled again for other sizes.
@uncompiled
def _forward(
    layer: Any, hidden_states: Tensor, *others: Any, mixing: Mixing | None = None, **named: Any
) -> Tensor:
    if mixing is None:
        return type(layer).forward(layer, hidden_states, *others, **named)
    return _MIX[type(layer).__name__](layer, hidden_states, mixing)
