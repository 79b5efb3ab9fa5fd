"""End a run early when its validation loss has stopped falling."""

import logging

from gptlab.training.callbacks.base import AfterStep

log = logging.getLogger(__name__)


class Patience(AfterStep):
    def after_step(self) -> None:
        progress, patience = self.progress, self.progress.plan.monitoring.patience
        if not progress.validated or progress.val_part_loss is None:
            return
        if progress.best_loss is None or progress.val_part_loss < progress.best_loss:
            progress.best_loss, progress.stale_validations = progress.val_part_loss, 0
            return
        progress.stale_validations += 1
        if patience and progress.stale_validations >= patience and not progress.last:
            log.info("The validation loss has not fallen in %d validations, so the run ends here.", patience)
            if progress.data.examples:
                progress.last = self.module.trainer.should_stop = True
            else:  # this validation covered only a part, so one more step leads to the whole
                progress.clock_share = 1.0
