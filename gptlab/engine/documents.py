"""`data.mask_documents`: the documents in a micro-batch of windows, as the branches of one packed row."""

import logging

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.packing import Branches, to_device
from gptlab.engine import attention
from gptlab.errors import one_line

log = logging.getLogger(__name__)

_TRIAL_TOKENS, _TRIAL_TOLERANCE = 64, 0.05  # rounding to bf16 moves the result by under 1%


def document_positions(ids: Tensor, boundary_token: int | None) -> Tensor | None:
    """Each token's position in its document. The boundary token opens the next one, as in an empty prompt."""
    if boundary_token is None:
        return None
    places = torch.arange(ids.size(1), device=ids.device)
    return places - (places * (ids == boundary_token)).cummax(dim=1).values


def document_branches(is_boundary: np.ndarray, *, few_shapes: bool) -> Branches:
    """The rows (rows, time) end to end, with a branch for each document. Each row begins one too.

    With `few_shapes` they suit a variable-length kernel alone, and a few CUDA graphs serve all micro-batches:
    the lengths are left out, and empty branches bring the number of branches up to a power of two.
    """
    rows, time = is_boundary.shape
    starts = np.flatnonzero(is_boundary | (np.arange(time) == 0))
    count = 2 ** (len(starts) - 1).bit_length() if few_shapes else len(starts)
    bounds = np.full((2, count + 1), rows * time, dtype=np.int32)
    bounds[:, : len(starts)] = starts
    lengths = () if few_shapes else tuple(np.diff(bounds[0]).tolist())
    return Branches(
        lengths=lengths,
        shared=(0,) * len(lengths),
        paths=torch.arange(rows * time),
        bounds=torch.from_numpy(bounds),
        longest=time,
        shares=False,
    )


def checked_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int
) -> attention.Kernel | None:
    """The device's variable-length kernel, if it has one and that agrees with `by_length` in a trial."""
    kernel = attention.variable_length_kernel(device, dtype, head_dim)
    if kernel is None:
        return None
    is_boundary = np.arange(2 * _TRIAL_TOKENS).reshape(2, -1) % 37 == 0  # five documents, and three empty
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, is_boundary.size, count, head_dim, generator=generator)
        .to(device, dtype)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, kv_heads, kv_heads)
    )

    def with_gradients(output: Tensor) -> Tensor:
        gradients = torch.autograd.grad(output.float().square().sum(), (q, k, v))
        return torch.cat([tensor.flatten() for tensor in (output.detach(), *gradients)]).float()

    exact, padded = (
        to_device(document_branches(is_boundary, few_shapes=few), device) for few in (False, True)
    )
    expected = with_gradients(attention.by_length(q, k, v, exact, 0.0, attention.ROW_KERNELS["ungrouped"]))
    try:
        found = with_gradients(kernel(q, k, v, padded, 0.0, None, None))
        if (found - expected).norm() <= _TRIAL_TOLERANCE * expected.norm():
            return kernel
        problem = "its result differs from the plain one"
    except RuntimeError as error:
        problem = f"it failed with: {one_line(error)[:200]}"
    log.warning("The run goes on without variable-length attention: %s.", problem.rstrip("."))
    return None
