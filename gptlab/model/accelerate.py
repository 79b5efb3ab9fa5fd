"""Apply the plan to a model from outside: kernels, fp8, gradient checkpointing, then compiling."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from gptlab.engine.attention import ROW_KERNELS
from gptlab.engine.causal_lm import DTYPES
from gptlab.engine.documents import checked_kernel
from gptlab.engine.execution import Execution
from gptlab.engine.loss import score_chunk
from gptlab.errors import one_line
from gptlab.extras import require
from gptlab.model.cpu import use_cpu_forms
from gptlab.model.gpt import GPT, Attention
from gptlab.model.shape import FP8_TILE

log = logging.getLogger(__name__)


def accelerate(model: GPT, execution: Execution, device: str = "cpu") -> None:
    model.autocast_dtype = DTYPES[execution.precision]
    _choose_attention(model, execution, torch.device(device))
    if execution.cpu_forms:
        use_cpu_forms(model, onednn=execution.onednn)
    if execution.fp8:
        use_fp8(model, device)
    model.gradient_checkpointing = execution.gradient_checkpointing
    model.loss.chunk_tokens = execution.loss_chunk_tokens
    if execution.compile:
        # The compiler's own CUDA graphs overwrite gradients that are being accumulated, so no mode
        # uses them. `Replayed` records the whole micro-batch instead.
        mode = "max-autotune-no-cudagraphs" if execution.compile == "max-autotune" else "default"
        # Without a variable-length kernel, attention within documents runs uncompiled, between two graphs.
        whole_blocks = model.documents_in_one_call or not execution.masked
        compiled = torch.compile(mode=mode, dynamic=False, fullgraph=whole_blocks)
        torch.compiler.reset()  # an earlier run's shapes would count against the limit on recompiles
        # In place, so parameter names don't change; block by block, so all share one compiled graph.
        # Only `forward`, which leaves the hooks that gather sharded weights outside the graph.
        for region in (*model.blocks, model.norm):
            region.forward = compiled(region.forward)  # type: ignore[method-assign]
        model.loss.score_chunk = compiled(score_chunk)


def _choose_attention(model: GPT, execution: Execution, device: torch.device) -> None:
    shape, kernel = model.spec, None
    if execution.masked and not shape.dropped_attention:  # the variable-length kernels have no dropout
        kernel = checked_kernel(device, model.autocast_dtype, shape.n_head, shape.n_kv_head, shape.head_dim)
    model.masks_documents, model.documents_in_one_call = execution.masked, kernel is not None
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend, module.variable_length = ROW_KERNELS[execution.attention], kernel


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
            layer.forward = _while_training(layer)  # type: ignore[method-assign, assignment]


def _while_training(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    in_fp8 = layer.forward
    return lambda x: in_fp8(x) if torch.is_grad_enabled() else nn.Linear.forward(layer, x)


def accelerate_optimizer(optimizer: Any, execution: Execution) -> None:
    """AdamW is one fused kernel already. Muon takes little of a step, so only the faster modes compile it."""
    if hasattr(optimizer, "newton_schulz") and execution.compile in ("reduce-overhead", "max-autotune"):
        optimizer.look_ahead = _compiled_or_plain(optimizer.look_ahead)
        optimizer.newton_schulz = _compiled_or_plain(optimizer.newton_schulz)


def _compiled_or_plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    compiled: Callable[..., Tensor] | None = torch.compile(function, dynamic=True, fullgraph=True)

    def call(*arguments: object) -> Tensor:
        nonlocal compiled
        if compiled:
            try:
                return compiled(*arguments)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # raised before anything has run
                log.warning("Compiling the optimizer failed, so it goes on uncompiled: %s", one_line(error))
                compiled = None
        return function(*arguments)

    return call
