"""Import Lightning in about half the time, when the process is gptlab's own."""

import gc
import importlib
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

# torchmetrics imports each of these if it is installed, for metrics and plots that no run uses.
_UNUSED = ("transformers", "matplotlib", "scipy", "torchvision", "torchaudio")


def import_lightning(*, plugins: bool) -> None:
    """Whatever plans a run calls this first, since a CPU's plan counts the memory that the imports take.

    `plugins` is whether the user's own code will run here, which may want the metrics that are left out.
    """
    if "lightning" in sys.modules or not _is_own_process():
        return
    gc.disable()  # the imports make a million objects that never die, and each collection walks them all
    try:
        if not plugins:
            with suppress(ImportError, AttributeError):  # Lightning then imports it in the usual way
                _import_lean_torchmetrics()
        importlib.import_module("lightning.pytorch")
    finally:
        gc.freeze()
        gc.enable()


def _is_own_process() -> bool:
    name = getattr(sys.modules["__main__"].__spec__, "name", None) or Path(sys.argv[0]).stem
    return name.partition(".")[0] == "gptlab"


def _import_lean_torchmetrics() -> None:
    from lightning_utilities.core import imports

    is_met, is_installed = imports.RequirementCache.__bool__, imports.package_available

    def met(self: imports.RequirementCache) -> bool:
        return not (self.requirement or "").startswith(_UNUSED) and is_met(self)

    with (
        mock.patch.object(imports.RequirementCache, "__bool__", met),
        mock.patch.object(
            imports, "package_available", lambda name: name not in _UNUSED and is_installed(name)
        ),
    ):
        importlib.import_module("torchmetrics")
