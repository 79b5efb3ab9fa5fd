"""Train GPT models on the GPU you own."""

from __future__ import annotations  # so that an old Python gets as far as the installer's message

import importlib
import os
import time
from typing import Any

__version__ = "0.1.0"

# As near as a command can get to when it started, which `train.max_time` counts from.
IMPORTED_AT = time.monotonic()


def load(
    run: str | os.PathLike[str],
    *,
    weights: str = "auto",
    device: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Any:
    """A trained run, with `.generate()` and `.evaluate()`. Torch is imported only now.

    `base` says where a fine-tune's base is, if it has moved.
    """
    return importlib.import_module("gptlab.inference.api").Model(run, weights, device, base)


def build(*keys: Any, **named: Any) -> tuple[Any, Any]:
    """A LightningModule and a LightningDataModule for a stock Trainer. The keys are as in `gptlab.api`."""
    return importlib.import_module("gptlab.api").build(*keys, **named)


def __getattr__(name: str) -> Any:
    if name != "LanguageModule":  # for `LanguageModule.load_from_checkpoint`
        raise AttributeError(f"module 'gptlab' has no attribute {name!r}")
    return importlib.import_module("gptlab.training.module").LanguageModule
