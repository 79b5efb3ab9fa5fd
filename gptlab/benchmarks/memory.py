"""`suite=memory`: what `diagnose` predicts against what a run then measures."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from gptlab.benchmarks.contest import PLAN_CHOICES, Bench, Rows, gptlab_train, run_folder, verdict
from gptlab.benchmarks.finetune import write_random_base, written
from gptlab.benchmarks.texts import GPT2_VOCAB_SIZE, SPEED_ONLY, character_words, size_words
from gptlab.diagnosis.table import TIERS
from gptlab.files import remove_folder
from gptlab.hardware.facts import Hardware
from gptlab.units import GIB

MEMORY_TARGET, SPEED_TARGET = 0.1, 0.2
CPU_MEMORY_TARGET = 0.3  # a CPU's estimate has a margin, so it should err high, and by no more than this


class Case(NamedTuple):
    model: str
    vocab_size: int
    global_batch_size: int
    context: int
    steps: int
    keys: str = ""  # any others, with spaces between them


CPU_CASES: list[Case] = [
    Case("gpt_nano", 100, 16, 128, 30),
    Case("gpt_nano", 100, 64, 256, 7, "gpu.batch_size=64"),
    Case("gpt_nano", 100, 64, 256, 7, "gpu.batch_size=64 gpu.recompute=true"),
    Case("gpt_nano", 100, 8, 512, 7, "model.dropout=0.1"),
    Case("gpt_nano", 100, 4, 1024, 10, "model.arch=gpt2 optim=adamw"),
    Case("gpt_nano", 4096, 32, 128, 14, "gpu.batch_size=8"),
    Case("gpt_nano", 4096, 32, 128, 14, "model.qk_norm=false model.n_kv_head=1"),
    Case("gpt_nano", GPT2_VOCAB_SIZE, 8, 128, 10),
    Case("gpt_nano", 4096, 16, 256, 12, "gpu.compile=default"),
    Case("gpt_micro", 100, 8, 256, 7, "optim=adamw"),
    Case("gpt_micro", 100, 4, 128, 8),
    Case("gpt_micro", 4096, 8, 256, 6, "optim=adamw gpu.memory_gb=1"),
    Case("gpt_micro", 4096, 4, 256, 7, "optim=adamw8bit"),
    Case("gpt_micro", 4096, 4, 256, 7, "optim=adamw gpu.offload=true"),
    Case("gpt_micro", 4096, 4, 256, 7, "optim=adamw model.arch=gpt2 model.dropout=0.1"),
    Case("gpt_micro", 4096, 4, 256, 7, "optim=adamw checkpoint.enabled=true checkpoint.every_steps=3"),
    Case("gpt_mini", 100, 2, 512, 6, "optim=adamw"),
    Case("gpt_mini", 100, 2, 512, 6, "optim=adamw gpu.recompute=true"),
    Case("gpt_mini", 4096, 2, 128, 6, "model.n_kv_head=2"),
    Case("gpt_nano", 100, 20, 384, 6, "gpu.batch_size=20 model.n_layer=5 model.d_model=320 model.n_head=5"),
    Case("gpt_nano", 100, 24, 160, 6, "gpu.batch_size=24 model.n_layer=3 model.d_model=704 model.n_head=11"),
    Case(
        "gpt_nano",
        100,
        24,
        512,
        6,
        "gpu.batch_size=24 model.n_layer=7 model.d_model=256 model.n_head=4 gpu.recompute=true",
    ),
    Case("gpt_small", 4096, 1, 256, 6, "optim=adamw"),
    Case("gpt2", GPT2_VOCAB_SIZE, 1, 256, 6, "optim=adamw"),
]
GPU_CASES: list[Case] = [
    Case("gpt_micro", 100, 64, 256, 200),
    Case("gpt_micro", 100, 64, 256, 200, "model.dropout=0.2 gpu.cuda_graphs=false"),
    Case("gpt_micro", 4096, 128, 256, 100, "gpu.compile=reduce-overhead"),
    *(
        Case(model, GPT2_VOCAB_SIZE, 32, context, 12, f"gpu=8gb {keys}")
        for model, context, keys in [
            ("gpt_mini", 256, ""),
            ("gpt_mini", 512, "gpu.precision=fp32"),
            ("gpt_mini", 512, "gpu.precision=fp16"),
            ("gpt_mini", 2048, "model.n_kv_head=2"),
            ("gpt2", 1024, "optim=adamw"),
            ("gpt2", 1024, "gpu.compile=default"),
            ("gpt_small", 1024, "gpu.recompute=true"),
            ("gpt_small", 1024, "optim=adamw gpu.offload=true"),
            ("gpt_small", 512, "model.qk_norm=false"),
            ("gpt_small", 512, "gpu.compile=default"),
            ("gpt_medium", 512, ""),
            ("gpt_medium", 512, "optim=adamw"),
        ]
    ),
]
_RANDOM_SHAPES = 6  # for each of pretraining and fine-tuning
_MOST_WORK = 3e10  # parameters times tokens, in a step of a random shape
_TIER_MODELS = ("gpt_large", "gpt_medium", "gpt_large", "gpt_medium", "gpt_large")
_TIER_GIB = (8, 12, 16, 24, 80)


def cases_for(hardware: Hardware) -> list[Case]:
    if hardware.kind != "cuda":
        if not hardware.native_bf16:
            return CPU_CASES
        return CPU_CASES + [
            case._replace(keys=f"{case.keys} gpu.precision=fp32") for case in CPU_CASES[1:8:2]
        ]
    return GPU_CASES + [
        Case(model, GPT2_VOCAB_SIZE, 32, 1024, 7, f"gpu={tier}")
        for tier, model, gib in zip(TIERS, _TIER_MODELS, _TIER_GIB, strict=True)
        if 0.9 * gib * GIB <= hardware.free_bytes
    ]


def random_pretraining(seed: int, folder: Path) -> tuple[str, list[str]]:
    """A random shape, on which no estimate was fitted. Returns the case's name and its keys."""
    draw = random.Random(seed)
    layers, width, context = draw.randint(2, 8), 64 * draw.randint(2, 12), 32 * draw.randint(2, 16)
    tokens = min(2 ** draw.uniform(10, 14), _MOST_WORK / (12 * layers * width**2))
    sequences, vocab_size = max(1, round(tokens / context)), draw.choice([100, 100, 2048, 8192])
    chances = {"model.arch=gpt2": 0.25, "optim=adamw": 0.5, "gpu.recompute=true": 0.3}
    keys = [key for key, chance in chances.items() if draw.random() < chance]
    sizes = size_words(
        layers=layers, width=width, heads=width // 64, context=context, batch_size=sequences, steps=5
    )
    words = [
        "model=gpt_nano",
        *character_words(folder, vocab_size, 0.02),
        *sizes,
        f"gpu.batch_size={sequences}",
    ]
    name = " ".join([f"{layers} × {width}, vocabulary {vocab_size}, {sequences} × {context}", *keys])
    return name, words + keys


def random_finetuning(seed: int, folder: Path) -> tuple[str, list[str]]:
    """Write a random base and examples for it. Returns the case's name and its keys."""
    draw = random.Random(seed)
    layers, heads = draw.randint(2, 12), 2 * draw.randint(2, 6)
    family = draw.choice(["llama", "qwen2", "qwen3"])
    sizes = {"num_hidden_layers": layers, "hidden_size": (width := 64 * heads), "head_dim": 64}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": draw.choice([2, heads])}
    sizes |= {
        "intermediate_size": 64 * round(heads * draw.uniform(2.5, 4)),
        "vocab_size": draw.randint(1000, 50000),
    }
    write_random_base(
        base := folder / f"base-{seed}", family, **sizes, tie_word_embeddings=draw.random() < 0.5
    )
    longest = int(min(2 ** draw.uniform(7, 10), _MOST_WORK / (64 * layers * width**2)))

    def text() -> str:
        return "".join(draw.choices("abcdefgh ", k=draw.randint(longest // 6, longest // 2)))

    path = written(folder / f"rows-{seed}.jsonl", [{"question": text(), "answer": text()} for _ in range(36)])
    keys = [f"finetune.method={draw.choice(['lora', 'lora', 'full'])}"]
    if draw.random() < 0.3:
        keys.append("gpu.recompute=true")
    words = [f"base={base}", f"data.path={path}", "train.max_steps=4", *keys]
    return " ".join([f"{family}, {layers} × {width}, up to {longest} tokens", *keys]), words


def run_memory(bench: Bench) -> dict[str, Any]:
    contestants: dict[str, Any] = {}
    for model, vocab_size, sequences, context, steps, keys in cases_for(bench.hardware):
        sizes = size_words(batch_size=sequences, context=context, steps=steps)
        data = character_words(bench.folder, vocab_size, round(min(0.2, sequences * context / 3e5 + 1e-3), 4))
        words = [f"model={model}", *data, *sizes, *SPEED_ONLY, "gpu.compile=false", *keys.split()]
        name = f"{model}, vocabulary {vocab_size}, {sequences} × {context} {keys}".strip()
        contestants[f"{name} (predicted)"] = ["gptlab.diagnose", *words, "json=true"]
        contestants[name] = gptlab_train(*words)
    seeds = range(_RANDOM_SHAPES if bench.hardware.kind == "cpu" else 0)
    for verb, draw in (("train", random_pretraining), ("finetune", random_finetuning)):
        for name, words in (draw(seed, bench.folder) for seed in seeds):
            words += [*SPEED_ONLY, "gpu.compile=false", "json=true"]
            contestants[f"{name} (predicted)"] = ["gptlab.diagnose", *words, "measure=false"]
            contestants[name] = [f"gptlab.{verb}", *words]
    results, rows = bench.contest(contestants), {}
    for seed in seeds:
        remove_folder(bench.folder / f"base-{seed}")
    for number, name in list(enumerate(results))[1::2]:
        run_plan = json.loads((run_folder(bench.folder, number) / "plan.json").read_bytes())
        rows[name] = compare(results[f"{name} (predicted)"], results[name], run_plan)
    timed = dict(list(rows.items())[: len(rows) - 2 * len(seeds)])
    drawn = {name: row for name, row in rows.items() if name not in timed}
    for row in drawn.values():  # diagnose did not time these
        del row["speed_error"]
    tables = {"Chosen cases": timed}
    if drawn:
        tables["Random shapes"] = drawn
    return {"contestants": rows, "tables": tables, **judge(rows, on_cpu=bench.hardware.kind == "cpu")}


def compare(predicted: dict[str, Any], measured: dict[str, Any], run_plan: dict[str, Any]) -> dict[str, Any]:
    """At the edge of a cap, the little that two processes differ by can tip a run into another plan.

    Its peak is then held against the estimate that it made for that plan, before its first step.
    """
    same = all(predicted[key] == run_plan[key] for key in PLAN_CHOICES)
    if not same:
        predicted = predicted | {"memory_bytes": run_plan["memory_bytes"]}
    return {
        "same_plan": same,
        **{key: measured[key] for key in ("peak_memory_bytes", "tokens_per_second", "memory_retries")},
        **{key: predicted[key] for key in ("memory_bytes", "capacity_bytes")},
        "memory_error": predicted["memory_bytes"] / measured["peak_memory_bytes"] - 1,
        "speed_error": predicted["tokens_per_second"] / measured["tokens_per_second"] - 1,
    }


def judge(rows: Rows, *, on_cpu: bool = False) -> dict[str, Any]:
    memory, speed = (
        max(abs(row.get(key, 0)) for row in rows.values()) for key in ("memory_error", "speed_error")
    )
    over = sum(
        row["peak_memory_bytes"] > row["capacity_bytes"] or row["memory_retries"] > 0 for row in rows.values()
    )
    errors = [row["memory_error"] for row in rows.values()]
    least, most = (0, CPU_MEMORY_TARGET) if on_cpu else (-MEMORY_TARGET, MEMORY_TARGET)
    spread = f"The error in memory is {min(errors):+.1%} to {max(errors):+.1%}"
    checks = {
        f"{spread} (target: {least:+.0%} to {most:+.0%})": least <= min(errors) and max(errors) <= most,
        f"The worst error in speed is {speed:.1%} (target: {SPEED_TARGET:.0%})": speed <= SPEED_TARGET,
        f"{over} of {len(rows)} runs went over their memory cap (target: none)": not over,
    }
    notes = [
        f"{name}: the run chose another plan than diagnose did, so its own estimate of memory is judged."
        for name, row in rows.items()
        if not row["same_plan"]
    ]
    return {"worst_memory_error": memory, "worst_speed_error": speed, **verdict(checks, notes)}
