"""Qwen 3.5 and its mixture of experts. Three layers in four have a Gated DeltaNet in place of attention."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from gptlab.engine.delta_rule import DeltaInputs
from gptlab.engine.mixing import Mixing
from gptlab.model.hybrid import HybridSizes

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def mix(layer: Any, hidden: Tensor, mixing: Mixing) -> Tensor:
    """`hidden` and the result are (1, tokens, width)."""
    tokens = hidden.size(1)
    joined = F.silu(mixing.convolve(layer.in_proj_qkv(hidden).squeeze(0), layer.conv1d.weight.squeeze(1)))
    q, k, v = joined.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    q, k = (heads.unflatten(1, (layer.num_k_heads, -1)) for heads in (q, k))
    if (group := layer.num_v_heads // layer.num_k_heads) > 1:
        q, k = q.repeat_interleave(group, dim=1), k.repeat_interleave(group, dim=1)
    g = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden).squeeze(0).float() + layer.dt_bias)
    beta = layer.in_proj_b(hidden).squeeze(0).sigmoid()
    mixed = mixing.delta_rule(DeltaInputs(q, k, v.unflatten(1, (layer.num_v_heads, -1)), g, beta))
    gated = layer.norm(mixed, layer.in_proj_z(hidden).view_as(mixed))
    return layer.out_proj(gated.view(1, tokens, -1))


def sizes(config: Any) -> HybridSizes:
    heads, key_dim, value_dim = (
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    return HybridSizes(
        layers=config.layer_types.count("linear_attention"),
        channels=2 * config.linear_num_key_heads * key_dim + heads * value_dim,
        taps=config.linear_conv_kernel_dim,
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
    )
