"""Pretraining: a native GPT learns to predict each next token of a text.

Torch is imported inside the methods that need it, since `prepare` reads a corpus in little memory without it.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gptlab.config.schema import DataConfig, EvaluateConfig, TrainConfig
from gptlab.data.cache import cache_folder
from gptlab.data.chat.conversations import Message
from gptlab.data.documents import Watcher, normalise, unwatched
from gptlab.data.dump import text_rows
from gptlab.data.examples.store import Tokens
from gptlab.data.order import MixedOrder, windows_in
from gptlab.data.readers import Tally
from gptlab.data.readers.streams import MissingData
from gptlab.data.sources import whole_source
from gptlab.data.text.encoding import encode_source
from gptlab.data.text.prepare import prepare
from gptlab.data.text.tokenizer import Tokenizer, UnknownCharacters, load_tokenizer
from gptlab.data.text.tokens import PreparedData, token_dtype
from gptlab.errors import UserError
from gptlab.model.shape import GPTShape
from gptlab.planning.budget import (
    regularisation,
    settle_for_wear,
    settle_sampled_softmax,
    useful_epochs,
    wear,
)
from gptlab.planning.hyperparameters import (
    ENDS_EARLY,
    LARGE_TEXT_TOKENS,
    MAX_EPOCHS,
    TOKENS_PER_PARAMETER,
    has_length,
    may_end_early,
    pretrained_epochs,
)
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes, Plan
from gptlab.planning.sizing import (
    PRESETS,
    data_verdict,
    expected_tokens,
    preset_shape,
    settle_shape,
    usual_batch_size,
)
from gptlab.planning.speed import arithmetic_tokens_per_second, matrix_seconds
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import RunRecord
from gptlab.runs.resume import Start, reads_as_before, same_data
from gptlab.tasks.task import DataReport, MicroBatch, Task, spread, unused_line
from gptlab.units import format_count, format_number

if TYPE_CHECKING:
    from torch import Tensor

    from gptlab.data.batches import Steps, Validation, Windows
    from gptlab.engine.causal_lm import CausalLM
    from gptlab.engine.generation import TextModel
    from gptlab.hf.streaming import Stock
    from gptlab.runs.loading import StoredWeights

log = logging.getLogger(__name__)

_TRIAL_SECONDS, _TRIAL_MOST_STEPS, _TRIAL_FEWEST_STEPS = 30, 20, 3
_SHORTEST_CONTEXT = 16
_BIGRAM_WINDOWS, _BIGRAM_WINDOW = 2**15, 128  # 4M tokens are counted at most
_REASON = "for a short trial"
_VERDICTS = {
    "enough": f"enough, within {MAX_EPOCHS} epochs",
    "short": "it will learn, but more text would help",
    "too little": "it would learn the text by heart",
}


@dataclass(frozen=True)
class PlainPrompter:
    tokenizer: Tokenizer
    start_token: int
    plain = True

    @property
    def stop_ids(self) -> Sequence[int]:
        return [self.tokenizer.eos_id]

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        """An empty prompt stands for the start of a document."""
        return self.tokenizer.encode(normalise(prompt)).tolist() or [self.start_token]

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        return self.prompt_ids("".join(message["content"] + "\n" for message in messages))

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        return self.tokenizer.decode(ids)


class Pretrain(Task):
    has_dry_run = recordable = True

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> PreparedData:
        config, record, source = start.request.config.data, start.record, start.source
        earlier = start.run if record else source
        tokenizer = load_tokenizer(earlier.vocabulary) if earlier else None
        read = partial(prepare, watcher=watcher, reread=reread, tokenizer=tokenizer)

        def cached() -> PreparedData | None:
            assert record
            with suppress(OSError, ValueError, UserError):
                data = PreparedData.open(cache_folder("prepared") / record.data_cache)
                if data.facts.fingerprint == record.data.fingerprint:
                    return replace(data, facts=replace(data.facts, sources=record.data.sources))
            return None

        try:
            return same_data(start, read, cached, "init") if record else read(config)
        except UnknownCharacters as error:
            raise UserError(
                f"The data has {error.listed}, which the char tokenizer of init={source and source.path} "
                "lacks. Take that out of the data, or start from a run with data.tokenizer=byte or bpe."
            ) from error
        except MissingData as error:
            if not record:
                raise
            if reads_as_before(start) and (data := cached()):
                log.warning("The run's text is no longer where it was, so its cached tokens are used.")
                return data
            raise UserError(f"{error} If the text has moved, give its new place as data.path.") from error

    def describe(self, data: PreparedData) -> DataReport:
        return _describe(data)

    def dump(self, data: PreparedData) -> Iterable[dict[str, Any]]:
        return text_rows(data)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, hardware, data = situation.request.config, situation.hardware, situation.data
        # All the ranks count as one faster device, for sizing a model to the time there is.
        together = replace(hardware, peak_flops=hardware.peak_flops * situation.ranks)
        shape = settle_shape(config, together, situation.capacity_bytes, data, notes)
        epochs, reason = None, ENDS_EARLY
        if config.init and not (has_length(config.train) or situation.trial):
            epochs, reason = pretrained_epochs(shape, data), "suits trained weights and this much text"
        elif may_end_early(config.train):
            epochs = MAX_EPOCHS if config.init else useful_epochs(shape, data)
        if epochs:
            train = replace(config.train, epochs=notes.decide("train.epochs", float(epochs), reason))
            spaced = train.val_every != "auto" or train.val_every_minutes or train.val_every_epochs
            if config.init and epochs > 1 and data.train_tokens < LARGE_TEXT_TOKENS and not spaced:
                every = notes.decide("train.val_every_epochs", 0.5, "trained weights can overfit early")
                train = replace(train, val_every_epochs=every)
            config = replace(config, train=train)
        tokens = expected_tokens(config, shape, together, data)
        # Trained weights are held back by their low learning rate, and were not trained with dropout.
        worn = 0.0 if config.init or situation.trial else wear(shape, data, tokens)
        config, shape = settle_for_wear(config, shape, data, worn, notes)
        made = TaskDefaults(config, shape, usual_batch_size(config, shape, data, tokens))
        if situation.trial:
            return _shrink_to_trial(situation, made, notes)
        if hardware.kind == "cpu" and situation.ranks == 1:
            config = settle_sampled_softmax(config, shape, made.global_batch_size, worn, notes)
        return made._replace(config=config, regularisation=regularisation(worn))

    def keep(self, run: RunFolder, data: PreparedData) -> None:
        if not run.has_begun:
            data.tokenizer().save(run.vocabulary)

    def model(self, record: RunRecord, plan: Plan, run: RunFolder | None, data: Any = None) -> CausalLM:
        from gptlab.model.accelerate import accelerate
        from gptlab.model.gpt import GPT

        # On the CPU, so that a seed gives the same weights on every device.
        model = GPT(cast(GPTShape, plan.model))
        accelerate(model, plan.execution, plan.hardware.kind)
        return model

    def initialise(self, model: Any, config: TrainConfig, plan: Plan, data: PreparedData) -> None:
        from gptlab.model.bigrams import start_from_bigrams

        if config.model.bigram_start is True:
            sources = [(source.train_tokens, source.weight) for source in data.facts.sources]
            count = min(_BIGRAM_WINDOWS, windows_in(data.facts.train_tokens, _BIGRAM_WINDOW))
            starts = MixedOrder(sources, _BIGRAM_WINDOW, plan.seed, "").starts(0, count)
            places = np.sort(starts)[:, None] + np.arange(_BIGRAM_WINDOW + 1)
            start_from_bigrams(model, np.asarray(data.train()).take(places, mode="wrap"))

    def steps(self, data: PreparedData, plan: Plan, first_sequence: int) -> Steps:
        from gptlab.data.batches import TrainingSteps

        return TrainingSteps(
            data,
            seq_len=plan.seq_len,
            seed=plan.seed,
            preload=plan.loader.preload,
            boundary_token=plan.boundary_token,
            global_batch_size=plan.global_batch_size,
            sequences=plan.length.max_sequences,
            first=first_sequence,
        )

    def validation(self, data: PreparedData, plan: Plan) -> Validation:
        from gptlab.data.batches import ValidationWindows

        return ValidationWindows(
            data.val(),
            seq_len=plan.seq_len,
            batch_size=plan.execution.micro_batch_size * plan.layout.ranks // plan.layout.tensor,
            part_tokens=plan.monitoring.val_part_tokens,
            boundary_token=plan.boundary_token,
            most_tokens=plan.monitoring.last_val_tokens,
        )

    def with_sampled_softmax(self, batch: Windows, vocab_size: int, seed: int) -> Windows:
        from gptlab.model.sampled_softmax import draw_candidates

        return batch._replace(candidates=draw_candidates(batch.targets, vocab_size, seed))

    def micro_batches(
        self, model: Any, batch: Windows, size: int, rank: int = 0, ranks: int = 1
    ) -> list[MicroBatch]:
        from gptlab.engine.documents import document_positions

        share = -(-batch.sequences // ranks)
        own = batch.rows(rank * share, share) if ranks > 1 else batch
        positions = document_positions(own.inputs, own.boundary_token)
        tensors = own[:2] if positions is None else (*own[:2], positions)
        parts = zip(*(tensor.split(size) for tensor in tensors), strict=True)
        return [(*part, batch.candidates) if batch.candidates else part for part in parts]

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        from gptlab.model.sampled_softmax import Candidates, sampled_cross_entropy

        inputs, targets, *rest = micro_batch  # then any positions, and any candidates
        if not isinstance(micro_batch[-1], Candidates):
            return model.cross_entropy(model(inputs, *rest), targets, smoothing)
        hidden, size = model(inputs, *rest[:-1]), model.loss.chunk_tokens
        return sampled_cross_entropy(hidden, model.output_weight, targets, rest[-1], size)

    def prompter(self, data: PreparedData) -> PlainPrompter:
        return PlainPrompter(data.tokenizer(), data.facts.start_token)

    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        import torch

        from gptlab.engine.generation import TextModel
        from gptlab.model.gpt import GPT

        with torch.device(device):
            model = GPT(GPTShape.from_dict(checkpoint["gptlab"]["shape"]))
        model.load_weights(checkpoint["state_dict"])
        prompter = PlainPrompter(load_tokenizer(run.vocabulary), checkpoint["gptlab"]["start_token"])
        return TextModel(model.to(device).eval(), prompter)

    @contextmanager
    def held_out(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig | None, size: int
    ) -> Iterator[tuple[Iterable[Any], float]]:
        from gptlab.data.batches import ValidationWindows

        tokenizer, execution = load_tokenizer(run.vocabulary), run.record().execution
        own = None if other else self.data(Start.as_stored(run)).val()
        with _encoded(other.data, tokenizer) if other else nullcontext(cast(np.ndarray, own)) as tokens:
            blocks = (tokens[first : first + 2**18].tolist() for first in range(0, len(tokens), 2**18))
            text_bytes = sum(len(tokenizer.decode(block).encode()) for block in blocks)
            boundary = tokenizer.eos_id if execution and execution.masked else None
            sizes = {"seq_len": model.model.spec.context, "batch_size": size, "part_tokens": len(tokens)}
            yield ValidationWindows(tokens, **sizes, boundary_token=boundary), text_bytes / len(tokens)

    def samples(self, run: RunFolder, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
        data, seq_len = self.data(Start.as_stored(run)), int(run.record().config.train.seq_len)

        def windows(split: np.ndarray) -> list[Tokens]:
            numbers = spread(max(1, len(split) // seq_len), tokens / seq_len)
            cut = (np.array(split[number * seq_len :][:seq_len], dtype=np.int64) for number in numbers)
            return [Tokens(ids, np.ones(len(ids), dtype=bool)) for ids in cut]

        return windows(data.train()), windows(data.val())

    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        from gptlab.hf.native import stock_tokenizer, streamed_stock_model
        from gptlab.hf.streaming import Stock, Streamed, hollow
        from gptlab.model.gpt import GPT

        tokenizer, shape = (
            load_tokenizer(run.vocabulary),
            GPTShape.from_dict(weights.checkpoint["gptlab"]["shape"]),
        )

        def read(name: str) -> Tensor:
            return weights.read(f"model.{name}")

        def logits(ids: Tensor) -> Tensor:
            with Streamed(hollow(lambda: GPT(shape)), read).running() as model:
                return model.logits(model(ids))

        return Stock(streamed_stock_model(shape, read, tokenizer.eos_id), stock_tokenizer(tokenizer), logits)


def _shrink_to_trial(situation: Situation, usual: TaskDefaults, notes: Notes) -> TaskDefaults:
    """Cut the run down to about `_TRIAL_SECONDS`. Given values stay."""
    request, hardware, (config, shape, global_batch_size, *_) = situation.request, situation.hardware, usual
    train, gpu, optim = config.train, config.gpu, config.optim
    notes.warn(
        "With no length given, this is a SHORT TRIAL of the set-up, not a trained model. For a real run, "
        "use gpu=auto or give train.max_steps, train.epochs or train.max_time."
    )
    chosen = request.given("optim") or request.given("optim.name")
    if not chosen and matrix_seconds(shape, hardware, optim.rule_name) > _TRIAL_SECONDS / _TRIAL_MOST_STEPS:
        optim = replace(optim, name=notes.decide("optim.name", "adamw", _REASON))

    tokens = int(_TRIAL_SECONDS * arithmetic_tokens_per_second(shape, hardware, compiled=False))
    step_tokens = tokens // _TRIAL_MOST_STEPS
    global_batch_size = min(global_batch_size, _power_of_two(max(2, step_tokens // shape.context)))
    sequences = global_batch_size
    if train.batch_size != "auto":
        sequences = train.batch_size
    else:
        if gpu.batch_size != "auto" and request.given("gpu.batch_size"):
            sequences = max(sequences, gpu.batch_size)
        if gpu.accumulation != "auto":
            sequences *= gpu.accumulation
    context = _power_of_two(max(_SHORTEST_CONTEXT, step_tokens // sequences))
    if train.seq_len == "auto" and context < shape.context:
        shape = replace(shape, context=notes.decide("train.seq_len", context, _REASON))

    steps = min(_TRIAL_MOST_STEPS, max(_TRIAL_FEWEST_STEPS, tokens // (sequences * shape.context)))
    train = replace(
        train,
        max_steps=notes.decide("train.max_steps", steps, _REASON),
        val_every=notes.settle("train.val_every", train.val_every, 0, _REASON),
        val_tokens=notes.settle("train.val_tokens", train.val_tokens, max(512, tokens // 4), _REASON),
        sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, 16, _REASON),
    )
    return TaskDefaults(replace(config, train=train, optim=optim), shape, global_batch_size)


def _power_of_two(at_most: int) -> int:
    return 2 ** (at_most.bit_length() - 1)


@contextmanager
def _encoded(config: DataConfig, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """All of a text, with no split, in a file that lasts as long as the block."""
    folder = cache_folder("unpacked")
    with tempfile.TemporaryFile(dir=folder) as file, tempfile.TemporaryFile(dir=folder) as index:
        source, tally = whole_source(config), Tally(config.skip_bad_rows)
        written = encode_source(source, tokenizer, file, index, tally, unwatched, always_mark=False)
        for warning in tally.warnings():
            log.warning(warning)
        if written.tokens < 2:
            raise UserError(f"{source.name} has fewer than 2 tokens, so none to predict. Give a longer text.")
        file.flush()
        yield np.memmap(file, token_dtype(tokenizer.vocab_size), "r")


def _describe(data: PreparedData) -> DataReport:
    facts, provenance = data.facts, data.provenance
    formats = "; ".join(kind + f" ({n:,} files)" * (n > 1) for kind, n in provenance.formats.items())
    skipped = ", ".join(f"{kind}: {count:,}" for kind, count in provenance.skipped.items())
    reason = f" ({facts.tokenizer_reason})" if facts.tokenizer_reason else ""
    tokenizer = f"{facts.tokenizer}, {facts.vocab_size:,} tokens{reason}"
    mix = (f"{s.name} {s.weight:.0%} ({format_count(s.train_tokens)} tokens)" for s in facts.sources)
    sizes, rows, held_out = list[dict[str, Any]](), list[list[str]](), format_count(facts.val_tokens)
    for name in PRESETS:
        count = preset_shape(name, facts.vocab_size).parameters
        ratio, verdict = facts.train_tokens / count, data_verdict(count, facts.train_tokens)
        if not any(size["verdict"] == "too little" for size in sizes):
            shown = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
            rows.append([name, format_count(count), shown, _VERDICTS[verdict]])
        sizes.append({"model": name, "parameters": count, "tokens_per_parameter": ratio, "verdict": verdict})
    return DataReport(
        checklist={
            "read": f"{format_number(facts.documents, 'document')} from {formats}"
            + f"; skipped {skipped}" * bool(skipped),
            **unused_line(provenance),
            "data": f"{format_count(facts.train_tokens)} tokens, and {held_out} held out",
            "tokenizer": tokenizer,
        },
        lines={
            "read": formats,
            "documents": f"{facts.documents:,}, with {facts.characters:,} characters",
            "skipped": skipped or "nothing",
            **unused_line(provenance),
            "tokenizer": tokenizer,
            "tokens": f"{facts.train_tokens:,} to train on, at {facts.bytes_per_token:.2f} bytes per token",
            "held out": f"{facts.val_tokens:,} tokens: {provenance.validation}",
            **({"mix": ", ".join(mix)} if len(facts.sources) > 1 else {}),
            "cache": f"{data.folder} (fingerprint {facts.fingerprint})",
        },
        values={"bytes_per_token": facts.bytes_per_token, "models": sizes, "folder": str(data.folder)},
        table=(
            f"Models that this data supports (about {TOKENS_PER_PARAMETER} tokens a parameter is ideal)",
            ["model", "parameters", "tokens for each", ""],
            rows,
        ),
    )
