"""The LightningModule. One Lightning batch is one whole step, which it cuts into forward passes."""

import gc
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from gptlab.data.batches import ValidationBatch
from gptlab.data.examples import ExampleBatch
from gptlab.hardware.meters import is_out_of_memory
from gptlab.hf.tunable import Tunable
from gptlab.hf.weights import put_trained_weights
from gptlab.model.gpt import GPT
from gptlab.model.loss import IGNORE, ChunkedLoss
from gptlab.parallel.choosing import engine_for
from gptlab.parallel.engine import Part
from gptlab.planning.settings import Execution, Plan
from gptlab.runs import checkpoint_file
from gptlab.training.accelerate import DTYPES, accelerate, accelerate_optimizer
from gptlab.training.metrics import TokenMean
from gptlab.training.progress import Progress
from gptlab.training.replay import Replay

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    inputs: Tensor  # (sequences, time)
    targets: Tensor  # the same; IGNORE where there is no loss


class LanguageModel(LightningModule):
    def __init__(self, model: GPT | Tunable, progress: Progress) -> None:
        super().__init__()
        # Lightning's accumulation weights all passes alike, whatever their number of targets.
        self.automatic_optimization = False
        self.model, self.progress, self.start_token = model, progress, progress.data.start_token
        self.loss = ChunkedLoss(model.shape.vocab_size, self.plan.execution.loss_chunk_tokens)
        self.train_loss, self.val_loss, self.val_part_loss = TokenMean(), TokenMean(), TokenMean()
        self.step_loss = torch.zeros(())
        self.compile_failed = False
        self.replay: Replay | None = None
        self._run_pass: Callable[..., Tensor] = self._forward_and_backward
        self.engine = engine_for(self.plan, progress.team)
        self.engine.cut(model)
        if isinstance(model, GPT):
            accelerate(model, self.loss, self.plan.execution, self.plan.hardware.kind)

    @property
    def plan(self) -> Plan:
        return self.progress.plan

    def configure_model(self) -> None:
        self.engine.shard(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = self.engine.make_optimizer(self.model, DTYPES[self.plan.execution.precision])
        accelerate_optimizer(self.optimizer, self.plan.execution)
        if self.plan.execution.cuda_graphs:
            self.replay = Replay()
            self._run_pass = self.replay.wrap(self._forward_and_backward)
            self.optimizer.update = self.replay.wrap(self.optimizer.update)
        return self.engine.for_lightning(self.optimizer)

    def forward(self, *part: Any, smoothing: float = 0.0) -> Tensor:
        """The summed loss of one pass: inputs and targets, or a pack of examples."""
        with self.engine.autocast():
            if not isinstance(self.model, GPT):
                return self.model(part[0], self.loss, smoothing)
            # The end-of-text token opens the next document, as it does in an empty prompt.
            (inputs, targets), border = part, self.plan.border_token
            hidden = self.model(inputs, borders=None if border is None else inputs == border)
            return self.loss(hidden, self.model.output_weight, targets, smoothing)

    def training_step(self, batch: Batch | ExampleBatch) -> None:
        progress = self.progress
        if progress.unfinished_row:  # every step is taken, and only the last validation is left
            progress.last = True
            return
        progress.stopwatch.mark("other")
        if isinstance(batch, ExampleBatch):
            targets = torch.full((), batch.targets, device=self.device)
            sequences, tokens = len(batch.examples), batch.tokens
        else:
            targets, sequences, tokens = (
                (batch.targets != IGNORE).sum(),
                len(batch.inputs),
                batch.inputs.numel(),
            )
        weight = 1 / targets.clamp(min=1)
        loss = self._with_fallbacks(self._accumulate, batch, weight)
        self.train_loss.update(loss, targets)
        self.step_loss = loss * weight
        progress.stopwatch.mark("forward_backward")
        progress.rate = progress.next_rate()
        self.optimizer.set_rate(progress.rate)
        with self.full_precision():
            self.engine.step(self)
        progress.stopwatch.mark("optimizer")
        progress.advance(sequences, tokens)

    def _accumulate(self, batch: Batch | ExampleBatch, weight: Tensor) -> Tensor:
        """Leave the gradient of the step's mean loss in the parameters, and return the summed loss."""
        self.optimizer.zero_grad()
        with self.uncompiled() if self.compile_failed else nullcontext():
            return self.engine.accumulate(self._run_pass, self._passes(batch), weight)

    def _passes(self, batch: Batch | ExampleBatch) -> Iterable[Part]:
        size = self.plan.execution.batch_size
        if isinstance(batch, ExampleBatch):
            assert isinstance(self.model, Tunable)
            return ((pack,) for pack in self.engine.example_passes(self.model, batch, size))
        return self.engine.token_passes(batch.inputs, batch.targets, size)

    def _with_fallbacks(self, work: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Repeat `work` from its start, in a lighter way each time, until it gets through."""
        while True:
            try:
                return work(*arguments)
            except (RuntimeError, MemoryError, FailOnRecompileLimitHit) as error:
                # Other ranks would be left waiting in the middle of an exchange.
                alone = self.plan.layout.strategy == "single"
                lighter = self.plan.execution.lighter() if alone and is_out_of_memory(error) else None
                compiling = isinstance(error, TorchDynamoException | FailOnRecompileLimitHit)
                if not lighter and (self.compile_failed or not compiling or is_out_of_memory(error)):
                    raise
                cause = (str(error).strip().splitlines() or [""])[0]
            # Only out here has the traceback let go of the failed pass's tensors.
            if lighter:
                self._lighten(lighter)
            else:
                self.compile_failed = True
                log.warning("Compiling failed, so the run goes on without it: %s", cause)

    def _lighten(self, execution: Execution) -> None:
        progress = self.progress
        progress.plan = replace(self.plan, execution=execution)
        progress.memory_retries += 1
        self.model.recompute = execution.recompute
        if self.replay:
            self.replay.abandon()
        if execution.compile:
            torch.compiler.reset()  # the old shapes would count against the limit on recompiles
        gc.collect()
        torch.cuda.empty_cache()
        log.warning(
            "Out of memory at step %d, so it is repeated with gpu.batch_size=%d and gpu.accumulation=%d%s. "
            "What is learned does not change.",
            progress.step + self.training,
            execution.batch_size,
            self.plan.accumulation,
            ", with recompute" * execution.recompute,
        )

    def _forward_and_backward(self, weight: Tensor, *part: Any) -> Tensor:
        loss = self.engine.wrapped(self)(*part, smoothing=self.plan.label_smoothing)
        with self.full_precision():
            self.manual_backward(loss * weight)
        return loss.detach()

    def validation_step(self, batch: ValidationBatch | ExampleBatch) -> None:
        if isinstance(batch, ExampleBatch):
            loss, targets, in_part = self.score(batch), batch.targets, True
        else:
            windows = Batch(batch.windows[:, :-1], batch.windows[:, 1:])
            loss, targets, in_part = self.score(windows), windows.targets.numel(), batch.in_part
        self.val_loss.update(loss, targets)
        if in_part:
            self.val_part_loss.update(loss, targets)

    def score(self, batch: Batch | ExampleBatch) -> Tensor:
        """The summed loss, never smoothed."""
        with self.uncompiled():
            return self._with_fallbacks(lambda: self.engine.score(self, self._passes(batch)))

    def on_validation_epoch_end(self) -> None:
        progress, loss, part_loss = self.progress, self.val_loss.take(), self.val_part_loss.take()
        if progress.validated:
            progress.val_loss, progress.val_part_loss = loss, part_loss
            self.log("val_loss", loss, logger=False)  # for Lightning's own callbacks

    def on_validation_model_zero_grad(self) -> None:
        """Lightning would free the gradients, whose addresses a CUDA graph holds."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = self.progress
        progress.skipped_steps = int(self.optimizer.skipped_steps)
        checkpoint["global_step"] = progress.step  # Lightning counts from the last resume
        cuda_state = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        random_states = progress.team.gather(
            {"cpu_random_state": torch.get_rng_state(), "cuda_random_state": cuda_state}
        )
        # Plain containers only, so that the file loads with weights_only=True.
        checkpoint["gptlab"] = {
            "format_version": checkpoint_file.FORMAT_VERSION,
            "shape": asdict(self.model.shape),
            "start_token": self.start_token,
            "progress": progress.state(),
            "skipped_in_a_row": int(self.optimizer.skipped_in_a_row),
            "unlogged_loss": [self.train_loss.loss_sum, self.train_loss.tokens],
            **random_states[0],
            "other_ranks": random_states[1:],
        }

    def full_precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, enabled=False)

    def uncompiled(self) -> AbstractContextManager[object]:
        """Validation and sampling are too short to repay compiling their own graphs."""
        return torch.compiler.set_stance("force_eager") if self.plan.execution.compile else nullcontext()


def build_module(
    progress: Progress, state_dict: Mapping[str, Tensor] | None = None, base: Tunable | None = None
) -> LanguageModel:
    torch.manual_seed(progress.plan.seed)
    if base is not None:
        if state_dict:
            put_trained_weights(base.network, state_dict)
        return _with_own_dropout(LanguageModel(base, progress))
    model = GPT(progress.plan.model)  # on the CPU, so that a seed gives the same weights on every device
    if state_dict:
        weights = {name.removeprefix("model."): tensor for name, tensor in state_dict.items()}
        if model.positions is not None:  # a new run may have a shorter context
            weights["positions.weight"] = weights["positions.weight"][: model.shape.context]
        model.load_state_dict(weights)
    return _with_own_dropout(LanguageModel(model, progress))


def _with_own_dropout(module: LanguageModel) -> LanguageModel:
    """Ranks drop different values, unless they share a layer's tensors."""
    progress, layout = module.progress, module.plan.layout
    if layout.ranks > 1:
        torch.manual_seed(hash((module.plan.seed, progress.step, progress.team.rank // layout.tensor)))
    return module
