"""The suites that hold gptlab against the plain loop: `baseline`, `gpu` and `peers`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptlab.benchmarks.contest import (
    SPEED_ONLY,
    Command,
    against_first,
    ask,
    gptlab_train,
    plain_loop,
    probe,
    run_contest,
    verdict,
)
from gptlab.benchmarks.texts import GPT2_VOCAB_SIZE, character_words, save_text, stand_in_text
from gptlab.config.compose import TRAIN, compose
from gptlab.hardware.detect import measure_peak_flops
from gptlab.hardware.facts import Hardware
from gptlab.model.spec import GPTShape
from gptlab.units import GIB

log = logging.getLogger(__name__)

RECIPE = ("experiment=shakespeare_cpu", "gpu=cpu")
TARGETS = {True: (15, 6), False: (10, 5)}  # in training and for the command, by whether bf16 is native
_LONGEST = 3  # of the runs that are tried, in the recipe's own lengths

GPU_CONTEXT, GPU_STEPS = 1024, 23

PEER_TARGETS = {"fp32": 1.3, "bf16": 2.0}  # on a CPU, against the plain loop in fp32
# Layers, width, heads, context, global batch size, steps and vocabulary.
Case = tuple[int, int, int, int, int, int, int]
CPU_SHAPES: list[Case] = [(4, 128, 4, 64, 12, 150, 66), (6, 384, 6, 64, 12, 25, 66)]
GPU_SHAPES: list[Case] = [(6, 384, 6, 256, 64, 150, 66), (12, 768, 12, 1024, 4, 50, GPT2_VOCAB_SIZE)]
PEERS = {"transformers' Trainer": ("transformers", "accelerate"), "litgpt": ("litgpt",)}


def run_baseline(name: str, text: str, repeats: int, folder: Path, *, native_bf16: bool) -> dict[str, Any]:
    """`suite=baseline`: the time that gptlab's CPU recipe takes to match the plain loop's loss."""
    path = save_text(folder, text)
    plain, words = plain_loop(text_path=str(path)), [*RECIPE, f"data.path={path}"]
    log.info("Running the plain loop, for its loss")
    first = ask(plain)
    log.info("Searching for the shortest run that reaches %.3f", first["val_loss"])
    most_steps = round(_LONGEST * (compose(TRAIN, words).config.train.max_steps or 0))
    steps = ask(probe("shortest", words=words, target=first["val_loss"], most_steps=most_steps))["steps"]
    contestants = {
        "plain loop": plain,
        "gptlab": gptlab_train(*words, f"train.max_steps={steps}"),
        "gptlab, default length": gptlab_train(*words),
    }
    results = run_contest(contestants, repeats, folder, begun={"plain loop": first})
    judged = compare(results["plain loop"], results["gptlab"], native_bf16=native_bf16)
    return {"text": name, "steps": steps, "contestants": results, **judged}


def compare(plain: dict[str, Any], ours: dict[str, Any], *, native_bf16: bool) -> dict[str, Any]:
    training, command = (plain[key] / ours[key] for key in ("train_seconds", "command_seconds"))
    for_training, for_command = TARGETS[native_bf16]
    checks = {
        f"gptlab ends at {ours['val_loss']:.3f} (target: the plain loop's {plain['val_loss']:.3f})": (
            ours["val_loss"] <= plain["val_loss"]
        ),
        f"It trains for {training:.1f}× less time (target: {for_training}×)": training >= for_training,
        f"Its whole command takes {command:.1f}× less (target: {for_command}×)": command >= for_command,
    }
    return {"training_time_ratio": training, "command_time_ratio": command, **verdict(checks)}


def run_gpu(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    """`suite=gpu`: the steady speed and the memory of `gpt2` and `gpt_medium`, with no network."""
    path = save_text(folder, stand_in_text())
    # The presets' global batch of 256 sequences on an H100, and fewer on a slower card, to end in minutes.
    global_batch_size = 2 ** round(np.log2(np.clip(256 * hardware.peak_flops / 1e15, 8, 256)))
    plain_batch = min(global_batch_size, 2 ** int(np.log2(np.clip(hardware.free_bytes / GIB / 1.1, 1, 64))))
    shared = [
        *(f"data.path={path}", "data.tokenizer=char", "gpu.compile=default", "gpu.fallback=false"),
        *(
            f"train.seq_len={GPU_CONTEXT}",
            f"train.batch_size={global_batch_size}",
            f"train.max_steps={GPU_STEPS}",
        ),
        *("train.log_every=10", *SPEED_ONLY),
    ]
    shape = {"layers": 12, "heads": 12, "width": 768, "context": GPU_CONTEXT, "vocab_multiple": 64}
    batches = {
        "batch_size": plain_batch,
        "accumulation": global_batch_size // plain_batch,
        "steps": GPU_STEPS,
    }
    speed = {
        "precision": "bf16" if hardware.native_bf16 else "fp16",
        "compile": hardware.compiler_problem is None,
    }
    contestants = {
        "plain loop, gpt2": plain_loop(text_path=str(path), device="cuda", **shape, **batches, **speed),
        "gpt2": gptlab_train("model=gpt2", *shared),
        "gpt_medium": gptlab_train("model=gpt_medium", *shared),
    }
    results = run_contest(contestants, repeats, folder)
    for result in results.values():
        del result["val_loss"]  # of random text
    plain, ours = results["plain loop, gpt2"], results["gpt2"]
    ratio = ours["tokens_per_second"] / plain["tokens_per_second"]
    plain["mfu"] = ours["mfu"] / ratio  # the same arithmetic for each token
    line = f"gptlab trains gpt2 at {ratio:.2f}× the plain loop's throughput"
    line += f", in steps of {global_batch_size} × {GPU_CONTEXT}."
    return {"contestants": results, "step_size": global_batch_size, "speed_ratio": ratio, "verdict": line}


def run_peers(hardware: Hardware, repeats: int, folder: Path) -> dict[str, Any]:
    """`suite=peers`: tokens a second on one shape, for a plain loop, transformers, litgpt and gptlab."""
    precisions = ["fp32", *["bf16"] * hardware.native_bf16]
    peers = {name: needs[0] for name, needs in PEERS.items() if all(map(find_spec, needs))}
    dtype = torch.bfloat16 if hardware.native_bf16 else torch.float32
    peak = measure_peak_flops(torch.device(hardware.kind), dtype)
    tables, checks = {}, {}
    for case in GPU_SHAPES if hardware.kind == "cuda" else CPU_SHAPES:
        size, shape = f"{case[0]} × {case[1]}", _shape(case)
        contestants = _contestants(case, hardware.kind, precisions, peers, folder)
        measured = run_contest(contestants, repeats, folder / size.replace(" × ", "x"))
        rows = against_first(measured, "tokens_per_second", "peak_memory_bytes")
        for row in rows.values():
            row["share_of_peak"] = row["tokens_per_second"] * shape.flops_per_token / peak
        tables[size] = rows
        for precision in precisions * (hardware.kind == "cpu"):
            ratio, target = rows[f"gptlab, {precision}"]["speed_ratio"], PEER_TARGETS[precision]
            line = f"At {size} in {precision}, gptlab has {ratio:.2f}× the plain loop's throughput"
            checks[f"{line} (target: {target}×)"] = ratio >= target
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
