"""Muon (Jordan et al., 2024): momentum whose singular values are all set near one.

Matrices of one shape are stacked across layers, so a step is a few large products, not hundreds of
small ones.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from gptlab.optim.rules import ITERATIONS, STACK_ELEMENTS, Step

# The published quintic iteration: five steps bring singular values to between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Three steps, each the quintic nearest to 1 on what the step before leaves (as in Amsel et al., 2025).
# They bring singular values from 0.01 up to between 0.7 and 1.3, with 1% to spare for rounding in each.
QUICK_COEFFICIENTS = ((7.9424, -22.2873, 15.8239), (3.6168, -2.6555, 0.5127), (2.6681, -1.9508, 0.4363))


def orthogonalise(matrices: Tensor, dtype: torch.dtype, quick: bool = False) -> Tensor:
    """Newton-Schulz iteration on (count, rows, columns), with the products in `dtype`."""
    tall = matrices.size(1) > matrices.size(2)
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for number, (a, b, c) in enumerate(QUICK_COEFFICIENTS if quick else [COEFFICIENTS] * ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT  # on the shorter side
        if quick and number == 0:  # its norm bounds the largest singular value more tightly than x's does
            bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp(min=1e-4)
            gram, x = gram / bound, x * bound.rsqrt()
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def look_ahead(
    gradient: Tensor, average: Tensor, grad_scale: Tensor, blend: Tensor, momentum: float
) -> Tensor:
    """In place: blend the gradient into its average, and turn it into Nesterov's direction."""
    average.lerp_(gradient.div_(grad_scale).nan_to_num_(0, 0, 0), blend)
    return gradient.lerp_(average, momentum)


def muon_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momenta: Sequence[Tensor],
    step: Step,
    *,
    momentum: float,
    stacks: list[list[int]],
    direct: Callable[[Tensor, int], tuple[Tensor, float]],
    look_ahead: Callable[..., Tensor] = look_ahead,
) -> None:
    """Update in place from `gradients / grad_scale`. Where `finite` is false nothing changes.

    `direct` takes a stack and the index of its first matrix, and returns the orthogonalised stack and a gain.
    """
    lr, weight_decay, grad_scale, finite = step
    lr, blend = lr * finite, (1 - momentum) * finite
    decay = 1 - lr * weight_decay
    for members in stacks:
        stack_weights = [weights[i] for i in members]
        stack_momenta = [momenta[i] for i in members]
        gradient = torch.stack([gradients[i] for i in members])
        average = torch.stack(stack_momenta)
        ahead = look_ahead(gradient, average, grad_scale, blend, momentum)
        torch._foreach_copy_(stack_momenta, average.unbind())
        direction, gain = direct(ahead, members[0])
        change = torch.mul(direction, (lr * gain).view(1), out=gradient)
        if weight_decay:
            torch._foreach_mul_(stack_weights, decay)
        torch._foreach_sub_(stack_weights, change.unbind())


def aspect_gain(matrices: Tensor) -> float:
    """A tall matrix spreads its input over more outputs; this keeps each output's change the same."""
    return max(1, matrices.size(-2) / matrices.size(-1)) ** 0.5


def stacks_by(kinds: Sequence[Hashable], elements: Sequence[int]) -> list[list[int]]:
    """The indices of the matrices in each stack. Only matrices of one kind are stacked."""
    by_kind = defaultdict(list)
    for index, kind in enumerate(kinds):
        by_kind[kind].append(index)
    stacks = []
    for members in by_kind.values():
        size = max(1, STACK_ELEMENTS // elements[members[0]])
        stacks += [members[start : start + size] for start in range(0, len(members), size)]
    return stacks
