import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from gptlab.config.schema import CardConfig, GpuConfig
from gptlab.hardware.cards import published
from gptlab.hardware.detect import GpuSensors, detect
from gptlab.hardware.facts import KERNEL_CACHE_VARIABLES


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA GeForce RTX 4080", 97.5),
        ("NVIDIA GeForce RTX 4080 SUPER", 104.5),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("Tesla T4", 65),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4060 Ti", 44.1),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", None),
        ("NVIDIA GeForce RTX 5070", 61.7),
        ("NVIDIA GeForce RTX 5070 Ti", 87.9),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", None),
        ("NVIDIA A10", 125),
        ("NVIDIA A10G", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 2080 Ti", None),
    ],
)
def test_a_card_gets_its_own_peak_and_not_a_namesakes(name, tflops):
    assert getattr(published(name, CardConfig()), "tflops", None) == tflops


@pytest.fixture
def fake_t4(monkeypatch):
    answers = {
        "is_available": True,
        "get_device_name": "Tesla T4",
        "get_device_capability": (7, 5),
        "is_bf16_supported": True,
        "mem_get_info": (15 * 2**30, 16 * 2**30),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_device_properties": SimpleNamespace(uuid="1"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(2))


def test_emulated_bf16_is_not_native(fake_t4):
    hardware = detect(GpuConfig())
    assert (hardware.kind, hardware.native_bf16, hardware.native_fp16) == ("cuda", False, True)


def test_a_card_that_the_build_has_no_kernels_for_is_passed_over(fake_t4, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch, "ones", no_kernel)
    hardware = detect(GpuConfig())
    assert hardware.kind == "cpu" and "no kernel image" in hardware.gpu_problem


@pytest.mark.parametrize(("chip", "bf16"), [("gfx1100", True), ("gfx90a:sramecc+", True), ("gfx1030", False)])
def test_rocm_is_planned_from_a_measured_product(fake_t4, monkeypatch, chip, bf16):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (11, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=chip))
    monkeypatch.setattr("gptlab.hardware.detect.measure_peak_flops", lambda *_: 9e13)
    hardware = detect(GpuConfig())
    assert (hardware.kind, hardware.peak_flops, hardware.peak_measured) == ("cuda", 9e13, True)
    assert hardware.native_bf16 == bf16 and not hardware.native_fp8


def test_a_missing_compiler_is_noticed(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in detect(GpuConfig(device="cpu")).compiler_problem


def test_a_sensor_that_a_card_lacks_is_left_out(fake_t4, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=97))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 60)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", unsupported)
    assert GpuSensors(torch.device("cuda")).read() == {"gpu_utilization": 0.97, "gpu_celsius": 60}


PRODUCTS = """
import torch
from gptlab.config.schema import GpuConfig
from gptlab.hardware.detect import detect
from gptlab.model.cpu import times_transposed
detect(GpuConfig(device="cpu"))
for rows in [*range(2, 50), 2, *range(50, 250), 3]:
    times_transposed(torch.ones(rows, 48), torch.ones(80, 48), onednn=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_steps_cpu_kernels_are_kept_and_those_of_earlier_shapes_are_not():
    variables = {name: value for name, value in os.environ.items() if name not in KERNEL_CACHE_VARIABLES}
    said = subprocess.check_output(
        [sys.executable, "-c", PRODUCTS], env=variables | {"ONEDNN_VERBOSE": "profile_create"}, text=True
    )
    built = [line for line in said.splitlines() if "cache_miss" in line]
    assert [sum(f",mb{rows}ic48oc80," in line for line in built) for rows in (2, 3)] == [1, 2]
