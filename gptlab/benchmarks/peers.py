"""`suite=peers`: tokens a second on one shape, for a plain loop, transformers, litgpt and gptlab."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.contest import (
    SPEED_ONLY,
    Command,
    against_first,
    gptlab_train,
    plain_loop,
    run_contest,
    verdict,
)
from gptlab.benchmarks.texts import GPT2_VOCAB_SIZE, character_words
from gptlab.hardware.detect import measure_peak_flops
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape

TARGETS = {"fp32": 1.3, "bf16": 2.0}  # on a CPU, against the plain loop in fp32
# Layers, width, heads, context, sequences in a step, steps and vocabulary.
Case = tuple[int, int, int, int, int, int, int]
CPU_CASES: list[Case] = [(4, 128, 4, 64, 12, 150, 66), (6, 384, 6, 64, 12, 25, 66)]
GPU_CASES: list[Case] = [(6, 384, 6, 256, 64, 150, 66), (12, 768, 12, 1024, 4, 50, GPT2_VOCAB_SIZE)]
PEERS = {"transformers' Trainer": ("transformers", "accelerate"), "litgpt": ("litgpt",)}


def run_peers(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    precisions = ["fp32", *["bf16"] * hardware.native_bf16]
    peers = {name: needs[0] for name, needs in PEERS.items() if all(map(find_spec, needs))}
    dtype = torch.bfloat16 if hardware.native_bf16 else torch.float32
    peak = measure_peak_flops(torch.device(hardware.kind), dtype)
    tables, checks = {}, {}
    for case in GPU_CASES if hardware.kind == "cuda" else CPU_CASES:
        size, shape = f"{case[0]} × {case[1]}", _shape(case)
        contestants = _contestants(case, hardware.kind, precisions, peers, folder)
        rows = against_first(
            run_contest(contestants, repeats, folder / size.replace(" × ", "x")),
            "tokens_per_second",
            "peak_memory_bytes",
        )
        for row in rows.values():
            row["share_of_peak"] = row["tokens_per_second"] * shape.flops_per_token / peak
        tables[size] = rows
        for precision in precisions * (hardware.kind == "cpu"):
            ratio, target = rows[f"gptlab, {precision}"]["speed_ratio"], TARGETS[precision]
            line = (
                f"At {size} in {precision}, gptlab has {ratio:.2f}× the plain loop's rate (target: {target}×)"
            )
            checks[line] = ratio >= target
    notes = [f"The limit is a large matrix product in {precisions[-1]}, at {peak / 1e9:,.0f} GFLOP/s."]
    notes += [f"{name} is not installed, so it is left out." for name in PEERS if name not in peers]
    return {"tables": tables, "peak_flops": peak, **verdict(checks, notes)}


def _contestants(
    case: Case, device: str, precisions: list[str], peers: dict[str, str], folder: Path
) -> dict[str, Command]:
    layers, width, heads, context, batch_size, steps, vocab_size = case
    data = character_words(folder, vocab_size)
    settings = {"layers": layers, "width": width, "heads": heads, "context": context, "steps": steps}

    def loop(precision: str) -> Command:
        path = data[0].partition("=")[2]
        return plain_loop(
            text_path=path, device=device, precision=precision, batch_size=batch_size, **settings
        )

    words = [
        *(*data, *SPEED_ONLY, "model.arch=gpt2", "optim=adamw", f"train.max_steps={steps}"),
        *(f"model.n_layer={layers}", f"model.d_model={width}", f"model.n_head={heads}"),
        *(f"train.seq_len={context}", f"train.batch_size={batch_size}"),
        *["gpu=cpu"] * (device == "cpu"),
    ]
    best = precisions[-1]
    return {
        **{f"plain loop, {own}": loop(own) for own in precisions},
        **{
            f"{name}, {best}": ["gptlab.benchmarks.peer_loops", module, *loop(best)[1:]]
            for name, module in peers.items()
        },
        **{f"gptlab, {own}": gptlab_train(*words, f"gpu.precision={own}") for own in precisions},
    }


def _shape(case: Case) -> GPTShape:
    layers, width, heads, context, *_, vocab_size = case
    sizes = {"n_layer": layers, "d_model": width, "n_head": heads, "n_kv_head": heads, "d_mlp": 4 * width}
    return GPTShape(arch="gpt2", vocab_size=vocab_size, context=context, qk_norm=False, **sizes)  # type: ignore[arg-type]
