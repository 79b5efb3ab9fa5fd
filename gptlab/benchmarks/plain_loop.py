"""The baseline: a GPT-2-style model in an ordinary PyTorch loop, sharing no code with gptlab's.

Its defaults are the settings of nanoGPT's CPU recipe. `suite=ablation` takes its model and its timing.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.hardware.detect import peak_memory_bytes, synchronize

UNSTEADY_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    text_path: str = ""
    device: str = "cpu"
    precision: str = "fp32"
    compile: str | None = None  # the compiler's mode
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 64
    batch_size: int = 12
    accumulation: int = 1
    steps: int = 2000
    vocab_multiple: int = 1
    lr: float = 1e-3
    final_lr: float = 1e-4
    warmup_steps: int = 100
    # The naive loop of `suite=ablation` has the opposite of these four, as a first tutorial's GPT does.
    bias: bool = False
    scaled_init: bool = True  # smaller initial weights in the layers that add to the residual stream
    sdpa: bool = True
    fused_qkv: bool = True

    def mixed_precision(self) -> tuple[torch.autocast, torch.amp.GradScaler]:
        half = torch.float16 if self.precision == "fp16" else torch.bfloat16
        autocast = torch.autocast(self.device, half, enabled=self.precision != "fp32")
        return autocast, torch.amp.GradScaler(self.device, enabled=self.precision == "fp16")


class Layer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.heads, self.sdpa, width, bias = settings.heads, settings.sdpa, settings.width, settings.bias
        self.norm_1, self.norm_2 = nn.LayerNorm(width, bias=bias), nn.LayerNorm(width, bias=bias)
        heights = [3 * width] if settings.fused_qkv else [width] * 3
        self.qkv = nn.ModuleList(nn.Linear(width, height, bias) for height in heights)
        self.attention_out = nn.Linear(width, width, bias)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm_1(x)
        parts = [part for project in self.qkv for part in project(normed).split(x.size(2), dim=2)]
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.sdpa:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            y = (q @ k.mT / math.sqrt(q.size(3))).masked_fill(future, -math.inf).softmax(dim=3) @ v
        x = x + self.attention_out(y.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.norm_2(x))))


class PlainGPT(nn.Module):
    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.layers = nn.Sequential(*(Layer(settings) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width, bias=settings.bias)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                scaled = settings.scaled_init and name.endswith("_out.weight")
                nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * settings.layers) if scaled else 1))
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.layers(self.tokens(ids) + self.positions.weight[: ids.size(1)]))

    def loss(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each window's tokens after the first."""
        logits = F.linear(self(windows[:, :-1]), self.output_weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int, settings: Settings) -> float:
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / (settings.warmup_steps + 1)
    done = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.final_lr + (settings.lr - settings.final_lr) * (1 + math.cos(math.pi * done)) / 2


def read_characters(path: str) -> tuple[int, Tensor]:
    """The size of the text's alphabet, and each character's number in it."""
    text = Path(path).read_text(encoding="utf-8")
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), dtype="<u4"), return_inverse=True)
    return len(alphabet), torch.from_numpy(ids)


def time_steps(
    take_step: Callable[[Any], None], steps: Iterable[Any], settings: Settings
) -> dict[str, float]:
    """The throughput leaves the first steps out, in which the compiler and the allocator settle."""
    device, unsteady = torch.device(settings.device), min(UNSTEADY_STEPS, settings.steps - 1)
    started = steady_from = time.perf_counter()
    for number, step in enumerate(steps):
        if number == unsteady:
            synchronize(device)
            steady_from = time.perf_counter()
        take_step(step)
    synchronize(device)
    ended, step_tokens = time.perf_counter(), settings.batch_size * settings.accumulation * settings.context
    return {
        "tokens": settings.steps * step_tokens,
        "train_seconds": ended - started,
        "tokens_per_second": (settings.steps - unsteady) * step_tokens / (ended - steady_from),
        "peak_memory_bytes": peak_memory_bytes(device),
    }


def run(**keys: Any) -> dict[str, float]:
    settings = Settings(**keys)
    torch.manual_seed(0)
    device, cuda = torch.device(settings.device), settings.device == "cuda"
    torch.set_float32_matmul_precision("high" if cuda else "highest")
    vocab_size, ids = read_characters(settings.text_path)
    train, val = ids.to(device).tensor_split([int(0.9 * len(ids))])
    windows = train.unfold(0, settings.context + 1, 1)

    model = PlainGPT(settings, vocab_size + -vocab_size % settings.vocab_multiple).to(device)
    loss_of = torch.compile(model.loss, mode=settings.compile) if settings.compile else model.loss
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == 2], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=cuda or None)
    autocast, scaler = settings.mixed_precision()

    def take_step(step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, settings)
        for _ in range(settings.accumulation):
            with autocast:
                loss = loss_of(windows[torch.randint(len(windows), (settings.batch_size,), device=device)])
            scaler.scale(loss / settings.accumulation).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    measured = time_steps(take_step, range(settings.steps), settings)
    with torch.no_grad(), autocast:
        return {**measured, "val_loss": _validate(model, val, settings)}


def _validate(model: PlainGPT, val: Tensor, settings: Settings) -> float:
    """The mean loss over the whole split, in windows that don't overlap, as gptlab computes it."""
    whole = (len(val) - 1) // settings.context
    batches = [val[whole * settings.context :][None]]
    if whole:
        batches += val.unfold(0, settings.context + 1, settings.context).split(settings.batch_size)
    total = sum(float(model.loss(batch)) * batch[:, 1:].numel() for batch in batches if batch.size(1) > 1)
    return total / (len(val) - 1)
