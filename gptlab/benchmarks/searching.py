"""The time to a loss is that of the shortest complete run, since the rate's decay brings much of the gain."""

from bisect import bisect_left
from collections.abc import Callable

RESOLUTION = 1.04
_CANDIDATES = 63  # six runs decide among them, and the longest is 11 times the shortest


def shortest_run(loss_after: Callable[[int], float], target: float, most_steps: int) -> int:
    """The fewest steps that were seen to reach the target, or `most_steps` if none did."""
    lengths = sorted({max(4, round(most_steps / RESOLUTION**power)) for power in range(_CANDIDATES)})
    first = bisect_left(lengths, True, key=lambda steps: loss_after(steps) <= target)
    return lengths[min(first, len(lengths) - 1)]
