"""The baseline of `suite=finetune`: transformers' Trainer with peft, on the very examples that gptlab uses.

Run as a module, it takes `padded` or `packed` and then the keys of `finetune`, and prints JSON.
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch

from gptlab.config.compose import FINETUNE, compose
from gptlab.data.examples import Tokens
from gptlab.hardware.meters import peak_memory_bytes, synchronize
from gptlab.hf.base import library
from gptlab.hf.starting import examples_for
from gptlab.runs.start import new_start

BATCH_SIZE, ACCUMULATION = 4, 2


def run(packing: bool, words: Sequence[str]) -> dict[str, float]:
    transformers, peft = library("transformers"), library("peft")
    request = compose(FINETUNE, words)
    config: Any = request.config
    data = examples_for(new_start(request))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[config.gpu.precision]
    torch.manual_seed(config.train.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        **data.base.source, dtype=dtype, use_cache=False
    )
    lora = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=2 * config.lora.rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(model, lora)

    def row(example: Tokens) -> dict[str, list[int]]:
        return {
            "input_ids": example.ids.tolist(),
            "labels": np.where(example.labelled, example.ids, -100).tolist(),
        }

    size = BATCH_SIZE * ACCUMULATION
    count = round(config.train.epochs * len(data.train))
    steps = data.train.steps(0, count, size, config.train.seed, data.facts.fingerprint)
    rows = [row(example) for step in steps for example in step.examples]
    tokenizer = data.chat.tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    collate = (
        transformers.DataCollatorWithFlattening()
        if packing
        else transformers.DataCollatorForSeq2Seq(tokenizer)
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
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
        result = run(sys.argv[1] == "packed", sys.argv[2:])
    print(json.dumps(result))
