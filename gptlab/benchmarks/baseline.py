"""The suites that hold gptlab against the plain loop: `baseline`, `gpu` and `peers`."""

import logging
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from gptlab.benchmarks import peer_loops, plain_loop, probes, texts
from gptlab.benchmarks.contest import Bench, against_first, ask, gptlab_train, probe, verdict
from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import ModelConfig
from gptlab.hardware.detect import measure_peak_flops
from gptlab.planning.settings import Notes
from gptlab.planning.sizing import complete_shape
from gptlab.units import GIB

log = logging.getLogger(__name__)

RECIPE = ("experiment=shakespeare_cpu", "gpu=cpu")
TARGETS = {True: (15, 6), False: (10, 5)}  # in training and for the command, by whether bf16 is native
_LONGEST = 3  # of the runs that are tried, in the recipe's own lengths

GPU_LENGTH = {"context": 1024, "steps": 23}

PEER_TARGETS = {"fp32": 1.3, "bf16": 2.0}  # on a CPU, against the plain loop in fp32
_SIZES = ("layers", "width", "heads", "context", "batch_size", "steps")  # of a shape, before its vocabulary
CPU_SHAPES = [(4, 128, 4, 64, 12, 150, 66), (6, 384, 6, 64, 12, 25, 66)]
GPU_SHAPES = [(6, 384, 6, 256, 64, 150, 66), (12, 768, 12, 1024, 4, 50, texts.GPT2_VOCAB_SIZE)]
PEERS = {"transformers' Trainer": ("transformers", "accelerate"), "litgpt": ("litgpt",)}


def run_baseline(bench: Bench) -> dict[str, Any]:
    """`suite=baseline`: the time that gptlab's CPU recipe takes to match the plain loop's loss."""
    path = texts.save_text(bench.folder, bench.text)
    plain, words = probe(plain_loop.run, text_path=str(path)), [*RECIPE, f"data.path={path}"]
    log.info("Running the plain loop, for its loss")
    first = ask(plain)
    log.info("Searching for the shortest run that reaches %.3f", first["val_loss"])
    most = round(_LONGEST * (compose(TRAIN, words).config.train.max_steps or 0))
    steps = ask(probe(probes.shortest, words=words, target=first["val_loss"], most_steps=most))["steps"]
    contestants = {
        "plain loop": plain,
        "gptlab": gptlab_train(*words, f"train.max_steps={steps}"),
        "gptlab, default length": gptlab_train(*words),
    }
    results = bench.contest(contestants, begun={"plain loop": first})
    judged = compare(results["plain loop"], results["gptlab"], native_bf16=bench.hardware.native_bf16)
    return {"text": bench.text_name, "steps": steps, "contestants": results, **judged}


def compare(plain: dict[str, Any], ours: dict[str, Any], *, native_bf16: bool) -> dict[str, Any]:
    training, command = (plain[key] / ours[key] for key in ("train_seconds", "command_seconds"))
    for_training, for_command = TARGETS[native_bf16]
    loss, for_loss = ours["val_loss"], plain["val_loss"]
    checks = {
        f"gptlab ends at {loss:.3f} (target: the plain loop's {for_loss:.3f})": loss <= for_loss,
        f"It trains for {training:.1f}× less time (target: {for_training}×)": training >= for_training,
        f"Its whole command takes {command:.1f}× less (target: {for_command}×)": command >= for_command,
    }
    return {"training_time_ratio": training, "command_time_ratio": command, **verdict(checks)}


def run_gpu(bench: Bench) -> dict[str, Any]:
    """`suite=gpu`: the steady speed and the memory of `gpt2` and `gpt_medium`, with no network."""
    hardware, path = bench.hardware, texts.save_text(bench.folder, texts.stand_in_text())
    # The presets' global batch of 256 sequences on an H100, and fewer on a slower card, to end in minutes.
    batch = 2 ** round(np.log2(np.clip(256 * hardware.peak_flops / 1e15, 8, 256)))
    micro_batch = min(batch, 2 ** int(np.log2(np.clip(hardware.free_bytes / GIB / 1.1, 1, 64))))
    words = [f"data.path={path}", "data.tokenizer=char", "gpu.compile=default", "gpu.fallback=false"]
    words += texts.PLAIN_MODEL
    words += ["train.log_every=10", *texts.SPEED_ONLY, *texts.size_words(batch_size=batch, **GPU_LENGTH)]
    loop = {
        **{"layers": 12, "heads": 12, "width": 768, "vocab_multiple": 64, **GPU_LENGTH},
        **{"batch_size": micro_batch, "accumulation": batch // micro_batch},
        "precision": "bf16" if hardware.native_bf16 else "fp16",
        "compile": None if hardware.compiler_problem else "default",
    }
    contestants = {
        "plain loop, gpt2": probe(plain_loop.run, text_path=str(path), device="cuda", **loop),
        "gpt2": gptlab_train("model=gpt2", *words),
        "gpt_medium": gptlab_train("model=gpt_medium", *words),
    }
    results = bench.contest(contestants)
    for result in results.values():
        del result["val_loss"]  # of random text
    plain, ours = results["plain loop, gpt2"], results["gpt2"]
    ratio = ours["tokens_per_second"] / plain["tokens_per_second"]
    plain["mfu"] = ours["mfu"] / ratio  # the same arithmetic for each token
    line = f"gptlab trains gpt2 at {ratio:.2f}× the plain loop's throughput"
    line += f", in steps of {batch} × {GPU_LENGTH['context']}."
    return {"contestants": results, "step_size": batch, "speed_ratio": ratio, "verdict": line}


def run_peers(bench: Bench) -> dict[str, Any]:
    """`suite=peers`: tokens a second on one shape, for a plain loop, transformers, litgpt and gptlab."""
    hardware = bench.hardware
    precisions = ["fp32", *["bf16"] * hardware.native_bf16]
    peers = {name: needs[0] for name, needs in PEERS.items() if all(map(find_spec, needs))}
    dtype = torch.bfloat16 if hardware.native_bf16 else torch.float32
    peak = measure_peak_flops(torch.device(hardware.kind), dtype)
    tables, checks, best = {}, {}, precisions[-1]
    for *numbers, vocab_size in GPU_SHAPES if hardware.kind == "cuda" else CPU_SHAPES:
        sizes, (layers, width, heads, context, *_) = dict(zip(_SIZES, numbers, strict=True)), numbers
        size, gpt2 = f"{layers} × {width}", ModelConfig(arch="gpt2", n_head=heads)
        shape = complete_shape(gpt2, layers, width, context, vocab_size, Notes())
        data = texts.character_words(bench.folder, vocab_size)
        words = [*data, *texts.SPEED_ONLY, "model.arch=gpt2", "optim=adamw", *texts.size_words(**sizes)]
        words += ["gpu=cpu"] * (hardware.kind == "cpu")
        loop = {"text_path": data[0].partition("=")[2], "device": hardware.kind, **sizes}
        contestants = {f"plain loop, {p}": probe(plain_loop.run, precision=p, **loop) for p in precisions}
        for name, module in peers.items():
            contestants[f"{name}, {best}"] = probe(peer_loops.run, library=module, precision=best, **loop)
        contestants |= {f"gptlab, {own}": gptlab_train(*words, f"gpu.precision={own}") for own in precisions}
        measured = bench.contest(contestants, f"{layers}x{width}")
        rows = against_first(measured, "tokens_per_second", "peak_memory_bytes")
        for row in rows.values():
            row["share_of_peak"] = row["tokens_per_second"] * shape.flops_per_token / peak
        tables[size] = rows
        for precision in precisions * (hardware.kind == "cpu"):
            ratio, target = rows[f"gptlab, {precision}"]["speed_ratio"], PEER_TARGETS[precision]
            line = f"At {size} in {precision}, gptlab has {ratio:.2f}× the plain loop's throughput"
            checks[f"{line} (target: {target}×)"] = ratio >= target
    notes = [f"The limit is a large matrix product in {best}, at {peak / 1e9:,.0f} GFLOP/s."]
    notes += [f"{name} is not installed, so it is left out." for name in PEERS if name not in peers]
    return {"tables": tables, "peak_flops": peak, **verdict(checks, notes)}
