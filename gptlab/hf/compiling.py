"""Compile a fine-tune's layers so that one graph serves every layer and every size of micro-batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch.fx.experimental.sym_node import DynamicInt

from gptlab.engine.execution import Execution


def compiler(run: Execution) -> Callable[[Any], Any]:
    """A decorator, which changes nothing if the run is not compiled."""
    if not run.compile:
        return lambda function: function
    torch.compiler.reset()
    return torch.compile(mode="max-autotune-no-cudagraphs" if run.compile == "max-autotune" else "default")


def for_any_size(inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A layer's arguments, with the sizes that vary marked as dynamic, so that the first graph serves all."""
    hidden, branches = inputs[0], named["branches"]
    if not hidden.requires_grad:  # every later layer's input does, and they are to share the graph
        hidden = hidden.detach().requires_grad_()
    angles = named.get("angles") or named.get("position_embeddings") or ()
    for tensor in (hidden, branches.bounds, named.get("position_ids"), *angles):
        if isinstance(tensor, Tensor) and tensor.ndim > 1:
            maybe_mark_dynamic(tensor, 1)
    maybe_mark_dynamic(branches.paths, 0)
    return (hidden, *inputs[1:]), named | {
        "branches": replace(branches, longest=DynamicInt(branches.longest))
    }
