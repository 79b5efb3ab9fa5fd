"""What is learned: the run's length, global batch size and learning rates. None depends on the device."""

import math

from gptlab.config.schema import TrainConfig, TrainingConfig
from gptlab.data.facts import DataFacts
from gptlab.data.order import windows_in
from gptlab.model.shape import ModelShape
from gptlab.optim.rules import rule_for
from gptlab.optim.settings import OptimizerSettings, Schedule
from gptlab.planning.settings import Length, Notes
from gptlab.units import parse_duration

TOKENS_PER_PARAMETER = 20  # compute-optimal (Hoffmann et al., 2022)
MAX_EPOCHS = 4  # repeated text is nearly as good as new up to here (Muennighoff et al., 2023)
MAX_STEP_TOKENS = 2**19
ENDS_EARLY = "more would not help"
_LEAST_STEP_TOKENS, _FEWEST_STEPS = 1024, 50
LARGE_TEXT_TOKENS = 10**7
_QUICK_MUON_TOKENS = 64  # with this many times the width in a step's tokens, Muon is under 7% of the FLOPs


def has_length(train: TrainingConfig) -> bool:
    return bool(train.max_steps or train.epochs or train.max_time)


def may_end_early(train: TrainingConfig) -> bool:
    return bool(train.end_early and train.max_time and not (train.max_steps or train.epochs))


def pretrained_epochs(shape: ModelShape, data: DataFacts) -> float:
    """The default length with `init`. A model that is larger than its text overfits in its second epoch."""
    return MAX_EPOCHS if shape.parameters < data.train_tokens < LARGE_TEXT_TOKENS else 1


def default_tokens(shape: ModelShape, data: DataFacts) -> int:
    return min(TOKENS_PER_PARAMETER * shape.parameters, MAX_EPOCHS * data.train_tokens)


def default_global_batch_size(shape: ModelShape, data: DataFacts, run_tokens: float) -> int:
    """A longer run makes use of a larger batch: about 1,000 tokens up to 2M, and 250,000 at 2.5B.

    Half of that mostly gives a lower loss for the same tokens, but takes twice the optimizer's steps.
    """
    tokens = min(max(_LEAST_STEP_TOKENS, run_tokens**0.75 / 45), run_tokens / _FEWEST_STEPS, MAX_STEP_TOKENS)
    sequences = 2 ** round(math.log2(max(1, tokens / shape.context)))
    return min(sequences, windows_in(data.train_tokens, shape.context))


def settle_length(
    config: TrainConfig, shape: ModelShape, data: DataFacts, global_batch_size: int, notes: Notes
) -> Length:
    train, windows = config.train, data.epoch_sequences(shape.context)
    limits = [train.max_steps * global_batch_size] if train.max_steps else []  # in sequences
    if train.epochs:
        sequences = max(1, round(train.epochs * windows))
        if config.data.drop_last and sequences > global_batch_size:
            sequences -= sequences % global_batch_size
        limits.append(sequences)
    if not has_length(train):
        by_model = TOKENS_PER_PARAMETER * shape.parameters // shape.context
        by_data = MAX_EPOCHS * windows
        ideal = f"{TOKENS_PER_PARAMETER} tokens for each parameter"
        reason = ideal if by_model < by_data else f"{MAX_EPOCHS} epochs"
        steps = notes.decide("train.max_steps", max(1, min(by_model, by_data) // global_batch_size), reason)
        limits.append(steps * global_batch_size)
    return Length(
        max_steps=math.ceil(min(limits) / global_batch_size) if limits else None,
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


def settle_optimizer(
    config: TrainConfig,
    shape: ModelShape,
    steps: int,
    notes: Notes,
    step_tokens: float = math.inf,
    regularisation: float = 0,
) -> OptimizerSettings:
    """`regularisation` runs from 0 to about 1, by how often the text is repeated."""
    optim, rule = config.optim, rule_for(config.optim.rule_name)
    usual = rule.defaults(shape.d_model)
    # A learning rate that suits random weights would undo much of what trained ones hold.
    scale, why = (0.1, "; a tenth of it, for trained weights") if config.init else (1, "")
    gain = min(usual.short_run_gain, (2000 / steps) ** (0.3 * max(0, 1 - regularisation)))
    if gain > 1 and not config.init:
        scale, why = gain, "; higher in a short run"
    lr = notes.settle("optim.lr", optim.lr, rounded(usual.lr * scale), usual.reason + why)
    embedding_lr, reason = lr, "the same as optim.lr"
    if usual.embedding_lr:
        embedding_lr, reason = rounded(usual.embedding_lr * scale), f"usual beside {optim.name}{why}"
        if config.model.bigram_start is True:
            embedding_lr, reason = usual.embedding_lr / 2, "lower, for embeddings that start from bigrams"
    embedding_lr = notes.settle("optim.embedding_lr", optim.embedding_lr, embedding_lr, reason)
    if rule.stock:
        decay = notes.settle("optim.weight_decay", optim.weight_decay, 0.0, "not every class decouples it")
        momentum = 0.0 if optim.momentum == "auto" else optim.momentum  # auto leaves it to the class
    else:
        # Decay forgets old updates over 1 / (lr × decay) steps, which should stay a fair share of the run.
        decay, reason = rounded(1 / max(10, 0.3 * steps * lr)), "less in long runs"
        if (for_repeats := rounded(min(1.0, 5 * regularisation / (steps * lr)))) > decay:
            decay, reason = for_repeats, "more, since the text is repeated"
        decay = notes.settle("optim.weight_decay", optim.weight_decay, decay, reason)
        momentum = 0.8 if steps < 400 else 0.9 if steps < 2000 else 0.95
        momentum = notes.settle("optim.momentum", optim.momentum, momentum, "longer runs average more steps")
    quick = step_tokens < _QUICK_MUON_TOKENS * shape.d_model
    quick = notes.settle("optim.quick_muon", optim.quick_muon, quick, "where Muon would be much of a step")
    rates = {"lr": lr, "embedding_lr": embedding_lr, "weight_decay": decay, "momentum": momentum}
    return OptimizerSettings.of(optim, **rates, clip=config.train.clip, quick_muon=quick)


def settle_schedule(config: TrainConfig, steps: int, notes: Notes) -> Schedule:
    optim = config.optim
    share, most = rule_for(optim.rule_name).warmup
    usual, reason = max(1, min(round(share * steps), most)), f"{share:.0%} of the run, up to {most} steps"
    warmup = notes.settle("optim.warmup", optim.warmup, usual, reason)
    return Schedule(name=optim.schedule, warmup_steps=warmup, decay_fraction=optim.decay_fraction)


def rounded(value: float) -> float:
    """The value to two significant digits."""
    return float(f"{value:.2g}")
