"""The checklist: this machine and its software, then the data, then the config."""

import os
import platform
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pynvml
import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab import __version__
from gptlab.data.facts import DataFacts
from gptlab.engine.attention import ROW_KERNELS
from gptlab.engine.causal_lm import DTYPES
from gptlab.files import user_path
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import ModelShape
from gptlab.planning.hyperparameters import TOKENS_PER_PARAMETER
from gptlab.planning.memory import checkpoint_bytes
from gptlab.planning.settings import Plan
from gptlab.planning.sizing import TOO_LITTLE_REMEDY, too_large_for
from gptlab.units import format_bytes, format_count, format_duration, format_number

LEAST_VERSIONS = {"torch": "2.11", "lightning": "2.6", "hydra-core": "1.3.2"}
_LONGEST_SECONDS = 7 * 86400
_FEWEST_TOKENS = 2048  # a GPU's matrix products are far below their peak on fewer


@dataclass(frozen=True)
class Check:
    name: str
    finding: str
    remedy: str | None = None  # a check that has one has failed

    @property
    def ok(self) -> bool:
        return self.remedy is None

    @classmethod
    def from_message(cls, name: str, message: str) -> "Check":
        """A warning or an error gives its cause first and its remedy in its last sentence."""
        cause, stop, remedy = message.rpartition(". ")
        return cls(name, cause + ".", remedy) if stop else cls(name, message, "")


def check_setup(hardware: Hardware, plan: Plan | None, out: str | None) -> list[Check]:
    """`plan` may be for another machine's card, or missing."""
    here = plan if plan and plan.hardware == hardware else None
    checks = [_versions(), _driver(hardware), _operation(hardware), _precisions(hardware)]
    checks += [_attention(hardware, here), _compiler(hardware), _cores(hardware, here), _shared_memory(here)]
    return [*checks, _disk(plan, out)]


def _versions() -> Check:
    found = {name: version(name) for name in LEAST_VERSIONS}
    listed = ", ".join(f"{name} {number}" for name, number in found.items())
    old = [
        f"'{name}>={least}'"
        for name, least in LEAST_VERSIONS.items()
        if Version(found[name]) < Version(least)
    ]
    finding = f"gptlab {__version__}, Python {platform.python_version()}, {listed}"
    return Check("versions", finding, f"Run: pip install {' '.join(old)}" if old else None)


def _driver(hardware: Hardware) -> Check:
    build = "torch is built " + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA")
    if torch.version.hip:
        return Check(
            "driver", f"torch is built for AMD's ROCm {torch.version.hip}, on which gptlab is untested"
        )
    driver = None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    finding = f"NVIDIA {driver}; {build}" if driver else f"no NVIDIA driver; {build}"
    if hardware.gpu_problem:
        cause, _, remedy = hardware.gpu_problem.rpartition("; ")
        return Check("driver", f"{finding}. The GPU is not used: {cause}.", _sentence(remedy))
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
    supported = {"bf16": hardware.native_bf16, "fp16": hardware.native_fp16, "fp8": hardware.native_fp8}
    native = ["fp32", *(name for name, is_native in supported.items() if is_native)]
    peak = f"{hardware.peak_flops / 1e12:.3g} TFLOP/s {'measured' if hardware.peak_measured else 'published'}"
    return Check("precisions", f"native: {', '.join(native)}; {peak}")


class _Operators(TorchDispatchMode):
    """Notes the name of every operator that runs."""

    names: tuple[str, ...] = ()

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names += (str(function),)
        return function(*args, **(kwargs or {}))


def _attention(hardware: Hardware, plan: Plan | None) -> Check:
    """Run the plan's attention on one short sequence, and see which kernel PyTorch takes."""
    heads, kv_heads, width, dropout = 2, 2, 64, 0.0
    attend, dtype = ROW_KERNELS["fastest"], torch.float16 if hardware.kind == "cuda" else torch.float32
    if plan:
        model = plan.model
        heads, kv_heads = model.n_head, model.n_kv_head
        width, dropout = model.head_dim, model.dropped_attention
        if dropout and model.quick_dropout and hardware.kind == "cpu":
            return Check("attention", "plain products, with one dropout mask for a micro-batch")
        attend, dtype = ROW_KERNELS[plan.execution.attention], DTYPES[plan.execution.precision]
    zeros = partial(torch.zeros, dtype=dtype, device=hardware.kind, requires_grad=True)
    q, k = zeros(1, heads, 128, width), zeros(1, kv_heads, 128, width)
    with _Operators() as seen:
        attend(q, k, k, dropout)
    kernels = "".join(name for name in seen.names if "scaled_dot_product" in name)
    names = {"cudnn": "cuDNN", "flash": "FlashAttention", "efficient": "memory-efficient", "fused": "fused"}
    if name := next((shown for word, shown in names.items() if word in kernels), None):
        return Check("attention", f"SDPA with the {name} kernel")
    if dropout and hardware.kind != "cuda":
        remedy = "Only CUDA has a fused kernel with dropout. Use model.attention_dropout=0."
    else:
        remedy = "Choose model.n_head so that a head's width is a multiple of 8, up to 128."
    return Check("attention", "SDPA with the plain kernel, which holds every score in memory.", remedy)


def _compiler(hardware: Hardware) -> Check:
    if not hardware.compiler_problem:
        return Check("compiler", "Triton and a C compiler" if hardware.kind == "cuda" else "a C++ compiler")
    cause, semicolon, remedy = hardware.compiler_problem.rpartition("; ")
    if not semicolon:
        cause, remedy = remedy, "use gpu.compile=false"
    return Check("compiler", f"torch.compile cannot be used: {cause}.", _sentence(remedy))


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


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
    batches = plan.loader.workers * (plan.loader.prefetch + 1) if plan else 0
    if plan and (needed := batches * 4 * plan.global_batch_size * plan.seq_len) > free:
        finding = f"{format_bytes(free)} free, and workers need {format_bytes(needed)}."
        remedy = "Use data.workers=0, or start the container with --shm-size=1g."
        return Check("shared memory", finding, remedy)
    return Check("shared memory", f"{format_bytes(free)} free")


def _disk(plan: Plan | None, out: str | None) -> Check:
    path = user_path(out or "outputs").absolute()
    existing = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    free = shutil.disk_usage(existing).free
    if plan is None or plan.monitoring.checkpoints is None:
        return Check("disk", f"{format_bytes(free)} free")
    # The newest few, the best, and the one being written.
    count = min(max(2, plan.monitoring.keep_checkpoints) + 2, plan.length.max_steps or 2**62)
    size = checkpoint_bytes(plan.model, plan.optimizer.name)
    finding = f"{format_bytes(free)} free, for up to {count} checkpoints of {format_bytes(size)}"
    remedy = "Free some space, lower checkpoint.keep, or give another disk as out."
    return Check("disk", f"{finding}.", remedy) if count * size > free else Check("disk", finding)


def check_data(data: DataFacts, shape: ModelShape | None) -> list[Check]:
    """`shape` is None unless the model is trained from scratch."""
    size = (
        f"{format_count(data.train_tokens)} tokens in {format_number(data.documents, 'document')}, "
        f"and {format_count(data.val_tokens)} held out; {data.tokenizer}, {data.vocab_size:,} tokens"
    )
    if shape is None:
        return [Check("size", size)]
    ratio, remedy = data.train_tokens / shape.parameters, None
    digits = 0 if ratio >= 10 else 2 if ratio >= 0.1 else 4
    supply = f"{ratio:,.{digits}f} tokens for each parameter, where about {TOKENS_PER_PARAMETER} is ideal"
    if too_large_for(shape, data):
        supply += ". The model would learn the text by heart."
        remedy = TOO_LITTLE_REMEDY
    return [Check("size", size), Check("supply", supply, remedy)]


def check_config(plan: Plan, *, idle_gpu: bool) -> list[Check]:
    """`idle_gpu` says that this machine has a GPU which the plan leaves out."""
    warnings = (text for text in plan.warnings if "too small for this model" not in text)  # see `check_data`
    checks = [Check.from_message("warning", text) for text in warnings]
    if idle_gpu:
        checks.append(Check("idle device", "This machine's GPU would stand idle.", "Use gpu=auto."))
    if (gpus := plan.hardware.gpus) and gpus < plan.layout.devices:
        finding = f"The plan is for {plan.layout.devices} GPUs, and this machine has {gpus}."
        checks.append(Check("devices", finding, f"Here, give parallel.devices={gpus}."))
    if plan.hardware.kind != "cpu" and not plan.model.workload.varying_batches:
        checks += _underfed(plan)
    if plan.seconds > _LONGEST_SECONDS:
        remedy = "Give train.max_time, with model=auto to size the model for it."
        checks.append(Check("length", f"The run would take about {format_duration(plan.seconds)}.", remedy))
    return checks or [Check("settings", "no problem found")]


def _underfed(plan: Plan) -> list[Check]:
    """A failed check if the micro-batches are too small to keep the GPU busy."""
    size, time = plan.execution.micro_batch_size, plan.step_time()
    if time.host_seconds <= 1.5 * time.device_seconds and size * plan.seq_len >= _FEWEST_TOKENS:
        return []
    reasons = {decision.key: decision.reason for decision in plan.decisions}
    if plan.accumulation == 1:
        remedy = f"Try train.batch_size={4 * plan.global_batch_size}."
    elif "memory" in reasons.get("gpu.batch_size", ""):
        remedy = "Memory allows no more. gpu.recompute=true or a shorter train.seq_len would make room."
    else:
        remedy = "Use gpu.batch_size=auto and gpu.accumulation=auto."
    finding = f"Micro-batches of {size} × {plan.seq_len} tokens would leave much of the GPU idle."
    return [Check("idle device", finding, remedy)]
