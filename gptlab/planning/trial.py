"""A short run in place of one that was meant for a card that is absent."""

from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import TrainConfig
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.planning.notes import Notes
from gptlab.planning.speed import arithmetic_tokens_per_second, muon_seconds

SECONDS = 30
MOST_STEPS, FEWEST_STEPS = 20, 3
_SHORTEST_CONTEXT = 16
_REASON = "for a short trial"


def shrink_to_trial(
    request: Request[TrainConfig], hardware: Hardware, shape: GPTShape, step_size: int, notes: Notes
) -> tuple[Request[TrainConfig], GPTShape, int]:
    """The request, the shape and the default step size, cut down to about `SECONDS`. Given values stay."""
    config = request.config
    train, gpu, optim = config.train, config.gpu, config.optim
    notes.warn(
        "With no length given, this is a SHORT TRIAL of the set-up, not a trained model. For a real run, "
        "use gpu=auto or give train.max_steps, train.epochs or train.max_time."
    )
    chosen = request.given("optim") or request.given("optim.name")
    if optim.name == "muon" and not chosen and muon_seconds(shape, hardware) > SECONDS / MOST_STEPS:
        optim = replace(optim, name=notes.decide("optim.name", "adamw", _REASON))

    tokens = int(SECONDS * arithmetic_tokens_per_second(shape, hardware, compiled=False))
    step_tokens = tokens // MOST_STEPS
    step_size = min(step_size, _power_of_two(max(2, step_tokens // shape.context)))
    sequences = step_size
    if train.batch_size != "auto":
        sequences = train.batch_size
    else:
        if gpu.batch_size != "auto" and request.given("gpu.batch_size"):
            sequences = max(sequences, gpu.batch_size)
        if gpu.accumulation != "auto":
            sequences *= gpu.accumulation
    context = _power_of_two(max(_SHORTEST_CONTEXT, step_tokens // sequences))
    if train.seq_len == "auto" and context < shape.context:
        shape = replace(shape, context=notes.decide("train.seq_len", context, _REASON))

    steps = min(MOST_STEPS, max(FEWEST_STEPS, tokens // (sequences * shape.context)))
    train = replace(
        train,
        max_steps=notes.decide("train.max_steps", steps, _REASON),
        val_every=notes.settle("train.val_every", train.val_every, 0, _REASON),
        val_tokens=notes.settle("train.val_tokens", train.val_tokens, max(512, tokens // 4), _REASON),
        sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, 16, _REASON),
    )
    return replace(request, config=replace(config, train=train, optim=optim)), shape, step_size


def _power_of_two(at_most: int) -> int:
    return 2 ** (at_most.bit_length() - 1)
