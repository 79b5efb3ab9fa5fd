"""Which build of torch suits this machine's NVIDIA driver and card, and what is wrong with another.

It imports only the standard library, since it runs before anything is installed. uv's `--torch-backend=auto`
is not enough: it goes by the driver alone, and so gives a V100 a build that has no kernels for it.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

TORCH = "2.13.0"  # as in constraints.txt
_INDEX = "https://download.pytorch.org/whl"


class Driver(NamedTuple):
    version: float
    card: str
    capability: float | None  # drivers before 510 do not say


class Build(NamedTuple):
    name: str
    least_driver: float
    capabilities: tuple[float, float]  # that it has kernels for: the first, and the first that it has not

    def has_kernels(self, driver: Driver) -> bool:
        return driver.capability is None or self.capabilities[0] <= driver.capability < self.capabilities[1]

    def pip_words(self) -> list[str]:
        return [f"torch=={TORCH}+{self.name}", "--extra-index-url", f"{_INDEX}/{self.name}"]


CUDA_13, CUDA_12 = Build("cu130", 580, (7.5, 100)), Build("cu126", 525.6, (5.0, 10))


def find_driver() -> Driver | None:
    """With the first card, which is the one that a run takes."""
    for fields in ("driver_version,name,compute_cap", "driver_version,name"):
        try:
            words = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
            said = subprocess.run(words, capture_output=True, text=True, timeout=20).stdout
        except (OSError, subprocess.TimeoutExpired):
            return None
        if found := re.match(r"(\d+\.\d+)[\d.]*, ([^,\n]+)(?:, (\d+\.\d+))?", said):
            return Driver(float(found[1]), found[2].strip(), float(found[3]) if found[3] else None)
    return None


def build_for(driver: Driver) -> Build | None:
    """The newest that works. Failing that, the one that will after the driver is updated."""
    able = [own for own in (CUDA_13, CUDA_12) if own.has_kernels(driver)]
    return next((own for own in able if driver.version >= own.least_driver), able[0] if able else None)


def problem(cuda: str | None, driver: Driver) -> str | None:
    """Why a torch for that version of CUDA cannot use the card, and after a semicolon the remedy."""
    if not (wanted := build_for(driver)):
        return f"torch no longer supports the {driver.card}; use gpu=cpu"
    if driver.version < wanted.least_driver:
        return (
            f"the {driver.card}'s driver, {driver.version:g}, is too old for torch; update it to 580 or newer"
        )
    remedy = f"run `{command(sys.executable, '-m', 'pip', 'install', *wanted.pip_words())}`"
    if cuda is None:
        return f"this build of torch has no CUDA; {remedy}"
    version = tuple(map(int, cuda.split(".")[:2]))
    # CUDA 12.8 and 12.9 have the newer cards' kernels, and work with the older drivers.
    if not (CUDA_13 if version >= (12, 8) else CUDA_12).has_kernels(driver):
        return f"this torch, for CUDA {cuda}, has no kernels for the {driver.card}; {remedy}"
    if version >= (13, 0) and driver.version < CUDA_13.least_driver:
        return f"this torch, for CUDA {cuda}, needs driver 580, and this one is {driver.version:g}; {remedy}"
    return None


def visible_driver() -> Driver | None:
    """A card that the user has hidden is no problem."""
    return None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else find_driver()


def installed_problem(driver: Driver | None) -> str | None:
    """Of the torch that is installed, which is not imported for this."""
    if not (driver and (torch := importlib.util.find_spec("torch"))):
        return None
    built = runpy.run_path(str(Path(str(torch.origin)).with_name("version.py")))
    return None if built.get("hip") else problem(built["cuda"], driver)


def warn_of_unusable_gpu() -> None:
    """For a verb that needs no GPU itself, so that the user learns of it before one that does."""
    if found := installed_problem(visible_driver()):
        log.warning("This machine's GPU cannot be used for training: %s.", found)


def command(*words: object) -> str:
    """As this platform's shell takes it."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])
