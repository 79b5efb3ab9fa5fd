"""Apply the plan to a model from outside: kernels, fp8, gradient checkpointing, then compiling."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from gptlab.engine.execution import Execution
from gptlab.engine.loss import score_chunk
from gptlab.errors import one_line
from gptlab.extras import require
from gptlab.model.cpu import use_cpu_forms
from gptlab.model.gpt import GPT, Attention, causal_attention
from gptlab.model.shape import FP8_TILE

log = logging.getLogger(__name__)


def accelerate(model: GPT, execution: Execution, device: str = "cpu") -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = KERNELS[execution.attention]
    if execution.cpu_forms:
        use_cpu_forms(model, onednn=execution.onednn)
    if execution.fp8:
        use_fp8(model, device)
    model.gradient_checkpointing = execution.gradient_checkpointing
    model.loss.chunk_tokens = execution.loss_chunk_tokens
    if execution.compile:
        # The compiler's own CUDA graphs overwrite gradients that are being accumulated, so no mode
        # uses them. `CudaGraphs` records the whole micro-batch instead.
        mode = "max-autotune-no-cudagraphs" if execution.compile == "max-autotune" else "default"
        compiled = torch.compile(mode=mode, dynamic=False, fullgraph=True)
        torch.compiler.reset()  # an earlier run's shapes would count against the limit on recompiles
        # In place, so parameter names don't change; block by block, so all share one compiled graph.
        # Only `forward`, which leaves the hooks that gather sharded weights outside the graph.
        for region in (*model.blocks, model.norm):
            region.forward = compiled(region.forward)  # type: ignore[method-assign]
        model.loss.score_chunk = compiled(score_chunk)


def fp8_library() -> Any:
    return require("torchao.float8", "gpu.precision=fp8", extra="fp8")


def use_fp8(model: GPT, device: str) -> None:
    """The blocks' products in 8-bit floats, through torchao. Off CUDA it is emulated, for tests."""
    library = fp8_library()
    config = library.Float8LinearConfig(emulate=device != "cuda")
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast(device, torch.bfloat16):
            trial = library.convert_to_float8_training(nn.Linear(FP8_TILE, FP8_TILE), config=config)
            trial.to(device)(torch.ones(FP8_TILE, FP8_TILE, device=device)).sum().backward()
    except RuntimeError as error:
        log.warning("fp8 does not work on this device, so the run goes on in bf16: %s", one_line(error))
        return
    library.convert_to_float8_training(model.blocks, config=config)
    # Samples and the last window of a validation have any number of tokens, so only training uses fp8.
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = _while_training(layer)  # type: ignore[method-assign]


def _while_training(layer: nn.Linear) -> Any:
    in_fp8 = layer.forward
    return lambda x: in_fp8(x) if torch.is_grad_enabled() else nn.Linear.forward(layer, x)


def accelerate_optimizer(optimizer: Any, execution: Execution) -> None:
    """AdamW is one fused kernel already. Muon is little of a step, so the default mode leaves it."""
    if hasattr(optimizer, "newton_schulz") and execution.compile in ("reduce-overhead", "max-autotune"):
        optimizer.look_ahead = _compiled_or_plain(optimizer.look_ahead)
        optimizer.newton_schulz = _compiled_or_plain(optimizer.newton_schulz)


def _compiled_or_plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    forms = [function, torch.compile(function, dynamic=True, fullgraph=True)]

    def call(*arguments: object) -> Tensor:
        try:
            return forms[-1](*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # raised before anything has run
            log.warning("Compiling the optimizer failed, so it goes on uncompiled: %s", one_line(error))
            forms.pop()
            return function(*arguments)

    return call


def _ungrouped_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    return causal_attention(q, k, v, dropout, mask)


def _fp32_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return causal_attention(q.float(), k.float(), v.float(), dropout, mask)


KERNELS = {"fastest": causal_attention, "ungrouped": _ungrouped_attention, "fp32": _fp32_attention}
