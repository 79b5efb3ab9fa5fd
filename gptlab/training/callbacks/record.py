"""Finish each logged row, and hand it to the loggers."""

import torch

from gptlab.data.tokens import DataFacts
from gptlab.training.callbacks.base import AfterStep
from gptlab.training.loggers import Dashboard, MetricsFile
from gptlab.training.module import LanguageModel


class Record(AfterStep):
    def __init__(self, module: LanguageModel, data: DataFacts) -> None:
        super().__init__(module)
        self.data = data

    def after_step(self) -> None:
        progress = self.progress
        if progress.row is None:
            return
        if progress.validated and progress.val_loss is not None:
            progress.row["val_loss"] = progress.val_loss
            progress.row["val_bits_per_byte"] = self.data.bits_per_byte(progress.val_loss)
        # For the user's callbacks to monitor. `self.log` would cost a step several times as much.
        self.module.trainer.callback_metrics["train_loss"] = torch.tensor(progress.row["train_loss"])
        for logger in self.module.loggers:
            logger.log_metrics(progress.row, progress.step)
            if isinstance(logger, Dashboard | MetricsFile) and progress.sample is not None:
                logger.log_sample(progress.sample, progress.step)
