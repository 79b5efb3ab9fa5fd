"""The naive loop of `suite=ablation`, with a switch for each optimisation.

Run as a module, it takes `Settings` as JSON and prints JSON. With a `target` it prints the steps of the
shortest run that reaches that loss.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from gptlab.benchmarks.contest import shortest_run
from gptlab.config.schema import DataConfig, GpuConfig, ModelConfig, OptimConfig, TrainConfig
from gptlab.data.prepare import prepare
from gptlab.hardware.detect import detect, peak_memory_bytes, synchronize
from gptlab.model.gpt import GPT
from gptlab.model.loss import ChunkedLoss
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.planning.hyperparameters import settle_optimizer, settle_schedule
from gptlab.planning.memory import loss_chunk_tokens
from gptlab.planning.settings import Notes
from gptlab.planning.sizing import complete_shape

_CHARACTERS_PER_TOKEN = 8  # read for each token of a window, which is more than enough


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: dict[str, Any]  # the keys of `data`
    vocab_size: int  # of the model, which may be more than the tokenizer uses
    device: Literal["cpu", "cuda"] = "cpu"
    layers: int
    width: int
    heads: int
    context: int
    batch_size: int
    steps: int
    validate: bool = False
    target: float | None = None
    source: Literal["text", "tokens", "workers", "preloaded"] = "text"
    read_back: bool = True
    sdpa: bool = False
    fused_qkv: bool = False
    precision: str = "fp32"
    tf32: bool = False
    fused_optimizer: bool = False
    chunked_loss: bool = False
    compile: str | None = None
    modern: bool = False
    muon: bool = False


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, *, sdpa: bool, fused_qkv: bool) -> None:
        super().__init__()
        self.heads, self.sdpa = heads, sdpa
        self.before_attention, self.after_attention = nn.LayerNorm(width), nn.Linear(width, width)
        widths = [3 * width] if fused_qkv else [width] * 3
        self.projections = nn.ModuleList(nn.Linear(width, own) for own in widths)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.before_attention(x)
        parts = [part for project in self.projections for part in project(normed).split(x.size(2), dim=2)]
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.sdpa:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            y = (q @ k.mT / math.sqrt(q.size(3))).masked_fill(future, -math.inf).softmax(dim=3) @ v
        x = x + self.after_attention(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class NaiveGPT(nn.Module):
    """A GPT as a first tutorial writes it, with a switch for each of two improvements."""

    def __init__(
        self, vocab_size: int, context: int, layers: int, width: int, heads: int, **switches: bool
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(*(_Layer(width, heads, **switches) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.layers(self.tokens(ids) + self.positions.weight))

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight


class _Windows(Dataset):
    def __init__(self, settings: Settings) -> None:
        self.length, self.from_text = settings.context + 1, settings.source == "text"
        self.prepared = prepare(DataConfig(**settings.data))
        self.tokens, self.tokenizer = np.asarray(self.prepared.train()), self.prepared.tokenizer()
        self.text = self.tokenizer.decode(self.tokens.tolist()) if self.from_text else ""

    def __len__(self) -> int:
        return (len(self.text) or len(self.tokens)) - _CHARACTERS_PER_TOKEN * self.length

    def __getitem__(self, start: int) -> Tensor:
        if self.from_text:
            ids = self.tokenizer.encode(self.text[start : start + _CHARACTERS_PER_TOKEN * self.length])
            return torch.from_numpy(np.resize(ids, self.length).astype(np.int64))
        return torch.from_numpy(self.tokens[start : start + self.length].astype(np.int64))


def _batches(windows: _Windows, settings: Settings) -> Iterator[Tensor]:
    device, workers = settings.device, settings.source == "workers"
    starts = torch.randint(len(windows), (settings.steps, settings.batch_size))
    if settings.source == "preloaded":
        every = torch.from_numpy(windows.tokens.astype(np.int64)).to(device).unfold(0, windows.length, 1)
        return (every[own] for own in starts.to(device))
    pinned = workers and device == "cuda"
    loader = DataLoader(windows, batch_sampler=starts.tolist(), num_workers=2 * workers, pin_memory=pinned)
    return (batch.to(device, non_blocking=pinned) for batch in loader)


class _Learner:
    """Every form gets gptlab's learning rates and schedule, so that none wins by being better tuned."""

    def __init__(self, settings: Settings) -> None:
        own, device = settings, torch.device(settings.device)
        shape = complete_shape(
            ModelConfig(n_head=own.heads), own.layers, own.width, own.context, own.vocab_size, Notes()
        )
        sizes = (own.vocab_size, own.context, own.layers, own.width, own.heads)
        self.model: Any = (
            GPT(shape) if own.modern else NaiveGPT(*sizes, sdpa=own.sdpa, fused_qkv=own.fused_qkv)
        )
        self.model.to(device)
        self.chunks = None
        if own.chunked_loss:
            hardware = detect(GpuConfig(device=own.device))
            self.chunks = ChunkedLoss(own.vocab_size, loss_chunk_tokens(shape, hardware, hardware.free_bytes))
        self.hidden: Any = self.model
        if own.compile:
            self.hidden = torch.compile(self.model, mode=own.compile)
        if own.compile and self.chunks:
            self.chunks.score_chunk = torch.compile(self.chunks.score_chunk, dynamic=False)

        config = TrainConfig(optim=OptimConfig(name="muon" if own.muon else "adamw"))
        rates = settle_optimizer(config, shape, own.steps, Notes())
        self.schedule, self.lr = settle_schedule(config, own.steps, Notes()), rates.lr
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[own.precision]
        self.autocast = torch.autocast(own.device, dtype, enabled=own.precision != "fp32")
        self.scaler = torch.amp.GradScaler(own.device, enabled=own.precision == "fp16")
        self.optimizer: torch.optim.Optimizer
        if isinstance(self.model, GPT) and own.muon:
            matrices = self.model.matrices()
            self.optimizer = GPTOptimizer(self.model.parameters(), matrices, rates, dtype)
        else:
            kind: Any = {"fused": True} if own.fused_optimizer else {"foreach": False}
            self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=rates.betas, **kind)

    def loss(self, batch: Tensor) -> Tensor:
        with self.autocast:
            hidden, targets, weight = self.hidden(batch[:, :-1]), batch[:, 1:], self.model.output_weight
            if self.chunks:
                return self.chunks(hidden, weight, targets) / targets.numel()
            return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), targets.flatten())

    def step(self, batch: Tensor, rate: float) -> Tensor:
        loss = self.loss(batch)
        self.scaler.scale(loss).backward()
        if isinstance(self.optimizer, GPTOptimizer):  # which clips by itself
            self.optimizer.set_lr_share(rate)
        else:
            self.optimizer.param_groups[0]["lr"] = rate * self.lr
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)
        return loss.detach()


def run(settings: Settings) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
    device, windows, learner = torch.device(settings.device), _Windows(settings), _Learner(settings)
    unsteady = min(3, settings.steps - 1)
    started = steady_from = time.perf_counter()
    for step, batch in enumerate(_batches(windows, settings)):
        if step == unsteady:
            synchronize(device)
            steady_from = time.perf_counter()
        loss = learner.step(batch, learner.schedule.rate(step, step / settings.steps))
        if settings.read_back:
            loss.item()
    synchronize(device)
    ended, step_tokens = time.perf_counter(), settings.batch_size * settings.context
    measured = {
        "tokens": settings.steps * step_tokens,
        "train_seconds": ended - started,
        "tokens_per_second": (settings.steps - unsteady) * step_tokens / (ended - steady_from),
        "peak_memory_bytes": peak_memory_bytes(device),
    }
    if settings.validate:
        val = torch.from_numpy(np.asarray(windows.prepared.val()).astype(np.int64)).to(device)
        whole = val.unfold(0, settings.context + 1, settings.context)
        with torch.no_grad():
            total = sum(float(learner.loss(part)) * len(part) for part in whole.split(settings.batch_size))
        measured["val_loss"] = total / len(whole)
    return measured


if __name__ == "__main__":
    asked = Settings(**json.loads(sys.argv[1]))
    if asked.target is None:
        print(json.dumps(run(asked)))
    else:
        found = shortest_run(lambda n: run(replace(asked, steps=n))["val_loss"], asked.target, asked.steps)
        print(json.dumps({"steps": found}))
