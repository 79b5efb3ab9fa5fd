"""How long a run is, and how large its steps are. Neither depends on the device."""

import math

from gptlab.config.schema import TrainConfig, TrainingConfig
from gptlab.data.order import windows_in
from gptlab.data.tokens import DataFacts
from gptlab.model.shape import GPTShape
from gptlab.planning.notes import Notes
from gptlab.planning.settings import Length
from gptlab.planning.shapes import MAX_EPOCHS, TOKENS_PER_PARAMETER
from gptlab.units import parse_duration

MAX_STEP_TOKENS = 2**19


def has_length(train: TrainingConfig) -> bool:
    return bool(train.max_steps or train.epochs or train.max_time)


def default_tokens(shape: GPTShape, data: DataFacts) -> int:
    return min(TOKENS_PER_PARAMETER * shape.parameters, MAX_EPOCHS * data.train_tokens)


def default_step_size(shape: GPTShape, data: DataFacts, epochs: float | None = None) -> int:
    """A longer run makes use of a larger step: about 1,000 tokens at 300k, and 250,000 at 2B."""
    run_tokens = epochs * data.train_tokens if epochs else default_tokens(shape, data)
    tokens = min(run_tokens ** (2 / 3) / 6, MAX_STEP_TOKENS)
    sequences = 2 ** round(math.log2(max(4, tokens / shape.context)))
    return min(sequences, windows_in(data.train_tokens, shape.context))


def settle_length(
    config: TrainConfig, shape: GPTShape, data: DataFacts, step_size: int, notes: Notes
) -> Length:
    train, windows = config.train, data.epoch_sequences(shape.context)
    limits = [train.max_steps * step_size] if train.max_steps else []  # in sequences
    if train.epochs:
        sequences = max(1, round(train.epochs * windows))
        if config.data.drop_last and sequences > step_size:
            sequences -= sequences % step_size
        limits.append(sequences)
    if not has_length(train):
        by_model = TOKENS_PER_PARAMETER * shape.parameters // shape.context
        by_data = MAX_EPOCHS * windows
        reason = (
            f"{TOKENS_PER_PARAMETER} tokens for each parameter"
            if by_model < by_data
            else f"{MAX_EPOCHS} epochs"
        )
        steps = notes.decide("train.max_steps", max(1, min(by_model, by_data) // step_size), reason)
        limits.append(steps * step_size)
    return Length(
        max_steps=-(-min(limits) // step_size) if limits else None,
        max_sequences=min(limits, default=None),
        max_seconds=parse_duration(train.max_time) if train.max_time else None,
    )


def check_repeats(data: DataFacts, run_tokens: int, notes: Notes) -> None:
    """A weight can make a small source come round far more often than the run's epochs suggest."""
    for source in data.sources if len(data.sources) > 1 else ():
        epochs = run_tokens * source.weight / source.train_tokens
        if epochs > max(2 * MAX_EPOCHS, 1.5 * run_tokens / data.train_tokens):
            notes.warn(
                f"{source.name} will be read about {epochs:,.0f} times over, and may be learned by heart. "
                "Lower its weight in data.mix, or add to it."
            )
