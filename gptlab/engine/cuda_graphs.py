"""CUDA graphs: record a function's kernels once, then launch them all with one call."""

import gc
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gptlab.hardware.detect import synchronize


class RecordingFailed(RuntimeError):
    """Nothing ran, so the function can simply be called plainly."""


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One stream for each device, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Recorder:
    """All that is particular to CUDA. Its graphs share their memory, so they must run one at a time."""

    def __init__(self) -> None:
        self._stream = _side_stream(torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` on the stream that will record, since cuBLAS and autograd keep state for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Return a function that replays `work`, and the tensor that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = generator.clone_state()
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph, or pinned memory, would break the recording off
        try:
            # The outer context restores the current stream even if recording fails. "thread_local" lets
            # the loader's thread go on pinning memory meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                output = work()
        except Exception:
            # A recording that breaks off leaves the generator and the allocator still recording.
            generator.graphsafe_set_state(random_state)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        finally:
            if collecting:
                gc.enable()
        return graph.replay, output


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor


class Replayed:
    """A function that returns one tensor, with a graph for each shape of its arguments.

    Arguments are tensors and plain values, in any tuples. Another plain value gets another graph, and so
    does another `mode()`. All else that the function reads or writes, such as weights and gradients, must
    keep its address, and any other Python value stays as it was when it was recorded.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        recorder: Recorder,
        mode: Callable[[], Hashable] = tuple,
        while_recording: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._function, self._recorder, self._mode = function, recorder, mode
        self._while_recording = while_recording
        self.recording_seconds = 0.0
        self._recordings: dict[Hashable, _Recording] = {}
        self._is_warm = False

    @property
    def count(self) -> int:
        """How many graphs have been recorded."""
        return len(self._recordings)

    def __call__(self, *arguments: Any) -> Tensor:
        if not self._is_warm:
            return self.warm_up(*arguments)
        recording, tensors = self.record(*arguments)
        for fixed, tensor in zip(recording.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        recording.replay()
        return recording.output.clone()  # the next graph may use the same memory

    def warm_up(self, *arguments: Any) -> Tensor:
        """A plain call, which builds the kernels and the gradients' buffers, as a recording cannot."""
        output = self._recorder.warm_up(lambda: self._function(*arguments))
        self._is_warm = True
        return output

    def record(self, *arguments: Any) -> tuple[_Recording, list[Tensor]]:
        """The graph for these arguments, recorded now if it is new, and their tensors. Nothing runs."""
        leaves, structure = tree_flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if (key := (self._mode(), structure, shapes)) not in self._recordings:
            # On zeros, so that nothing of one micro-batch can find its way into the graph unnoticed.
            blank = [leaf.new_zeros(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._recordings[key] = self._new_recording(tree_unflatten(blank, structure), _tensors(blank))
        return self._recordings[key], _tensors(leaves)

    def _new_recording(self, arguments: tuple[Any, ...], inputs: list[Tensor]) -> _Recording:
        def work() -> Tensor:
            return self._function(*arguments)

        synchronize(inputs[0].device)
        began = time.perf_counter()
        try:
            with self._while_recording():
                replay, output = self._recorder.record(work)
        except Exception as error:
            first = error.__context__ or error  # ending a broken recording raises an error of its own
            raise RecordingFailed(str(first)) from error
        self.recording_seconds += time.perf_counter() - began
        return _Recording(replay, inputs, output)


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
