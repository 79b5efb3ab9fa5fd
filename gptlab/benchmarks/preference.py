"""`suite=preference`: DPO with LoRA in gptlab beside TRL's DPOTrainer, each with its reference's pass."""

import importlib
import importlib.util
import inspect
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gptlab.benchmarks.contest import Bench, Rows, ask, medians, probe, run_contest, verdict
from gptlab.benchmarks.finetune import RANDOM_BASE, PeerSetUp, shared_words, written
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.examples.preferences import Rated
from gptlab.errors import UserError
from gptlab.files import remove_folder
from gptlab.hardware.detect import peak_memory_bytes, synchronize
from gptlab.model_sources.bases import find_base
from gptlab.units import format_bytes

SPEED_TARGET, MEMORY_TARGET, LOSS_TOLERANCE = 3.0, 1.1, 0.02
SFT_ROW = "gptlab, sft on the chosen"
_PAIRS = 44
_PROMPT_TOKENS, _ANSWER_TOKENS = 144, 48  # mean lengths, with the template's tokens
_SPREAD = 0.4  # a length differs from its mean by up to this share


def run_preference(bench: Bench) -> dict[str, Any]:
    if not importlib.util.find_spec("trl"):
        raise UserError("suite=preference compares with TRL. Install it with: pip install trl")
    base, words = shared_words(bench)
    path = bench.config.data.path or written(
        bench.folder / "pairs.jsonl", _pairs(find_base(base).tokenizer())
    )
    words += [f"data.path={path}", "optim.lr=0.00005"]
    pairs = [*words, "finetune.task=dpo", "dpo.beta=0.1", "dpo.sft_weight=0"]
    fastest = ask(probe(fastest_settings, words=pairs))
    settings = {key: fastest[key] for key in ("size", "beforehand")}
    contestants = {
        "TRL": probe(run_trl, words=pairs, **settings),
        "gptlab": ["gptlab.finetune", *pairs],
        SFT_ROW: ["gptlab.finetune", *words, "finetune.task=sft"],
    }
    runs: dict[str, list[Any]] = {name: [] for name in contestants}
    for repeat in range(bench.config.repeats):
        # Each repeat has an empty cache, or gptlab would find the reference's scores there.
        with tempfile.TemporaryDirectory() as cache:
            once = run_contest(
                contestants, 1, bench.folder / str(repeat), environment={"GPTLAB_CACHE": cache}
            )
        runs = {name: earlier + once[name]["runs"] for name, earlier in runs.items()}
    remove_folder(bench.folder / RANDOM_BASE)
    rows = {name: medians(repeats) for name, repeats in runs.items()}
    for row in rows.values():
        row["examples_per_second"] = row["sequences"] / row["train_seconds"]
        row["speed_ratio"] = row["examples_per_second"] / rows["TRL"]["examples_per_second"]
    when = "beforehand" if settings["beforehand"] else "in each step"
    note = f"TRL is fastest in micro-batches of {settings['size']}, with the reference's pass {when}."
    about = {"base": base, "precision": bench.precision}
    return {
        **about,
        "contestants": rows,
        "speed_ratio": rows["gptlab"]["speed_ratio"],
        **verdict(judge(rows), [note]),
    }


def judge(rows: Rows) -> dict[str, bool]:
    ours = rows["gptlab"]
    speed, peak = ours["speed_ratio"], ours["peak_memory_bytes"]
    memory = peak / rows[SFT_ROW]["peak_memory_bytes"]
    gap = ours["val_loss"] - rows["TRL"]["val_loss"]
    speed_line = f"gptlab takes {speed:.2f}× the pairs a second of TRL (target: {SPEED_TARGET:g}×)"
    memory_line = f"It peaks at {format_bytes(peak)}, {memory:.2f}× its own SFT's memory"
    loss_line = f"Its validation loss differs by {gap:+.3f} (target: within {LOSS_TOLERANCE})"
    return {
        speed_line: speed >= SPEED_TARGET,
        f"{memory_line} (target: {MEMORY_TARGET}×)": memory <= MEMORY_TARGET,
        loss_line: abs(gap) <= LOSS_TOLERANCE,
    }


def _pairs(tokenizer: Any) -> list[dict[str, str]]:
    """Stretches of Python's documentation. Only the chosen answer goes on from its prompt."""
    docstrings = []
    for name in ("argparse", "decimal", "difflib", "doctest", "pickletools", "turtle"):
        module = importlib.import_module(name)
        members = [member for member in vars(module).values() if callable(member)]
        docstrings += [inspect.getdoc(documented) or "" for documented in (module, *members)]
    text = " ".join(" ".join(dict.fromkeys(docstrings)).split())
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    template_tokens = 0
    if tokenizer.chat_template:
        empty = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)
        template_tokens = len(empty["input_ids"])
    means = np.array([_PROMPT_TOKENS - template_tokens, _ANSWER_TOKENS - 1, _ANSWER_TOKENS - 1])
    random, rows = np.random.default_rng(0), []
    for _ in range(_PAIRS):
        prompt, chosen, rejected = (means * random.uniform(1 - _SPREAD, 1 + _SPREAD, 3)).round().astype(int)
        start, other = random.integers(len(ids) - prompt - 2 * _ANSWER_TOKENS, size=2)
        spans = {"prompt": (start, prompt), "chosen": (start + prompt, chosen), "rejected": (other, rejected)}
        rows.append(
            {key: tokenizer.decode(ids[at : at + count]).strip() for key, (at, count) in spans.items()}
        )
    return rows


def fastest_settings(words: Sequence[str]) -> dict[str, Any]:
    """TRL's fastest micro-batch size, and whether it is faster with the reference's pass made beforehand.

    Size 1 is tried twice, since the first trial only warms up.
    """
    steps, seconds = 10 if torch.cuda.is_available() else 1, {}
    for size in (1, 8, 4, 2, 1):
        seconds[size] = run_trl(words, size, False, steps)["train_seconds"]
    size = min(seconds, key=seconds.__getitem__)
    # Scored beforehand, a pair needs the reference only in its first epoch.
    several_epochs = (compose(FINETUNE, words).config.train.epochs or 1) > 1
    beforehand = several_epochs or run_trl(words, size, True, steps)["train_seconds"] < seconds[size]
    return {"size": size, "beforehand": beforehand}


def run_trl(
    words: Sequence[str], size: int, beforehand: bool, trial_steps: int | None = None
) -> dict[str, float]:
    config, data, model, batch, arguments = PeerSetUp.of(words, size, trial_steps)
    trl, table = importlib.import_module("trl"), importlib.import_module("datasets").Dataset.from_list
    as_they_are = type("Trainer", (trl.DPOTrainer,), {"_prepare_dataset": lambda _, rows, *__: rows})
    pairs = [data.train.rated(number) for number in batch.numbers[: len(data.train)]]
    arguments |= {"beta": config.dpo.beta, "max_length": None, "precompute_ref_log_probs": beforehand}
    arguments["num_train_epochs"] = batch.sequences // len(pairs)
    with tempfile.TemporaryDirectory() as folder:
        model.to("cpu" if arguments["use_cpu"] else "cuda")
        started = time.perf_counter()
        trainer = as_they_are(
            model,
            args=trl.DPOConfig(**arguments, output_dir=folder),
            train_dataset=table([_row(pair) for pair in pairs]),
            processing_class=data.chat.tokenizer,
        )
        if not beforehand:  # otherwise the trainer has just scored the reference, and that time counts
            started = time.perf_counter()
        trainer.train()
        synchronize(model.device)
        seconds, peak = time.perf_counter() - started, peak_memory_bytes(model.device)
        held_out = table([_row(data.val.rated(number)) for number in range(len(data.val))])
        val_loss = 0.0 if trial_steps else trainer.evaluate(held_out)["eval_loss"]
    return {
        "val_loss": val_loss,
        "train_seconds": seconds,
        "sequences": batch.sequences,
        "peak_memory_bytes": peak,
    }


def _row(pair: Rated) -> dict[str, list[int]]:
    prompt_length = int(pair.answer.labelled.argmax())
    return {
        "prompt_ids": pair.answer.ids[:prompt_length].tolist(),
        "chosen_ids": pair.answer.ids[prompt_length:].tolist(),
        "rejected_ids": pair.other.ids[prompt_length:].tolist(),
    }
