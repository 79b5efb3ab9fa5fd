"""`python -m gptlab.bench`: measure speed and memory beside a baseline."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from gptlab.config.command import Result, run_command
from gptlab.config.compose import BENCH, Request
from gptlab.config.schema import BenchConfig, GpuConfig
from gptlab.errors import UserError
from gptlab.files import user_path, write_json
from gptlab.hardware.facts import Hardware
from gptlab.reporting.bench import plot_bench, print_bench
from gptlab.runs.folder import claim_out
from gptlab.staging import staged, write_errors

Suite = Callable[[Path], Result]  # takes a folder of its own, for its texts and runs

FORMAT_VERSION = 1
_ON_THE_CPU = ("baseline", "faults", "overhead")
_TAKE_A_TEXT = ("ablation", "baseline", "data", "finetune", "generate", "recipe")


def bench(request: Request[BenchConfig]) -> Result:
    config = request.config
    for name in ("bench.json", "bench.png"):
        if config.out and os.path.lexists(user_path(config.out) / name):
            raise UserError(
                f"out={config.out} holds a {name}, which is never overwritten. Give another folder."
            )
    # Torch takes seconds to import, which --help and a mistyped key should not wait for.
    import torch

    hardware, suite = _set_up(config)
    folder = claim_out(config.out)
    with write_errors(folder):
        work = folder / Path(tempfile.mkdtemp(prefix="runs-", dir=folder)).name
    try:
        measured = suite(work)
    finally:
        with suppress(OSError):  # the runs that a suite leaves are kept to look into
            work.rmdir()
    results = {
        "suite": config.suite,
        "hardware": asdict(hardware),
        "torch": str(torch.__version__),
        **measured,
    }
    print_bench(results)
    with staged(folder / "bench.json") as file:
        write_json(file, {"format_version": FORMAT_VERSION, **results})
    with staged(folder / "bench.png") as file:
        file.write_bytes(plot_bench(results))
    print(f"Saved as {folder / 'bench.json'} and {folder / 'bench.png'}")
    return results


def _set_up(config: BenchConfig) -> tuple[Hardware, Suite]:
    """A mistake is found here, before a folder is made."""
    from gptlab.benchmarks import (
        ablation,
        baseline,
        checkpoint,
        data,
        faults,
        finetune,
        generate,
        memory,
        recipe,
        throughput,
    )
    from gptlab.benchmarks.texts import MOST_CHARACTERS, read_code, read_text
    from gptlab.hardware.detect import detect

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
        "batch": lambda: partial(throughput.run_batch, hardware, repeats),
        "checkpoint": lambda: checkpoint.run_checkpoint,
        "data": lambda: partial(data.run_data, data.seed_lines(path), config.data.megabytes, repeats),
        "faults": lambda: partial(faults.run_faults, config.kills),
        "finetune": lambda: partial(finetune.run_finetune, config.base, path, hardware, repeats),
        "generate": lambda: partial(
            generate.run_generate, "".join(data.seed_lines(path))[:MOST_CHARACTERS], hardware.kind, repeats
        ),
        "gpu": lambda: partial(baseline.run_gpu, hardware, repeats),
        "memory": lambda: partial(memory.run_memory, memory.cases_for(hardware), repeats),
        "overhead": lambda: partial(throughput.run_overhead, repeats),
        "peers": lambda: partial(baseline.run_peers, hardware, repeats),
        "recipe": lambda: partial(
            recipe.run_recipe, {"prose": read_text(path)[1], "code": read_code()}, hardware
        ),
        "scaling": lambda: partial(throughput.run_scaling, hardware, repeats),
    }
    return hardware, suites[name]()


def main(words: Sequence[str] | None = None) -> int:
    return run_command(BENCH, bench, words)


if __name__ == "__main__":
    sys.exit(main())
