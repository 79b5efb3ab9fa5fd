"""What a plan needs to know about a machine, as a value, so any card's plan can be made anywhere."""

from dataclasses import dataclass
from typing import Literal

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
    host_bytes: int | None = None  # free in the host, if that is known
    resident_bytes: int = 400 * MIB  # what Python and the libraries already hold in the host
    faster_onednn: bool = False  # its fp32 products beat the default library's on this CPU
    windows: bool = False
    compiler_problem: str | None = None  # why torch.compile cannot work, and the remedy
    gpu_problem: str | None = None  # why a GPU that is there cannot be used, and the remedy
