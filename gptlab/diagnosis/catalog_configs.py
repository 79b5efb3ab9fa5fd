"""Popular models that are not built like Llama, as the keys of their configs that a plan depends on.

Any other key has transformers' default. A model that also takes images is its language model.
"""

from typing import Any

Settings = dict[str, Any]


def _sizes(layers: int, width: int, mlp: int, heads: int, kv_heads: int) -> Settings:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _qwen_3_5(sizes: Settings, value_heads: int, *, tied: bool) -> Settings:
    settings = {"linear_num_value_heads": value_heads, "tie_word_embeddings": tied}
    return sizes | settings | {"model_type": "qwen3_5_text", "max_position_embeddings": 262144}


def _gemma_4(sizes: Settings, period: int, **settings: Any) -> Settings:
    """Every `period`-th layer attends to all tokens."""
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (
        sizes["num_hidden_layers"] // period
    )
    return (
        sizes
        | settings
        | {"model_type": "gemma4_text", "layer_types": kinds, "final_logit_softcapping": 30.0}
    )


def _lfm2(sizes: Settings) -> Settings:
    return sizes | {
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    }


def _granite_3(sizes: Settings, logits_scaling: float) -> Settings:
    settings = {"vocab_size": 49159, "max_position_embeddings": 131072, "tie_word_embeddings": True}
    return sizes | settings | {"model_type": "granite", "logits_scaling": logits_scaling}


_LARGE_GEMMA_4: Settings = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}
CONFIGS: dict[str, Settings] = {
    "Qwen3-30B-A3B": _sizes(48, 2048, 6144, 32, 4)
    | {"model_type": "qwen3_moe", "head_dim": 128, "max_position_embeddings": 40960},
    "Qwen3.5-0.8B": _qwen_3_5(_sizes(24, 1024, 3584, 8, 2), 16, tied=True),
    "Qwen3.5-2B": _qwen_3_5(_sizes(24, 2048, 6144, 8, 2), 16, tied=True),
    "Qwen3.5-4B": _qwen_3_5(_sizes(32, 2560, 9216, 16, 4), 32, tied=True),
    "Qwen3.5-9B": _qwen_3_5(_sizes(32, 4096, 12288, 16, 4), 32, tied=False),
    "Qwen3.5-27B": _qwen_3_5(_sizes(64, 5120, 17408, 24, 4), 48, tied=False),
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144},
    "Gemma-4-E2B": _gemma_4(
        _sizes(35, 1536, 6144, 8, 1), 5, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "Gemma-4-E4B": _gemma_4(_sizes(42, 2560, 10240, 8, 2), 6, num_kv_shared_layers=18),
    "Gemma-4-26B-A4B": _gemma_4(
        _sizes(30, 2816, 2112, 16, 8), 6, num_global_key_value_heads=2, **_LARGE_GEMMA_4
    )
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma-4-31B": _gemma_4(
        _sizes(60, 5376, 21504, 32, 16), 6, num_global_key_value_heads=4, **_LARGE_GEMMA_4
    ),
    "LFM2-350M": _lfm2(_sizes(16, 1024, 4608, 16, 8)),
    "LFM2.5-1.2B": _lfm2(_sizes(16, 2048, 8192, 32, 8)),
    "Granite-3.3-2B": _granite_3(_sizes(40, 2048, 8192, 32, 8), 8.0),
    "Granite-3.3-8B": _granite_3(_sizes(40, 4096, 12800, 32, 8), 16.0),
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
