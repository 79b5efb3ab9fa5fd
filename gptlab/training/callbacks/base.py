"""The moment that most callbacks act at."""

from lightning.pytorch import Callback

from gptlab.training.module import LanguageModel
from gptlab.training.progress import Progress


class AfterStep(Callback):
    """Calls `after_step` once for each step: after its validation, if it has one."""

    def __init__(self, module: LanguageModel) -> None:
        self.module = module
        self.progress: Progress = module.progress

    def after_step(self) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if not self.progress.validating:
            self.after_step()

    def on_validation_end(self, *_: object, **__: object) -> None:
        if self.progress.validating:
            self.after_step()
