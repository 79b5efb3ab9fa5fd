"""`suite=finetune`: LoRA in gptlab beside transformers' Trainer with peft.

Run as a module, the baseline takes `padded` or `packed` and the keys of `finetune`, and prints JSON.
"""

import importlib
import inspect
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptlab.benchmarks.contest import Rows, run_contest, verdict
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.batches import ExampleSteps
from gptlab.data.examples import Tokens
from gptlab.data.tokenizer import ByteTokenizer
from gptlab.files import remove_folder, write_text
from gptlab.hardware.detect import peak_memory_bytes, synchronize
from gptlab.hardware.facts import Hardware
from gptlab.hf.base import library, pretrained
from gptlab.hf.native import stock_tokenizer
from gptlab.runs.resume import new_start
from gptlab.tasks.sft import SFT
from gptlab.units import GIB, format_bytes

SPEED_TARGET, CAPPED_TARGET, CAP_SHARE, LOSS_TOLERANCE = 2.5, 1.5, 0.4, 0.02
RANDOM_BASE = "random-tinyllama"
TINYLLAMA = {
    **{"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 2048},
}
_DOCUMENTED = ("argparse", "calendar", "inspect", "logging", "pathlib", "statistics", "textwrap", "threading")
_STAND_IN_EXAMPLES = 175

MICRO_BATCH, ACCUMULATION = 4, 2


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
        *(f"base={base}", f"data.path={path}", f"gpu.precision={precision}", "lora.rank=16"),
        *("train.seq_len=512", "train.batch_size=8", "train.epochs=1"),
        *("optim.lr=0.0002", "optim.warmup=0", "optim.decay_fraction=1"),
        *("train.val_every=0", "train.sample_tokens=0", "checkpoint.enabled=false", "json=true"),
    ]
    contestants = {
        "Trainer": [__name__, "padded", *words],
        "Trainer, packed": [__name__, "packed", *words],
        "gptlab": ["gptlab.finetune", *words],
    }
    results = run_contest(contestants, repeats, folder)
    cap_bytes = CAP_SHARE * results["Trainer"]["peak_memory_bytes"]
    capped = {"gptlab, capped": ["gptlab.finetune", *words, f"gpu.memory_gb={cap_bytes / GIB:.4f}"]}
    results |= run_contest(capped, repeats, folder / "capped", may_be_refused=True)
    remove_folder(folder / RANDOM_BASE)
    for result in results.values():
        result["examples_per_second"] = result["sequences"] / result["train_seconds"]
    return {"base": base, "precision": precision, "contestants": results, **judge(results, cap_bytes)}


def judge(results: Rows, cap_bytes: float) -> dict[str, Any]:
    trainer, capped = results["Trainer"], results.get("gptlab, capped")
    ratios = {
        name: own["examples_per_second"] / trainer["examples_per_second"] for name, own in results.items()
    }
    ratio, gap = ratios["gptlab"], results["gptlab"]["val_loss"] / trainer["val_loss"] - 1
    over_packed, near = ratio / ratios["Trainer, packed"], abs(gap) <= LOSS_TOLERANCE
    checks = {
        f"gptlab is {ratio:.2f}× as fast as Trainer (target: {SPEED_TARGET}×)": ratio >= SPEED_TARGET,
        f"Its validation loss differs by {gap:+.2%} (target: within {LOSS_TOLERANCE:.0%})": near,
        f"It is {over_packed:.2f}× as fast as Trainer with packing (target: faster)": over_packed > 1,
    }
    under = f"Under a cap of {format_bytes(cap_bytes)}"
    if capped:
        ratio, peak = ratios["gptlab, capped"], capped["peak_memory_bytes"]
        line = f"{under} it peaks at {format_bytes(peak)} and is {ratio:.2f}× as fast"
        checks[f"{line} (target: {CAPPED_TARGET}×)"] = peak <= cap_bytes and ratio >= CAPPED_TARGET
    else:
        checks[f"{under} no plan fits"] = False
    return {"speed_ratios": ratios, **verdict(checks)}


def run_trainer(packing: bool, words: Sequence[str]) -> dict[str, float]:
    """The baseline, on the very examples that gptlab uses."""
    transformers, peft = library("transformers"), library("peft")
    request = compose(FINETUNE, words)
    config: Any = request.config
    data = SFT().data(new_start(request))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[config.gpu.precision]
    torch.manual_seed(config.train.seed)
    model = pretrained(
        "AutoModelForCausalLM", data.base.place, revision=data.base.revision, dtype=dtype, use_cache=False
    )
    rank = config.lora.rank
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)

    def row(example: Tokens) -> dict[str, list[int]]:
        labels = np.where(example.labelled, example.ids, -100)
        return {"input_ids": example.ids.tolist(), "labels": labels.tolist()}

    size = MICRO_BATCH * ACCUMULATION
    count = round(config.train.epochs * len(data.train))
    steps = ExampleSteps(
        data.train,
        seed=config.train.seed,
        fingerprint=data.facts.fingerprint,
        global_batch_size=size,
        sequences=count,
    )
    rows = [row(example) for step in range(len(steps)) for example in steps[step].examples]
    tokenizer = data.chat.tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    padding = transformers.DataCollatorForSeq2Seq(tokenizer)
    collate = transformers.DataCollatorWithFlattening() if packing else padding
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=config.optim.lr,
            warmup_steps=config.optim.warmup,
            adam_beta2=config.optim.beta2,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, settings, data_collator=collate, train_dataset=rows)
        started = time.perf_counter()
        trainer.train()
        synchronize(device)
        seconds = time.perf_counter() - started
    peak, total = peak_memory_bytes(device), 0.0
    with torch.no_grad():
        for example in data.val:
            inputs = {key: torch.tensor([values], device=device) for key, values in row(example).items()}
            total += float(model.eval()(**inputs).loss) * int(example.labelled[1:].sum())
    val_loss = total / (data.facts.val_targets or 1)
    return {"val_loss": val_loss, "train_seconds": seconds, "sequences": len(rows), "peak_memory_bytes": peak}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = run_trainer(sys.argv[1] == "packed", sys.argv[2:])
    print(json.dumps(result))
