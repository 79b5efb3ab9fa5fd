"""The suites that hold gptlab against itself: `batch`, `scaling` and `overhead`."""

import subprocess
import sys
import time
from typing import Any, NamedTuple

from gptlab.benchmarks import contest, probes
from gptlab.benchmarks.contest import Bench, Rows, against_first, gptlab_train, medians, probe, verdict
from gptlab.benchmarks.texts import GPT2_VOCAB_SIZE, SPEED_ONLY, character_words
from gptlab.errors import GptlabError, UserError


class BatchCase(NamedTuple):
    model: str
    vocab_size: int
    batch_sizes: tuple[int, ...]
    sequences: int  # that each run trains on


class ScalingCase(NamedTuple):
    model: str
    device_batch_size: int
    steps: int


CPU_BATCHES = BatchCase("gpt_nano", 66, (2, 8, 32, 64), 576)
GPU_BATCHES = BatchCase("gpt_small", GPT2_VOCAB_SIZE, (2, 8, 32, 64), 2048)
_MOST_STEPS = 80

SPEED_TARGET, STATE_TARGET = 1.7, 0.55
CPU_SCALING, GPU_SCALING = ScalingCase("gpt_nano", 32, 28), ScalingCase("gpt_small", 64, 28)

STEP_TARGET, ANSWER_TARGET_SECONDS = 0.03, 1.0
OVERHEAD_STEPS = 200
_ANSWER_REPEATS = 5


def run_batch(bench: Bench) -> dict[str, Any]:
    """`suite=batch`: speed and memory against the batch size, gradient accumulation and precision."""
    hardware = bench.hardware
    model, vocab_size, sizes, sequences = GPU_BATCHES if hardware.kind == "cuda" else CPU_BATCHES
    shared = [*character_words(bench.folder, vocab_size), *SPEED_ONLY, f"model={model}", "gpu.compile=false"]
    largest, middle = sizes[-1], sizes[len(sizes) // 2 - 1]

    def words(step: int, micro_batch: int, *more: str) -> tuple[str, ...]:
        length = f"train.max_steps={min(_MOST_STEPS, sequences // step)}"
        return (f"train.batch_size={step}", f"gpu.batch_size={micro_batch}", length, *more)

    native = {
        "fp32": True,
        "bf16": hardware.native_bf16,
        "fp16": hardware.native_fp16,
        "fp8": hardware.native_fp8,
    }
    precisions = [name for name, is_native in native.items() if is_native]
    cuts = {f"{largest // size} × {size}": words(largest, size) for size in sizes[::-1]}
    types = {name: words(middle, middle, f"gpu.precision={name}") for name in precisions}
    tables = {
        "Sequences in a step of one pass": {str(size): words(size, size) for size in sizes},
        f"A step of {largest}, cut into passes": cuts,
        f"Precision, in steps of {middle}": types,
    }
    # Rows with the same keys share one case.
    cases = {
        " ".join(keys): gptlab_train(*shared, *keys) for rows in tables.values() for keys in rows.values()
    }
    measured = bench.contest(cases, may_be_refused=True)
    results, lines = {}, []
    for title, rows in tables.items():
        found = {name: measured[case] for name, keys in rows.items() if (case := " ".join(keys)) in measured}
        if found:
            results[title] = against_first(found, "tokens_per_second", "peak_memory_bytes")
            fastest = max(found, key=lambda name: found[name]["tokens_per_second"])
            lines.append(f"{title}: {fastest} is the fastest.")
    if refused := len(cases) - len(measured):
        lines.append(f"{refused} cases do not fit this device.")
    return {"model": model, "tables": results, "verdict": "\n".join(lines)}


def run_scaling(bench: Bench) -> dict[str, Any]:
    """`suite=scaling`: two devices against one, at the same batch for each."""
    gpus = (bench.hardware.gpus or 0) > 1
    model, device_batch_size, steps = GPU_SCALING if gpus else CPU_SCALING
    shared = [*character_words(bench.folder), *SPEED_ONLY, f"model={model}", f"train.max_steps={steps}"]
    if not gpus:
        shared.append("gpu=cpu")
    two = ("parallel.devices=2", f"train.batch_size={2 * device_batch_size}")
    contestants = {
        "one process": gptlab_train(*shared, "parallel.devices=1", f"train.batch_size={device_batch_size}"),
        "two, ddp": gptlab_train(*shared, *two, "parallel=ddp"),
        "two, fsdp": gptlab_train(*shared, *two, "parallel=fsdp"),
    }
    measured = bench.contest(contestants, environment=None if gpus else contest.ONE_THREAD)
    rows = against_first(measured, "tokens_per_second", "state_bytes", "peak_memory_bytes")
    each_process = "one GPU" if gpus else "one CPU thread"
    return {"contestants": rows, "each_process": each_process, **judge_scaling(rows)}


def judge_scaling(rows: Rows) -> dict[str, Any]:
    speed = rows["two, ddp"]["speed_ratio"]
    state = rows["two, fsdp"]["state_bytes"] / rows["two, ddp"]["state_bytes"]
    faster = f"Two processes train at {speed:.2f}× the throughput of one (target: {SPEED_TARGET}×)"
    smaller = f"FSDP holds {state:.0%} of DDP's weights and optimizer state (target: {STATE_TARGET:.0%})"
    return verdict({faster: speed >= SPEED_TARGET, smaller: state <= STATE_TARGET})


def run_overhead(bench: Bench) -> dict[str, Any]:
    """`suite=overhead`: what the framework costs, in a step and before one."""
    words = [*character_words(bench.folder), "gpu=cpu", "model=gpt_nano", f"train.max_steps={OVERHEAD_STEPS}"]
    steps = against_first(bench.contest({"gpt_nano": probe(probes.overhead, words=words)}), "overhead")
    answers = {
        "--help": _time_answer("--help", 0),
        "a mistyped key": _time_answer("train.max_step=1", UserError.exit_status),
    }
    share = steps["gpt_nano"]["overhead"]
    line = f"Lightning, the callbacks and the data take {share:.1%} of a step (target: {STEP_TARGET:.0%})"
    checks = {line: share < STEP_TARGET}
    for name, row in answers.items():
        seconds = row["command_seconds"]
        line = f"The answer to {name} takes {seconds:.2f}s (target: {ANSWER_TARGET_SECONDS:g}s)"
        checks[line] = seconds < ANSWER_TARGET_SECONDS
    return {"tables": {"In a step": steps, "Before a run": answers}, **verdict(checks)}


def _time_answer(word: str, status: int) -> dict[str, Any]:
    runs = []
    for _ in range(_ANSWER_REPEATS):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "gptlab.train", word], capture_output=True)
        runs.append({"command_seconds": time.perf_counter() - started})
        if done.returncode != status:
            raise GptlabError(f"train {word} ended with exit status {done.returncode}, not {status}.")
    return medians(runs)
