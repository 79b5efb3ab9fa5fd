"""Optional dependencies, imported when a feature first needs them."""

import importlib
import sys
from contextlib import nullcontext
from typing import Any

from gptlab.errors import UserError
from gptlab.startup import uncollected


def require(module: str, feature: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{feature} needs {error.name or module}, which cannot be imported. In gptlab's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error


def library(name: str) -> Any:
    """transformers, or one of the libraries that go with it."""
    extra = "finetune" if name in ("peft", "bitsandbytes") else "finetune,export"
    with uncollected() if name == "transformers" and name not in sys.modules else nullcontext():
        module = require(name, "This command", extra=extra)
    if name == "transformers":
        if module.logging.get_verbosity() != module.logging.ERROR:  # setting it visits every logger
            module.logging.set_verbosity_error()
        module.logging.disable_progress_bar()
    return module
