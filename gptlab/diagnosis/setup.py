"""Checks of this machine and its software."""

import os
import platform
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pynvml
import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab import __version__
from gptlab.diagnosis.checks import Check
from gptlab.files import user_path
from gptlab.hardware.facts import Hardware
from gptlab.model.accelerate import DTYPES, KERNELS
from gptlab.planning.memory import checkpoint_bytes
from gptlab.planning.settings import Plan
from gptlab.units import format_bytes

LEAST_VERSIONS = {"torch": "2.11", "lightning": "2.6", "hydra-core": "1.3.2"}
_KERNEL_NAMES = {
    "cudnn": "cuDNN",
    "flash": "FlashAttention",
    "efficient": "memory-efficient",
    "fused": "fused",
}


def check_setup(hardware: Hardware, plan: Plan | None, out: str | None) -> list[Check]:
    """`plan` may be for another machine's card, or missing."""
    here = plan if plan and plan.hardware == hardware else None
    checks = [_versions(), _driver(hardware), _operation(hardware), _precisions(hardware)]
    checks += [_attention(hardware, here), _compiler(hardware), _cores(hardware, here), _shared_memory(here)]
    return [*checks, _disk(plan, out)]


def _versions() -> Check:
    found = {name: version(name) for name in LEAST_VERSIONS}
    listed = ", ".join(f"{name} {number}" for name, number in found.items())
    old = [f"'{n}>={least}'" for n, least in LEAST_VERSIONS.items() if Version(found[n]) < Version(least)]
    finding = f"gptlab {__version__}, Python {platform.python_version()}, {listed}"
    return Check("versions", finding, f"Run: pip install {' '.join(old)}" if old else None)


def _driver(hardware: Hardware) -> Check:
    build = "torch is built " + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA")
    driver = None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    finding = f"NVIDIA {driver}; {build}" if driver else f"no NVIDIA driver; {build}"
    if hardware.gpu_problem:
        cause, _, remedy = hardware.gpu_problem.rpartition("; ")
        return Check("driver", f"{finding}. The GPU is not used: {cause}.", remedy.capitalize() + ".")
    if driver and not torch.cuda.is_available():
        remedy = "Check CUDA_VISIBLE_DEVICES, then update the driver or install a torch for an older CUDA."
        return Check("driver", f"{finding}, and sees no GPU.", remedy)
    return Check("driver", finding)


def _operation(hardware: Hardware) -> Check:
    where = f"{hardware.name} ({hardware.kind})"
    remedy = "Restart the machine, then reinstall the driver and torch."
    matrix = torch.rand(64, 64, generator=torch.Generator().manual_seed(0))
    try:
        there = matrix.to(hardware.kind, copy=True).requires_grad_()
        (there @ there).sum().backward()
        gradient = there.grad.cpu()  # type: ignore[union-attr]
    except RuntimeError as error:
        return Check("device", f"{where} failed a small product: {str(error).splitlines()[0]}", remedy)
    if not torch.allclose(gradient, matrix.sum(dim=1) + matrix.sum(dim=0)[:, None], rtol=1e-2):
        return Check("device", f"{where} got a small product's gradient wrong.", remedy)
    return Check("device", f"{where} computes a small product and its gradient correctly")


def _precisions(hardware: Hardware) -> Check:
    native = ["fp32", *["bf16"] * hardware.native_bf16, *["fp16"] * hardware.native_fp16]
    native += ["fp8"] * hardware.native_fp8
    peak = f"{hardware.peak_flops / 1e12:.3g} TFLOP/s {'measured' if hardware.peak_measured else 'published'}"
    return Check("precisions", f"native: {', '.join(native)}; {peak}")


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


def _attention(hardware: Hardware, plan: Plan | None) -> Check:
    """Run the plan's attention on one short sequence, and see which kernel PyTorch takes."""
    heads, kv_heads, width, dropout, masked = 2, 2, 64, 0.0, False
    attend, dtype = KERNELS["fastest"], torch.float16 if hardware.kind == "cuda" else torch.float32
    if plan:
        model, masked = plan.model, plan.execution.masked
        heads, kv_heads, width, dropout = model.n_head, model.n_kv_head, model.head_dim, model.dropout
        attend, dtype = KERNELS[plan.execution.attention], DTYPES[plan.execution.precision]
    q, k = (
        torch.zeros(1, count, 128, width, dtype=dtype, device=hardware.kind, requires_grad=True)
        for count in (heads, kv_heads)
    )
    mask = torch.ones(1, 1, 128, 128, dtype=torch.bool, device=hardware.kind).tril() if masked else None
    with _Operators() as seen:
        attend(q, k, k, dropout, mask)
    kernels = [name for name in seen.names if "scaled_dot_product" in name]
    if name := next((shown for word, shown in _KERNEL_NAMES.items() if word in "".join(kernels)), None):
        return Check("attention", f"SDPA with the {name} kernel")
    if dropout and hardware.kind != "cuda":
        remedy = "Only CUDA has a fused kernel with dropout. Use model.dropout=0, or a shorter train.seq_len."
    else:
        remedy = "Choose model.n_head so that a head's width is a multiple of 8, up to 128."
    return Check("attention", "SDPA with the plain kernel, which holds every score in memory.", remedy)


def _compiler(hardware: Hardware) -> Check:
    if not hardware.compiler_problem:
        return Check("compiler", "Triton and a C compiler" if hardware.kind == "cuda" else "a C++ compiler")
    cause, semicolon, remedy = hardware.compiler_problem.rpartition("; ")
    if not semicolon:
        cause, remedy = remedy, "use gpu.compile=false"
    return Check("compiler", f"torch.compile cannot be used: {cause}.", f"{remedy[0].upper()}{remedy[1:]}.")


def _cores(hardware: Hardware, plan: Plan | None) -> Check:
    workers = plan.loader.workers if plan else 0
    finding = f"{hardware.cores}, with {workers} loader workers"
    if workers > hardware.cores:
        return Check("cores", f"{finding}, which will compete for them.", "Use data.workers=auto.")
    return Check("cores", finding)


def _shared_memory(plan: Plan | None) -> Check:
    """Workers hand batches over in /dev/shm, which Docker limits to 64 MB."""
    folder = Path("/dev/shm")
    if not folder.is_dir():
        return Check("shared memory", "not limited on this platform")
    free = shutil.disk_usage(folder).free
    needed = (
        plan.loader.workers * (plan.loader.prefetch + 1) * 4 * plan.global_batch_size * plan.seq_len
        if plan
        else 0
    )
    if needed > free:
        remedy = "Use data.workers=0, or start the container with --shm-size=1g."
        return Check(
            "shared memory", f"{format_bytes(free)} free, and workers need {format_bytes(needed)}.", remedy
        )
    return Check("shared memory", f"{format_bytes(free)} free")


def _disk(plan: Plan | None, out: str | None) -> Check:
    path = user_path(out or "outputs").absolute()
    free = shutil.disk_usage(
        next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    ).free
    if plan is None or plan.monitoring.checkpoints is None:
        return Check("disk", f"{format_bytes(free)} free")
    # The newest few, the best, and the one being written.
    count = min(max(2, plan.monitoring.keep_checkpoints) + 2, plan.length.max_steps or 2**62)
    size = checkpoint_bytes(plan.model, plan.optimizer.name)
    finding = f"{format_bytes(free)} free, for up to {count} checkpoints of {format_bytes(size)}"
    if count * size > free:
        return Check(
            "disk", f"{finding}.", "Free some space, lower checkpoint.keep, or give another disk as out."
        )
    return Check("disk", finding)
