"""Each suite by its name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gptlab.benchmarks import (
    ablation,
    baseline,
    batch,
    checkpoint,
    data,
    faults,
    finetune,
    generate,
    gpu,
    memory,
    overhead,
    peers,
    recipe,
    scaling,
)
from gptlab.benchmarks.texts import MOST_CHARACTERS, read_code, read_text
from gptlab.config.schema import BenchConfig, GpuConfig
from gptlab.errors import UserError
from gptlab.hardware.detect import detect
from gptlab.hardware.facts import Hardware

Suite = Callable[[Path], dict[str, Any]]  # takes the folder for its runs

_ON_THE_CPU = ("baseline", "faults", "overhead")
_TAKE_A_TEXT = ("ablation", "baseline", "data", "finetune", "generate", "recipe")


def set_up(config: BenchConfig) -> tuple[Hardware, Suite]:
    """A mistake is found here, before a folder is made."""
    name, path, repeats = config.suite, config.data.path, config.repeats
    if path and name not in _TAKE_A_TEXT:
        raise UserError(f"suite={name} makes its own text. Drop data.path.")
    hardware = detect(GpuConfig(device="cpu" if name in _ON_THE_CPU else "auto"))
    if name == "gpu" and hardware.kind != "cuda":
        cause = hardware.gpu_problem or "none is present; use suite=baseline on a CPU"
        raise UserError(f"suite=gpu needs an NVIDIA GPU, and {cause}.")
    if hardware.kind == "mps" and name in ("ablation", "peers", "scaling"):
        hardware = detect(GpuConfig(device="cpu"))  # their baselines know a CPU and CUDA
    suites: dict[str, Callable[[], Suite]] = {
        "ablation": lambda: partial(ablation.run_ablation, read_text(path)[1], hardware, repeats),
        "baseline": lambda: partial(
            baseline.run_baseline, *read_text(path), repeats, native_bf16=hardware.native_bf16
        ),
        "batch": lambda: partial(batch.run_batch, hardware, repeats),
        "checkpoint": lambda: checkpoint.run_checkpoint,
        "data": lambda: partial(data.run_data, data.seed_lines(path), config.data.megabytes, repeats),
        "faults": lambda: partial(faults.run_faults, config.kills),
        "finetune": lambda: partial(finetune.run_finetune, config.base, path, hardware, repeats),
        "generate": lambda: partial(
            generate.run_generate, "".join(data.seed_lines(path))[:MOST_CHARACTERS], hardware.kind, repeats
        ),
        "gpu": lambda: partial(gpu.run_gpu, hardware, repeats),
        "memory": lambda: partial(memory.run_memory, memory.cases_for(hardware), repeats),
        "overhead": lambda: partial(overhead.run_overhead, repeats),
        "peers": lambda: partial(peers.run_peers, hardware, repeats),
        "recipe": lambda: partial(
            recipe.run_recipe, {"prose": read_text(path)[1], "code": read_code()}, hardware
        ),
        "scaling": lambda: partial(scaling.run_scaling, hardware, repeats),
    }
    return hardware, suites[name]()
