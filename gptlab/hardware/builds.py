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
    version: str  # such as 525.105.17
    card: str
    capability: float | None  # drivers before 510 do not say
    uuid: str = ""

    def runs(self, build: Build) -> bool:
        return tuple(map(int, self.version.split("."))) >= build.least_driver


class Build(NamedTuple):
    name: str
    least_driver: tuple[int, ...]
    capabilities: tuple[float, float]  # it has kernels from the first up to, but not including, the second

    def has_kernels(self, driver: Driver) -> bool:
        return driver.capability is None or self.capabilities[0] <= driver.capability < self.capabilities[1]

    def pip_words(self) -> list[str]:
        return [f"torch=={TORCH}+{self.name}", "--extra-index-url", f"{_INDEX}/{self.name}"]


CUDA_13 = Build("cu130", (580,), (7.5, 100))
CUDA_12_6 = Build("cu126", (525, 60), (5.0, 10))
CUDA_12_9 = Build("cu129", (570,), (7.5, 100))  # PyTorch publishes it for Linux only
_CARD = re.compile(r"^(\d+(?:\.\d+)+), ([^,\n]+)(?:, (\d+\.\d+))?(?:, (GPU-\S+))?", re.MULTILINE)


def find_driver() -> Driver | None:
    """The NVIDIA driver, with the card that a run would take."""
    for fields in ("driver_version,name,compute_cap,uuid", "driver_version,name,uuid"):
        try:
            words = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
            said = subprocess.run(words, capture_output=True, text=True, timeout=20).stdout
        except (OSError, subprocess.TimeoutExpired):
            return None
        cards = [
            Driver(version, name.strip(), float(capability) if capability else None, uuid)
            for version, name, capability, uuid in _CARD.findall(said)
        ]
        if cards:
            return _first_for_cuda(cards)
    return None


def _first_for_cuda(cards: list[Driver]) -> Driver:
    """nvidia-smi lists every card, in the order of their slots.

    CUDA puts the fastest first, which is taken here to be the newest, and then applies CUDA_VISIBLE_DEVICES.
    """
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        fastest = max(cards, key=lambda card: card.capability or 0)
        cards = [fastest, *(card for card in cards if card is not fastest)]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    if wanted.isdecimal() and int(wanted) < len(cards):
        return cards[int(wanted)]
    return next((card for card in cards if card.uuid.startswith(wanted)), cards[0])


def build_for(driver: Driver) -> Build | None:
    """The newest build that works, or else the one that will work once the driver is updated."""
    published = (CUDA_13, CUDA_12_6) if sys.platform == "win32" else (CUDA_13, CUDA_12_6, CUDA_12_9)
    able = [build for build in published if build.has_kernels(driver)]
    return next(filter(driver.runs, able), able[0] if able else None)


def problem(cuda: str | None, driver: Driver) -> str | None:
    """Why a torch for that version of CUDA cannot use the card, and after a semicolon the remedy."""
    if not (wanted := build_for(driver)):
        return f"torch no longer supports the {driver.card}; use gpu=cpu"
    if not driver.runs(wanted):
        return (
            f"the {driver.card}'s driver, {driver.version}, is too old for torch; update it to 580 or newer"
        )
    remedy = f"run `{command(sys.executable, '-m', 'pip', 'install', *wanted.pip_words())}`"
    if cuda is None:
        return f"this build of torch has no CUDA; {remedy}"
    version = tuple(map(int, cuda.split(".")[:2]))
    installed = CUDA_12_9 if version >= (12, 8) else CUDA_12_6
    if version >= (13, 0):
        installed = CUDA_13
    if not installed.has_kernels(driver):
        return f"this torch, for CUDA {cuda}, has no kernels for the {driver.card}; {remedy}"
    if installed is CUDA_13 and not driver.runs(CUDA_13):
        return f"this torch, for CUDA {cuda}, needs driver 580, and this one is {driver.version}; {remedy}"
    return None


def visible_driver() -> Driver | None:
    """The driver, or None if the user has hidden every card."""
    return None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else find_driver()


def installed_problem(driver: Driver | None) -> str | None:
    """Why the installed torch cannot use the card. This does not import torch."""
    if not (driver and (torch := importlib.util.find_spec("torch"))):
        return None
    built = runpy.run_path(str(Path(str(torch.origin)).with_name("version.py")))
    return None if built.get("hip") else problem(built["cuda"], driver)


def warn_of_unusable_gpu() -> None:
    """For a verb that needs no GPU itself, so that the user learns of it before one that does."""
    if found := installed_problem(visible_driver()):
        log.warning("This machine's GPU cannot be used for training: %s.", found)


def command(*words: object) -> str:
    """The words as one command, quoted for this platform's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])
