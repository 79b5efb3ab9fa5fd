"""Builders that many tests share."""

import json
import random
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback

from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents
from gptlab.data.facts import DataFacts, SourceFacts
from gptlab.data.readers import Tally
from gptlab.data.sources import find_corpus
from gptlab.hardware.facts import Hardware
from gptlab.model.gpt import GPT
from gptlab.model.shape import GPTShape
from gptlab.planning.plan import plan
from gptlab.reporting.data import data_in_view
from gptlab.runs.resume import find_start
from gptlab.tasks.pretrain import Pretrain
from gptlab.training.run import launch
from gptlab.units import GIB

ROOT = Path(__file__).parents[1]
TINY = (
    *("gpu=cpu", "gpu.precision=fp32", "model.n_layer=2", "model.d_model=32", "model.n_head=2"),
    *("train.seq_len=32", "train.batch_size=8", "train.max_steps=6", "train.sample_tokens=0"),
    "report=false",
)

CPU = Hardware(
    kind="cpu",
    name="Two cores",
    free_bytes=22 * GIB,
    native_bf16=False,
    native_fp16=False,
    peak_flops=1.1e11,
    peak_measured=True,
    cores=2,
)


def card(name, gib, tflops, *, bf16=True):
    free_bytes = int((gib - 0.6) * GIB)
    facts = {"native_bf16": bf16, "native_fp16": True, "peak_measured": False, "cores": 8}
    return Hardware(kind="cuda", name=name, free_bytes=free_bytes, peak_flops=tflops * 1e12, **facts)


T4 = card("Tesla T4", 15, 65, bf16=False)
RTX4060 = card("NVIDIA GeForce RTX 4060", 8, 30.2)
RTX4090 = card("NVIDIA GeForce RTX 4090", 24, 165.2)
H100 = card("NVIDIA H100 80GB HBM3", 79, 989)


def corpus(train_tokens=10**9, vocab_size=32768, documents=1):
    val_tokens = min(train_tokens // 9, 2_000_000)
    return DataFacts(
        documents=documents,
        characters=4 * (train_tokens + val_tokens),
        text_bytes=4 * (train_tokens + val_tokens),
        end_token=0,
        sources=(SourceFacts("text", train_tokens, 1.0),),
        train_tokens=train_tokens,
        val_tokens=val_tokens,
        val_bytes=4 * val_tokens,
        vocab_size=vocab_size,
        tokenizer="bpe",
        tokenizer_reason=None,
        start_token=0,
        fingerprint="0",
    )


def make_plan(*words, on=CPU, data=None):
    return plan(compose(TRAIN, words), on, data or corpus(), Pretrain())


def sample_text(sentences=1200, seed=0):
    rng = random.Random(seed)
    parts = [
        ["The cat", "A dog", "My neighbour", "Zoë", "The old sailor"],
        ["sees", "paints", "follows", "forgets"],
        ["the moon", "a red door", "every bird", "the café", "her shadow"],
    ]
    return "".join(
        " ".join(map(rng.choice, parts)) + rng.choice([". ", ".\n", "!\n"]) for _ in range(sentences)
    )


def small_shape(arch="modern", **changes):
    sizes = {
        "vocab_size": 50,
        "context": 16,
        "n_layer": 2,
        "d_model": 32,
        "n_head": 4,
        "n_kv_head": 4,
        "d_mlp": 48,
    }
    return replace(GPTShape(arch=arch, qk_norm=arch == "modern", **sizes), **changes)


def randomised(shape, seed=0):
    """Zeroed projections would hide any fault inside a block."""
    torch.manual_seed(seed)
    model = GPT(shape)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.5 * parameter.size(-1) ** -0.5 + 0.02))
    return model


def without_kernels(*function, stock_compile=torch.compile, **options):
    """`torch.compile` that traces both passes, but builds no C++ kernels, which take a second each."""
    return stock_compile(*function, **options | {"backend": "aot_eager", "mode": None})


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def read_rows(run):
    return [
        json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    ]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_documents(path, tally=None, **settings):
    """The documents of `data.path`, each whole."""
    (source,) = find_corpus(DataConfig(path=str(path), **settings)).sources
    documents = []
    for starts, piece in Documents(source, tally or Tally(settings.get("skip_bad_rows", False))):
        if starts:
            documents.append("")
        documents[-1] += piece
    return documents


def split_documents(data, tokens):
    """The texts between the end-of-text tokens."""
    decode, ends = data.tokenizer().decode, np.flatnonzero(tokens == data.facts.end_token) + 1
    return [decode(part.tolist()) for part in np.split(np.asarray(tokens), ends) if len(part)]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return str(path)


def launched(request):
    with find_start(request) as start:
        return launch(start, data_in_view(start))


class At(Callback):
    """Calls `act(module)` in the middle of each of these steps, which count from 1."""

    def __init__(self, steps, act):
        self.steps, self.act = set(steps), act

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if module.counters.step + 1 in self.steps:
            self.act(module)


def signal_at(step, number=signal.SIGTERM):
    return At([step], lambda _: signal.raise_signal(number))


def crash_at(step):
    def crash(_):
        raise ValueError("a crash")

    return At([step], crash)


def saved_steps(run):
    return [entry["step"] for entry in read_json(Path(run) / "checkpoints/index.json")["checkpoints"]]
