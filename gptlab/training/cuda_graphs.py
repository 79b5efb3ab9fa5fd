"""CUDA graphs: record a function's kernels once, then launch them all with one call."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# Compiling, tuning and making the gradient buffers must all be over before anything is recorded.
PLAIN_CALLS = 2


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphs:
    """Wraps functions of CUDA tensors that return one tensor. Each shape of input gets its own graph.

    Anything else that a function reads or writes, such as weights and gradients, must keep its address.
    The graphs share their memory, which is safe since they run one at a time and outputs are copied out.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: list[dict[tuple, _Recording]] = []  # of each function
        self.failed = False

    def abandon(self) -> None:
        """Free the graphs and their memory, and record no more."""
        self.failed = True
        for recordings in self._recordings:
            recordings.clear()

    def wrap(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        calls: Counter[tuple] = Counter()
        recordings: dict[tuple, _Recording] = {}
        self._recordings.append(recordings)

        def replayed(*inputs: Tensor) -> Tensor:
            shapes = tuple(tensor.shape for tensor in inputs)
            calls[shapes] += 1
            if calls[shapes] == PLAIN_CALLS + 1 and not self.failed:
                try:
                    recordings[shapes] = self._record(function, inputs)
                except RuntimeError as error:  # nothing ran, so the call can simply be made again
                    self.failed = True
                    log.warning("The run goes on without CUDA graphs: %s", str(error).splitlines()[0])
            if (recording := recordings.get(shapes)) is None:
                return self._call_plainly(function, inputs)
            for fixed, tensor in zip(recording.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            recording.graph.replay()
            return recording.output.clone()

        return replayed

    def _call_plainly(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will record, since cuBLAS and autograd keep state for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _record(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Recording:
        graph, fixed = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = generator.clone_state()
        try:
            # The outer context restores the current stream even if recording fails. "thread_local" lets
            # the loader's thread go on pinning memory meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                output = function(*fixed)
        except RuntimeError:
            # A recording that breaks off leaves the generator and the allocator still recording.
            generator.graphsafe_set_state(random_state)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        return _Recording(graph, fixed, output)
