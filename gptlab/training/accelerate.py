"""Apply the plan's speed settings to a model from outside: attention kernel, recompute, then compile."""

import torch
from torch import Tensor

from gptlab.model.gpt import GPT, Attention, causal_attention
from gptlab.model.loss import ChunkedLoss, score_chunk
from gptlab.planning.settings import Execution

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def accelerate(model: GPT, loss: ChunkedLoss, execution: Execution) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = KERNELS[execution.attention]
    model.recompute = execution.recompute
    if execution.compile:
        # The compiler's own CUDA graphs overwrite gradients that are being accumulated, so no mode
        # uses them. `Replay` records the whole pass instead.
        mode = "max-autotune-no-cudagraphs" if execution.compile == "max-autotune" else "default"
        compiled = torch.compile(mode=mode, dynamic=False, fullgraph=True)
        torch.compiler.reset()  # an earlier run's shapes would count against the limit on recompiles
        # In place, so parameter names don't change; block by block, so all share one compiled graph.
        # Only `forward`, which leaves the hooks that gather sharded weights outside the graph.
        for region in (*model.blocks, model.norm):
            region.forward = compiled(region.forward)  # type: ignore[method-assign]
        loss.score_chunk = compiled(score_chunk)


def _ungrouped_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    return causal_attention(q, k, v, dropout, mask)


def _fp32_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return causal_attention(q.float(), k.float(), v.float(), dropout, mask)


KERNELS = {"fastest": causal_attention, "ungrouped": _ungrouped_attention, "fp32": _fp32_attention}
