"""`suite=finetune`: LoRA in gptlab beside transformers' Trainer with peft."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.contest import run_contest, verdict
from gptlab.data.tokenizer import ByteTokenizer
from gptlab.files import remove_folder, write_text
from gptlab.hardware.facts import Hardware
from gptlab.hf.base import library
from gptlab.hf.native import stock_tokenizer
from gptlab.units import GIB, format_bytes

SPEED_TARGET, CAPPED_TARGET, CAP_SHARE, LOSS_TOLERANCE = 2.5, 1.5, 0.4, 0.02
RANDOM_BASE = "random-tinyllama"
TINYLLAMA = {
    **{"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 2048},
}
_DOCUMENTED = ("argparse", "calendar", "inspect", "logging", "pathlib", "statistics", "textwrap", "threading")
_STAND_IN_EXAMPLES = 175


def write_stand_in(path: Path) -> None:
    """Questions on Python's library, which its docstrings answer at very different lengths."""
    members = (
        (f"{name}.{key}", value)
        for name in _DOCUMENTED
        for key, value in sorted(vars(importlib.import_module(name)).items())
        if callable(value) and value.__doc__
    )
    rows = [{"question": f"What does {name} do?", "answer": inspect.getdoc(value)} for name, value in members]
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows[:_STAND_IN_EXAMPLES]))


def write_random_base(folder: Path) -> None:
    transformers, tokenizer = library("transformers"), ByteTokenizer()
    config = transformers.LlamaConfig(**TINYLLAMA, eos_token_id=tokenizer.eos_id)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    stock_tokenizer(tokenizer).save_pretrained(folder)


def run_finetune(
    base: str, path: str | None, hardware: Hardware, repeats: int, folder: Path
) -> dict[str, Any]:
    if path is None:
        write_stand_in(Path(path := str(folder / "examples.jsonl")))
    if base == RANDOM_BASE:
        write_random_base(Path(base := str(folder / RANDOM_BASE)))
    precision = "bf16" if hardware.native_bf16 else "fp16" if hardware.native_fp16 else "fp32"
    words = [
        *(
            f"base={base}",
            f"data.path={path}",
            f"gpu.precision={precision}",
            "lora.rank=16",
            "train.seq_len=512",
        ),
        *(
            "train.batch_size=8",
            "train.epochs=1",
            "optim.lr=0.0002",
            "optim.warmup=0",
            "optim.decay_fraction=1",
        ),
        *("train.val_every=0", "train.sample_tokens=0", "checkpoint.enabled=false", "json=true"),
    ]
    baseline = "gptlab.benchmarks.trainer_loop"
    contestants = {
        "Trainer": [baseline, "padded", *words],
        "Trainer, packed": [baseline, "packed", *words],
        "gptlab": ["gptlab.finetune", *words],
    }
    results = run_contest(contestants, repeats, folder)
    cap_bytes = CAP_SHARE * results["Trainer"]["peak_memory_bytes"]
    (folder / "capped").mkdir()
    capped = {"gptlab, capped": ["gptlab.finetune", *words, f"gpu.memory_gb={cap_bytes / GIB:.4f}"]}
    results |= run_contest(capped, repeats, folder / "capped", may_be_refused=True)
    remove_folder(folder / RANDOM_BASE)
    for result in results.values():
        result["examples_per_second"] = result["sequences"] / result["train_seconds"]
    return {"base": base, "precision": precision, "contestants": results, **judge(results, cap_bytes)}


def judge(results: dict[str, dict[str, Any]], cap_bytes: float) -> dict[str, Any]:
    trainer, ours, capped = results["Trainer"], results["gptlab"], results.get("gptlab, capped")
    ratios = {
        name: result["examples_per_second"] / trainer["examples_per_second"]
        for name, result in results.items()
    }
    gap, over_packed = (
        ours["val_loss"] / trainer["val_loss"] - 1,
        ratios["gptlab"] / ratios["Trainer, packed"],
    )
    checks = {
        f"gptlab is {ratios['gptlab']:.2f}× as fast as Trainer (target: {SPEED_TARGET}×)": ratios["gptlab"]
        >= SPEED_TARGET,
        f"Its validation loss differs by {gap:+.2%} (target: within {LOSS_TOLERANCE:.0%})": abs(gap)
        <= LOSS_TOLERANCE,
        f"It is {over_packed:.2f}× as fast as Trainer with packing (target: faster)": over_packed > 1,
    }
    under = f"Under a cap of {format_bytes(cap_bytes)}"
    if capped:
        ratio, peak = ratios["gptlab, capped"], capped["peak_memory_bytes"]
        line = (
            f"{under} it peaks at {format_bytes(peak)} and is {ratio:.2f}× as fast (target: {CAPPED_TARGET}×)"
        )
        checks[line] = peak <= cap_bytes and ratio >= CAPPED_TARGET
    else:
        checks[f"{under} no plan fits"] = False
    return {"speed_ratios": ratios, **verdict(checks)}
