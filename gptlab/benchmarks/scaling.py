"""`suite=scaling`: two devices against one, at the same batch for each."""

from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import SPEED_ONLY, against_first, gptlab_train, run_contest, verdict
from gptlab.benchmarks.texts import character_words
from gptlab.hardware.facts import Hardware

SPEED_TARGET, STATE_TARGET = 1.7, 0.55
# A model, the sequences for each device, and the steps.
CPU_CASE, GPU_CASE = ("gpt_nano", 32, 28), ("gpt_small", 64, 28)


def run_scaling(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    gpus = (hardware.gpus or 0) > 1
    model, each, steps = GPU_CASE if gpus else CPU_CASE
    shared = [*character_words(folder), *SPEED_ONLY, f"model={model}", f"train.max_steps={steps}"]
    shared += [] if gpus else ["gpu=cpu"]
    two = ("parallel.devices=2", f"train.batch_size={2 * each}")
    contestants = {
        "one process": gptlab_train(*shared, "parallel.devices=1", f"train.batch_size={each}"),
        "two, ddp": gptlab_train(*shared, *two, "parallel=ddp"),
        "two, fsdp": gptlab_train(*shared, *two, "parallel=fsdp"),
    }
    measured = run_contest(contestants, repeats, folder, threads=None if gpus else 1)
    rows = against_first(measured, "tokens_per_second", "state_bytes", "peak_memory_bytes")
    return {"contestants": rows, "each_process": "one GPU" if gpus else "one CPU thread", **judge(rows)}


def judge(rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    speed = rows["two, ddp"]["speed_ratio"]
    state = rows["two, fsdp"]["state_bytes"] / rows["two, ddp"]["state_bytes"]
    return verdict(
        {
            f"Two processes train at {speed:.2f}× the rate of one (target: {SPEED_TARGET}×)": (
                speed >= SPEED_TARGET
            ),
            f"FSDP holds {state:.0%} of DDP's weights and optimizer state (target: {STATE_TARGET:.0%})": (
                state <= STATE_TARGET
            ),
        }
    )
