"""`python -m gptlab.bench`: measure speed and memory beside a baseline."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

from gptlab.config.command import Result, run_command
from gptlab.config.compose import BENCH, Request
from gptlab.config.schema import BenchConfig
from gptlab.files import atomic_write, write_json
from gptlab.reporting.bench import plot_bench, print_bench
from gptlab.runs.folder import claim_out

FORMAT_VERSION = 1


def bench(request: Request[BenchConfig]) -> Result:
    # Torch takes seconds to import, which --help and a mistyped key should not wait for.
    import torch

    from gptlab.benchmarks.suites import set_up

    config = request.config
    hardware, suite = set_up(config)
    folder = claim_out(config.out)
    measured = suite(folder)
    results = {
        "suite": config.suite,
        "hardware": asdict(hardware),
        "torch": str(torch.__version__),
        **measured,
    }
    write_json(folder / "bench.json", {"format_version": FORMAT_VERSION, **results})
    print_bench(results)
    with atomic_write(folder / "bench.png") as file:
        file.write(plot_bench(results))
    print(f"Saved as {folder / 'bench.json'} and {folder / 'bench.png'}")
    return results


def main(words: Sequence[str] | None = None) -> int:
    return run_command(BENCH, bench, words)


if __name__ == "__main__":
    sys.exit(main())
