"""`python -m gptlab.bench`: measure speed and memory beside a baseline."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

from gptlab.config.command import Result, run_command
from gptlab.config.compose import BENCH, Request
from gptlab.config.schema import BenchConfig, GpuConfig
from gptlab.errors import UserError
from gptlab.files import write_json
from gptlab.reporting.bench import print_bench
from gptlab.runs.folder import claim_out

FORMAT_VERSION = 1


def bench(request: Request[BenchConfig]) -> Result:
    # Torch takes seconds to import, which --help and a mistyped key should not wait for.
    import torch

    from gptlab.benchmarks.baseline import read_text, run_baseline
    from gptlab.benchmarks.checkpoint import run_checkpoint
    from gptlab.benchmarks.data import run_data, seed_lines
    from gptlab.benchmarks.faults import run_faults
    from gptlab.benchmarks.finetune import run_finetune
    from gptlab.benchmarks.generate import run_generate
    from gptlab.benchmarks.gpu import run_gpu
    from gptlab.benchmarks.memory import cases_for, run_memory
    from gptlab.hardware.detect import detect

    config = request.config
    hardware = detect(GpuConfig(device="cpu" if config.suite in ("baseline", "faults") else "auto"))
    if config.data.path and config.suite not in ("baseline", "data", "finetune", "generate"):
        raise UserError(f"suite={config.suite} makes its own text. Drop data.path.")
    if config.suite == "gpu":
        if hardware.kind != "cuda":
            cause = hardware.gpu_problem or "none is present; use suite=baseline on a CPU"
            raise UserError(f"suite=gpu needs an NVIDIA GPU, and {cause}.")
        folder = claim_out(config.out)
        measured = run_gpu(hardware, config.repeats, folder)
    elif config.suite == "memory":
        folder = claim_out(config.out)
        measured = run_memory(cases_for(hardware), config.repeats, folder)
    elif config.suite == "faults":
        folder = claim_out(config.out)
        measured = run_faults(config.kills, folder)
    elif config.suite == "checkpoint":
        folder = claim_out(config.out)
        measured = run_checkpoint(folder)
    elif config.suite == "finetune":
        folder = claim_out(config.out)
        measured = run_finetune(config.base, config.data.path, hardware, config.repeats, folder)
    elif config.suite == "generate":
        text = "".join(seed_lines(config.data.path))[:1_200_000]
        folder = claim_out(config.out)
        measured = run_generate(text, hardware.kind, config.repeats, folder)
    elif config.suite == "data":
        lines = seed_lines(config.data.path)
        folder = claim_out(config.out)
        measured = run_data(lines, config.data.megabytes, config.repeats, folder)
    else:
        name, text = read_text(config.data.path)
        folder = claim_out(config.out)
        measured = run_baseline(name, text, config.repeats, folder)
    results = {
        "suite": config.suite,
        "hardware": asdict(hardware),
        "torch": str(torch.__version__),
        **measured,
    }
    write_json(folder / "bench.json", {"format_version": FORMAT_VERSION, **results})
    print_bench(results)
    print(f"Saved as {folder / 'bench.json'}")
    return results


def main(words: Sequence[str] | None = None) -> int:
    return run_command(BENCH, bench, words)


if __name__ == "__main__":
    sys.exit(main())
