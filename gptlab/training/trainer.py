"""Lightning's Trainer, set up from a plan, with the user's own callbacks and loggers."""

import logging
import platform
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

import torch
from hydra.utils import get_class
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from gptlab.errors import UserError, one_line
from gptlab.hardware.facts import keep_freed_memory
from gptlab.parallel.strategy import InPlace
from gptlab.planning.settings import Plan
from gptlab.training.callbacks.checkpoints import VerifiedIO

T = TypeVar("T", Callback, Logger)


class OneDevice(InPlace, SingleDeviceStrategy):
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.root_device.type == "cpu":
            keep_freed_memory(all_of_it=True)

    def teardown(self) -> None:
        super().teardown()
        if self.root_device.type == "cpu":
            keep_freed_memory()  # what the steps held goes back to the system


def make_trainer(
    plan: Plan,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    io: VerifiedIO | None = None,
    **options: Any,
) -> Trainer:
    """`options` are a parallel strategy's, for several devices."""
    execution, device = plan.execution, plan.hardware.kind
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # TF32
    if device == "cpu":
        keep_freed_memory()
    if device == "cuda" and (plan.hardware.windows or "microsoft" in platform.release().lower()):
        # The drivers of Windows and WSL spill to the host in silence, and the run would crawl, not recover.
        torch.cuda.set_per_process_memory_fraction(
            min(1, plan.hardware.free_bytes / torch.cuda.mem_get_info()[1])
        )
    precision = Precision()
    if execution.precision != "fp32":  # as a plugin, since the flag would turn fp16 into bf16 on a CPU
        precision = MixedPrecision("bf16-mixed" if execution.precision == "bf16" else "16-mixed", device)
    plugins = [options.pop("precision", precision), io or VerifiedIO()]
    if "strategy" not in options:
        options["strategy"] = OneDevice("cpu" if device == "cpu" else f"{device}:0")
        plugins.append(LightningEnvironment())  # named, so that Lightning does not look for SLURM and MPI

    def has(kind: type) -> bool:
        """Lightning's own are off, unless the user has configured one."""
        return any(isinstance(callback, kind) for callback in callbacks)

    return Trainer(
        accelerator=device,
        devices=1,
        plugins=plugins,
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        logger=list(loggers) or False,
        max_epochs=1,
        check_val_every_n_epoch=None,
        val_check_interval=sys.maxsize,  # the Control callback sets it for each step
        num_sanity_val_steps=0,
        deterministic=execution.deterministic,
        benchmark=not execution.deterministic,  # it tunes convolutions, so it does nothing for a GPT
        inference_mode=False,
        enable_checkpointing=has(Checkpoint),
        enable_progress_bar=has(ProgressBar),
        enable_model_summary=False,
        log_every_n_steps=plan.monitoring.log_every,
        **options,
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and its advice on settings, which the plan has already weighed."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec.*")
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt")  # a callback was dropped
            warnings.filterwarnings("ignore", "GPU available but not used")
            warnings.filterwarnings("ignore", ".*sync_dist=True.*")  # the loss is the same on every rank
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def make_plugins(section: str, entries: Mapping[str, Any], kind: type[T]) -> list[T]:
    """Only classes of that kind are made, so that a stored run's config cannot call just any function."""
    made = []
    for name, entry in entries.items():
        if entry is None:
            continue
        key = f"{section}.{name}"
        arguments = dict(entry) if isinstance(entry, Mapping) else {"_target_": entry}
        if not isinstance(target := arguments.pop("_target_", None), str):
            raise UserError(f"{key} names no class. Add {key}._target_=module.Class.")
        found = _find_class(key, target)
        if not issubclass(found, kind):
            raise UserError(f"{key}: {target} is not a lightning.pytorch {kind.__name__}. Name a subclass.")
        try:
            made.append(found(**arguments))
        except Exception as error:
            cause = one_line(error)
            raise UserError(f"{key}: {target} cannot be made: {cause}. Correct its keys.") from error
    return made


def _find_class(key: str, target: str) -> type:
    # `python -m` has the working folder on its path, and the `gptlab` command does not.
    here, package = str(Path.cwd()), target.partition(".")[0] or "?"
    if here not in sys.path and PathFinder.find_spec(package, [here]):
        sys.path.append(here)
    logging.disable(logging.ERROR)  # Hydra logs what it raises
    try:
        return get_class(target)
    except (ImportError, ValueError) as error:
        cause = one_line(error.__cause__ or error)
        raise UserError(f"{key}: cannot import {target}: {cause}. Check the name, and PYTHONPATH.") from error
    finally:
        logging.disable(logging.NOTSET)
