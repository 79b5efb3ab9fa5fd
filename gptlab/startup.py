"""Import Lightning sooner, when the process is gptlab's own."""

import gc
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# All that Lightning takes from torchmetrics, by the module that defines it.
_USED = {"Metric": "metric", "MetricCollection": "collections", "__version__": "__about__"}


def import_lightning() -> None:
    """Whatever plans a run calls this first, since a CPU's plan counts the memory that the imports take."""
    if "torchmetrics" in sys.modules or not _is_own_process():
        return
    with uncollected():
        try:
            _import_torchmetrics_lazily()
        except ImportError:  # a release that is laid out otherwise is imported in the usual way
            for module in [own for own in sys.modules if own.partition(".")[0] == "torchmetrics"]:
                del sys.modules[module]
        importlib.import_module("lightning.pytorch")


@contextmanager
def uncollected() -> Iterator[None]:
    """Large imports make a million objects that never die, and each collection would walk them all."""
    if own := _is_own_process():
        gc.disable()
    try:
        yield
    finally:
        if own:
            gc.freeze()
            gc.enable()


def _is_own_process() -> bool:
    name = getattr(sys.modules["__main__"].__spec__, "name", None) or Path(sys.argv[0]).stem
    return name.partition(".")[0] == "gptlab"


def _import_torchmetrics_lazily() -> None:
    """Its `__init__` imports every metric, with scipy and transformers. It runs when one is asked for."""
    spec: Any = importlib.util.find_spec("torchmetrics")
    package: Any = importlib.util.module_from_spec(spec)

    def attribute(name: str) -> Any:
        if name in _USED:
            return getattr(importlib.import_module(f"torchmetrics.{_USED[name]}"), name)
        if name.startswith("__") and name != "__all__":  # `inspect` asks every module for these
            raise AttributeError(name)
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, name)

    package._logger = logging.getLogger("torchmetrics")  # which its base classes import from the package
    package.__getattr__, sys.modules["torchmetrics"] = attribute, package
    importlib.import_module("torchmetrics.utilities")  # first, since it and `metric` import each other
