"""`python -m gptlab.bench`: measure speed and memory beside a baseline."""

import importlib
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from gptlab.benchmarks.contest import Bench
from gptlab.config.command import Result, run_command
from gptlab.config.compose import BENCH, Request
from gptlab.config.schema import BenchConfig, GpuConfig
from gptlab.errors import UserError
from gptlab.files import user_path, write_json
from gptlab.hardware.builds import warn_of_unusable_gpu
from gptlab.hardware.facts import Hardware
from gptlab.reporting.bench import plot_bench, print_bench
from gptlab.runs.folder import claim_out
from gptlab.staging import staged, write_errors

FORMAT_VERSION = 1
_ON_THE_CPU = ("baseline", "faults", "overhead")
_TAKE_A_TEXT = (
    *("ablation", "baseline", "budget", "chat", "data"),
    *("finetune", "generate", "preference", "recipe"),
)
# A suite is the function `run_NAME` in `benchmarks/NAME.py`. These suites are in another file.
_MODULES = {"gpu": "baseline", "peers": "baseline"}
_MODULES |= dict.fromkeys(("batch", "overhead", "scaling"), "throughput")


def bench(request: Request[BenchConfig]) -> Result:
    config = request.config
    for name in ("bench.json", "bench.png"):
        if config.out and os.path.lexists(user_path(config.out) / name):
            raise UserError(
                f"out={config.out} holds a {name}, which is never overwritten. Give another folder."
            )
    _refuse_keys_of_other_suites(config)
    # Torch takes seconds to import, which --help and a mistyped key should not wait for.
    import torch

    hardware = _find_hardware(config)
    text_name, text = _read_text(config)
    folder = claim_out(config.out)
    with write_errors(folder):
        work = folder / Path(tempfile.mkdtemp(prefix="runs-", dir=folder)).name
    try:
        measured = _run_suite(Bench(config, hardware, work, text_name, text))
    finally:
        with suppress(OSError):  # the runs that a suite leaves are kept to look into
            work.rmdir()
    about = {"suite": config.suite, "hardware": asdict(hardware), "torch": str(torch.__version__)}
    results = about | measured
    print_bench(results)
    with staged(folder / "bench.json") as file:
        write_json(file, {"format_version": FORMAT_VERSION, **results})
    with staged(folder / "bench.png") as file:
        file.write_bytes(plot_bench(results))
    print(f"Saved as {folder / 'bench.json'} and {folder / 'bench.png'}")
    return results


def _refuse_keys_of_other_suites(config: BenchConfig) -> None:
    name = config.suite
    if config.data.path and name not in _TAKE_A_TEXT:
        raise UserError(f"suite={name} makes its own text. Drop data.path.")
    if config.data.large_path and name != "budget":
        raise UserError("data.large_path is for suite=budget. Drop it.")
    if (config.only or config.unsloth_python) and name != "chat":
        raise UserError("only and unsloth_python are for suite=chat. Drop them.")
    if config.steps and name not in ("chat", "grpo"):
        raise UserError("steps is for suite=chat and grpo. Drop it.")
    if config.prompts and name != "generate":
        raise UserError("prompts is for suite=generate. Drop it.")
    if config.precision != "auto" and name not in ("finetune", "preference", "grpo", "chat"):
        raise UserError("precision is for suite=finetune, preference, grpo and chat. Drop it.")


def _find_hardware(config: BenchConfig) -> Hardware:
    from gptlab.hardware.detect import detect

    name = config.suite
    hardware = detect(GpuConfig(device="cpu" if name in _ON_THE_CPU else "auto"))
    if name == "gpu" and hardware.kind != "cuda":
        cause = hardware.gpu_problem or "none is present; use suite=baseline on a CPU"
        raise UserError(f"suite=gpu needs an NVIDIA GPU, and {cause}.")
    warn_of_unusable_gpu()
    if hardware.kind == "mps" and name in ("ablation", "peers", "scaling"):
        hardware = detect(GpuConfig(device="cpu"))  # their baselines know a CPU and CUDA
    return hardware


def _read_text(config: BenchConfig) -> tuple[str, str]:
    """The text's name and the text. Both are empty for a suite that reads or makes its data itself."""
    from gptlab.benchmarks.texts import read_lines, read_text

    if config.suite in ("data", "generate"):
        return read_lines(config.data.path)
    if config.suite in ("ablation", "baseline", "budget", "recipe"):
        return read_text(config.data.path)
    return "", ""


def _run_suite(given: Bench) -> Result:
    name = given.config.suite
    module = importlib.import_module(f"gptlab.benchmarks.{_MODULES.get(name, name)}")
    return getattr(module, f"run_{name}")(given)


main = partial(run_command, BENCH, bench)

if __name__ == "__main__":
    sys.exit(main())
