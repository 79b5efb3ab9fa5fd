"""CUDA graphs: record a function's kernels once, then launch them all with one call."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
    backward: "_Recording | None" = None

    def replay(self, *inputs: Tensor) -> Tensor:
        for fixed, tensor in zip(self.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


class _Replayed(torch.autograd.Function):
    """The backward graph adds to the weights' gradients by itself. `handle` only makes autograd come here."""

    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, recording: _Recording, open_: list[object], *inputs: Tensor
    ) -> Tensor:
        ctx.recording, ctx.open = recording, open_
        open_.append(recording)
        return recording.replay(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.recording.backward.replay(gradient)
        ctx.open.clear()
        return (None,) * len(ctx.needs_input_grad)


class CudaGraphs:
    """Wraps functions of CUDA tensors that return one tensor. Each shape of input gets its own graph.

    Anything else that a function reads or writes, such as weights and gradients, must keep its address.
    The graphs share their memory, which is safe since they run one at a time and outputs are copied out.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: list[dict[tuple, _Recording]] = []  # of each function
        self._open: list[object] = []  # a forward pass whose activations are still needed
        self.failed = False

    def abandon(self) -> None:
        """Free the graphs and their memory, and record no more."""
        self.failed = True
        self._open.clear()
        for recordings in self._recordings:
            recordings.clear()

    def wrap(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        find = self._recorder(partial(self._record, function), lambda calls, _: calls > PLAIN_CALLS)

        def replayed(*inputs: Tensor) -> Tensor:
            recording = find(inputs)
            return recording.replay(*inputs) if recording else self._call_plainly(function, inputs)

        return replayed

    def wrap_with_backward(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For a model's layers, which take no input with a gradient. What follows them may vary in shape."""

        def record(inputs: tuple[Tensor, ...]) -> _Recording:
            forward = self._record(function, inputs)

            def differentiate(gradient: Tensor) -> Tensor:
                with torch.autocast("cuda", enabled=False):
                    forward.output.backward(gradient)
                return gradient.new_empty(0)

            backward = self._record(differentiate, (forward.output.detach(),))
            return replace(forward, output=forward.output.detach(), backward=backward)

        # A shape that comes only once would not repay its recording.
        find = self._recorder(record, lambda calls, in_all: calls > 1 and in_all > PLAIN_CALLS)
        handle = torch.empty(0, device="cuda", requires_grad=True)

        def replayed(*inputs: Tensor) -> Tensor:
            if not self._open and (recording := find(inputs)):
                return _Replayed.apply(handle, recording, self._open, *inputs)
            return self._call_plainly(function, inputs)

        return replayed

    def _recorder(
        self, record: Callable[[tuple[Tensor, ...]], _Recording], is_due: Callable[[int, int], bool]
    ) -> Callable[[tuple[Tensor, ...]], _Recording | None]:
        """Finds the recording for some inputs. `is_due` is given the calls with those shapes, and in all."""
        calls: Counter[tuple] = Counter()
        recordings: dict[tuple, _Recording] = {}
        self._recordings.append(recordings)

        def find(inputs: tuple[Tensor, ...]) -> _Recording | None:
            shapes = tuple(tensor.shape for tensor in inputs)
            calls[shapes] += 1
            if shapes not in recordings and not self.failed and is_due(calls[shapes], calls.total()):
                try:
                    recordings[shapes] = record(inputs)
                except RuntimeError as error:  # nothing ran, so the call can simply be made again
                    self.failed = True
                    log.warning("The run goes on without CUDA graphs: %s", str(error).splitlines()[0])
            return recordings.get(shapes)

        return find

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
