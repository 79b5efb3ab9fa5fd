"""`suite=ablation`: from a naive loop to gptlab, one optimisation at a time."""

import logging
from importlib.util import find_spec
from typing import Any

from gptlab.benchmarks import ablation_loop, probes
from gptlab.benchmarks.contest import Bench, Rows, against_first, ask, gptlab_train, probe, verdict
from gptlab.benchmarks.texts import (
    GPT2_VOCAB_SIZE,
    PLAIN_MODEL,
    SPEED_ONLY,
    character_words,
    save_text,
    size_words,
)
from gptlab.hardware.facts import Hardware
from gptlab.units import GIB

log = logging.getLogger(__name__)

Settings = dict[str, Any]

# The tables' titles.
SPEED, LEARNING, MEMORY = "Speed and memory", "Time to the naive loop's loss", "gpt_small at 4 × 1,024 tokens"
GPU_SPEED_TARGET, MEMORY_TARGET = 6, 0.7
VOCAB_SIZE = 2048
SMALL = {"layers": 4, "width": 128, "heads": 4, "context": 64, "batch_size": 12, "vocab_size": VOCAB_SIZE}
MEDIUM = {"layers": 6, "width": 384, "heads": 6, "context": 256, "batch_size": 8, "vocab_size": VOCAB_SIZE}
LARGE = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "batch_size": 4}
LARGE["vocab_size"] = GPT2_VOCAB_SIZE
BATCH_GROWTH = 4  # the row "+ larger batch" multiplies the batch size by this
SPEED_STEPS, LEARNING_STEPS = 80, 160  # at the first batch size
COMPILE_MODES = ("reduce-overhead", "max-autotune", "default")  # the rows after them keep the last
_LEARNING_ROWS = ("+ larger batch", "+ modern architecture", "+ Muon")
_NAIVE_LARGE_BYTES = 14 * GIB
_IDLE = 0.03  # a smaller change in speed is taken as none


def run_ablation(bench: Bench) -> dict[str, Any]:
    cuda, roomy = bench.hardware.kind == "cuda", bench.hardware.free_bytes > _NAIVE_LARGE_BYTES
    data = {"path": str(save_text(bench.folder, bench.text)), "tokenizer": "bpe", "vocab_size": VOCAB_SIZE}
    base = {"data": data, "device": "cuda" if cuda else "cpu"}
    small = base | (MEDIUM if cuda else SMALL)
    tables = {
        SPEED: _speed(bench, base | LARGE if cuda and roomy else small),
        LEARNING: _learning(bench, small),
    }
    if roomy:
        tables[MEMORY] = _memory(bench, base | LARGE)
    return {"tables": tables, **judge(tables, cuda=cuda)}


def ladder(start: Settings, hardware: Hardware) -> dict[str, Settings]:
    """Each row keeps what the rows above it have added."""
    changes: dict[str, Settings] = {
        "naive loop": {},
        "+ pre-tokenized data": {"source": "tokens"},
        "+ workers and pinning": {"source": "workers"},
        "+ preloading": {"source": "preloaded"},
        "+ no read-back": {"read_back": False},
        "+ SDPA": {"sdpa": True},
        "+ fused QKV": {"fused_qkv": True},
    }
    if hardware.native_bf16 or hardware.native_fp16:
        changes["+ mixed precision"] = {"precision": "bf16" if hardware.native_bf16 else "fp16"}
    changes |= {
        "+ TF32": {"tf32": True},
        "+ fused optimizer": {"fused_optimizer": True},
        "+ larger batch": {
            "batch_size": BATCH_GROWTH * start["batch_size"],
            "steps": start["steps"] // BATCH_GROWTH,
        },
        "+ chunked loss": {"chunked_loss": True},
    }
    if hardware.compiler_problem is None:
        changes |= {f"+ compile, {mode}": {"compile": mode} for mode in COMPILE_MODES}
    changes |= {"+ modern architecture": {"modern": True}, "+ Muon": {"muon": True}}
    rows = {}
    for name, change in changes.items():
        rows[name] = start = start | change
    return rows


def _words(bench: Bench, settings: Settings) -> list[str]:
    """gptlab's keys for the same shape, vocabulary and batch."""
    data = [f"data.{key}={value}" for key, value in settings["data"].items()]
    if settings["vocab_size"] != VOCAB_SIZE:
        data = character_words(bench.folder, settings["vocab_size"])
    words = [*data, *size_words(**settings), *SPEED_ONLY]
    if settings["device"] == "cpu":
        words.append("gpu=cpu")
    return words


def _speed(bench: Bench, start: Settings) -> Rows:
    rungs = ladder(start | {"steps": SPEED_STEPS}, bench.hardware)
    contestants = {name: probe(ablation_loop.run, **settings) for name, settings in rungs.items()}
    words = _words(bench, rungs["+ Muon"])
    if start["device"] == "cuda":  # where any run of some length is compiled
        words.append("gpu.compile=default")
    contestants["gptlab"] = gptlab_train(*words)
    rows = against_first(bench.contest(contestants, "speed"), "tokens_per_second", "peak_memory_bytes")
    before = rows["naive loop"]
    for name, row in rows.items():
        row["speed_change"] = row["tokens_per_second"] / before["tokens_per_second"] - 1
        if rungs.get(name, {}).get("compile") not in COMPILE_MODES[:-1]:  # the modes are alternatives
            before = row
    return rows


def _learning(bench: Bench, start: Settings) -> Rows:
    """The time to the naive loop's loss. Nothing is compiled, which would take longer than these runs."""
    rungs = ladder(start | {"steps": LEARNING_STEPS, "validate": True}, bench.hardware)
    forms = {"naive loop": rungs["naive loop"], "all up to the fused optimizer": rungs["+ fused optimizer"]}
    target = ask(probe(ablation_loop.run, **rungs["naive loop"]))["val_loss"]
    for name in _LEARNING_ROWS:
        longest = rungs[name] | {"compile": None, "steps": LEARNING_STEPS}
        shortest = ask(probe(ablation_loop.shortest, target=target, **longest))
        forms[name] = longest | {"steps": shortest["steps"]}
    contestants = {name: probe(ablation_loop.run, **settings) for name, settings in forms.items()}
    words = _words(bench, rungs["naive loop"])
    steps = ask(probe(probes.shortest, words=words, target=target, most_steps=LEARNING_STEPS))["steps"]
    contestants["gptlab, at the first batch"] = gptlab_train(*words, f"train.max_steps={steps}")
    return against_first(bench.contest(contestants, "learning"), "train_seconds", "val_loss", "tokens")


def _memory(bench: Bench, start: Settings) -> Rows:
    start = start | {"steps": 2}  # the optimizer's state exists from the second step on
    lean = ["gpu.batch_size=1", "gpu.recompute=true"]
    if start["device"] == "cuda":
        lean.append("gpu.offload=true")
    naive, words = probe(ablation_loop.run, **start), [*_words(bench, start), *PLAIN_MODEL, *lean]
    contestants = {"naive loop": naive, "gptlab, leanest with Muon": gptlab_train(*words)}
    if find_spec("bitsandbytes"):  # the planner's last remedy
        contestants["gptlab, leanest with 8-bit AdamW"] = gptlab_train(*words, "optim=adamw8bit")
    else:
        log.warning("bitsandbytes is not installed, so the row for 8-bit AdamW is left out.")
    return against_first(bench.contest(contestants, "memory"), "peak_memory_bytes")


def judge(tables: dict[str, Rows], *, cuda: bool) -> dict[str, Any]:
    speed, learning = tables[SPEED], tables[LEARNING]
    ratio = speed["gptlab"]["speed_ratio"]
    idle = [
        name.removeprefix("+ ")
        for name, row in speed.items()
        if name.startswith("+") and row["speed_change"] < _IDLE
    ]
    notes = [
        f"gptlab has {ratio:.1f}× the naive loop's throughput, and reaches its loss "
        f"{[*learning.values()][-1]['speed_ratio']:.1f}× as soon.",
        f"These gain under {_IDLE:.0%} in throughput here, or lose: {'; '.join(idle) or 'none'}.",
    ]
    checks = {f"The throughput's target is {GPU_SPEED_TARGET}×": ratio >= GPU_SPEED_TARGET} if cuda else {}
    if MEMORY in tables:
        naive, *lean = tables[MEMORY].values()
        saved = 1 - min(row["peak_memory_bytes"] for row in lean) / naive["peak_memory_bytes"]
        line = f"The leanest plan takes {saved:.0%} less memory (target: {MEMORY_TARGET:.0%})"
        checks[line] = saved >= MEMORY_TARGET
    else:
        notes.append("There is too little memory for the naive loop on gpt_small.")
    return verdict(checks, notes)
