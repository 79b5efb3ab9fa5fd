"""Before a GPU's first step, each fast path is compared with its plain twin, in loss and in gradient.

One that fails, disagrees or is slower is turned off with a notice. The weights, the optimizer's state and the
random numbers are left as they were.
"""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.packing import Pack
from gptlab.data.examples.store import Tokens
from gptlab.engine import cuda_graphs
from gptlab.engine.causal_lm import UNCHECKED
from gptlab.engine.cuda_graphs import Replayed
from gptlab.errors import one_line
from gptlab.hardware.detect import is_out_of_memory, synchronize
from gptlab.optim.rules import rule_for
from gptlab.training.fast_paths import COMPILED, GRAPHS, KEYS, StepGraphs

if TYPE_CHECKING:
    from gptlab.training.module import LanguageModule

log = logging.getLogger(__name__)

# The most that a loss and a gradient may differ by, as shares of their size. Other kernels round in other
# places, which moves a real model's 16-bit gradient by several percent. A wrong kernel moves it by far more.
_OTHER_KERNELS = {"fp32": (0.002, 0.02), "bf16": (0.02, 0.25), "fp16": (0.02, 0.25)}
_SAME_KERNELS = (0.001, 0.05)  # a graph's; attention adds its gradients up in no fixed order
_SLOWER = 1.1  # less is within the noise of so short a timing
_PROBE_TOKENS, _PROBE_START = 1024, 8
_SAMPLED_VALUES = 2**22  # of a gradient, since a copy of all of it may not fit
_TIMED_PASSES, _TIMED_SECONDS = 3, 0.2
_FP16_SCALE = 64  # of a mean loss, whose gradient then neither vanishes nor overflows
_FIRST_LOSS_SCALE = 2**16  # GradScaler's


class Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor
    moments: Tensor | None = None  # after the optimizer's step


def check_fast_paths(module: LanguageModule, data: Any) -> None:
    """`data` is what the task prepared. Lightning must not yet have loaded the optimizer's state."""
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
    """A fine-tune's kernels. They are turned on one by one, and each time the result must stay the same."""

    def __init__(self, module: LanguageModule, examples: Sequence[Tokens]) -> None:
        self._module, self._paths = module, module.fast_paths
        self._model, self._cannot_record = module.model, False
        size = module.plan.execution.micro_batch_size
        # The plain twin takes more memory for a token than the plan has counted.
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
            twin, seconds, problem = self._attempt(None)
            if problem := self._on_any_rank(problem):
                log.warning("The fast paths are not checked, since their plain twin cannot run: %s.", problem)
                for name, why in before.items():
                    paths.switch(name, why)
                return
            for name in before:
                paths.switch(name, None)
                outcome, new_seconds, problem = self._attempt(name)
                if outcome and twin:
                    tolerances = _OTHER_KERNELS[module.plan.execution.precision]
                    problem = _judged(module, name, outcome, twin, tolerances, (seconds, new_seconds))
                if problem := self._on_any_rank(problem):
                    paths.turn_off(name, problem)
                else:
                    seconds = new_seconds

    def _on_any_rank(self, problem: str | None) -> str | None:
        """All ranks must cut a step alike."""
        if self._module.group.max(problem is not None)[0]:
            return problem or "it failed the check on another device"
        return None

    def _attempt(self, name: str | None) -> tuple[Outcome | None, float | None, str | None]:
        """With the paths that are on now: the outcome, the seconds of a pass, and any failure."""
        module, model = self._module, self._model
        size = module.plan.execution.micro_batch_size
        replays = self._paths.uses(GRAPHS) and not model.prepare_for_graphs(size)
        try:
            with nullcontext() if self._paths.uses(COMPILED) else module.uncompiled():
                pack = model.placed(self._pack)
                replayed = Replayed(self._pass, cuda_graphs.Recorder()) if replays else None
                module.zero_grad(set_to_none=False)
                loss = (self._pass if replayed is None else replayed.warm_up)(pack)
                outcome = Outcome(loss, _gradient_sample(module))
                if name is None and not outcome.gradient.isfinite().all():
                    return None, None, "its gradient is not finite"
                if not _timing_counts(module, name) or (self._paths.uses(GRAPHS) and not replays):
                    return outcome, None, None
                return outcome, self._seconds_as_in_a_step(replayed, pack), None
        except Exception as error:  # a compiler, a driver or a kernel may raise anything
            return None, None, _failure(error)
        finally:
            model.prepare_for_graphs(None)

    def _seconds_as_in_a_step(self, replayed: Replayed | None, pack: Pack) -> float | None:
        """Under graphs the host's time does not count. A failure to record is for their own check to find."""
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
    """Real text, each with its start and its end. Prompts carry loss too, so the loss is never near zero."""
    found, longest = list[Tokens](), max(2, tokens // 2 - _PROBE_START)
    for number in range(len(examples)):
        ids = examples[number].ids
        ids = np.concatenate([ids[:_PROBE_START], ids[_PROBE_START:][-longest:]])
        if found and sum(len(example.ids) for example in found) + len(ids) > tokens:
            break
        found.append(Tokens(ids, np.arange(len(ids)) % 2 == 1))
    return found


def _check_graphs(module: LanguageModule, data: Any) -> None:
    paths, size = module.fast_paths, module.plan.execution.micro_batch_size
    try:
        problem = module.model.prepare_for_graphs(size) or _GraphCheck(module, data).run()
    except Exception as error:
        problem = _failure(error)
    if problem:
        paths.turn_off(GRAPHS, problem)
        module.zero_grad(set_to_none=True)


class _GraphCheck:
    """A micro-batch and the optimizer's step, replayed, against the same calls made plainly.

    Between recording and replaying, the task prepares another batch, and weights that were zero change.
    """

    def __init__(self, module: LanguageModule, data: Any) -> None:
        self._module, plan = module, module.plan
        steps = data.steps(replace(plan, loader=replace(plan.loader, preload=False)), 0)
        self._batch, self._other = (
            module.rehearsed(steps.on_device(steps[min(step, len(steps) - 1)], module.device))
            for step in (0, 1)
        )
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
        module, (replayed, _, update) = self._module, self._graphs
        with nullcontext() if module.fast_paths.uses(COMPILED) else module.uncompiled():
            if not module.plan.model.workload.varying_batches:  # the last micro-batch may be compiled apart
                first, *others = module.micro_batches(self._batch)
                if others and others[-1][0].targets.shape != first[0].targets.shape:
                    replayed.warm_up(self._weight, *others[-1])
            twin = self._outcome(replayed.warm_up, None if update is None else update.warm_up)
            plain_seconds = self._plain_seconds() if _timing_counts(module, GRAPHS) else None
            self._record()
            outcome = self._outcome(replayed, update)
            micro_batch = module.micro_batches(self._batch)[0]
            replay = partial(replayed, self._weight, *micro_batch)
            seconds = plain_seconds and seconds_of(replay, module.device)
        problem = _judged(module, GRAPHS, outcome, twin, _SAME_KERNELS, (plain_seconds, seconds))
        if not problem:
            module.fast_paths.replay(self._graphs, module.optimizer)
        return problem

    def _record(self) -> None:
        """The largest shape first, since smaller ones then find room in its memory."""
        module, (replayed, _, update) = self._module, self._graphs
        micro_batch, size = module.micro_batches(self._batch)[0], module.plan.execution.micro_batch_size
        module.model.prepare_for_graphs(size, largest=True)
        replayed.record(self._weight, *module.micro_batches(self._other)[0])
        module.model.prepare_for_graphs(size)
        replayed.record(self._weight, *micro_batch)
        if update is not None:
            update.record(self._loss_scale)

    def _outcome(self, run: Callable[..., Tensor], update: Callable[[Tensor], Tensor] | None) -> Outcome:
        module, optimizer = self._module, self._module.optimizer
        micro_batch = module.micro_batches(self._batch)[0]
        with _zeros_filled(module):
            optimizer.zero_grad()
            torch.manual_seed(0)  # a graph drops the values that a plain call does
            loss, gradient = run(self._weight, *micro_batch), _gradient_sample(module)
            gradient = gradient.nan_to_num(1, 1, 1)  # fp16 may overflow, and then both must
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
        """Without graphs there would be no filler either."""
        module, size = self._module, self._module.plan.execution.micro_batch_size
        module.model.prepare_for_graphs(None)
        micro_batch = module.micro_batches(self._batch)[0]
        module.model.prepare_for_graphs(size)
        return seconds_of(
            partial(self._graphs.micro_batch.warm_up, self._weight, *micro_batch), module.device
        )


def _judged(
    module: LanguageModule,
    name: str,
    outcome: Outcome,
    twin: Outcome,
    tolerances: tuple[float, float],
    seconds: tuple[float | None, float | None],
) -> str | None:
    """What is wrong with that path, if anything. `seconds` are of a pass without it, and with it."""
    limits = dict(zip(Outcome._fields, (*tolerances, tolerances[1]), strict=True))
    differences = {
        part: float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
        for part, ours, theirs in zip(Outcome._fields, outcome, twin, strict=True)
        if ours is not None and theirs is not None
    }
    for part, difference in differences.items():
        if not difference <= limits[part]:
            by = f"by {difference:.1%}" if np.isfinite(difference) else "and is not finite"
            what = "optimizer's state" if part == "moments" else part
            return f"the {what} differs from the plain one {by}"
    measured = module.fast_paths.measured[name] = {"gradient_difference": differences["gradient"]}
    without, with_it = seconds
    if without and with_it:
        measured["speedup"] = without / with_it
        if with_it > _SLOWER * without:
            return f"a pass takes {with_it / without:.2f}× as long that way on this card"
    return None


def _timing_counts(module: LanguageModule, name: str | None) -> bool:
    """It settles only what the user left open, and would make a run depend on chance."""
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
def _zeros_filled(module: LanguageModule) -> Iterator[None]:
    """New adapters and projections start at zero, which would hide any fault in them."""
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


def _gradient_sample(module: LanguageModule) -> Tensor:
    return _sample(weight.grad for weight in module.model.parameters() if weight.grad is not None)


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    tensors = list(tensors)
    stride = sum(tensor.numel() for tensor in tensors) // _SAMPLED_VALUES | 1  # odd, so it meets every column
    return torch.cat([tensor.flatten()[::stride] for tensor in tensors])
