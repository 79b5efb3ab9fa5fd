"""Other libraries' training loops, on the plain loop's shape and text."""

import importlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gptlab.benchmarks.plain_loop import UNSTEADY_STEPS, Settings, read_characters
from gptlab.hardware.detect import peak_memory_bytes, synchronize

_SPARE_STEPS = 3  # a loader may read that far ahead


class Windows(IterableDataset):
    """Random windows of the text. They time the loop by noting when it asks for a step's first window."""

    def __init__(self, settings: Settings, length: int) -> None:
        self.settings, self.device = settings, torch.device(settings.device)
        self.vocab_size, ids = read_characters(settings.text_path)
        self.windows = ids.unfold(0, length, 1)
        self.times: list[float] = []

    def __iter__(self) -> Iterator[Tensor]:
        for step in range(self.settings.steps + 2 * _SPARE_STEPS):
            if step in (UNSTEADY_STEPS + 1, self.settings.steps):
                synchronize(self.device)
                self.times.append(time.perf_counter())
            yield from self.windows[torch.randint(len(self.windows), (self.settings.batch_size,))]

    def measured(self) -> dict[str, float]:
        settings = self.settings
        tokens = (settings.steps - UNSTEADY_STEPS - 1) * settings.batch_size * settings.context
        rate = tokens / (self.times[1] - self.times[0])
        return {"tokens_per_second": rate, "peak_memory_bytes": peak_memory_bytes(self.device)}


def with_transformers(settings: Settings, folder: str) -> Windows:
    library: Any = importlib.import_module("transformers")
    windows = Windows(settings, settings.context)
    config = library.GPT2Config(
        vocab_size=windows.vocab_size,
        n_positions=settings.context,
        n_embd=settings.width,
        n_layer=settings.layers,
        n_head=settings.heads,
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    arguments = library.TrainingArguments(
        folder,
        per_device_train_batch_size=settings.batch_size,
        max_steps=settings.steps + _SPARE_STEPS,
        learning_rate=settings.lr,
        bf16=settings.precision == "bf16",
        use_cpu=settings.device == "cpu",
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )

    def collate(rows: list[Tensor]) -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), torch.stack(rows))

    library.Trainer(library.GPT2LMHeadModel(config), arguments, collate, windows).train()
    return windows


def with_litgpt(settings: Settings, folder: str) -> Windows:
    """litgpt's `pretrain` always compiles. Its nearest model has rotary positions, not learned ones."""
    pretrain: Any = importlib.import_module("litgpt.pretrain")
    windows, size = Windows(settings, settings.context + 1), settings.batch_size

    class Data(pretrain.DataModule):
        def connect(self, **_: object) -> None:
            """The settings are known already."""

        def train_dataloader(self) -> DataLoader:
            return DataLoader(windows, size)

        def val_dataloader(self) -> DataLoader:
            return DataLoader(windows.windows[:size], size)  # type: ignore[arg-type]

    sizes = {"n_layer": settings.layers, "n_head": settings.heads, "n_embd": settings.width}
    sizes |= {"block_size": settings.context, "vocab_size": windows.vocab_size}
    pretrain.save_checkpoint = lambda *_: None  # it would parse this process's command line
    pretrain.setup(
        "peer",
        pretrain.Config(padding_multiple=64, parallel_residual=False, **sizes),
        out_dir=Path(folder),
        precision="bf16-mixed" if settings.precision == "bf16" else "32-true",
        data=Data(),
        train=pretrain.TrainArgs(
            save_interval=None,
            log_interval=10,
            global_batch_size=size,
            micro_batch_size=size,
            max_tokens=(settings.steps + _SPARE_STEPS) * size * settings.context,
            max_norm=1.0,
            lr_warmup_steps=UNSTEADY_STEPS,
            tie_embeddings=True,
        ),
        eval=pretrain.EvalArgs(interval=10**9, final_validation=False),
        devices=1,
        logger_name="csv",
    )
    return windows


def run(library: str, **keys: Any) -> dict[str, float]:
    loop = {"transformers": with_transformers, "litgpt": with_litgpt}[library]
    with tempfile.TemporaryDirectory() as folder:
        return loop(Settings(**keys), folder).measured()
