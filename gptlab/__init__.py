"""Train GPT models on the GPU you own."""

import importlib
import os
import time
from typing import Any

__version__ = "0.1.0"

# As near as a command can get to when it started, which `train.max_time` counts from.
IMPORTED_AT = time.monotonic()


def load(run: str | os.PathLike[str], *, weights: str = "latest", device: str | None = None) -> Any:
    """A trained run, with `.generate()` and `.evaluate()`. Torch is imported only now."""
    return importlib.import_module("gptlab.inference.api").Model(run, weights, device)
