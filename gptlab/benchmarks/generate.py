"""`suite=generate`: gptlab's decoding beside transformers' `generate`, and what int8 costs."""

import statistics
import time
from typing import Any

import torch

from gptlab.benchmarks.answering import run_answering
from gptlab.benchmarks.contest import Bench, Rows, gptlab_train, run_contest, run_folder, verdict
from gptlab.benchmarks.texts import MOST_CHARACTERS, save_text, size_words
from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.datasets.text import PlainPrompter
from gptlab.engine.generation import Sampling, TextModel
from gptlab.hf.native import stock_model
from gptlab.inference import compression
from gptlab.inference.api import load_run
from gptlab.model.gpt import GPT
from gptlab.planning.sizing import preset_shape
from gptlab.runs.folder import RunFolder

# The native GPTs that continue one prompt, each with its target and the tokens that are timed.
MODELS = {"gpt_micro": (1.5, 200), "gpt_small": (1.0, 48)}
SIZE_TARGET, LOSS_TOLERANCE = 0.35, 0.01
INT8_RECIPE = ("model=gpt_micro", "optim=adamw", *size_words(context=64, batch_size=8, steps=60))
_ROUNDS, _PROMPT = 5, list(range(65, 81))


def _race(name: str, tokens: int, device: str, rounds: int) -> Rows:
    """Greedy, in fp32, from the same random weights. They take turns, after a round that is not counted."""
    torch.manual_seed(0)
    tokenizer = ByteTokenizer()
    shape = preset_shape(name, tokenizer.vocab_size)
    model = GPT(shape).eval()
    stock = stock_model(shape, model.state_dict(), tokenizer.eos_id).to(device)
    ours = TextModel(model.to(device), PlainPrompter(tokenizer, 0))
    prompt = torch.tensor([_PROMPT], device=device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    greedy = Sampling(max_tokens=tokens, temperature=0)
    contestants = {
        f"{name}, transformers": lambda: stock.generate(prompt, do_sample=False, **lengths).tolist(),
        f"{name}, gptlab": lambda: ours.continue_all([_PROMPT], greedy, endless=True),
    }
    rates: dict[str, list[float]] = {title: [] for title in contestants}
    for _ in range(1 + rounds):
        for title, run in contestants.items():
            started = time.perf_counter()
            run()
            rates[title].append(tokens / (time.perf_counter() - started))
    return {
        title: {"tokens_per_second": statistics.median(runs[1:]), "runs": runs[1:]}
        for title, runs in rates.items()
    }


def run_generate(bench: Bench) -> dict[str, Any]:
    tables, checks, notes = run_answering(bench)
    rows: Rows = {}
    device, folder = bench.hardware.kind, bench.folder
    for name, (target, tokens) in MODELS.items():
        rows |= _race(name, tokens, device, _ROUNDS * bench.config.repeats)
        ours, stock = (rows[f"{name}, {side}"]["tokens_per_second"] for side in ("gptlab", "transformers"))
        line = f"{name} decodes at {ours / stock:.2f}× the throughput of transformers (target: {target}×)"
        checks[line] = ours / stock >= target

    path = save_text(folder, bench.text[:MOST_CHARACTERS])
    data = (f"data.path={path}", "data.tokenizer=char", "data.val_fraction=0.01")
    training = gptlab_train(*INT8_RECIPE, *data, "train.val_every=0", "train.sample_tokens=0")
    run_contest({"a model to quantize": training}, 1, folder)
    run = RunFolder(run_folder(folder, 0))
    int8 = compression.quantize_and_measure(load_run(run, device=device), compression.run_samples(run)[1])
    size, loss = (int8["after"][key] / int8["before"][key] for key in ("size_bytes", "loss"))
    checks[f"int8 takes {size:.1%} of the size (target: {SIZE_TARGET:.0%})"] = size <= SIZE_TARGET
    line = f"int8 changes the loss by {loss - 1:+.3%} (target: within {LOSS_TOLERANCE:.0%})"
    checks[line] = abs(loss - 1) <= LOSS_TOLERANCE
    return {"tables": {**tables, "Decoding": rows, "int8": int8}, **verdict(checks, notes)}
