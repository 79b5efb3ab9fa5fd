"""`suite=generate`: gptlab's decoding beside transformers' `generate`, and what int8 costs."""

import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.contest import Rows, gptlab_train, run_contest, run_folder, verdict
from gptlab.benchmarks.texts import save_text
from gptlab.data.tokenizer import ByteTokenizer
from gptlab.hf.native import stock_model
from gptlab.inference import compression
from gptlab.inference.api import load_run
from gptlab.model.generation import Sampling, TextModel
from gptlab.model.gpt import GPT
from gptlab.planning.sizing import preset_shape
from gptlab.runs.folder import RunFolder
from gptlab.tasks.pretrain import PlainPrompter

# The target, and the tokens that are timed.
MODELS = {"gpt_micro": (1.5, 200), "gpt_small": (1.0, 48)}
SIZE_TARGET, LOSS_TOLERANCE = 0.35, 0.01
INT8_RECIPE = (
    "model=gpt_micro",
    "optim=adamw",
    "train.seq_len=64",
    "train.batch_size=8",
    "train.max_steps=60",
)
_ROUNDS, _PROMPT = 5, list(range(65, 81))


def _race(name: str, tokens: int, device: str, rounds: int) -> Rows:
    """Greedy, in fp32, from the same random weights. They take turns, after a round that is not counted."""
    torch.manual_seed(0)
    tokenizer = ByteTokenizer()
    model = GPT(preset_shape(name, tokenizer.vocab_size)).eval()
    stock = stock_model(model.spec, model.state_dict(), tokenizer.eos_id).to(device)
    ours, prompt = (
        TextModel(model.to(device), PlainPrompter(tokenizer, 0)),
        torch.tensor([_PROMPT], device=device),
    )
    contestants = {
        f"{name}, transformers": lambda: stock.generate(
            prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        ).tolist(),
        f"{name}, gptlab": lambda: ours.continue_all(
            [_PROMPT], Sampling(max_tokens=tokens, temperature=0), endless=True
        ),
    }
    rates: dict[str, list[float]] = {title: [] for title in contestants}
    for _ in range(1 + rounds):
        for title, run in contestants.items():
            started = time.perf_counter()
            run()
            rates[title].append(tokens / (time.perf_counter() - started))
    return {
        title: {"tokens_per_second": statistics.median(own[1:]), "runs": own[1:]}
        for title, own in rates.items()
    }


def run_generate(text: str, device: str, repeats: int, folder: Path) -> dict[str, Any]:
    rows: Rows = {}
    checks = {}
    for name, (target, tokens) in MODELS.items():
        rows |= _race(name, tokens, device, _ROUNDS * repeats)
        ours, stock = (rows[f"{name}, {own}"]["tokens_per_second"] for own in ("gptlab", "transformers"))
        line = f"{name} decodes at {ours / stock:.2f}× the throughput of transformers (target: {target}×)"
        checks[line] = ours / stock >= target

    data = (f"data.path={save_text(folder, text)}", "data.tokenizer=char", "data.val_fraction=0.01")
    training = gptlab_train(*INT8_RECIPE, *data, "train.val_every=0", "train.sample_tokens=0")
    run_contest({"a model to quantize": training}, 1, folder)
    run = RunFolder(run_folder(folder, 0))
    model, samples = load_run(run, device=device), compression.run_samples(run)[1]
    before = compression.measure(model, samples)
    compression.quantize(model.model)
    after = compression.measure(model, samples)
    size, loss = after.size_bytes / before.size_bytes, (after.loss or 0) / (before.loss or 1) - 1
    checks[f"int8 takes {size:.1%} of the size (target: {SIZE_TARGET:.0%})"] = size <= SIZE_TARGET
    checks[f"int8 changes the loss by {loss:+.3%} (target: within {LOSS_TOLERANCE:.0%})"] = (
        abs(loss) <= LOSS_TOLERANCE
    )
    tables = {"Decoding": rows, "int8": {"before": asdict(before), "after": asdict(after)}}
    return {"tables": tables, **verdict(checks)}
