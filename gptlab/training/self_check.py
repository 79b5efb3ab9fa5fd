"""Before a GPU's first step, each fast path's loss and gradient are compared with those of the plain code.

A path that fails, disagrees or is slower is turned off with a notice. The weights, the optimizer's state and
the random numbers are left as they were.
"""

import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from gptlab.data.batches import Batch
from gptlab.data.examples.batch import MicroBatch
from gptlab.data.examples.packing import Pack
from gptlab.data.examples.store import Tokens
from gptlab.engine import cuda_graphs
from gptlab.engine.causal_lm import UNCHECKED, CausalLM
from gptlab.engine.cuda_graphs import Replayed
from gptlab.errors import one_line
from gptlab.hardware.detect import is_out_of_memory, synchronize
from gptlab.optim.rules import rule_for
from gptlab.parallel.group import ProcessGroup
from gptlab.planning.settings import Plan
from gptlab.runs.record import RunRecord
from gptlab.training.fast_paths import COMPILED, GRAPHS, KEYS, FastPaths, StepGraphs

log = logging.getLogger(__name__)


class _Tolerance(NamedTuple):
    """The most that a result may differ by, as a share of its norm."""

    loss: float
    gradient: float


# Other kernels round in other places, which moves a real model's 16-bit gradient by several percent. A wrong
# kernel moves it by far more.
_KERNEL_TOLERANCES = {
    "fp32": _Tolerance(loss=0.002, gradient=0.02),
    "bf16": _Tolerance(loss=0.02, gradient=0.25),
    "fp16": _Tolerance(loss=0.02, gradient=0.25),
}
# A graph runs the same kernels, but attention adds up its gradients in no fixed order.
_GRAPH_TOLERANCE = _Tolerance(loss=0.001, gradient=0.05)
_SLOWER = 1.1  # a smaller ratio is within the noise of so short a timing
_PROBE_TOKENS = 1024
_PROBE_START = 8  # the tokens that a shortened example keeps from its start
_SAMPLED_VALUES = 2**22  # of a gradient, since a copy of all of it may not fit
_TIMED_PASSES, _TIMED_SECONDS = 3, 0.2
_FP16_SCALE = 64  # for a mean loss, whose gradient then neither vanishes nor overflows
_FIRST_LOSS_SCALE = 2**16  # GradScaler's


class CheckedModule(Protocol):
    """What the check uses of `LanguageModule`."""

    model: CausalLM
    plan: Plan
    record: RunRecord
    group: ProcessGroup
    fast_paths: FastPaths
    optimizer: Any
    training: bool

    @property
    def device(self) -> torch.device: ...
    @property
    def trainer(self) -> Trainer: ...
    def train(self, mode: bool = True) -> Self: ...
    def zero_grad(self, set_to_none: bool = True) -> None: ...
    def rehearsed(self, batch: Batch) -> Batch: ...
    def micro_batches(self, batch: Batch) -> list[MicroBatch]: ...
    def forward(self, *micro_batch: Any) -> Tensor: ...
    def forward_and_backward(self, weight: Tensor, *micro_batch: Any) -> Tensor: ...
    def mixed_precision(self) -> AbstractContextManager[object]: ...
    def full_precision(self) -> AbstractContextManager[object]: ...
    def uncompiled(self) -> AbstractContextManager[object]: ...
    def without_new_compiling(self) -> AbstractContextManager[object]: ...


class Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor  # a sample of it
    moments: Tensor | None = None  # a sample of the optimizer's state after its step
    seconds: float | None = None  # of one pass, if that was timed


def check_fast_paths(module: CheckedModule, data: Any) -> None:
    """Call this before Lightning loads the optimizer's state, which the check resets."""
    began, training = time.perf_counter(), module.training
    gc.collect()  # freed later, an earlier run's graphs would take cuBLAS's workspace with them
    devices = [module.device] if module.device.type == "cuda" else []
    with torch.random.fork_rng(devices), module.trainer.precision_plugin.forward_context():
        if module.model.fast_paths() and module.plan.layout.strategy in ("single", "ddp"):
            _LayerCheck(module, data.train).run()
        if module.fast_paths.uses(GRAPHS):
            _check_graphs(module.train(), data)
    module.train(training)
    module.zero_grad(set_to_none=module.fast_paths.graphs is None)
    synchronize(module.device)
    module.fast_paths.check_seconds = time.perf_counter() - began


class _LayerCheck:
    """Turns a fine-tune's kernels on one by one. Each time, the result must stay the same."""

    def __init__(self, module: CheckedModule, examples: Sequence[Tokens]) -> None:
        self._module, self._paths = module, module.fast_paths
        self._model, self._cannot_record = module.model, False
        size = module.plan.execution.micro_batch_size
        # The plain code takes more memory for a token than the plan has counted.
        tokens = min(_PROBE_TOKENS, self._model.spec.micro_batch_tokens(size) // 2)
        self._pack: Pack = next(self._model.packs(_probe_examples(examples, tokens), size))

    def run(self) -> None:
        module, paths = self._module, self._paths
        before = {
            name: why for name, why in paths.why_off().items() if why in (None, UNCHECKED) and name != GRAPHS
        }
        module.train(not self._model.has_dropout)  # other kernels would drop other values
        for name in before:
            paths.switch(name, UNCHECKED)
        with _zeros_filled(module):
            plain, problem = self._attempt(None)
            if problem := self._on_any_rank(problem):
                log.warning("The fast paths are not checked, since their plain twin cannot run: %s.", problem)
                for name, why in before.items():
                    paths.switch(name, why)
                return
            for name in before:
                paths.switch(name, None)
                outcome, problem = self._attempt(name)
                if outcome and plain:
                    tolerance = _KERNEL_TOLERANCES[module.plan.execution.precision]
                    problem = _problem_with(module, name, outcome, plain, tolerance)
                if problem := self._on_any_rank(problem):
                    paths.turn_off(name, problem)
                elif outcome and plain:  # the next path must not be slower than this one
                    plain = plain._replace(seconds=outcome.seconds)

    def _on_any_rank(self, problem: str | None) -> str | None:
        """A problem on one rank counts on all, since they must split a step in the same way."""
        (failed,) = self._module.group.max(problem is not None)
        return (problem or "it failed the check on another device") if failed else None

    def _attempt(self, name: str | None) -> tuple[Outcome | None, str | None]:
        """The outcome with the paths that are on now, or why there is none. `name` is the newest of them."""
        module, model = self._module, self._model
        size = module.plan.execution.micro_batch_size
        replays = self._paths.uses(GRAPHS) and not model.prepare_for_graphs(size)
        try:
            with nullcontext() if self._paths.uses(COMPILED) else module.uncompiled():
                pack = model.placed(self._pack)
                replayed = Replayed(self._pass, cuda_graphs.Recorder()) if replays else None
                module.zero_grad(set_to_none=False)
                loss = self._pass(pack) if replayed is None else replayed.warm_up(pack)
                outcome = Outcome(loss, _gradient_sample(module))
                if name is None and not outcome.gradient.isfinite().all():
                    return None, "its gradient is not finite"
                if not _timing_counts(module, name) or (self._paths.uses(GRAPHS) and not replays):
                    return outcome, None
                return outcome._replace(seconds=self._seconds_as_in_a_step(replayed, pack)), None
        except Exception as error:  # a compiler, a driver or a kernel may raise anything
            return None, _failure(error)
        finally:
            model.prepare_for_graphs(None)

    def _seconds_as_in_a_step(self, replayed: Replayed | None, pack: Pack) -> float | None:
        """With graphs, a replay is timed. If recording fails, `_GraphCheck` will report that."""
        if replayed is None:
            return seconds_of(partial(self._pass, pack), self._module.device)
        if self._cannot_record:
            return None
        try:
            replayed.record(pack)
        except cuda_graphs.RecordingFailed:
            self._cannot_record = True
            return None
        return seconds_of(partial(replayed, pack), self._module.device)

    def _pass(self, pack: Pack) -> Tensor:
        module, model = self._module, self._model
        with module.mixed_precision():
            loss = model.cross_entropy(model.at_targets(pack), pack.targets) / len(self._pack.targets)
        with module.full_precision():
            (loss * (_FP16_SCALE if module.plan.execution.precision == "fp16" else 1)).backward()
        return loss.detach()


def _probe_examples(examples: Sequence[Tokens], tokens: int) -> list[Tokens]:
    """Training examples, shortened in the middle. Every other token is a label, so the loss is never tiny."""
    found, longest = list[Tokens](), max(2, tokens // 2 - _PROBE_START)
    for number in range(len(examples)):
        ids = examples[number].ids
        ids = np.concatenate([ids[:_PROBE_START], ids[_PROBE_START:][-longest:]])
        if found and sum(len(example.ids) for example in found) + len(ids) > tokens:
            break
        found.append(Tokens(ids, np.arange(len(ids)) % 2 == 1))
    return found


def _check_graphs(module: CheckedModule, data: Any) -> None:
    paths, size = module.fast_paths, module.plan.execution.micro_batch_size
    try:
        problem = module.model.prepare_for_graphs(size) or _GraphCheck(module, data).run()
    except Exception as error:
        problem = _failure(error)
    if problem:
        paths.turn_off(GRAPHS, problem)
        module.zero_grad(set_to_none=True)


class _GraphCheck:
    """Compares a replay of a micro-batch and of the optimizer's step with the same calls without graphs.

    The graphs are recorded on other inputs and weights than they are replayed with, and after the task has
    prepared another batch. That exposes any value that a graph wrongly keeps from its recording.
    """

    def __init__(self, module: CheckedModule, data: Any) -> None:
        self._module, plan = module, module.plan
        self._steps = data.steps(replace(plan, loader=replace(plan.loader, preload=False)), 0)
        self._batch = self._prepared_batch(0)
        scale = _FP16_SCALE / _FIRST_LOSS_SCALE if plan.execution.precision == "fp16" else 1
        self._weight = torch.full((), scale / max(1, int(self._batch.loss_terms)), device=module.device)
        self._loss_scale = torch.ones((), device=module.device)
        recorder, rule = cuda_graphs.Recorder(), rule_for(plan.optimizer.name)
        replays_update = rule.sync_free and not (rule.eight_bit or plan.execution.offload)
        self._graphs = StepGraphs(
            Replayed(module.forward_and_backward, recorder, module.model.mode, module.without_new_compiling),
            Replayed(module.forward, recorder, module.model.mode)
            if plan.model.workload.varying_batches
            else None,
            Replayed(module.optimizer.update, recorder) if replays_update else None,
        )

    def run(self) -> str | None:
        """What is wrong, if anything. Otherwise the module is left with the graphs."""
        module, replayed, update = self._module, self._graphs.micro_batch, self._graphs.update
        with nullcontext() if module.fast_paths.uses(COMPILED) else module.uncompiled():
            if not module.plan.model.workload.varying_batches:
                windows = [part for (part,) in module.micro_batches(self._batch)]
                if windows[-1].sequences != windows[0].sequences:  # a smaller last one is compiled apart
                    replayed.warm_up(self._weight, windows[-1])
            plain = self._outcome(replayed.warm_up, None if update is None else update.warm_up)
            if _timing_counts(module, GRAPHS):
                plain = plain._replace(seconds=self._plain_seconds())
            self._record()
            outcome = self._outcome(replayed, update)
            replay = partial(replayed, self._weight, *module.micro_batches(self._batch)[0])
            if plain.seconds:
                outcome = outcome._replace(seconds=seconds_of(replay, module.device))
        problem = _problem_with(module, GRAPHS, outcome, plain, _GRAPH_TOLERANCE)
        if not problem:
            module.fast_paths.replay(self._graphs, module.optimizer)
        return problem

    def _prepared_batch(self, step: int) -> Batch:
        item = self._steps[min(step, len(self._steps) - 1)]
        return self._module.rehearsed(self._steps.on_device(item, self._module.device))

    def _record(self) -> None:
        """The largest shape is recorded first, so that smaller ones can reuse its memory."""
        module, replayed, update = self._module, self._graphs.micro_batch, self._graphs.update
        other_batch = self._prepared_batch(1)
        micro_batch, size = module.micro_batches(self._batch)[0], module.plan.execution.micro_batch_size
        module.model.prepare_for_graphs(size, largest=True)
        replayed.record(self._weight, *module.micro_batches(other_batch)[0])
        module.model.prepare_for_graphs(size)
        replayed.record(self._weight, *micro_batch)
        if update is not None:
            update.record(self._loss_scale)

    def _outcome(self, run: Callable[..., Tensor], update: Callable[[Tensor], Tensor] | None) -> Outcome:
        module, optimizer = self._module, self._module.optimizer
        micro_batch = module.micro_batches(self._batch)[0]
        with _zeros_filled(module):
            optimizer.zero_grad()
            torch.manual_seed(0)  # so that a graph and a plain call draw the same dropout masks
            loss, gradient = run(self._weight, *micro_batch), _gradient_sample(module)
            gradient = gradient.nan_to_num(1, 1, 1)  # in fp16 both may overflow, in the same places
            if update is None:
                return Outcome(loss, gradient)
            try:
                optimizer.set_lr_share(0.0)
                with module.full_precision():
                    update(self._loss_scale)
                return Outcome(loss, gradient, _sample(optimizer.moment_tensors()))
            finally:
                optimizer.reset()

    def _plain_seconds(self) -> float:
        """The time of a pass without graphs, which needs no filler either."""
        module, size = self._module, self._module.plan.execution.micro_batch_size
        module.model.prepare_for_graphs(None)
        micro_batch = module.micro_batches(self._batch)[0]
        module.model.prepare_for_graphs(size)
        return seconds_of(
            partial(self._graphs.micro_batch.warm_up, self._weight, *micro_batch), module.device
        )


def _problem_with(
    module: CheckedModule, name: str, outcome: Outcome, plain: Outcome, tolerance: _Tolerance
) -> str | None:
    """What is wrong with a fast path, if anything. What was measured is noted for the summary."""
    gradient_difference = _difference(outcome.gradient, plain.gradient)
    comparisons = [
        ("loss", _difference(outcome.loss, plain.loss), tolerance.loss),
        ("gradient", gradient_difference, tolerance.gradient),
    ]
    if outcome.moments is not None and plain.moments is not None:
        comparisons.append(
            ("optimizer's state", _difference(outcome.moments, plain.moments), tolerance.gradient)
        )
    for what, difference, limit in comparisons:
        if not np.isfinite(difference):
            return f"the {what} differs from the plain one and is not finite"
        if difference > limit:
            return f"the {what} differs from the plain one by {difference:.1%}"
    measured = module.fast_paths.measured[name] = {"gradient_difference": gradient_difference}
    if plain.seconds and outcome.seconds:
        measured["speedup"] = plain.seconds / outcome.seconds
        if outcome.seconds > _SLOWER * plain.seconds:
            return f"a pass takes {outcome.seconds / plain.seconds:.2f}× as long that way on this card"
    return None


def _difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _timing_counts(module: CheckedModule, name: str | None) -> bool:
    """Whether a slow path is turned off: not if the user asked for it, or for a run that repeats exactly."""
    if module.plan.execution.deterministic:
        return False
    asked = module.record.requested.get("gpu", {})
    if name == GRAPHS and asked.get("compile") in ("reduce-overhead", "max-autotune"):
        return False
    return name not in KEYS or asked.get(KEYS[name].removeprefix("gpu."), "auto") == "auto"


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of a few calls."""
    times: list[float] = []
    while len(times) < _TIMED_PASSES and sum(times) < _TIMED_SECONDS:
        synchronize(device)
        began = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _failure(error: Exception) -> str:
    return "the memory ran out" if is_out_of_memory(error) else f"it failed with: {one_line(error)[:200]}"


@contextmanager
def _zeros_filled(module: CheckedModule) -> Iterator[None]:
    """Inside, weights that are all zero are random. New adapters are zero, which would hide their faults."""
    trained = [weight.detach() for weight in module.model.parameters() if weight.requires_grad]
    norms = torch.stack(torch._foreach_norm(trained)).tolist()
    zeros = [weight for weight, norm in zip(trained, norms, strict=True) if not norm]
    generator = torch.Generator(module.device).manual_seed(0)
    try:
        for weight in zeros:
            weight.normal_(std=0.02, generator=generator)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _gradient_sample(module: CheckedModule) -> Tensor:
    return _sample(weight.grad for weight in module.model.parameters() if weight.grad is not None)


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    tensors = list(tensors)
    stride = sum(tensor.numel() for tensor in tensors) // _SAMPLED_VALUES | 1  # odd, so it meets every column
    return torch.cat([tensor.flatten()[::stride] for tensor in tensors])
