"""A trained run, without Lightning: load it, generate from it and evaluate it."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gptlab.config.options import parse
from gptlab.config.schema import (
    DataConfig,
    EvaluateConfig,
    GenerateConfig,
    GpuConfig,
    LoraConfig,
    Method,
    Precision,
    Which,
)
from gptlab.engine.causal_lm import DTYPES
from gptlab.engine.generation import Completion, Sampling, TextModel
from gptlab.errors import UserError
from gptlab.hardware.detect import choose_device
from gptlab.inference.temperature import base_temperature, run_temperature
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import load_for_use
from gptlab.tasks import confirm_base, task_for
from gptlab.tasks.task import Task

MICRO_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token that is predicted
    perplexity: float
    bits_per_byte: float
    tokens: int


def load_run(run: RunFolder, which: Which = "auto", device: str = "cpu", *, merge: bool = False) -> TextModel:
    task = task_for(run.record().config)
    return task.load(run, load_for_use(run, which)[1], device, merged=merge or None)


def evaluate(
    run: RunFolder, model: TextModel, other: EvaluateConfig | None = None, micro_batch_size: int | None = None
) -> Score:
    """`other` names data to score whole, in place of the validation split."""
    task, seq_len = task_for(config := run.record().config), int(config.train.seq_len)
    size = micro_batch_size or max(1, MICRO_BATCH_TOKENS // seq_len)
    with task.held_out(run, model, other, size) as (batches, bytes_per_token):
        return score(task, model, batches, bytes_per_token, size)


@torch.no_grad()
def score(task: Task, model: TextModel, batches: Iterable[Any], bytes_per_token: float, size: int) -> Score:
    total, tokens = 0.0, 0
    for batch in batches:
        micro_batches = task.micro_batches(model.model, batch.to(model.model.output_weight.device), size)
        total += sum(float(task.loss(model.model, micro_batch, 0.0)) for micro_batch in micro_batches)
        tokens += int(batch.loss_tokens)
    loss = total / tokens
    return Score(loss, math.exp(min(loss, 700)), loss / math.log(2) / max(1e-9, bytes_per_token), tokens)


def load_base(base: Any, device: str, precision: Precision, method: Method = "lora") -> Any:
    """An `hf.base.Base` as a `CausalLM`, with any adapter that it comes with."""
    from gptlab.hf.layers import add_adapters, text_part
    from gptlab.hf.model import HFModel
    from gptlab.hf.weights import load_weights

    network = text_part(load_weights(base, method, DTYPES["fp32" if method == "full" else precision], device))
    if base.adapter:
        add_adapters(network, base, LoraConfig())
    return HFModel(network).eval()


def with_system(model: TextModel, config: GenerateConfig) -> TextModel:
    if config.system is None:
        return model
    if model.prompter.plain or config.raw:
        cause = "raw=true leaves out" if config.raw else "this model does not have"
        raise UserError(f"system needs a chat template, which {cause}. Put that text in the prompt.")
    prompter: Any = model.prompter
    return replace(model, prompter=replace(prompter, system=config.system))


def sampling_of(config: GenerateConfig, run: RunFolder | None) -> Sampling:
    """With no `run`, it is for `config.base`."""
    if (temperature := config.temperature) == "auto":
        temperature = run_temperature(run) if run else base_temperature(config.base or "")
    keys = ("max_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    settings = {key: getattr(config, key) for key in keys}
    return Sampling(**settings, temperature=temperature, stop=config.stop_strings)


def prompt_ids(model: TextModel, prompt: str, *, raw: bool) -> list[int]:
    ids = model.prompter.prompt_ids(prompt, raw=raw)
    return ids if raw else within_context(model, ids)


def within_context(model: TextModel, ids: list[int], remedy: str = "Shorten it") -> list[int]:
    """A text can be continued from its end alone, but a chat would lose its system prompt and more."""
    if model.prompter.plain:
        return ids
    most = model.model.max_positions
    if most and len(ids) > most:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {most:,}. {remedy}.")
    return ids


def complete_all(
    model: TextModel, prompts: Sequence[str], sampling: Sampling, *, raw: bool, batch_size: int | None = None
) -> list[Completion]:
    ids = [prompt_ids(model, prompt, raw=raw) for prompt in prompts]
    return model.continue_all(ids, sampling, rows=batch_size, progress="Answering")


class Model:
    """What `gptlab.load` returns."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        weights: str,
        device: str | None,
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        self.run = RunFolder.open(os.fspath(run))
        confirm_base(self.run, os.fspath(base) if base else None)
        which = parse(GenerateConfig, {"weights": weights}).weights
        self._model = load_run(self.run, which, device or choose_device(GpuConfig())[0])

    def generate(
        self, prompt: str | Sequence[str] = "", *, stop: str | Sequence[str] = (), **keys: Any
    ) -> Any:
        """The continuation, or a list of them for a list of prompts. `keys` are those of the command."""
        config, stops = parse(GenerateConfig, keys), (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = replace(sampling_of(config, self.run), stop=tuple(filter(None, stops)))
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = [
            completion.text
            for completion in complete_all(
                with_system(self._model, config), prompts, sampling, raw=config.raw
            )
        ]
        return texts[0] if isinstance(prompt, str) else texts

    def evaluate(self, path: str | os.PathLike[str] | None = None, **data_keys: Any) -> Score:
        """On all of `path`, or else on the run's validation split."""
        other = None if path is None else parse(DataConfig, {**data_keys, "path": os.fspath(path)}, "data.")
        return evaluate(self.run, self._model, EvaluateConfig(data=other) if other else None)
