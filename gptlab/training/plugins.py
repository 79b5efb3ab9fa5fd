"""The user's own Lightning callbacks and loggers, from `callbacks.*` and `loggers.*`."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from hydra.utils import get_class
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from gptlab.errors import UserError, one_line
from gptlab.training.progress import Progress

T = TypeVar("T", Callback, Logger)


def make_plugins(section: str, entries: Mapping[str, Any], kind: type[T]) -> list[T]:
    """Only classes of that kind are made, so that a stored run's config cannot call just any function."""
    if entries and os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # as `python -m` does, and the `gptlab` command does not  # noqa: PTH109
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
            raise UserError(
                f"{key}: {target} is not a lightning.pytorch {kind.__name__}. Name a subclass of that."
            )
        try:
            made.append(found(**arguments))
        except Exception as error:
            raise UserError(
                f"{key}: {target} cannot be made: {one_line(error)}. Correct its keys."
            ) from error
    return made


def _find_class(key: str, target: str) -> type:
    logging.disable(logging.ERROR)  # Hydra logs what it raises
    try:
        return get_class(target)
    except (ImportError, ValueError) as error:
        cause = one_line(error.__cause__ or error)
        raise UserError(f"{key}: cannot import {target}: {cause}. Check the name, and PYTHONPATH.") from error
    finally:
        logging.disable(logging.NOTSET)


class EndProperly(Callback):
    """When a user's callback stops the Trainer, one more step leads to the last validation and save."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        progress = self.progress
        asked = trainer.should_stop and not (progress.last or progress.stopping)
        if progress.team.most(asked)[0]:
            trainer.should_stop, progress.clock_share = False, 1.0

    on_validation_end = on_train_batch_end
