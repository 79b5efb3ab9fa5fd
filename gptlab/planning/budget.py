"""The model size that should reach the lowest loss in a given time."""

import math

from gptlab.config.schema import ModelConfig, Precision, TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.planning import memory
from gptlab.planning.length import default_step_size
from gptlab.planning.notes import Notes
from gptlab.planning.settings import VALIDATION_SPEEDUP, Execution
from gptlab.planning.shapes import PRESETS, complete_shape, usual_context
from gptlab.planning.speed import COMPILE_SECONDS, step_time
from gptlab.units import format_count, format_duration, parse_duration

# Layers and width: the presets, and sizes between them so that no step up is much more than threefold.
SIZES = sorted([*PRESETS.values(), (2, 64), (2, 128), (4, 256), (16, 1024)])
START_SECONDS = 8

# The loss law of Hoffmann et al. (2022), as refitted by Besiroglu et al. (2024), less its constant.
_A, _ALPHA, _B, _BETA = 482.0, 0.348, 2085.0, 0.366
_REPEAT_EPOCHS = 15.4  # over which repeated text loses its worth (Muennighoff et al., 2023)


def excess_loss(shape: GPTShape, tokens: float, unique_tokens: int) -> float:
    """Good for ranking sizes only: the constants come from other models on other text."""
    repeats = max(0.0, tokens / unique_tokens - 1)
    worth = min(tokens, unique_tokens) * (1 + _REPEAT_EPOCHS * (1 - math.exp(-repeats / _REPEAT_EPOCHS)))
    return _A / shape.parameters**_ALPHA + _B / max(1.0, worth) ** _BETA


def best_size(
    config: TrainConfig, hardware: Hardware, capacity_bytes: int, data: DataFacts
) -> tuple[tuple[int, int], str]:
    seconds = parse_duration(config.train.max_time or 0)
    scored: list[tuple[float, tuple[int, int], float]] = []
    for n_layer, d_model in SIZES:
        context = usual_context(d_model) if config.train.seq_len == "auto" else config.train.seq_len
        shape = complete_shape(
            ModelConfig(arch=config.model.arch), n_layer, d_model, context, data.vocab_size, Notes()
        )
        # The law knows nothing of learning a text by heart.
        too_large = shape.parameters > data.train_tokens or not roomy(shape, hardware, capacity_bytes)
        if scored and too_large:
            break
        tokens = _tokens_in(seconds - START_SECONDS, config, shape, hardware, data)
        scored.append((excess_loss(shape, tokens, data.train_tokens), (n_layer, d_model), tokens))
    _, size, tokens = min(scored)
    return (
        size,
        f"the size that should learn most in {format_duration(seconds)}, from {format_count(tokens)} tokens",
    )


def roomy(shape: GPTShape, hardware: Hardware, capacity_bytes: int) -> bool:
    """Weights, gradients and AdamW's moments leave half the memory for a useful batch."""
    own_bytes = 0 if hardware.kind == "cuda" else hardware.resident_bytes
    return 8 * memory.weight_bytes(shape) <= capacity_bytes - own_bytes


def _tokens_in(
    seconds: float, config: TrainConfig, shape: GPTShape, hardware: Hardware, data: DataFacts
) -> float:
    train = config.train
    step_size = max(1, default_step_size(shape, data)) if train.batch_size == "auto" else train.batch_size
    precision: Precision = "bf16" if hardware.native_bf16 else "fp16" if hardware.native_fp16 else "fp32"
    most = 0.0
    for compiled in (False, True) if hardware.compiler_problem is None else (False,):
        run = Execution(
            precision=precision,
            batch_size=step_size,
            compile="default" if compiled else False,
            cuda_graphs=hardware.kind == "cuda",
        )
        rate = (
            step_size * shape.context / step_time(shape, hardware, run, step_size, config.optim.name).seconds
        )
        left = seconds - compiled * COMPILE_SECONDS[hardware.kind]
        most = max(most, left * rate - data.val_tokens / VALIDATION_SPEEDUP)
    by_steps = train.max_steps * step_size * shape.context if train.max_steps else math.inf
    return min(most, by_steps, (train.epochs or math.inf) * data.train_tokens)
