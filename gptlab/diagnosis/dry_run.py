"""A dry run: time a few real steps of a plan, through the same module, loader and Trainer as a run."""

import gc
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer

from gptlab.config.schema import TrainConfig
from gptlab.planning.settings import Length, Plan
from gptlab.runs.record import RunRecord
from gptlab.training.callbacks.metrics import UNSTEADY_STEPS
from gptlab.training.clock import Phase
from gptlab.training.run import assemble
from gptlab.training.trainer import make_trainer, quiet_lightning

STEADY_SECONDS = 3.0
FEWEST_STEADY_STEPS = 3
LONGEST_STEP_SECONDS = 1.5
_FEWEST_TOKENS = 1024  # in a micro-batch that was cut down, so that its matrix products stay efficient


class Timing(NamedTuple):
    tokens_per_second: float
    warm_up_seconds: float  # what the first steps took beyond the others: compiling, mostly
    steps: int
    scaled: bool  # whether a part of the step was timed, and the rest worked out from it
    ran_out_of_memory: bool


def dry_run(config: TrainConfig, plan: Plan, data: Any, *, whole_micro_batches: bool = False) -> Timing:
    # A GPU's speed depends too much on the micro-batch's size, and its memory is worth trying.
    small = _cut_down(plan, whole_micro_batches=whole_micro_batches or plan.hardware.kind == "cuda")
    record = RunRecord(id="", requested={}, settled={}, data=data.facts).following(small, config)
    module, datamodule = assemble(record, small, data)
    module.standalone, timer, counters = False, _Timer(), module.counters
    with quiet_lightning():
        trainer = make_trainer(small, [timer], limit_val_batches=0)
        trainer.fit(module, datamodule=datamodule)
    del module, datamodule, trainer
    gc.collect()
    torch.cuda.empty_cache()

    whole, part = plan.step_time(), small.step_time()
    scales: dict[Phase, float] = {
        "forward_backward": whole.micro_batch_seconds / part.micro_batch_seconds,
        "optimizer": whole.optimizer_seconds / part.optimizer_seconds,
    }
    steps = counters.step - UNSTEADY_STEPS
    each = {phase: (seconds - timer.unsteady[phase]) / steps for phase, seconds in timer.ended.items()}
    step_seconds = sum(seconds * scales.get(phase, 1) for phase, seconds in each.items())
    return Timing(
        tokens_per_second=plan.global_batch_size * plan.seq_len / step_seconds,
        warm_up_seconds=max(0.0, sum(timer.unsteady.values()) - UNSTEADY_STEPS * sum(each.values())),
        steps=steps,
        scaled=whole != part,
        ran_out_of_memory=counters.memory_retries > 0,
    )


def _cut_down(plan: Plan, *, whole_micro_batches: bool) -> Plan:
    """A long step loses micro-batches first, then sequences of its only one, then layers."""
    plan = replace(plan, length=Length(max_steps=None, max_sequences=None, max_seconds=None))
    while plan.step_time().seconds > LONGEST_STEP_SECONDS:
        size = plan.execution.micro_batch_size
        if plan.accumulation > 1:
            plan = replace(plan, global_batch_size=plan.accumulation // 2 * size)
        elif not whole_micro_batches and size // 2 * plan.seq_len >= _FEWEST_TOKENS:
            halved = replace(plan.execution, micro_batch_size=size // 2)
            plan = replace(plan, global_batch_size=size // 2, execution=halved)
        elif plan.model.n_layer > 1 and plan.hardware.kind != "cuda":
            plan = replace(plan, model=replace(plan.model, n_layer=plan.model.n_layer // 2))
        else:
            break
    return plan


class _Timer(Callback):
    def __init__(self) -> None:
        self.unsteady: dict[Phase, float] = {}
        self.ended: dict[Phase, float] = {}
        self._steady_from = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        if module.counters.step == UNSTEADY_STEPS:
            self.unsteady, self._steady_from = module.clock.read(), time.monotonic()
        enough = module.counters.step >= UNSTEADY_STEPS + FEWEST_STEADY_STEPS
        if enough and time.monotonic() - self._steady_from > STEADY_SECONDS:
            self.ended, trainer.should_stop = module.clock.read(), True
