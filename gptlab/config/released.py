"""A stored config lacks the keys of later releases. These values do what its own release did."""

from typing import Any

_AS_RELEASED = {
    "model": {"tied": True, "bigram_start": False, "quick_dropout": False},
    "train": {"end_early": False, "average": 0.0, "sampled_softmax": 0.0, "last_val_tokens": 0},
    "optim": {"quick_muon": False},
    "lora": {"experts": False},
}


def as_released(config: dict[str, Any]) -> dict[str, Any]:
    """The stored config, with the keys that it lacks."""
    return config | {section: values | config.get(section, {}) for section, values in _AS_RELEASED.items()}
