"""The dimensions of a new model: a size that suits the data, the device and the time, and all the rest."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gptlab.config.schema import Arch, ModelConfig, TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.engine.execution import Execution
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape, ModelShape
from gptlab.planning.budget import excess_loss, most_matrix_parameters, useful_epochs
from gptlab.planning.hyperparameters import (
    MAX_EPOCHS,
    TOKENS_PER_PARAMETER,
    default_global_batch_size,
    default_tokens,
    has_length,
    may_end_early,
)
from gptlab.planning.layout import ONE_DEVICE
from gptlab.planning.settings import Notes
from gptlab.planning.speed import COMPILE_SECONDS, arithmetic_tokens_per_second, step_time
from gptlab.units import format_count, format_duration, parse_duration


class Size(NamedTuple):
    n_layer: int
    d_model: int


# As in conf/model/.
PRESETS = {
    "gpt_nano": Size(4, 128),
    "gpt_micro": Size(6, 384),
    "gpt_mini": Size(8, 512),
    "gpt_small": Size(12, 768),
    "gpt_medium": Size(24, 1024),
    "gpt_large": Size(36, 1280),
    "gpt_xl": Size(48, 1600),
}
# For a time limit: the presets, and sizes between them so that no step up is far over threefold.
_BETWEEN = [(2, 64), (2, 96), (3, 96), (3, 128), (4, 192), (4, 256), (16, 1024)]
SIZES = sorted([*PRESETS.values(), *(Size(n_layer, d_model) for n_layer, d_model in _BETWEEN)])
OVERHEAD_SECONDS = 10  # what a command spends on start-up, validations and its report
TOO_LITTLE_REMEDY = "Add text, or adapt a pretrained model with finetune."
_WIDEST_NARROW = 192  # the widest model that gets a narrow MLP
EVENING_SECONDS = 4 * 3600
_Choice = tuple[Size, str]  # with the reason


class ContextTooLong(UserError):
    """No window of that length can be cut from the data."""


def settle_shape(
    config: TrainConfig, hardware: Hardware, capacity_bytes: int, data: DataFacts, notes: Notes
) -> GPTShape:
    model, presets = config.model, PRESETS.values()
    if model.d_model != "auto":
        width = model.d_model
        size = min(presets, key=lambda preset: abs(preset.d_model - width))
        reason = "as in the preset of the nearest width"
    elif model.n_layer != "auto":
        layers = model.n_layer
        size = min(presets, key=lambda preset: abs(preset.n_layer - layers))
        reason = "as in the preset of the nearest depth"
    elif config.train.max_time:
        size, reason = _best_for_time(config, hardware, capacity_bytes, data)
        if narrow := _narrow_mlp(model, size.d_model):
            model = replace(
                model, d_mlp=notes.settle("model.d_mlp", model.d_mlp, narrow, "narrow, for speed")
            )
    else:
        size, reason = _largest_supported(config, hardware, capacity_bytes, data)
    n_layer = notes.settle("model.n_layer", model.n_layer, size.n_layer, reason)
    d_model = notes.settle("model.d_model", model.d_model, size.d_model, reason)
    context = _settle_context(config, d_model, data, notes)
    shape = complete_shape(model, n_layer, d_model, context, data.vocab_size, notes)
    if not config.init and too_large_for(shape, data):
        notes.warn(
            f"The data is far too small for this model: {format_count(data.train_tokens)} tokens for "
            f"{format_count(shape.parameters)} parameters, where about 20 for each is ideal. The model will "
            f"learn the text by heart. {TOO_LITTLE_REMEDY}"
        )
    return shape


def too_large_for(shape: ModelShape, data: DataFacts) -> bool:
    """Whether the model is too large even with dropout, which lets it be somewhat larger than its text."""
    starved = data_verdict(shape.parameters, data.train_tokens) == "too little"
    return starved and shape.matrix_parameters > 1.5 * most_matrix_parameters(data)


def _largest_supported(config: TrainConfig, hardware: Hardware, capacity: int, data: DataFacts) -> _Choice:
    for smaller, name in pairwise(PRESETS):
        shape = preset_shape(name, data.vocab_size, config.model.arch)
        if shape.parameters > data.train_tokens:
            return PRESETS[smaller], f"{smaller}; {name} needs more data"
        if not roomy(shape, hardware, capacity):
            return PRESETS[smaller], f"{smaller}; {name} needs more memory"
        if default_tokens(shape, data) > EVENING_SECONDS * arithmetic_tokens_per_second(shape, hardware):
            evening = format_duration(EVENING_SECONDS)
            return PRESETS[smaller], f"{smaller}; {name} needs more than {evening} here"
    return PRESETS[name], f"{name}; there is none larger"


def _best_for_time(config: TrainConfig, hardware: Hardware, capacity: int, data: DataFacts) -> _Choice:
    scored: list[tuple[float, Size, float]] = []
    for n_layer, d_model in SIZES:
        context = usual_context(d_model) if config.train.seq_len == "auto" else config.train.seq_len
        model = ModelConfig(arch=config.model.arch, d_mlp=_narrow_mlp(config.model, d_model) or "auto")
        shape = complete_shape(model, n_layer, d_model, context, data.vocab_size, Notes())
        # The law knows nothing of learning a text by heart.
        too_large = shape.matrix_parameters > most_matrix_parameters(data)
        if scored and (too_large or not roomy(shape, hardware, capacity)):
            break
        tokens = expected_tokens(config, shape, hardware, data)
        scored.append((excess_loss(shape, tokens, data.train_tokens), Size(n_layer, d_model), tokens))
    _, size, tokens = min(scored)
    limit = format_duration(parse_duration(config.train.max_time or 0))
    return size, f"the size that should learn most in {limit}, from {format_count(tokens)} tokens"


def _narrow_mlp(model: ModelConfig, d_model: int) -> int | None:
    """In a small model that is sized for a time, a wide MLP does not repay the steps that it costs."""
    return 3 * d_model // 2 if model.arch == "modern" and d_model <= _WIDEST_NARROW else None


def roomy(shape: GPTShape, hardware: Hardware, capacity_bytes: int) -> bool:
    """Whether weights, gradients and AdamW's moments leave half the memory for a useful batch."""
    process_bytes = 0 if hardware.kind == "cuda" else hardware.resident_bytes
    return 8 * shape.trained_bytes <= capacity_bytes - process_bytes


def expected_tokens(config: TrainConfig, shape: GPTShape, hardware: Hardware, data: DataFacts) -> float:
    """The tokens of the whole run. Only a time limit makes them depend on the hardware."""
    train = config.train
    epochs = useful_epochs(shape, data) if may_end_early(train) else train.epochs
    tokens = epochs * data.train_tokens if epochs else math.inf
    if train.max_steps:
        tokens = min(tokens, train.max_steps * _batch_size(config, shape, data, tokens) * shape.context)
    if train.max_time:
        # The batch size follows the tokens, and the speed follows the batch size.
        seconds, in_time = max(1.0, parse_duration(train.max_time) - OVERHEAD_SECONDS), float(2**20)
        for _ in range(2):
            size = _batch_size(config, shape, data, min(tokens, in_time))
            in_time = _tokens_in(seconds, size, config, shape, hardware)
        tokens = min(tokens, in_time)
    return tokens if has_length(train) else default_tokens(shape, data)


def usual_batch_size(config: TrainConfig, shape: GPTShape, data: DataFacts, tokens: float) -> int:
    """The default global batch size. A limit in steps is no guide to it, since that counts batches."""
    train = config.train
    if train.max_steps:
        tokens = train.epochs * data.train_tokens if train.epochs else default_tokens(shape, data)
    return max(1, default_global_batch_size(shape, data, tokens))


def _batch_size(config: TrainConfig, shape: GPTShape, data: DataFacts, tokens: float) -> int:
    size = config.train.batch_size
    return usual_batch_size(config, shape, data, tokens) if size == "auto" else size


def _tokens_in(seconds: float, size: int, config: TrainConfig, shape: GPTShape, hardware: Hardware) -> float:
    """The tokens that fit in that time at that global batch size, compiled if that gives more."""
    eager = Execution(precision=hardware.best_precision, micro_batch_size=size, compile=False)
    eager = replace(eager, cuda_graphs=hardware.kind == "cuda")
    most = 1.0
    for run in [eager] if hardware.compiler_problem else [eager, replace(eager, compile="default")]:
        time = step_time(shape, hardware, run, size, config.optim.rule_name, ONE_DEVICE)
        left = seconds - COMPILE_SECONDS[hardware.kind] if run.compile else seconds
        most = max(most, left * size * shape.context / time.seconds)
    return most


def _settle_context(config: TrainConfig, d_model: int, data: DataFacts, notes: Notes) -> int:
    least = min(data.sources, key=lambda source: source.train_tokens)
    usual, most = usual_context(d_model), 2 ** ((least.train_tokens // 16).bit_length() - 1)
    reason = "usual at this width" if usual <= most else "shortened to suit so little data"
    context = notes.settle("train.seq_len", config.train.seq_len, min(usual, most), reason)
    if context >= least.train_tokens:
        what = least.name if len(data.sources) > 1 else "the data"
        raise ContextTooLong(
            f"train.seq_len={context} is longer than {what}, which has {least.train_tokens:,} training "
            f"tokens. Give more text, or train.seq_len={most}."
        )
    return context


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
    for widest, context in ((128, 128), (384, 256), (512, 512)):
        if d_model <= widest:
            return context
    return 1024


def complete_shape(
    model: ModelConfig, n_layer: int, d_model: int, context: int, vocab_size: int, notes: Notes
) -> GPTShape:
    modern = model.arch == "modern"
    # Rotary positions turn pairs of channels, so a modern head's width must be even.
    for key, width in (("d_model", d_model), ("d_head", model.d_head)):
        if modern and width != "auto" and width % 2:
            raise UserError(f"model.{key}={width} is odd, and rotary positions need pairs. Try {width + 1}.")
    possible = [n for n in _divisors(d_model) if not modern or d_model // n % 2 == 0]
    head_dim = 32 if d_model <= 128 else 64
    if d_model >= 1024 and d_model % 128 == 0:
        head_dim = 128
    usual_heads = _nearest(possible, d_model / head_dim)
    n_head = notes.settle("model.n_head", model.n_head, usual_heads, "usual at this width")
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
        dropout=0.0 if model.dropout == "auto" else model.dropout,  # `settle_for_wear` has the last word
        quick_dropout=model.quick_dropout,
        d_head=notes.settle("model.d_head", model.d_head, d_model // n_head, "the width over the heads"),
        tied=model.tied is not False,
        norm_eps=model.norm_eps,
        rope_theta=model.rope_theta,
    )


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, 4096) + 1) if number % n == 0]


def _nearest(values: list[int], target: float) -> int:
    return min(values, key=lambda value: abs(value - target))
