"""Readings from a running device: memory, and an NVIDIA card's sensors."""

from contextlib import suppress

import pynvml
import torch

from gptlab.hardware.host import peak_resident_bytes, resident_bytes


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def memory_bytes(device: torch.device) -> int:
    """What the process holds now."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return resident_bytes()


def peak_memory_bytes(device: torch.device) -> int:
    """The allocator's peak on a GPU; the process's peak resident memory elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return peak_resident_bytes()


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
    """Only CUDA's caching allocator has an exception of its own. cuBLAS, MPS and the CPU have words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")
    worded = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError)
