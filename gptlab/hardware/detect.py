"""Look at this machine through torch: which device to use, what it can do, and how it is doing."""

import functools
import importlib.util
import os
import platform
import shutil
import sys
import time
from contextlib import suppress
from typing import Any

import pynvml
import torch

from gptlab.config.schema import GpuConfig
from gptlab.hardware import builds, facts
from gptlab.hardware.cards import published
from gptlab.hardware.facts import MEASURED_CEILING, DeviceKind, Hardware

_BF16_CHIPS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def detect(gpu: GpuConfig) -> Hardware:
    """The device that `gpu` asks for if it works, else the best one that does."""
    facts.keep_few_kernels()
    kind, gpu_problem = choose_device(gpu)
    if kind == "cuda":
        name = torch.cuda.get_device_name()
        # torch.cuda.is_bf16_supported() is also true where bf16 is emulated, slowly.
        bf16, fp16 = torch.cuda.get_device_capability() >= (8, 0), True
        if torch.version.hip:  # ROCm passes for CUDA, and its "capability" is the number of an AMD chip
            bf16 = torch.cuda.get_device_properties(0).gcnArchName.startswith(_BF16_CHIPS)
    elif kind == "mps":
        name, bf16, fp16 = _apple_chip(), False, False
    else:
        capabilities = _cpu_capabilities()
        name = capabilities.get("cpu_name") or platform.processor() or platform.machine()
        # Intel's AVX512-BF16 multiplies at 0.6 of its fp32 throughput, so there it takes AMX.
        avx = capabilities.get("avx512_bf16") and "Intel" not in str(capabilities.get("cpu_name"))
        bf16, fp16 = bool(capabilities.get("amx_bf16") or avx), False
    nvidia = kind == "cuda" and not torch.version.hip
    card = published(name, gpu.card) if nvidia else None
    fastest = torch.bfloat16 if bf16 else torch.float16 if fp16 else torch.float32
    return Hardware(
        kind=kind,
        name=name,
        free_bytes=free_bytes(torch.device(kind)),
        native_bf16=bf16,
        native_fp16=fp16,
        native_fp8=nvidia and torch.cuda.get_device_capability() >= (8, 9),
        peak_flops=card.tflops * 1e12
        if card and card.tflops
        else measure_peak_flops(torch.device(kind), fastest),
        peak_measured=card is None,
        bandwidth=card.bandwidth * 1e9 if card and card.bandwidth else None,
        ceiling=card.ceiling if card else MEASURED_CEILING,
        cores=torch.get_num_threads(),
        gpus=torch.cuda.device_count() if kind == "cuda" else 0,
        host_bytes=facts.available_host_bytes(),
        resident_bytes=facts.resident_bytes(),
        faster_onednn=kind == "cpu" and onednn_is_faster(),
        windows=sys.platform == "win32",
        compiler_problem=compiler_problem(kind),
        gpu_problem=gpu_problem,
    )


def choose_device(gpu: GpuConfig) -> tuple[DeviceKind, str | None]:
    """The kind of device to use, and what is wrong with a GPU that was passed over."""
    if gpu.device == "cpu":
        return "cpu", None
    if torch.backends.mps.is_available():
        return "mps", None
    if not torch.cuda.is_available():
        if not (driver := builds.visible_driver()):
            return "cpu", None
        unreached = (
            f"torch cannot reach the {driver.card}; check CUDA_VISIBLE_DEVICES, or restart the machine"
        )
        return "cpu", builds.installed_problem(driver) or unreached
    try:
        # CUDA also looks available when the build has no kernels for the card.
        torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        failed = f"a test operation failed on it ({cause}); free it, or install a torch that supports it"
        return "cpu", builds.installed_problem(builds.visible_driver()) or failed
    return "cuda", None


def _apple_chip() -> str:
    with suppress(AttributeError, RuntimeError):
        return torch.backends.mps.get_name()
    return "Apple GPU"


@functools.cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    timings: list[float] = []
    while len(timings) < 3 or sum(timings[1:]) < 0.2:  # idle cores and clocks take a while to wake
        synchronize(device)
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        timings.append(time.perf_counter() - started)
    return 2 * size**3 / min(timings)


def _cpu_capabilities() -> dict[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}


def onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors. It is not timed, so that every run chooses alike."""
    return onednn_has_avx512() and "AMD" in str(_cpu_capabilities().get("cpu_name"))


def onednn_has_avx512() -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_onednn and bool(_cpu_capabilities().get("avx512_f"))


def compiler_problem(kind: DeviceKind) -> str | None:
    if kind == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed; install triton (on Windows, triton-windows)"
        if torch.cuda.get_device_capability() < (7, 0):
            return "Triton needs a card of compute capability 7.0 or more"
        if sys.platform == "win32":
            return None
    variable, usual = ("CC", ["gcc", "clang"]) if kind == "cuda" else ("CXX", ["g++", "clang++", "cl"])
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    if any(shutil.which(name) for name in names):
        return None
    return f"no compiler was found ({', '.join(names)}); install one, or name it in {variable}"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), facts.available_host_bytes())
    return facts.available_host_bytes()


def memory_bytes(device: torch.device) -> int:
    """What the process holds now."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else facts.resident_bytes()


def peak_memory_bytes(device: torch.device) -> int:
    """The allocator's peak on a GPU; the process's peak resident memory elsewhere."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else facts.peak_resident_bytes()


class GpuSensors:
    """Utilisation, temperature and power through NVML. A reading that a card lacks is left out."""

    def __init__(self, device: torch.device) -> None:
        self._card = None
        if device.type == "cuda":
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                # By UUID, since CUDA_VISIBLE_DEVICES renumbers the cards and NVML does not.
                uuid = torch.cuda.get_device_properties(device).uuid
                self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def read(self) -> dict[str, float]:
        readings: dict[str, float] = {}
        if self._card is None:
            return readings
        with suppress(pynvml.NVMLError):
            readings["gpu_utilization"] = pynvml.nvmlDeviceGetUtilizationRates(self._card).gpu / 100
        with suppress(pynvml.NVMLError):
            readings["gpu_celsius"] = pynvml.nvmlDeviceGetTemperature(self._card, pynvml.NVML_TEMPERATURE_GPU)
        with suppress(pynvml.NVMLError):
            readings["gpu_watts"] = pynvml.nvmlDeviceGetPowerUsage(self._card) / 1000
        return readings


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class for it. cuBLAS, MPS and the CPU say so in the message."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")
    worded = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError)
