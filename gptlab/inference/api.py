"""A trained run, without Lightning: load it, generate from it and evaluate it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gptlab.config.options import parse
from gptlab.config.schema import DataConfig, EvaluateConfig, GenerateConfig, GpuConfig, Which
from gptlab.hardware.detect import choose_device
from gptlab.model.generation import Completion, Sampling, TextModel
from gptlab.runs.checkpoints import load_for_use
from gptlab.runs.folder import RunFolder
from gptlab.tasks import task_for

MICRO_BATCH_TOKENS = 4096
BATCH_SIZE = 16


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token that is predicted
    perplexity: float
    bits_per_byte: float
    tokens: int


def load_run(run: RunFolder, which: Which = "auto", device: str = "cpu", *, merge: bool = False) -> TextModel:
    task = task_for(run.record().config)
    return task.load(run, load_for_use(run, which)[1], device, merged=merge or None)


@torch.no_grad()
def evaluate(
    run: RunFolder, model: TextModel, other: EvaluateConfig | None = None, micro_batch_size: int | None = None
) -> Score:
    """`other` names data to score whole, in place of the validation split."""
    config, total, tokens = run.record().config, 0.0, 0
    task, size = task_for(config), micro_batch_size or max(1, MICRO_BATCH_TOKENS // int(config.train.seq_len))
    with task.held_out(run, model, other, size) as (batches, bytes_per_token):
        for batch in batches:
            micro_batches = task.micro_batches(model.model, batch.to(model.model.output_weight.device), size)
            total += sum(float(task.loss(model.model, own, 0.0)) for own in micro_batches)
            tokens += int(batch.loss_tokens)
    loss = total / tokens
    return Score(loss, math.exp(min(loss, 700)), loss / math.log(2) / max(1e-9, bytes_per_token), tokens)


def sampling_of(config: GenerateConfig) -> Sampling:
    keys = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    return Sampling(**{key: getattr(config, key) for key in keys}, stop=config.stop_strings)


def complete_all(
    model: TextModel, prompts: Sequence[str], sampling: Sampling, *, raw: bool, batch_size: int | None = None
) -> list[Completion]:
    ids, size = [model.prompter.prompt_ids(prompt, raw=raw) for prompt in prompts], batch_size or BATCH_SIZE
    batches = (model.continue_all(ids[at : at + size], sampling, None, at) for at in range(0, len(ids), size))
    return [completion for batch in batches for completion in batch]


class Model:
    """What `gptlab.load` returns."""

    def __init__(self, run: str | os.PathLike[str], weights: str, device: str | None) -> None:
        self.run = RunFolder.open(os.fspath(run))
        which = parse(GenerateConfig, {"weights": weights}).weights
        self._model = load_run(self.run, which, device or choose_device(GpuConfig())[0])

    def generate(
        self, prompt: str | Sequence[str] = "", *, stop: str | Sequence[str] = (), **keys: Any
    ) -> Any:
        """The continuation, or a list of them for a list of prompts. `keys` are those of the command."""
        config, stops = parse(GenerateConfig, keys), (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = replace(sampling_of(config), stop=tuple(filter(None, stops)))
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = [own.text for own in complete_all(self._model, prompts, sampling, raw=config.raw)]
        return texts[0] if isinstance(prompt, str) else texts

    def evaluate(self, path: str | os.PathLike[str] | None = None, **data_keys: Any) -> Score:
        """On all of `path`, or else on the run's validation split."""
        other = None if path is None else parse(DataConfig, {**data_keys, "path": os.fspath(path)}, "data.")
        return evaluate(self.run, self._model, EvaluateConfig(data=other) if other else None)
