"""The suites that hold gptlab against the plain loop: `baseline`, `gpu` and `peers`."""

import logging
from importlib.util import find_spec
from typing import Any, NamedTuple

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
# How many times less time gptlab should take: in training, and for the whole command.
NATIVE_BF16_TARGETS, FP32_TARGETS = (15, 6), (10, 5)
_LONGEST = 3  # the longest run that the search tries, as a multiple of the recipe's length

GPU_LENGTH = {"context": 1024, "steps": 23}

PEER_TARGETS = {"fp32": 1.3, "bf16": 2.0}  # on a CPU, against the plain loop in fp32


class PeerCase(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    batch_size: int
    steps: int
    vocab_size: int


CPU_CASES = [PeerCase(4, 128, 4, 64, 12, 150, 66), PeerCase(6, 384, 6, 64, 12, 25, 66)]
GPU_CASES = [PeerCase(6, 384, 6, 256, 64, 150, 66), PeerCase(12, 768, 12, 1024, 4, 50, texts.GPT2_VOCAB_SIZE)]
# The packages that each peer needs. The first is the one whose loop is run.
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
    for_training, for_command = NATIVE_BF16_TARGETS if native_bf16 else FP32_TARGETS
    loss, plain_loss = ours["val_loss"], plain["val_loss"]
    checks = {
        f"gptlab ends at {loss:.3f} (target: the plain loop's {plain_loss:.3f})": loss <= plain_loss,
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
        del result["val_loss"]  # the text is random, so its loss says nothing
    plain, ours = results["plain loop, gpt2"], results["gpt2"]
    ratio = ours["tokens_per_second"] / plain["tokens_per_second"]
    plain["mfu"] = ours["mfu"] / ratio  # both do the same arithmetic for each token
    line = f"gptlab trains gpt2 at {ratio:.2f}× the plain loop's throughput"
    line += f", in steps of {batch} × {GPU_LENGTH['context']}."
    return {"contestants": results, "step_size": batch, "speed_ratio": ratio, "verdict": line}


def run_peers(bench: Bench) -> dict[str, Any]:
    """`suite=peers`: tokens a second on one shape, for a plain loop, transformers, litgpt and gptlab."""
    hardware = bench.hardware
    precisions = ["fp32", "bf16"] if hardware.native_bf16 else ["fp32"]
    peers = {name: needs[0] for name, needs in PEERS.items() if all(map(find_spec, needs))}
    dtype = torch.bfloat16 if hardware.native_bf16 else torch.float32
    peak = measure_peak_flops(torch.device(hardware.kind), dtype)
    tables, checks, best = {}, {}, precisions[-1]
    for case in GPU_CASES if hardware.kind == "cuda" else CPU_CASES:
        sizes = case._asdict()
        vocab_size = sizes.pop("vocab_size")
        size, gpt2 = f"{case.layers} × {case.width}", ModelConfig(arch="gpt2", n_head=case.heads)
        shape = complete_shape(gpt2, case.layers, case.width, case.context, vocab_size, Notes())
        data = texts.character_words(bench.folder, vocab_size)
        words = [*data, *texts.SPEED_ONLY, "model.arch=gpt2", "optim=adamw", *texts.size_words(**sizes)]
        if hardware.kind == "cpu":
            words.append("gpu=cpu")
        loop = {"text_path": data[0].partition("=")[2], "device": hardware.kind, **sizes}
        contestants = {}
        for precision in precisions:
            contestants[f"plain loop, {precision}"] = probe(plain_loop.run, precision=precision, **loop)
        for name, module in peers.items():
            contestants[f"{name}, {best}"] = probe(peer_loops.run, library=module, precision=best, **loop)
        for precision in precisions:
            contestants[f"gptlab, {precision}"] = gptlab_train(*words, f"gpu.precision={precision}")
        measured = bench.contest(contestants, f"{case.layers}x{case.width}")
        rows = against_first(measured, "tokens_per_second", "peak_memory_bytes")
        for row in rows.values():
            row["share_of_peak"] = row["tokens_per_second"] * shape.flops_per_token / peak
        tables[size] = rows
        if hardware.kind != "cpu":  # only a CPU has targets
            continue
        for precision in precisions:
            ratio, target = rows[f"gptlab, {precision}"]["speed_ratio"], PEER_TARGETS[precision]
            line = f"At {size} in {precision}, gptlab has {ratio:.2f}× the plain loop's throughput"
            checks[f"{line} (target: {target}×)"] = ratio >= target
    notes = [f"The limit is a large matrix product in {best}, at {peak / 1e9:,.0f} GFLOP/s."]
    notes += [f"{name} is not installed, so it is left out." for name in PEERS if name not in peers]
    return {"tables": tables, "peak_flops": peak, **verdict(checks, notes)}
