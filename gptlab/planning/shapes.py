"""The presets, the rules that fill in a model's other dimensions, and the data that a size needs."""

from gptlab.config.schema import Arch, ModelConfig
from gptlab.errors import UserError
from gptlab.model.shape import GPTShape
from gptlab.planning.notes import Notes

TOKENS_PER_PARAMETER = 20  # compute-optimal (Hoffmann et al., 2022)
MAX_EPOCHS = 4  # repeated text is nearly as good as new up to here (Muennighoff et al., 2023)

# Layers and width, as in conf/model/.
PRESETS = {
    "gpt_nano": (4, 128),
    "gpt_micro": (6, 384),
    "gpt_mini": (8, 512),
    "gpt_small": (12, 768),
    "gpt_medium": (24, 1024),
    "gpt_large": (36, 1280),
    "gpt_xl": (48, 1600),
}


def preset_shape(name: str, vocab_size: int, arch: Arch = "modern") -> GPTShape:
    n_layer, d_model = PRESETS[name]
    return complete_shape(
        ModelConfig(arch=arch), n_layer, d_model, usual_context(d_model), vocab_size, Notes()
    )


def data_verdict(parameters: int, train_tokens: int) -> str:
    """How well that much data suits a model of that size."""
    if MAX_EPOCHS * train_tokens >= TOKENS_PER_PARAMETER * parameters:
        return "enough"
    return "short" if train_tokens >= parameters / 2 else "too little"


def usual_context(d_model: int) -> int:
    return 128 if d_model <= 128 else 256 if d_model <= 384 else 512 if d_model <= 512 else 1024


def complete_shape(
    model: ModelConfig, n_layer: int, d_model: int, context: int, vocab_size: int, notes: Notes
) -> GPTShape:
    modern = model.arch == "modern"
    # Rotary positions turn pairs of channels, so a modern head's width must be even.
    possible = [n for n in _divisors(d_model) if not modern or d_model // n % 2 == 0]
    if not possible:
        raise UserError(
            f"model.d_model={d_model} is odd, and rotary positions need pairs. Try {d_model + 1}."
        )
    head_dim = 32 if d_model <= 128 else 128 if d_model >= 1024 and d_model % 128 == 0 else 64
    usual_heads = _nearest(possible, d_model / head_dim)
    n_head = notes.settle("model.n_head", model.n_head, usual_heads, "usual at this width")
    if model.d_head != "auto" and modern and model.d_head % 2:
        raise UserError(
            f"model.d_head={model.d_head} is odd, and rotary positions need pairs. Try {model.d_head + 1}."
        )
    if not modern and model.d_head not in ("auto", d_model / n_head):
        raise UserError("GPT-2's heads share its width out. Drop model.d_head, or use model.arch=modern.")
    if n_head not in possible and model.d_head == "auto":
        fault = "does not divide" if d_model % n_head else "gives rotary positions an odd head width with"
        width = 2 * n_head * max(1, round(d_model / n_head / 2))
        raise UserError(
            f"model.n_head={n_head} {fault} model.d_model={d_model}. Try model.n_head="
            f"{_nearest(possible, n_head)}, or model.d_model={width}."
        )
    n_kv_head = notes.settle("model.n_kv_head", model.n_kv_head, n_head, "one for each head")
    if n_head % n_kv_head:
        raise UserError(
            f"model.n_kv_head={n_kv_head} does not divide model.n_head={n_head}. "
            f"Try model.n_kv_head={_nearest(_divisors(n_head), n_kv_head)}."
        )
    if not modern and (model.qk_norm is True or n_kv_head != n_head):
        key = "model.qk_norm" if model.qk_norm is True else "model.n_kv_head"
        raise UserError(f"GPT-2's architecture has no {key}. Drop it, or use model.arch=modern.")
    # SwiGLU has three matrices, so 8/3 of the width costs what GPT-2's 4 does.
    tile = 256 if d_model >= 1024 else 64
    d_mlp = tile * max(1, round(d_model * 8 / 3 / tile)) if modern else 4 * d_model
    return GPTShape(
        arch=model.arch,
        vocab_size=vocab_size,
        context=context,
        n_layer=n_layer,
        d_model=d_model,
        n_head=n_head,
        n_kv_head=n_kv_head,
        d_mlp=notes.settle("model.d_mlp", model.d_mlp, d_mlp, "usual at this width"),
        qk_norm=notes.settle("model.qk_norm", model.qk_norm, modern, "usual in this architecture"),
        dropout=model.dropout,
        d_head=notes.settle("model.d_head", model.d_head, d_model // n_head, "the width over the heads"),
        tied=model.tied,
        norm_eps=model.norm_eps,
        rope_theta=model.rope_theta,
    )


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, 4096) + 1) if number % n == 0]


def _nearest(values: list[int], target: float) -> int:
    return min(values, key=lambda value: abs(value - target))
