"""A trained run, without Lightning: load it, generate from it and evaluate it."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch

from gptlab.config.options import parse
from gptlab.config.schema import (
    DataConfig,
    EvaluateConfig,
    GenerateConfig,
    GpuConfig,
    TrainConfig,
    Which,
)
from gptlab.data.chat.conversations import Conversation, Turn
from gptlab.data.examples.preferences import Rows
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Completion, Sampling, TextModel
from gptlab.errors import UserError
from gptlab.hardware.detect import choose_device
from gptlab.inference.temperature import base_temperature, run_temperature
from gptlab.model_sources import confirm_base, source_for
from gptlab.model_sources.source import ScoringSet
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.loading import load_for_use
from gptlab.runs.resume import Start
from gptlab.tasks import task_for

if TYPE_CHECKING:
    from gptlab.datasets.examples import ChatPrompter

MICRO_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token that is predicted
    perplexity: float
    bits_per_byte: float
    tokens: int


def load_run(run: RunFolder, which: Which = "auto", device: str = "cpu", *, merge: bool = False) -> TextModel:
    source = source_for(run.record().config)
    return source.load(run, load_for_use(run, which)[1], device, merged=merge or None)


def evaluate(
    run: RunFolder, model: TextModel, other: EvaluateConfig | None = None, micro_batch_size: int | None = None
) -> Score:
    """`other` names data to score whole, in place of the validation split."""
    config = run.record().config
    source = source_for(config)
    size = micro_batch_size or max(1, MICRO_BATCH_TOKENS // int(config.train.seq_len))
    if not other:
        data = task_for(config).data(Start.as_stored(run))
        return score(model.model, source.held_out(run, model, data, size), size)
    with source.other_data(run, model, other, rows_to_read(config, other), size) as scored:
        return score(model.model, scored, size)


def rows_to_read(config: TrainConfig, other: EvaluateConfig) -> Rows:
    """Other data is read as the run's task reads it, unless `evaluate` names a task."""
    if other.finetune.task != "auto":
        config = replace(config, finetune=other.finetune)
    return task_for(config).rows


@torch.no_grad()
def score(model: CausalLM, scored: ScoringSet, size: int) -> Score:
    """The score by plain cross-entropy, whatever loss the model was trained with."""
    total, tokens = 0.0, 0
    for batch in scored.batches:
        for (part,) in batch.to(model.device).cut(model, size).micro_batches:
            total += float(model.cross_entropy(model.at_targets(part), part.targets))
        tokens += int(batch.loss_terms)
    loss = total / tokens
    bits_per_byte = loss / math.log(2) / max(1e-9, scored.bytes_per_token)
    return Score(loss, math.exp(min(loss, 700)), bits_per_byte, tokens)


def run_identity(run: RunFolder, which: Which) -> str:
    """A text that changes whenever `load_run` may give other weights. The run itself checks its base."""
    checkpoints = [(entry.step, entry.sha256) for entry in CheckpointIndex(run.checkpoints).entries]
    return f"{run.record().id} {checkpoints} {which} {run.stored_summary().get('result_weights')}"


def load_bare_base(run: RunFolder, device: str, batch_size: int | None, *, cuda_graphs: bool) -> TextModel:
    """A fine-tune's base, in the tuned model's type and template, so that only the tuning differs."""
    from gptlab.datasets.examples import ChatPrompter
    from gptlab.hf.frozen import load_base
    from gptlab.hf.results import base_of

    record, (base, chat) = run.record(), base_of(run)
    precision = record.execution.precision if record.execution and device == "cuda" else "fp32"
    network = load_base(base.bare(), device, precision, record.config.finetune.method)
    prompter = ChatPrompter(chat, bool(record.base and record.base.plain))
    return TextModel(network, prompter, batch_size, cuda_graphs)


def with_system(model: TextModel, config: GenerateConfig) -> TextModel:
    if config.system is None:
        return model
    if model.prompter.plain or config.raw:
        cause = "raw=true leaves out" if config.raw else "this model does not have"
        raise UserError(f"system needs a chat template, which {cause}. Put that text in the prompt.")
    prompter = cast("ChatPrompter", model.prompter)
    return replace(model, prompter=replace(prompter, system=config.system))


def sampling_of(config: GenerateConfig, run: RunFolder | None) -> Sampling:
    """The config's sampling. `temperature=auto` is settled by the run, or else by `config.base`."""
    if (temperature := config.temperature) == "auto":
        temperature = run_temperature(run) if run else base_temperature(config.base or "")
    keys = ("max_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    settings = {key: getattr(config, key) for key in keys}
    return Sampling(**settings, temperature=temperature, stop=config.stop_strings)


def prompt_ids(model: TextModel, prompt: str, *, raw: bool) -> list[int]:
    ids = model.prompter.prompt_ids(prompt, raw=raw)
    return ids if raw else within_context(model, ids)


def conversation_prompt_ids(
    model: TextModel, conversation: Conversation, *, system: str | None, raw: bool
) -> list[int]:
    """A row's prompt, with its earlier turns and its tools. A given `system` replaces the row's."""
    turns = conversation.turns
    if raw or model.prompter.plain:
        return prompt_ids(model, turns[-1].text, raw=raw)
    if system is not None:
        turns = [Turn("system", system), *(turn for turn in turns if turn.role != "system")]
    chat = cast("ChatPrompter", model.prompter).chat
    return within_context(model, chat.conversation_ids(replace(conversation, turns=turns)))


def within_context(model: TextModel, ids: list[int], remedy: str = "Shorten it") -> list[int]:
    """Refuse a chat that is too long, since cutting it would lose its system prompt. A text may be cut."""
    if model.prompter.plain:
        return ids
    most = model.model.max_positions
    if most and len(ids) > most:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {most:,}. {remedy}.")
    return ids


def completions_of(
    model: TextModel, prompts: Sequence[str], sampling: Sampling, *, raw: bool
) -> Iterator[Completion]:
    """A prompt that is too long is refused before any is answered."""
    for prompt in prompts:
        prompt_ids(model, prompt, raw=raw)
    ids = (prompt_ids(model, prompt, raw=raw) for prompt in prompts)  # again, so that they are not all held
    return model.stream(ids, sampling, progress="Answering", count=len(prompts))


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
        config = parse(GenerateConfig, keys)
        if config.to or config.data.path:
            raise UserError("A loaded model takes prompts. To fill a table, use gptlab.api.generate.")
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = replace(sampling_of(config, self.run), stop=tuple(filter(None, stops)))
        prompts = [prompt] if isinstance(prompt, str) else prompt
        completions = completions_of(with_system(self._model, config), prompts, sampling, raw=config.raw)
        texts = [completion.text for completion in completions]
        return texts[0] if isinstance(prompt, str) else texts

    def evaluate(self, path: str | os.PathLike[str] | None = None, **data_keys: Any) -> Score:
        """The score on all of `path`, or else on the run's validation split."""
        other = None if path is None else parse(DataConfig, {**data_keys, "path": os.fspath(path)}, "data.")
        return evaluate(self.run, self._model, EvaluateConfig(data=other) if other else None)
