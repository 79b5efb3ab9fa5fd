"""LFM2 and its mixture of experts. Most layers have a gated short convolution in place of attention."""

from typing import Any

from torch import Tensor

from gptlab.engine.mixing import Mixing
from gptlab.model.hybrid import HybridSizes

MODEL_TYPES = ("lfm2", "lfm2_moe")
LAYERS = ("Lfm2ShortConv", "Lfm2MoeShortConv")


def mix(layer: Any, hidden: Tensor, mixing: Mixing) -> Tensor:
    """`hidden` and the result are (1, tokens, width)."""
    input_gate, output_gate, x = layer.in_proj(hidden).squeeze(0).chunk(3, dim=-1)
    convolved = mixing.convolve(input_gate * x, layer.conv.weight.squeeze(1))
    if layer.conv.bias is not None:
        convolved = convolved + layer.conv.bias.to(convolved.dtype)
    return layer.out_proj((output_gate * convolved)[None])


def sizes(config: Any) -> HybridSizes:
    return HybridSizes(
        layers=config.layer_types.count("conv"), channels=config.hidden_size, taps=config.conv_L_cache
    )
