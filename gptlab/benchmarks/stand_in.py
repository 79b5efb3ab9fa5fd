"""A CPU's stand-in for CUDA graphs and for flash attention, so that a GPU's step runs without a GPU.

It keeps a graph's rules:
- Recording notes the operations and changes no tensor. Reading a value back, or sending one, is an error.
- A replay runs those operations with none of the Python round them, on the memory that they were noted with.
- The graphs of a recorder share memory, so a replay ruins what the others have made.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gptlab.engine import attention, cuda_graphs, recorded_steps
from gptlab.hardware.facts import Hardware
from gptlab.training import self_check

aten = torch.ops.aten
_GARBAGE = 0xFF  # a NaN in every float type


class _Device:
    seconds = 0.0  # spent on work that a GPU would do, and its host would not

    @contextmanager
    def working(self) -> Iterator[None]:
        seconds, began = self.seconds, time.perf_counter()
        yield
        self.seconds = seconds + time.perf_counter() - began


DEVICE = _Device()


@contextmanager
def standing_in() -> Iterator[None]:
    """Inside, a run on the CPU is planned, checked and replayed as on a GPU, but nothing is timed."""
    provide_flash_attention()
    with (
        mock.patch.object(Hardware, "has_cuda_graphs", True),
        mock.patch.object(cuda_graphs, "Recorder", Recorder),
        mock.patch.object(recorded_steps, "can_record", lambda _: True),
        mock.patch.object(attention, "has_flash_attention", lambda *_: True),
        mock.patch.object(self_check, "seconds_of", lambda *_: 1.0),
    ):
        yield


class Recorder:
    """As `cuda_graphs.Recorder`."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        return work()

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = _Graph()
        with torch.random.fork_rng([]), ExitStack() as patches:
            for method in ("tolist", "numpy", "cpu", "__array__"):
                patches.enter_context(
                    mock.patch.object(Tensor, method, lambda *_, name=method: _refuse(name))
                )
            try:
                with graph:
                    output = work()
            finally:
                graph.finish()
        self._graphs.add(graph)

        @DEVICE.working()
        def replay() -> None:
            with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for sharer in self._graphs:
                    sharer.ruin()
                graph.replay()

        return replay, output


def _refuse(what: object) -> NoReturn:
    raise RuntimeError(f"{what} waits for the device, which is not permitted while a graph is recorded")


class _Address:
    """Where a tensor lies: in memory from before the recording, or in what its nth allocation gave."""

    def __init__(self, tensor: Tensor, allocation: int | None) -> None:
        self.allocation, self.storage = allocation, tensor.untyped_storage() if allocation is None else None
        self.dtype, self.layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())


class _Call(NamedTuple):
    operation: Any
    arguments: Any  # positional and named, with an address for each tensor
    allocations: dict[int, int]  # by the number of the result that is in each


class _Graph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._allocated: list[StorageWeakRef] = []
        self._numbers: dict[StorageWeakRef, int] = {}  # of those allocations
        self._last_uses: dict[int, int] = {}
        self._overwritten: dict[StorageWeakRef, tuple[UntypedStorage, UntypedStorage]] = {}
        self._outliving: dict[int, UntypedStorage] = {}  # what Python still holds after the recording

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # in which `reshape` and its like arrive whole, and may copy
            with self:
                if (results := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return results
        if _needs_the_host(operation, args):
            _refuse(operation)
        if operation.is_view:
            return operation(*args, **kwargs)
        self._keep_originals(operation, args, kwargs)
        arguments = tree_map_only(Tensor, self._address, (args, kwargs))
        given = {_memory_of(tensor) for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)}
        results, allocations = operation(*args, **kwargs), {}
        for number, result in enumerate(tree_leaves(results)):
            if isinstance(result, Tensor) and (memory := _memory_of(result)) not in given:
                allocations[number] = self._numbers[memory] = len(self._allocated)
                self._last_uses[len(self._allocated)] = len(self._calls)
                self._allocated.append(memory)
        self._calls.append(_Call(operation, arguments, allocations))
        return results

    def _address(self, tensor: Tensor) -> _Address:
        if (allocation := self._numbers.get(_memory_of(tensor))) is not None:
            self._last_uses[allocation] = len(self._calls)
        return _Address(tensor, allocation)

    def _keep_originals(self, operation: Any, args: Any, kwargs: Any) -> None:
        """The operation does run, since later ones need its results' shapes. `finish` undoes that."""
        values = (
            dict(zip((formal.name for formal in operation._schema.arguments), args, strict=False)) | kwargs
        )
        for formal in operation._schema.arguments:
            if formal.alias_info and formal.alias_info.is_write:
                for tensor in tree_leaves(values.get(formal.name, [])):
                    memory, storage = _memory_of(tensor), tensor.untyped_storage()
                    if memory not in self._numbers and memory not in self._overwritten:
                        self._overwritten[memory] = storage, storage.clone()

    def finish(self) -> None:
        with _disable_current_modes():
            for storage, original in self._overwritten.values():
                storage.copy_(original)
            self._overwritten.clear()
            for allocation, memory in enumerate(self._allocated):
                if storage := UntypedStorage._new_with_weak_ptr(memory.cdata):
                    self._outliving[allocation] = storage
            self.ruin()

    def ruin(self) -> None:
        for storage in self._outliving.values():
            torch.empty(0, dtype=torch.uint8).set_(storage).fill_(_GARBAGE)

    def replay(self) -> None:
        memory: dict[int, UntypedStorage] = {}

        def tensor_at(address: _Address) -> Tensor:
            storage: Any = address.storage if address.allocation is None else memory[address.allocation]
            return torch.empty(0, dtype=address.dtype).set_(storage, *address.layout)

        for number, call in enumerate(self._calls):
            args, kwargs = tree_map_only(_Address, tensor_at, call.arguments)
            results = tree_leaves(call.operation(*args, **kwargs))
            memory |= {
                allocation: results[at].untyped_storage() for at, allocation in call.allocations.items()
            }
            for allocation in [allocation for allocation in memory if self._last_uses[allocation] == number]:
                storage = memory.pop(allocation)
                if allocation in self._outliving:
                    self._outliving[allocation].copy_(storage)


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _needs_the_host(operation: Any, args: Any) -> bool:
    if operation is aten.lift_fresh.default:  # values that Python made; a single one travels with the launch
        return args[0].ndim > 0
    if operation in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


@cache
def provide_flash_attention() -> torch.library.Library:
    """Give PyTorch's variable-length operators kernels for the CPU. What no sequence covers is left NaN."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


def _sequences(
    starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    window: int,
    used_keys: Tensor | None = None,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The queries and the keys of each, and a mask to add to their scores."""
    assert starts.dtype == key_starts.dtype == torch.int32
    with _disable_current_modes():
        bounds = [pairwise(int(bound) for bound in row) for row in (starts, key_starts)]
        used = None if used_keys is None else [int(count) for count in used_keys]
    for number, ((start, end), (key_start, key_end)) in enumerate(zip(*bounds, strict=True)):
        if used is not None:  # of a row of a KV cache, only so many keys are filled
            assert used[number] <= key_end - key_start
            key_end = key_start + used[number]
        queries, keys = end - start, key_end - key_start
        assert queries <= most_queries and queries <= keys <= most_keys
        if queries:
            behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
            seen = (behind >= 0) & (behind <= (window if window >= 0 else keys))
            yield slice(start, end), slice(key_start, key_end), torch.where(seen, 0.0, -torch.inf)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None].float()


@DEVICE.working()
def _flash_forward(q: Tensor, k: Tensor, v: Tensor, *sizes: Any, **named: Any) -> tuple[Tensor, ...]:
    output, log_sum = q.new_full(q.shape, torch.nan), torch.full((q.size(1), len(q)), torch.nan)
    limits = {"window": named["window_size_left"], "used_keys": named.get("seqused_k")}
    for queries, keys, mask in _sequences(*sizes[:4], **limits):
        part, part_log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_heads_first, (q[queries], k[keys], v[keys])), attn_mask=mask, scale=named.get("scale")
        )
        output[queries], log_sum[:, queries] = part[0].transpose(0, 1), part_log_sum[0]
    return output, log_sum, torch.empty(0), torch.empty(0), torch.empty(0)


@DEVICE.working()
def _flash_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum: Tensor,
    *sizes: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    totals = tuple(tensor.new_full(tensor.shape, torch.nan) for tensor in (q, k, v))
    for queries, keys, mask in _sequences(*sizes[:4], named["window_size_left"]):  # type: ignore[call-arg]
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_heads_first, (gradient[queries], q[queries], k[keys], v[keys], output[queries])),
            *(log_sum[None, :, queries], 0.0, False),
            attn_mask=mask,
            scale=named.get("scale"),
        )
        for total, part, places in zip(totals, parts, (queries, keys, keys), strict=True):
            total[places] = part[0].transpose(0, 1)
    return totals
