"""What follows each step: a validation, an early stop, or a stop for a signal or for divergence."""

import logging
import math
import os
import signal
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import Callback, Trainer

from gptlab.data.batches import Validation
from gptlab.errors import GptlabError
from gptlab.planning.settings import Interval, Plan
from gptlab.processes import catching_stop_signals
from gptlab.runs.checkpoints import EARLY_STOPPING_KEY
from gptlab.training.module import LanguageModule

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10
_SCALE_HALVINGS = 20  # fp16 skips a step for each, on its way down to a loss scale that works


class Trigger:
    """Says when an interval has passed. Ask it once after every step."""

    def __init__(self, interval: Interval, module: LanguageModule) -> None:
        self._interval, self._module = interval, module
        self._fired_at: float | None = None
        self._periods = self._whole_periods()

    def due(self, now: float) -> bool:
        interval, periods = self._interval, self._whole_periods()
        self._fired_at = self._fired_at or now
        due = (
            (interval.steps is not None and self._module.counters.step % interval.steps == 0)
            or (interval.seconds is not None and now - self._fired_at >= interval.seconds)
            or periods > self._periods
        )
        self._periods = periods
        if due:
            self._fired_at = now
        return due

    def _whole_periods(self) -> int:
        return int(self._module.epochs / self._interval.epochs + 1e-9) if self._interval.epochs else 0


class Control(Callback):
    """Comes first, and decides for all ranks alike whether to validate and whether to stop.

    Lightning's own signal handlers save nothing, and exit 0 on SIGTERM. Here a signal only sets a flag.
    """

    def __init__(self, module: LanguageModule, validation: Validation) -> None:
        self.module, self.validation = module, validation
        self.received: list[int] = []  # the signals of this process
        self.stop_signal: int | None = None  # that all ranks know of
        self.validating = False  # whether the step that has just ended is followed by a validation
        self.now = 0.0  # rank zero's clock after that step
        self._handlers, self._began = ExitStack(), 0.0
        self._part_seconds: list[float] = []

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self.received = self._handlers.enter_context(catching_stop_signals(self._on_signal))
        self._trigger = Trigger(self.module.plan.monitoring.validation, self.module)
        if self.module.position.at_end:  # only the last validation is left, which was cut short
            self._schedule_validation(trainer, due=True)

    def on_train_end(self, *_: object) -> None:
        self._handlers.close()

    def on_exception(self, *_: object) -> None:
        self._handlers.close()

    def _on_signal(self, received: list[int]) -> None:
        if len(received) == 1 and self.module.group.is_rank_zero:
            with suppress(OSError):  # not print, which this handler may have interrupted
                os.write(2, b"\nFinishing this step and saving. A second Ctrl-C leaves at once.\n")
        if received[-1] == signal.SIGINT and received.count(signal.SIGINT) > 1:
            raise SystemExit(128 + signal.SIGINT)

    def on_train_batch_start(self, trainer: Any, *_: object) -> None:
        # Lightning numbers what callbacks log from 0, and a run's rows count from 1. So it is given the
        # step's own number, and told for each step whether to log.
        step, plan = self.module.counters.step + 1, self.module.plan
        trainer.fit_loop.epoch_loop._batches_that_stepped = step
        logged = step % plan.monitoring.log_every == 0 or step == plan.length.max_steps
        trainer.log_every_n_steps, self.validating = 1 if logged else sys.maxsize, False

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        # Any rank's signal counts, and rank zero's clock.
        module, position = self.module, self.module.position
        timed = (module.clock.wall_seconds(), position.clock_share, position.at_end)
        offered = timed if module.group.is_rank_zero else [-math.inf] * 3
        number, self.now, position.clock_share, at_end = module.group.max(self._first_signal(), *offered)
        self.stop_signal, position.at_end = int(number) or None, bool(at_end)
        # A validation just before a time limit would be repeated at once, and might overrun it.
        due = self._trigger.due(self.now) and module.group.broadcast(self._has_time_to_validate())
        self._schedule_validation(trainer, due=due or position.at_end)
        if self.stop_signal and not self.validating:
            trainer.limit_val_batches = 0  # Lightning validates whenever it is told to stop
        if position.at_end or self.stop_signal:
            trainer.should_stop = True

    def _schedule_validation(self, trainer: Trainer, *, due: bool) -> None:
        """Lightning offers one fixed interval, so it is set anew for each step."""
        self.validating, trainer.val_check_batch = due, 1 if due else sys.maxsize
        self.validation.whole = self.module.position.at_end and self.module.plan.monitoring.val_whole

    def _has_time_to_validate(self) -> bool:
        clock, share = self.module.clock, self.validation.part_tokens / self.validation.tokens
        return clock.spare_seconds() > 2 * (clock.closing().sample + share * clock.closing().validation)

    def _first_signal(self) -> int:
        return self.received[0] if self.received else 0

    def on_validation_start(self, *_: object) -> None:
        self.module.clock.mark("other")
        self._began = time.perf_counter()
        self.on_validation_batch_end()

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        # The whole split can take longer than a machine waits after SIGTERM.
        self.stop_signal = int(self.module.group.max(self._first_signal())[0]) or None
        self.validation.cancelled = self.stop_signal is not None

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        module = self.module
        self.on_validation_batch_end()
        if module.position.at_end or self.stop_signal:
            trainer.should_stop = True
        module.clock.mark("validation")
        self._part_seconds = [*self._part_seconds[-2:], time.perf_counter() - self._began]
        whole = module.plan.monitoring.val_whole
        parts = self.validation.tokens / self.validation.part_tokens if whole else 1
        module.clock.timed["validation"] = parts * statistics.median_low(self._part_seconds)


class AfterStep(Callback):
    """Calls `after_step` once for each step: after its validation, if it has one."""

    def __init__(self, control: Control) -> None:
        self.control, self.module = control, control.module

    def after_step(self) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if not self.control.validating:
            self.after_step()

    def on_validation_end(self, *_: object, **__: object) -> None:
        if self.control.validating:
            self.after_step()


class EarlyStopping(AfterStep):
    """`train.patience`: end a run whose validation loss has stopped falling."""

    state_key = EARLY_STOPPING_KEY
    best_loss: float | None = None
    stale_validations = 0  # since the best

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "stale_validations": self.stale_validations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        extended = self.module.position.start_step == self.module.counters.step
        self.best_loss = state_dict.get("best_loss")
        self.stale_validations = 0 if extended else state_dict.get("stale_validations", 0)

    def after_step(self) -> None:
        module = self.module
        patience = self.module.plan.monitoring.patience
        loss = self.module.counters.val_part_loss
        if not module.validated or loss is None:
            return
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.stale_validations = loss, 0
            return
        self.stale_validations += 1
        module.clock.more_validations["best"] = 1  # an earlier checkpoint may have to be scored as the result
        if patience and self.stale_validations >= patience and not module.position.at_end:
            log.info("The validation loss has not fallen in %d validations, so the run ends here.", patience)
            if self.control.validation.has_rest:  # one more step leads to a validation on the whole split
                module.position.clock_share = 1.0
            else:
                module.position.at_end = module.trainer.should_stop = True


class UntilLearned(AfterStep):
    """End a run whose task says that there is no more to learn."""

    def after_step(self) -> None:
        module, loss = self.module, self.module.counters.val_loss
        if not module.validated or loss is None or module.position.at_end or self.control.stop_signal:
            return
        with module.uncompiled():
            learned = module.group.is_rank_zero and module.task.has_learned(module.engine, loss)
        module.clock.mark("validation")
        if module.group.broadcast(learned):
            log.info("Every answer comes back, so the run ends here.")
            module.position.at_end = module.trainer.should_stop = True


class EndProperly(AfterStep):
    """When a user's callback stops the Trainer, one more step leads to the last validation and save."""

    def after_step(self) -> None:
        trainer, position = self.module.trainer, self.module.position
        asked = trainer.should_stop and not (position.at_end or self.control.stop_signal)
        if self.module.group.max(asked)[0]:
            trainer.should_stop, position.clock_share = False, 1.0


class Diverged(GptlabError):
    def __init__(self, finding: str, plan: Plan, first_bad_step: int) -> None:
        super().__init__(f"The run diverged: {finding}. {advice(plan)}")
        self.first_bad_step = first_bad_step  # the weights that it ended with were the first to fail


def advice(plan: Plan) -> str:
    or_fp32 = ", or gpu.precision=fp32" if plan.execution.precision == "fp16" else ""
    return f"Try an optim.lr below {plan.optimizer.lr:g}{or_fp32}."


def check_gradients(module: LanguageModule) -> None:
    """Stop a run whose gradients stay non-finite. This waits for the device."""
    streak, step = int(module.optimizer.skipped_in_a_row), module.counters.step
    allowed = MOST_SKIPPED_IN_A_ROW
    if module.plan.execution.precision == "fp16":
        allowed += _SCALE_HALVINGS
    if streak >= allowed:
        finding = f"the gradient was not finite in the {streak} steps up to step {step:,}"
        raise Diverged(finding, module.plan, step - streak)


def check_result(plan: Plan, state: Mapping[str, Any], *, per_token: bool = True) -> None:
    """Fail or warn, if a run has taken all its steps and has not learned from them."""
    step, skipped, val_loss = state["step"], state["skipped_steps"], state["val_loss"] or 0
    if not math.isfinite(val_loss):
        raise Diverged(f"its validation loss is {val_loss}", plan, step - skipped)
    if skipped == step and plan.execution.precision != "fp16":
        raise Diverged("no step had a finite gradient", plan, 0)
    remedy = advice(plan)
    if per_token and val_loss > math.log(plan.model.vocab_size) + 0.5:
        log.warning(
            "The validation loss is worse than guessing. %s If the text is small, train less.", remedy
        )
    # fp16 finds its loss scale by overflowing now and then.
    if skipped > (10 + step / 1000 if plan.execution.precision == "fp16" else 0):
        log.warning("%d of %d steps had a non-finite gradient and were skipped. %s", skipped, step, remedy)
    if plan.length.max_seconds and step == 1 and plan.length.max_steps != 1:
        log.warning("Start-up left time for one step only. Give a longer train.max_time.")
