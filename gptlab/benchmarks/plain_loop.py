"""The baseline: a GPT-2-style model in an ordinary PyTorch loop, sharing no code with gptlab's.

Its defaults are the settings of nanoGPT's CPU recipe. Run as a module, it takes `Settings` as JSON
and prints its measurements as JSON.
"""

import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.hardware.detect import peak_memory_bytes, synchronize

UNSTEADY_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    text_path: str
    device: str = "cpu"
    precision: str = "fp32"
    compile: bool = False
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
    seed: int = 0


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm_1, self.norm_2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm_1(x)).chunk(3, 2)
        )
        x = x + self.attention_out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp_out(F.gelu(self.mlp_in(self.norm_2(x))))


class PlainGPT(nn.Module):
    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.layers = nn.Sequential(*(Layer(settings.width, settings.heads) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                depth = math.sqrt(2 * settings.layers) if name.endswith("_out.weight") else 1
                nn.init.normal_(weight, std=0.02 / depth)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each window's tokens after the first."""
        x = self.tokens(windows[:, :-1]) + self.positions.weight[: windows.size(1) - 1]
        logits = F.linear(self.norm(self.layers(x)), self.tokens.weight)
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


def run(settings: Settings) -> dict[str, float]:
    torch.manual_seed(settings.seed)
    device, cuda = torch.device(settings.device), settings.device == "cuda"
    if cuda:
        torch.set_float32_matmul_precision("high")
    vocab_size, ids = read_characters(settings.text_path)
    train, val = ids.to(device).tensor_split([int(0.9 * len(ids))])
    windows = train.unfold(0, settings.context + 1, 1)

    model = PlainGPT(settings, vocab_size + -vocab_size % settings.vocab_multiple).to(device)
    forward = torch.compile(model) if settings.compile else model
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=cuda or None)
    half = torch.float16 if settings.precision == "fp16" else torch.bfloat16
    autocast = torch.autocast(device.type, half, enabled=settings.precision != "fp32")
    scaler = torch.amp.GradScaler(device.type, enabled=settings.precision == "fp16")

    started = steady_from = time.perf_counter()
    for step in range(settings.steps):
        if step == UNSTEADY_STEPS:
            synchronize(device)
            steady_from = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, settings)
        for _ in range(settings.accumulation):
            with autocast:
                loss = forward(windows[torch.randint(len(windows), (settings.batch_size,), device=device)])
            scaler.scale(loss / settings.accumulation).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    synchronize(device)
    ended = time.perf_counter()

    step_tokens = settings.batch_size * settings.accumulation * settings.context
    measured = {
        "tokens": settings.steps * step_tokens,
        "train_seconds": ended - started,
        "tokens_per_second": (settings.steps - UNSTEADY_STEPS) * step_tokens / (ended - steady_from),
        "peak_memory_bytes": peak_memory_bytes(device),
    }
    with torch.no_grad(), autocast:
        return {**measured, "val_loss": _validate(model, val, settings)}


def _validate(model: PlainGPT, val: Tensor, settings: Settings) -> float:
    """Over the whole split, in windows that don't overlap, as gptlab's own figure is."""
    whole = (len(val) - 1) // settings.context
    batches = [val[whole * settings.context :][None]]
    if whole:
        batches += val.unfold(0, settings.context + 1, settings.context).split(settings.batch_size)
    total = sum(float(model(batch)) * batch[:, 1:].numel() for batch in batches if batch.size(1) > 1)
    return total / (len(val) - 1)


if __name__ == "__main__":
    print(json.dumps(run(Settings(**json.loads(sys.argv[1])))))
