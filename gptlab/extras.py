"""Optional dependencies, imported when a feature first needs them."""

import importlib
from typing import Any

from gptlab.errors import UserError


def require(module: str, feature: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{feature} needs {error.name or module}, which cannot be imported. In gptlab's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
