"""The naive loop of `suite=ablation`, with a switch for each optimisation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from gptlab.benchmarks import plain_loop
from gptlab.benchmarks.contest import shortest_run
from gptlab.config.options import parse
from gptlab.config.schema import DataConfig, GpuConfig, ModelConfig, OptimConfig, TrainConfig
from gptlab.data.text.prepare import prepare
from gptlab.engine.loss import ChunkedLoss
from gptlab.hardware.detect import detect
from gptlab.model.gpt import GPT
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.planning.hyperparameters import settle_optimizer, settle_schedule
from gptlab.planning.memory import loss_chunk_tokens
from gptlab.planning.settings import Notes
from gptlab.planning.sizing import complete_shape

_CHARACTERS_PER_TOKEN = 8  # read for each token of a window, which is more than enough


@dataclass(frozen=True, kw_only=True)
class Settings(plain_loop.Settings):
    data: dict[str, Any]  # the keys of `data`
    vocab_size: int  # the model's, which may be larger than the tokenizer's
    validate: bool = False
    source: Literal["text", "tokens", "workers", "preloaded"] = "text"
    read_back: bool = True
    bias: bool = True
    scaled_init: bool = False
    sdpa: bool = False
    fused_qkv: bool = False
    tf32: bool = False
    fused_optimizer: bool = False
    chunked_loss: bool = False
    modern: bool = False
    muon: bool = False  # needs `modern`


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
    device = settings.device
    starts = torch.randint(len(windows), (settings.steps, settings.batch_size))
    if settings.source == "preloaded":
        all_windows = (
            torch.from_numpy(windows.tokens.astype(np.int64)).to(device).unfold(0, windows.length, 1)
        )
        yield from (all_windows[step_starts] for step_starts in starts.to(device))
    else:
        workers = 2 if settings.source == "workers" else 0
        pin = workers > 0 and device == "cuda"
        loader = DataLoader(windows, batch_sampler=starts.tolist(), num_workers=workers, pin_memory=pin)
        yield from (batch.to(device, non_blocking=pin) for batch in loader)


def run(**keys: Any) -> dict[str, float]:
    """Train with those `Settings`. Every form gets gptlab's learning rates, so that none wins by tuning."""
    settings = Settings(**keys)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
    windows, notes, (autocast, scaler) = _Windows(settings), Notes(), settings.mixed_precision()
    sizes = (settings.layers, settings.width, settings.context, settings.vocab_size)
    shape = complete_shape(ModelConfig(n_head=settings.heads), *sizes, notes)
    model: Any = (GPT(shape) if settings.modern else plain_loop.PlainGPT(settings, settings.vocab_size)).to(
        settings.device
    )
    forward, chunks = torch.compile(model, mode=settings.compile) if settings.compile else model, None
    if settings.chunked_loss:
        hardware = detect(parse(GpuConfig, {"device": settings.device}))
        chunks = ChunkedLoss(settings.vocab_size, loss_chunk_tokens(shape, hardware, hardware.free_bytes))
        if settings.compile:
            chunks.score_chunk = torch.compile(chunks.score_chunk, dynamic=False)

    config = TrainConfig(optim=OptimConfig(name="muon" if settings.muon else "adamw"))
    tuned = settle_optimizer(config, shape, settings.steps, notes)
    schedule = settle_schedule(config, settings.steps, notes)
    if settings.muon:
        dtype = torch.float32 if settings.precision == "fp32" else autocast.fast_dtype
        optimizer: Any = GPTOptimizer(model.parameters(), model.matrices(), tuned, dtype)
    else:
        kind: Any = {"fused": True} if settings.fused_optimizer else {"foreach": False}
        optimizer = torch.optim.AdamW(model.parameters(), betas=tuned.betas, **kind)

    def loss_of(batch: Tensor) -> Tensor:
        with autocast:
            hidden, targets = forward(batch[:, :-1]), batch[:, 1:]
            if chunks:
                return chunks(hidden, model.output_weight, targets) / targets.numel()
            return F.cross_entropy(F.linear(hidden, model.output_weight).flatten(0, 1), targets.flatten())

    def take_step(numbered: tuple[int, Tensor]) -> None:
        step, batch = numbered
        lr_share, loss = schedule.rate(step, step / settings.steps), loss_of(batch)
        scaler.scale(loss).backward()
        if settings.muon:  # which clips by itself
            optimizer.set_lr_share(lr_share)
        else:
            optimizer.param_groups[0]["lr"] = lr_share * tuned.lr
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        if settings.read_back:
            loss.item()

    measured = plain_loop.time_steps(take_step, enumerate(_batches(windows, settings)), settings)
    if settings.validate:
        val = torch.from_numpy(np.asarray(windows.prepared.val()).astype(np.int64)).to(settings.device)
        whole = val.unfold(0, settings.context + 1, settings.context)
        with torch.no_grad():
            total = sum(float(loss_of(part)) * len(part) for part in whole.split(settings.batch_size))
        measured["val_loss"] = total / len(whole)
    return measured


def shortest(target: float, steps: int, **keys: Any) -> dict[str, int]:
    return {"steps": shortest_run(lambda tried: run(steps=tried, **keys)["val_loss"], target, steps)}
