"""The LightningModule of every task. One Lightning batch is one step, which it cuts into micro-batches."""

import copy
import gc
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.nn.modules.module import _IncompatibleKeys

from gptlab.config.compose import Request
from gptlab.config.options import parse
from gptlab.config.schema import GpuConfig, ParallelConfig, TrainConfig
from gptlab.data.batches import Batch
from gptlab.data.examples.batch import Cut, MicroBatch
from gptlab.datasets.dataset import Dataset
from gptlab.engine.causal_lm import DTYPES, CausalLM
from gptlab.engine.cuda_graphs import RecordingFailed
from gptlab.engine.execution import Execution
from gptlab.errors import UserError, one_line
from gptlab.files import to_json
from gptlab.hardware.detect import detect, is_out_of_memory
from gptlab.model.accelerate import accelerate_optimizer
from gptlab.model_sources import source_for
from gptlab.parallel.group import ALONE, ProcessGroup
from gptlab.parallel.strategy import strategy_for
from gptlab.planning.settings import LENGTH, Plan
from gptlab.runs.checkpoints import CALLBACK_KEYS, DATA_KEY, FORMAT_VERSION, migrate
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import read_entry
from gptlab.runs.record import RunRecord
from gptlab.runs.resume import check_room, is_extended, plan_again
from gptlab.tasks import task_for
from gptlab.tasks.forward import forward_pass, score_on_one_device
from gptlab.tasks.metric_sums import MetricSums, loss_in
from gptlab.tasks.task import Task
from gptlab.training.clock import Clock, Phase
from gptlab.training.counters import (
    COUNTERS,
    POSITION,
    Counters,
    SchedulePosition,
    TokenMean,
    set_loop_counters,
)
from gptlab.training.fast_paths import COMPILED, GRAPHS, FastPaths
from gptlab.training.run_engine import RunEngine
from gptlab.training.self_check import check_fast_paths

log = logging.getLogger(__name__)

_REWARM_STEPS = 20


class LanguageModule(LightningModule):
    """It needs no callback of gptlab's, and saves its own counters, schedule and random state.

    module, data = gptlab.build("model=gpt_nano", "data.path=book.txt", "train.max_steps=30")
    Trainer(max_steps=30).fit(module, datamodule=data)
    """

    def __init__(
        self,
        task: Task[Any, Any],
        model: CausalLM,
        plan: Plan,
        record: RunRecord,
        clock: Clock | None = None,
        group: ProcessGroup = ALONE,
        engine: RunEngine[Any] | None = None,
    ) -> None:
        """`engine` is the one that the task was set up with. Without it, the task waits for a DataModule."""
        super().__init__()
        # Lightning's gradient accumulation weights all micro-batches alike, whatever their number of targets.
        self.automatic_optimization = False
        self.task, self.model, self.plan, self.record, self.group = task, model, plan, record, group
        self.clock = clock or Clock(plan, record.data)
        self.standalone = True  # false where a run's callbacks log the losses and end the training
        self.counters, self.position = Counters(), SchedulePosition()
        self.validated = False  # whether the last step has been validated
        self.train_loss, self.val_loss, self.val_part_loss = TokenMean(), TokenMean(), TokenMean()
        self.step_loss = torch.zeros(())
        self.step_sample: str | None = None  # a text that the task has left for the loggers
        self._metric_sums = {side: MetricSums(task.metrics) for side in ("train", "val")}
        self._saved_tokens = 0  # of the step, by sharing prefixes
        self.engine = engine or RunEngine(task, model, None, record, plan, group)
        self.engine.connect(self._scored, self._timed)
        self.val_figures: dict[str, float] = {}
        self.fast_paths = FastPaths(model, plan)
        self.recording_seconds = 0.0  # of CUDA graphs, inside steps
        self.parallel = strategy_for(plan, group)
        self.parallel.cut(model)
        self._step_ended: float | None = None
        self._step_before_seconds = 0.0
        # Put in place just before the first step, whatever has drawn random numbers by then.
        self._pending: dict[str, Any] = {"cpu_random_state": torch.get_rng_state(), "cuda_random_state": None}

    @property
    def epochs(self) -> float:
        return self.counters.sequences / self.record.data.epoch_sequences(self.plan.seq_len)

    @property
    def finished(self) -> bool:
        return self.position.at_end and self.validated

    # Setting up

    def setup(self, stage: str) -> None:
        """A Trainer of the user's own must suit the plan."""
        trainer, kind = self.trainer, self.plan.hardware.kind
        if trainer.world_size != self.group.size or trainer.strategy.root_device.type != kind:
            raise UserError(
                f"This module is planned for one {kind} device. Give Trainer(accelerator={kind!r}, "
                "devices=1), or build it with another gpu. For several devices, use gptlab.api.train."
            )
        if self.plan.execution.precision == "fp16" and trainer.precision != "16-mixed":
            raise UserError('This module is planned in fp16, which needs Trainer(precision="16-mixed").')
        if self.plan.execution.deterministic and not torch.are_deterministic_algorithms_enabled():
            raise UserError("gpu.deterministic=true needs Trainer(deterministic=True).")
        if stage == "fit" and trainer.max_steps > (steps := self.plan.length.max_steps or math.inf):
            log.warning("The schedule ends at step %d, and so will training. Raise train.max_steps.", steps)
        if self.engine.data is None and (data := self._data_of_trainer()) is not None:
            self.engine.data, self.engine.step = data, self.counters.step
            with self._task_state_kept():
                self.task.setup(self.engine)
            self._metric_sums = {side: MetricSums(self.task.metrics) for side in self._metric_sums}

    def _data_of_trainer(self) -> Dataset | None:
        return getattr(self.trainer.datamodule, "data", None)  # type: ignore[attr-defined]

    @contextmanager
    def _task_state_kept(self) -> Iterator[None]:
        state = copy.deepcopy(self.task.state_dict())
        try:
            yield
        finally:
            self.task.load_state_dict(state)

    def configure_model(self) -> None:
        self.parallel.shard(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = self.parallel.make_optimizer(self.model, DTYPES[self.plan.execution.precision])
        accelerate_optimizer(self.optimizer, self.plan.execution)
        return self.optimizer.inner

    def on_fit_start(self) -> None:
        data, hardware = self._data_of_trainer(), self.plan.hardware
        if data is not None and (hardware.has_cuda_graphs or hardware.kind == "mps"):
            check_fast_paths(self, data)
        elif self.fast_paths.uses(GRAPHS):
            self.fast_paths.turn_off(GRAPHS, "checking them takes gptlab's DataModule")

    def on_train_start(self) -> None:
        stored, self._pending = self._pending, {}
        if "progress" in stored:
            self.optimizer.skipped_steps.fill_(stored["progress"]["skipped_steps"])
            self.optimizer.skipped_in_a_row.fill_(stored["skipped_in_a_row"])
            self.train_loss.update(*(part.to(self.device) for part in stored["unlogged_loss"]))
            self._metric_sums["train"].load_state_dict(stored.get("unlogged_metrics", {}))
        if stored:
            self._restore_random_state([stored, *stored.get("other_ranks", ())])
        self.clock.add("compile", self.fast_paths.check_seconds)
        self.clock.start()
        self.on_train_batch_end()

    def on_train_end(self) -> None:
        self.fast_paths.release_graphs()
        self.engine.release()

    def _restore_random_state(self, states: list[dict[str, Any]]) -> None:
        """Ranks drop different values, unless they share a layer's tensors."""
        group, seed, tensor = self.group, self.plan.seed, self.plan.layout.tensor
        torch.manual_seed(hash((seed, self.counters.step, group.rank // tensor)) if group.size > 1 else seed)
        if group.size in (1, len(states)):  # with another count, each rank starts from that seed
            state = states[group.rank - group.rank % tensor]
            torch.set_rng_state(state["cpu_random_state"].cpu())
            if self.device.type == "cuda" and state["cuda_random_state"] is not None:
                torch.cuda.set_rng_state(state["cuda_random_state"].cpu(), self.device)

    # A step

    def forward(self, *micro_batch: Any, smoothing: float = 0.0) -> Tensor:
        """The summed loss of one micro-batch, and behind it the task's metrics, if it has any."""
        with self.mixed_precision():
            return forward_pass(self.task, self.model, micro_batch, smoothing)

    def training_step(self, batch: Batch) -> Tensor:
        self.clock.mark("other")
        batch = self.prepared(batch)
        loss_terms = batch.loss_terms
        if isinstance(loss_terms, int):  # a copy from the host would wait for the device
            loss_terms = torch.full((), loss_terms, device=self.device)
        weight = 1 / loss_terms.clamp(min=1)
        result = self._with_fallbacks(self._accumulate, batch, weight)
        self._metric_sums["train"].add(result, batch.figures)
        loss, terms = self._shown_loss(batch, result, loss_terms)
        self.train_loss.update(loss, terms)
        self.step_loss = loss / max(1, terms) if isinstance(terms, int) else loss * weight
        self.step_sample = batch.sample
        self.clock.mark("forward_backward")
        self.position.lr_share = self._next_lr_share()
        self.optimizer.set_lr_share(self.position.lr_share)
        with self.full_precision():
            self.optimizers().step()  # type: ignore[union-attr]  # through Lightning, which owns the loss scale
        self.clock.mark("optimizer")
        self.advance(batch)
        if self.standalone:
            self.log("train_loss", self.step_loss, prog_bar=True, batch_size=batch.sequences)
        return self.step_loss

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        self.optimizer.set_lr_share(self._next_lr_share())  # which LearningRateMonitor reads before the step
        if self.standalone and self.position.at_end:
            self.trainer.should_stop = True

    def prepared(self, batch: Batch) -> Batch:
        self.engine.step, self.engine.share_done = self.counters.step, self.share_done()
        return self.task.prepare_batch(batch, self.engine)

    def rehearsed(self, batch: Batch) -> Batch:
        """As `prepared`, for the check of the fast paths, which must leave no trace in the run."""
        self.engine.rehearsing = True
        try:
            with self._task_state_kept():
                return self.prepared(batch)
        finally:
            self.engine.rehearsing = False

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        yield
        self.clock.mark(cast(Phase, phase) if self.training else "validation")

    def _shown_loss(
        self, batch: Batch, result: Tensor, loss_terms: Tensor | int
    ) -> tuple[Tensor, Tensor | int]:
        """The sum that a run logs and compares checkpoints by, and what it is divided by."""
        for metric in self.task.metrics:
            if metric.is_objective:
                total, terms = batch.figures[metric.name]
                return torch.full((), -total, device=self.device), terms
        return loss_in(result), loss_terms

    def take_figures(self, side: str) -> dict[str, float]:
        """The task's metrics since the last call. This waits for the device."""
        means = self._metric_sums[side].take()
        measured = (metric for metric in self.task.metrics if metric.name in means)
        return {
            metric.val_key if side == "val" else metric.train_key: means[metric.name] for metric in measured
        }

    def _accumulate(self, batch: Batch, weight: Tensor) -> Tensor:
        """Leave the gradient of the step's mean loss in the parameters, and return the summed loss."""
        self.fast_paths.restore_gradients()
        self.optimizer.zero_grad()
        graphs = self.fast_paths.graphs
        run = graphs.micro_batch if graphs else self.forward_and_backward
        recorded_before = graphs.micro_batch.recording_seconds if graphs else 0.0
        with nullcontext() if self.fast_paths.uses(COMPILED) else self.uncompiled():
            micro_batches, self._saved_tokens = self._cut(batch)
            loss = self.parallel.accumulate(run, micro_batches, weight)
        if graphs and (seconds := graphs.micro_batch.recording_seconds - recorded_before):
            self.recording_seconds += seconds
            self.clock.add("compile", seconds)
            self.clock.add("forward_backward", -seconds)
        return loss

    def micro_batches(self, batch: Batch) -> list[MicroBatch]:
        """This rank's part of a batch that has been prepared."""
        return self._cut(batch).micro_batches

    def _cut(self, batch: Batch) -> Cut:
        size, ranks = self.plan.execution.micro_batch_size, self.plan.layout.data_ranks
        return batch.cut(self.model, size, self.parallel.data_rank, ranks)

    def forward_and_backward(self, weight: Tensor, *micro_batch: Any) -> Tensor:
        loss = self.parallel.wrapped(self)(*micro_batch, smoothing=self.plan.label_smoothing)
        with self.full_precision():
            self.manual_backward(loss_in(loss) * weight)
        return loss.detach()

    def _with_fallbacks(self, work: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Repeat `work` from its start, in a lighter way each time, until it gets through."""
        while True:
            try:
                return work(*arguments)
            except (RuntimeError, MemoryError, FailOnRecompileLimitHit) as error:
                # Other ranks would be left waiting in the middle of an exchange.
                alone = self.plan.layout.strategy == "single"
                lighter = self.plan.lighter_execution() if alone and is_out_of_memory(error) else None
                failed = _failed_path(error)
                if not lighter and (is_out_of_memory(error) or not (failed and self.fast_paths.uses(failed))):
                    raise
                cause = one_line(error)[:200]
            # Only out here has the traceback let go of the failed micro-batch's tensors.
            if lighter:
                self._lighten(lighter)
            elif failed:
                self.fast_paths.turn_off(failed, f"it failed with: {cause}")

    def _lighten(self, execution: Execution) -> None:
        self.plan = self.plan.with_execution(execution, "after running out of memory")
        self.record = self.record.following(self.plan, self.record.config)
        self.counters.memory_retries += 1
        self.model.gradient_checkpointing = execution.gradient_checkpointing
        self.model.use_tiles(execution.mlp_tile_tokens)
        if self.fast_paths.uses(GRAPHS):
            self.fast_paths.switch(GRAPHS, "the memory ran out")
        if execution.compile:
            torch.compiler.reset()  # the old shapes would count against the limit on recompiles
        gc.collect()
        torch.cuda.empty_cache()
        savings = ", with gradient checkpointing" if execution.gradient_checkpointing else ""
        if execution.mlp_tile_tokens:
            savings += f", with gpu.mlp_tile={execution.mlp_tile_tokens}"
        log.warning(
            "Out of memory at step %d, so it is repeated with gpu.batch_size=%d and gpu.accumulation=%d%s. "
            "What is learned does not change.",
            self.counters.step + 1 if self.training else self.counters.step,
            execution.micro_batch_size,
            self.plan.accumulation,
            savings,
        )

    def mixed_precision(self) -> AbstractContextManager[object]:
        """DeepSpeed and a stock Trainer leave the plan's precision to the module."""
        if self.plan.execution.precision == "bf16" and not torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        return nullcontext()

    def full_precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, enabled=False)

    def uncompiled(self) -> AbstractContextManager[object]:
        """Validation and sampling are too short to repay compiling their own graphs."""
        return torch.compiler.set_stance("force_eager") if self.plan.execution.compile else nullcontext()

    def without_new_compiling(self) -> AbstractContextManager[object]:
        """For recording a CUDA graph. What no compiled graph serves runs uncompiled."""
        compiled = self.fast_paths.uses(COMPILED)
        return torch.compiler.set_stance("eager_on_recompile") if compiled else nullcontext()

    # The learning rate's schedule

    def advance(self, batch: Batch) -> None:
        self.counters.step += 1
        self.counters.sequences += batch.sequences
        self.counters.tokens += batch.tokens
        self.counters.saved_tokens += self._saved_tokens
        if self.plan.length.max_seconds:
            self._follow_clock(batch.tokens)
        self.position.at_end, self.validated = self.share_done() >= 1, False

    def share_done(self) -> float:
        """The share of the schedule that is used up, by the steps or by the clock."""
        steps, first = self.plan.length.max_steps, self.position.start_step
        by_steps = (self.counters.step - first) / (steps - first) if steps else 0.0
        return max(self.position.clock_share, by_steps)

    def _next_lr_share(self) -> float:
        schedule, first = self.plan.schedule, self.position.start_step
        if first:  # a short run's warm-up is too abrupt for weights that have settled
            rewarm = min(_REWARM_STEPS, ((self.plan.length.max_steps or 2**62) - first) // 5)
            schedule = replace(schedule, warmup_steps=max(schedule.warmup_steps, rewarm))
        return schedule.rate(self.counters.step - first, self.share_done(), self.position.start_lr_share)

    def _follow_clock(self, step_tokens: int) -> None:
        """Spread what is left of the schedule over the time that is left, so that it never runs backwards."""
        now, spare, position = self.clock.wall_seconds(), self.clock.spare_seconds(), self.position
        passed = 0.0 if self._step_ended is None else now - self._step_ended
        # The shorter of the last two, since one may have held a validation or a save.
        recent = min(passed, self._step_before_seconds)
        if spare <= max(recent, step_tokens / (self.clock.tokens_per_second or math.inf)):
            position.clock_share = 1.0
        else:  # start-up and compiling use up time, but none of the schedule
            position.clock_share += (1 - position.clock_share) * passed / (passed + spare)
        self._step_ended, self._step_before_seconds = now, passed

    # Validation

    def validation_step(self, batch: Batch) -> None:
        batch = self.prepared(batch)
        result = self._scored(batch)
        self._metric_sums["val"].add(result, batch.figures)
        loss, terms = self._shown_loss(batch, result, batch.loss_terms)
        self.val_loss.update(loss, terms)
        if batch.in_part:
            self.val_part_loss.update(loss, terms)

    @torch.no_grad()
    def _scored(self, batch: Batch) -> Tensor:
        """What `forward` gives, with no smoothing, summed over a prepared batch on all ranks."""

        def score() -> Tensor:
            graphs = self.fast_paths.graphs
            return self.parallel.score((graphs and graphs.score) or self, self.micro_batches(batch))

        with self.uncompiled():
            return self._with_fallbacks(score)

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Batch], *, alone: bool = False) -> float:
        """Outside Lightning's loop, in eval mode. `alone` is for rank zero, once the others have ended."""
        mean, size = TokenMean().to(self.device), self.plan.execution.micro_batch_size
        for batch in batches:
            with nullcontext() if alone else self.trainer.precision_plugin.forward_context():
                prepared = self.prepared(batch.to(self.device))
                if alone:
                    with self.uncompiled(), self.mixed_precision():
                        result = score_on_one_device(self.task, self.model, size, prepared)
                else:
                    result = self._scored(prepared)
            mean.update(*self._shown_loss(prepared, result, prepared.loss_terms))
        return mean.take()

    def on_validation_epoch_end(self) -> None:
        loss, part_loss = self.val_loss.take(), self.val_part_loss.take()
        self.val_figures = self.take_figures("val")
        if not (self.trainer.sanity_checking or getattr(self.trainer.val_dataloaders, "cut_short", False)):
            self.validated, self.counters.val_loss, self.counters.val_part_loss = True, loss, part_loss
            self.log("val_loss", loss, prog_bar=True, logger=None if self.standalone else False)

    def on_validation_model_zero_grad(self) -> None:
        """Lightning would free the gradients, and the next step would have to make them again."""

    # Checkpoints

    def progress(self) -> dict[str, Any]:
        """How far training has come, in plain containers, which load with weights_only=True."""
        return {
            **COUNTERS.dump(self.counters),
            **POSITION.dump(self.position),
            **self.clock.state_dict(),
            "finished": self.finished,
            "length": LENGTH.dump(self.plan.length),
            "skipped_steps": int(self._optimizer_count("skipped_steps")),
        }

    def _optimizer_count(self, name: str) -> Any:
        return getattr(self.optimizer, name) if hasattr(self, "optimizer") else 0  # only `fit` makes one

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        cuda_state = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        random_state = {"cpu_random_state": torch.get_rng_state(), "cuda_random_state": cuda_state}
        random_states = self.group.gather(random_state)
        checkpoint["gptlab"] = {
            **checkpoint.get("gptlab", {}),  # from the callbacks
            "format_version": FORMAT_VERSION,
            "record": to_json(self.record.to_dict()),
            "shape": self.plan.model.to_dict(),
            "start_token": self.record.data.start_token,
            "progress": self.progress(),
            "skipped_in_a_row": int(self._optimizer_count("skipped_in_a_row")),
            "unlogged_loss": [self.train_loss.loss_sum, self.train_loss.tokens],
            "unlogged_metrics": self._metric_sums["train"].state_dict(),
            "task": self.task.state_dict(),
            "first_weights": self.engine.first_weights,
            **random_states[0],
            "other_ranks": random_states[1:],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning goes on reading `checkpoint` after this, so what is changed here counts."""
        self._pending = migrate(checkpoint, Path("The checkpoint"))["gptlab"]
        self._load_task_state(self._pending)
        progress = self._pending["progress"]
        self.clock.load_state_dict(progress)
        self.counters, self.position = COUNTERS.load(progress), POSITION.load(progress)
        self.validated = progress["finished"]
        if is_extended(self.plan, progress):
            check_room(self.plan, progress)
            step, share = self.counters.step, self.position.lr_share
            self.position = SchedulePosition(start_step=step, start_lr_share=share)
        if DATA_KEY in checkpoint:
            validating = self.position.at_end and not (self.validated or self.standalone)
            set_loop_counters(checkpoint["loops"]["fit_loop"], self.counters.step, validating=validating)
        for key in CALLBACK_KEYS if self.standalone else ():  # gptlab's, which a stock Trainer lacks
            checkpoint.get("callbacks", {}).pop(key, None)

    def _load_task_state(self, stored: Mapping[str, Any]) -> None:
        self.engine.first_weights = stored.get("first_weights")
        if "task" in stored:
            self.task.load_state_dict(stored["task"])

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        self.model.load_weights(state_dict)
        return _IncompatibleKeys([], [])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, map_location: Any = None, **_: Any) -> Self:  # type: ignore[override]
        """Any checkpoint of gptlab's, planned anew for one device of this machine. It needs no data."""
        path = Path(checkpoint_path)
        checkpoint, run = read_entry(path), RunFolder(path.absolute().parent.parent)
        stored = checkpoint["gptlab"].get("record")  # format 1 leaves it to the run's folder
        record = RunRecord.from_dict(json.loads(stored), path) if stored else run.record()
        named = isinstance(map_location, str | torch.device)
        gpu = parse(GpuConfig, {"device": torch.device(map_location).type} if named else {})
        config, task = replace(record.config, parallel=ParallelConfig()), task_for(record.config)
        asked = parse(TrainConfig, record.requested).gpu
        config = replace(config, gpu=asked if gpu.device in ("auto", record.config.gpu.device) else gpu)
        source = source_for(record.config)
        shape = source.stored_shape(checkpoint["gptlab"]["shape"])
        plan = plan_again(Request(config), detect(config.gpu), task, shape, record, None)
        model = source.build(record, plan, run if run.has_begun else None, None, exact=task.has_reference)
        module = cls(task, model, plan, record)
        module.load_state_dict(checkpoint["state_dict"])
        module._load_task_state(checkpoint["gptlab"])
        module.counters = COUNTERS.load(checkpoint["gptlab"]["progress"])
        return module.to(plan.hardware.kind)


def _failed_path(error: BaseException) -> str | None:
    """The fast path that an error comes from, if it is one that a step can do without."""
    if isinstance(error, RecordingFailed):
        return GRAPHS
    return COMPILED if isinstance(error, TorchDynamoException | FailOnRecompileLimitHit) else None
