"""`suite=gpu`: the steady speed and the memory of `gpt2` and `gpt_medium`, with no network."""

from pathlib import Path
from typing import Any

import numpy as np

from gptlab.benchmarks.contest import SPEED_ONLY, gptlab_train, plain_loop, run_contest
from gptlab.benchmarks.texts import save_text, stand_in_text
from gptlab.hardware.facts import Hardware
from gptlab.units import GIB

CONTEXT = 1024
STEPS = 23


def run_gpu(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    path = save_text(folder, stand_in_text())
    # The presets' own step of 256 sequences on an H100, and fewer on a slower card, to end in minutes.
    step_size = 2 ** round(np.log2(np.clip(256 * hardware.peak_flops / 1e15, 8, 256)))
    plain_batch = min(step_size, 2 ** int(np.log2(np.clip(hardware.free_bytes / GIB / 1.1, 1, 64))))
    shared = [
        *(f"data.path={path}", "data.tokenizer=char", "gpu.compile=default", "gpu.fallback=false"),
        *(f"train.seq_len={CONTEXT}", f"train.batch_size={step_size}", f"train.max_steps={STEPS}"),
        *("train.log_every=10", *SPEED_ONLY),
    ]
    contestants = {
        "plain loop, gpt2": plain_loop(
            text_path=str(path),
            device="cuda",
            precision="bf16" if hardware.native_bf16 else "fp16",
            compile=hardware.compiler_problem is None,
            layers=12,
            heads=12,
            width=768,
            context=CONTEXT,
            batch_size=plain_batch,
            accumulation=step_size // plain_batch,
            steps=STEPS,
            vocab_multiple=64,
        ),
        "gpt2": gptlab_train("model=gpt2", *shared),
        "gpt_medium": gptlab_train("model=gpt_medium", *shared),
    }
    results = run_contest(contestants, repeats, folder)
    for result in results.values():
        del result["val_loss"]  # of random text
    plain, ours = results["plain loop, gpt2"], results["gpt2"]
    ratio = ours["tokens_per_second"] / plain["tokens_per_second"]
    plain["mfu"] = ours["mfu"] / ratio  # the same arithmetic for each token
    verdict = (
        f"gptlab trains gpt2 at {ratio:.2f}× the plain loop's rate, in steps of {step_size} × {CONTEXT}."
    )
    return {"contestants": results, "step_size": step_size, "speed_ratio": ratio, "verdict": verdict}
