"""Which fast paths a run uses, and the CUDA graphs of its step."""

import gc
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.cuda_graphs import Replayed
from gptlab.planning.settings import Plan
from gptlab.training.titles import fast_path_title

log = logging.getLogger(__name__)

COMPILED, GRAPHS = "compiled_layers", "cuda_graphs"
KEYS = {COMPILED: "gpu.compile", GRAPHS: "gpu.cuda_graphs"}  # the fast paths that have a config key


class StepGraphs(NamedTuple):
    micro_batch: Replayed  # a micro-batch's forward pass, loss and backward pass
    score: Replayed | None  # a micro-batch's loss alone, for validation and a reference
    update: Replayed | None  # the optimizer's step


class FastPaths:
    def __init__(self, model: CausalLM, plan: Plan) -> None:
        self._model, reasons = model, {decision.key: decision.reason for decision in plan.decisions}
        planned = {COMPILED: bool(plan.execution.compile), GRAPHS: plan.execution.cuda_graphs}
        self._why_off = {
            name: None if planned[name] else reasons.get(key, f"{key}=false") for name, key in KEYS.items()
        }
        self.graphs: StepGraphs | None = None
        self.measured: dict[str, dict[str, float]] = {}  # by the check at the start
        self.check_seconds = 0.0
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._plain_update: tuple[Any, Callable[[Tensor], Tensor]] | None = None

    def why_off(self) -> dict[str, str | None]:
        """For each fast path, why it is off, or None if it is in use. Later ones build on earlier ones."""
        return self._model.fast_paths() | self._why_off

    def uses(self, name: str) -> bool:
        return self.why_off()[name] is None

    def switch(self, name: str, why_off: str | None) -> None:
        if name in self._why_off:
            self._why_off[name] = why_off
        else:
            self._model.switch(name, why_off)
        if name == GRAPHS and why_off:
            self.release_graphs()

    def turn_off(self, name: str, why: str) -> None:
        self.switch(name, why)
        log.warning("The run goes on without %s: %s.", fast_path_title(name), why.rstrip("."))

    def replay(self, graphs: StepGraphs, optimizer: Any) -> None:
        """From here on, steps replay these graphs."""
        self.graphs = graphs
        self._gradients = [
            (weight, weight.grad) for weight in self._model.parameters() if weight.requires_grad
        ]
        if graphs.update is not None:
            self._plain_update, optimizer.update = (optimizer, optimizer.update), graphs.update

    def restore_gradients(self) -> None:
        """The graphs add to these buffers. Lightning drops them before the first step, and a callback may."""
        for weight, gradient in self._gradients:
            if weight.grad is not gradient:
                weight.grad = gradient

    def release_graphs(self) -> None:
        """Steps are plain from here on, and the graphs' memory is free for other work."""
        self._model.prepare_for_graphs(None)
        if self._plain_update:
            optimizer, update = self._plain_update
            optimizer.update = update
        if self.graphs:
            self.graphs, self._plain_update, self._gradients = None, None, []
            gc.collect()
            torch.cuda.empty_cache()

    def report(self) -> dict[str, dict[str, Any]]:
        """The summary's `fast_paths`."""
        return {
            name: {"used": why is None, **({"why": why} if why else {}), **self.measured.get(name, {})}
            for name, why in self.why_off().items()
        }
