"""What a plan needs to know about a machine, as a value, so any card's plan can be made anywhere."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from gptlab.units import MIB

DeviceKind = Literal["cuda", "mps", "cpu"]
CUDA_CONTEXT_BYTES = 600 * MIB  # the driver's own share, which the allocator does not count


@dataclass(frozen=True, kw_only=True)
class Hardware:
    kind: DeviceKind
    name: str
    free_bytes: int
    native_bf16: bool
    native_fp16: bool
    peak_flops: float  # in the fastest native precision
    peak_measured: bool  # timed here, for want of a published figure
    cores: int
    native_fp8: bool = False
    gpus: int | None = 0  # NVIDIA cards in the machine; None for a machine that is only imagined
    host_bytes: int | None = None  # free in the host, if that is known
    resident_bytes: int = 400 * MIB  # what Python and the libraries already hold in the host
    faster_onednn: bool = False  # its fp32 products beat the default library's on this CPU
    windows: bool = False
    compiler_problem: str | None = None  # why torch.compile cannot work, and the remedy
    gpu_problem: str | None = None  # why a GPU that is there cannot be used, and the remedy

    def shared_by(self, processes: int, *, threads_divided: bool) -> Self:
        """What each of them gets of this machine. `threads_divided` if this was seen from one of them."""
        own = replace(self, host_bytes=self.host_bytes and self.host_bytes // processes)
        if self.kind != "cpu":
            return own
        own = replace(own, free_bytes=self.free_bytes // processes)
        if threads_divided:
            return own
        return replace(own, cores=max(1, self.cores // processes), peak_flops=self.peak_flops / processes)
