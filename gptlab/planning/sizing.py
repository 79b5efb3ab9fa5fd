"""The model's dimensions."""

from gptlab.config.schema import TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.planning.budget import best_size, roomy
from gptlab.planning.length import default_tokens
from gptlab.planning.notes import Notes
from gptlab.planning.shapes import PRESETS, complete_shape, data_verdict, preset_shape, usual_context
from gptlab.planning.speed import arithmetic_tokens_per_second
from gptlab.units import format_count, format_duration

EVENING_SECONDS = 4 * 3600


class ContextTooLong(UserError):
    """No window of that length can be cut from the data."""


def settle_shape(
    config: TrainConfig, hardware: Hardware, capacity_bytes: int, data: DataFacts, notes: Notes
) -> GPTShape:
    model = config.model
    presets = PRESETS.values()
    if model.d_model != "auto":
        width = model.d_model
        size, reason = min(presets, key=lambda s: abs(s[1] - width)), "as in the preset of the nearest width"
    elif model.n_layer != "auto":
        layers = model.n_layer
        size, reason = min(presets, key=lambda s: abs(s[0] - layers)), "as in the preset of the nearest depth"
    elif config.train.max_time:
        size, reason = best_size(config, hardware, capacity_bytes, data)
    else:
        size, reason = _largest_supported(config, hardware, capacity_bytes, data)
    n_layer = notes.settle("model.n_layer", model.n_layer, size[0], reason)
    d_model = notes.settle("model.d_model", model.d_model, size[1], reason)
    context = _settle_context(config, d_model, data, notes)
    shape = complete_shape(model, n_layer, d_model, context, data.vocab_size, notes)
    if data_verdict(shape.parameters, data.train_tokens) == "too little":
        notes.warn(
            f"The data is far too small for this model: {format_count(data.train_tokens)} tokens for "
            f"{format_count(shape.parameters)} parameters, where about 20 for each is ideal. The model will "
            "learn the text by heart. Add text, choose a smaller model, or set model.dropout=0.2."
        )
    return shape


def _largest_supported(
    config: TrainConfig, hardware: Hardware, capacity_bytes: int, data: DataFacts
) -> tuple[tuple[int, int], str]:
    chosen, limit = "gpt_nano", "there is none larger"
    for name in list(PRESETS)[1:]:
        shape = preset_shape(name, data.vocab_size, config.model.arch)
        if shape.parameters > data.train_tokens:
            limit = f"{name} needs more data"
        elif not roomy(shape, hardware, capacity_bytes):
            limit = f"{name} needs more memory"
        elif default_tokens(shape, data) > EVENING_SECONDS * arithmetic_tokens_per_second(shape, hardware):
            limit = f"{name} needs more than {format_duration(EVENING_SECONDS)} here"
        else:
            chosen = name
            continue
        break
    return PRESETS[chosen], f"{chosen}; {limit}"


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
