"""`suite=export`: the peak memory of exporting a LoRA run on a random model of 1.1B parameters."""

from collections.abc import Sequence
from typing import Any

import torch

from gptlab.benchmarks.contest import Bench, ask, probe, verdict
from gptlab.benchmarks.finetune import RANDOM_BASE, write_random_base, written
from gptlab.config.compose import EXPORT, compose
from gptlab.exporting.export import export
from gptlab.extras import library
from gptlab.files import remove_folder, remove_path, user_path
from gptlab.hardware.detect import peak_memory_bytes
from gptlab.hf.base import Base
from gptlab.hf.layers import outline
from gptlab.runs.folder import RunFolder
from gptlab.units import format_bytes

IMPORTS = "the imports alone"
FORMS = {"hf": [], "hf, bf16": ["dtype=bf16"], "gguf, q8_0": ["format=gguf", "quantize=q8_0"]}


def run_export(bench: Bench) -> dict[str, Any]:
    write_random_base(base := bench.folder / RANDOM_BASE)
    rows = [{"question": f"What follows {number}?", "answer": str(number + 1)} for number in range(20)]
    words = [f"base={base}", f"data.path={written(bench.folder / 'rows.jsonl', rows)}", "train.max_steps=1"]
    ask(["gptlab.finetune", *words, "train.sample_tokens=0", f"out={bench.folder / 'run'}", "json=true"])
    keys = [f"run={bench.folder / 'run'}", f"to={bench.folder / 'exported'}"]
    contestants = {name: probe(peak_of, words=[*keys, *form]) for name, form in FORMS.items()}
    results = bench.contest({IMPORTS: probe(peak_of, words=[])} | contestants)
    fp32_bytes = 4 * sum(weight.numel() for weight in outline(Base.open(str(base))).parameters())
    remove_folder(base)
    added = max(row["peak_memory_bytes"] for row in results.values()) - results[IMPORTS]["peak_memory_bytes"]
    line = f"An export adds {format_bytes(added)} at the most, {added / fp32_bytes:.0%} of the model in fp32"
    return {"contestants": results, **verdict({f"{line} (target: under 50%)": added < fp32_bytes / 2})}


def peak_of(words: Sequence[str]) -> dict[str, int]:
    """The peak memory of this process after an export. llama.cpp's check of a GGUF file is not counted."""
    library("peft")
    if words:
        config = compose(EXPORT, words).config
        remove_path(user_path(export(RunFolder.open(config.run), config)["to"]))
    return {"peak_memory_bytes": peak_memory_bytes(torch.device("cpu"))}
