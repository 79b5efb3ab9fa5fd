"""Make large imports quicker, when the process is one of gptlab's commands."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def import_lightning() -> None:
    """Whatever plans a run calls this first, since a CPU's plan counts the memory that the imports take."""
    if "lightning.pytorch" not in sys.modules:
        with uncollected():
            importlib.import_module("lightning.pytorch")


@contextmanager
def uncollected() -> Iterator[None]:
    """Large imports make a million objects that never die, and each collection would walk them all.

    The garbage collector of a program that uses gptlab as a library is left alone.
    """
    if not _is_gptlab_command():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _is_gptlab_command() -> bool:
    name = getattr(sys.modules["__main__"].__spec__, "name", None) or Path(sys.argv[0]).stem
    return name.partition(".")[0] == "gptlab"
