"""Muon (Jordan et al., 2024): momentum whose singular values are all set near one.

Matrices of one shape are stacked across layers, so a step is a few large products, not hundreds of
small ones.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

# The published quintic iteration: five steps bring singular values to between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# Bounds the temporary memory of a step, at a size where the products still fill a large GPU.
STACK_ELEMENTS = 2**24


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration on (count, rows, columns), with the products in `dtype`."""
    a, b, c = COEFFICIENTS
    tall = matrices.size(1) > matrices.size(2)
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT  # on the shorter side
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def muon_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momenta: Sequence[Tensor],
    *,
    lr: Tensor,
    momentum: float,
    weight_decay: float,
    grad_scale: Tensor,
    finite: Tensor,
    dtype: torch.dtype,
) -> None:
    """Update in place from `gradients / grad_scale`. Where `finite` is false nothing changes."""
    lr, blend = lr * finite, (1 - momentum) * finite
    decay = 1 - lr * weight_decay
    for members in _stacks(weights):
        own_weights, own_momenta = [weights[i] for i in members], [momenta[i] for i in members]
        gradient = torch.stack([gradients[i] for i in members]).div_(grad_scale).nan_to_num_(0, 0, 0)
        average = torch.stack(own_momenta).lerp_(gradient, blend)
        torch._foreach_copy_(own_momenta, average.unbind())
        direction = orthogonalise(gradient.lerp_(average, momentum), dtype)  # Nesterov's look ahead
        # A tall matrix spreads its input over more outputs; this keeps each output's change the same.
        rows, columns = direction.shape[1:]
        step = torch.mul(direction, (lr * max(1, rows / columns) ** 0.5).view(1), out=gradient)
        if weight_decay:
            torch._foreach_mul_(own_weights, decay)
        torch._foreach_sub_(own_weights, step.unbind())


def _stacks(weights: Sequence[Tensor]) -> list[list[int]]:
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    stacks = []
    for shape, members in by_shape.items():
        size = max(1, STACK_ELEMENTS // shape.numel())
        stacks += [members[start : start + size] for start in range(0, len(members), size)]
    return stacks
