"""`suite=batch`: speed and memory against the batch's size, accumulation and precision."""

from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import SPEED_ONLY, against_first, gptlab_train, run_contest
from gptlab.benchmarks.texts import GPT2_VOCAB_SIZE, character_words
from gptlab.hardware.facts import Hardware

# A model, a vocabulary, the sizes of a batch, and the sequences that each run trains on.
CPU_CASE = ("gpt_nano", 66, (2, 8, 32, 64), 576)
GPU_CASE = ("gpt_small", GPT2_VOCAB_SIZE, (2, 8, 32, 64), 2048)
_MOST_STEPS = 80


def run_batch(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    model, vocab_size, sizes, sequences = GPU_CASE if hardware.kind == "cuda" else CPU_CASE
    shared = [*character_words(folder, vocab_size), *SPEED_ONLY, f"model={model}", "gpu.compile=false"]
    largest, middle = sizes[-1], sizes[len(sizes) // 2 - 1]

    def words(step: int, each_pass: int, *more: str) -> tuple[str, ...]:
        length = f"train.max_steps={min(_MOST_STEPS, sequences // step)}"
        return (f"train.batch_size={step}", f"gpu.batch_size={each_pass}", length, *more)

    precisions = ["fp32", *["bf16"] * hardware.native_bf16, *["fp16"] * hardware.native_fp16]
    precisions += ["fp8"] * hardware.native_fp8
    tables = {
        "Sequences in a step of one pass": {str(size): words(size, size) for size in sizes},
        f"A step of {largest}, cut into passes": {
            f"{largest // size} × {size}": words(largest, size) for size in sizes[::-1]
        },
        f"Precision, in steps of {middle}": {
            name: words(middle, middle, f"gpu.precision={name}") for name in precisions
        },
    }
    cases = {" ".join(own): gptlab_train(*shared, *own) for rows in tables.values() for own in rows.values()}
    measured = run_contest(cases, repeats, folder, may_be_refused=True)
    results = {
        title: against_first(found, "tokens_per_second", "peak_memory_bytes")
        for title, rows in tables.items()
        if (
            found := {name: measured[key] for name, own in rows.items() if (key := " ".join(own)) in measured}
        )
    }
    lines = [
        f"{title}: {max(rows, key=lambda name: rows[name]['tokens_per_second'])} is the fastest."
        for title, rows in results.items()
    ]
    lines += [f"{len(cases) - len(measured)} cases do not fit this device."] * (len(measured) < len(cases))
    return {"model": model, "tables": results, "verdict": "\n".join(lines)}
