"""Supervised fine-tuning (SFT): a pretrained model learns examples' answers, by LoRA, QLoRA or in full."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from gptlab.config.schema import (
    DataConfig,
    DiagnoseConfig,
    EvaluateConfig,
    FinetuningConfig,
    Precision,
    TrainConfig,
    Which,
)
from gptlab.data.batches import ExampleSteps, Steps, Validation, ValidationExamples
from gptlab.data.chat.conversations import Message, Refusal
from gptlab.data.chat.named_fields import dropped_fields
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher, normalise, unwatched
from gptlab.data.dump import example_rows, labelled_spans
from gptlab.data.examples.packing import Pack, dealt, empty_pack
from gptlab.data.examples.splits import (
    PreparedExamples,
    answer_bytes,
    cached_examples,
    examples_for,
    needed_length,
    prepare_examples,
)
from gptlab.data.examples.store import ExampleBatch, Examples, Tokens
from gptlab.data.examples.tokenizing import tokenize_examples
from gptlab.data.facts import DataFacts
from gptlab.data.readers.streams import MissingData
from gptlab.data.sources import whole_source
from gptlab.engine.causal_lm import DTYPES, CausalLM
from gptlab.engine.execution import Execution
from gptlab.engine.generation import TextModel
from gptlab.errors import UserError
from gptlab.hf.adapters import add_adapters
from gptlab.hf.base import Base, stored_config, weights_digest
from gptlab.hf.chat import choose_chat
from gptlab.hf.layers import text_part
from gptlab.hf.new_tokens import add_tokens, start_from_spelling, token_names
from gptlab.hf.results import (
    base_of,
    keep_base,
    load_tuned,
    result_name,
    stored_base,
    stream_tuned,
    write_result,
)
from gptlab.hf.streaming import Stock
from gptlab.hf.weights import load_weights
from gptlab.model.shape import BaseShape
from gptlab.planning.hyperparameters import rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes, Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.loading import StoredWeights
from gptlab.runs.record import BaseRecord, RunRecord
from gptlab.runs.resume import Start, same_data
from gptlab.tasks.bases import base_to_tune, continues_text, may_be_copied
from gptlab.tasks.needed_tokens import with_needed_tokens
from gptlab.tasks.sft_planning import (
    assumed_inputs,
    sft_global_batch_size,
    sft_length,
    sft_optimizer,
    shares_prefixes,
    spec_for,
)
from gptlab.tasks.task import DataReport, MicroBatch, NeedsWiderType, Task, spread, unused_line
from gptlab.units import format_count

if TYPE_CHECKING:  # it brings torch's compiler, a second that `prepare` should not wait for
    from gptlab.hf.model import HFModel

log = logging.getLogger(__name__)

_QUESTIONS, _PROBED_EXAMPLES, _SHOWN_CHARACTERS = 2, 4, 400
_SHOWN_TOKENS = 8
_TOKEN_LR_GAIN = 10  # an adapter's change is the product of two matrices, and a row's is its own steps alone
_WORTH_GATHERING = 0.08  # of the tokens; to share them, a GPU copies every key and value


@dataclass(frozen=True)
class ChatPrompter:
    chat: Chat
    plain: bool
    system: str | None = None  # in place of the template's own

    @property
    def stop_ids(self) -> Sequence[int]:
        return self.chat.stop_ids

    @cached_property
    def vocab_size(self) -> int:
        return len(self.chat.tokenizer)

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        return self.chat.prompt_ids(normalise(prompt), raw=raw or self.plain, first=self._first)

    @property
    def _first(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": normalise(self.system)}]

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        self.prompt_ids(messages[-1]["content"])  # which names any character that the tokenizer lacks
        if self.plain:
            return self.prompt_ids("".join(message["content"] + "\n" for message in messages))
        return self.chat.encode([normalise(self.chat.render([*self._first, *messages]))])[0]

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        return self.chat.tokenizer.decode(ids, skip_special_tokens=not special)


class SFT(Task):
    name, starts_trained, recordable = "sft", True, True
    title = ""  # for the checklist
    keeps_dropout = True  # the base's own
    needs_sharing = False  # whether the size of its micro-batches counts on shared prefixes

    def written_names(self, config: TrainConfig) -> tuple[str, ...]:
        return "tokenizer", result_name(config), *["base"] * may_be_copied(config.base or "")

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> PreparedExamples:
        config = start.request.config
        if not (start.run and (record := start.record)):
            base, planning = base_to_tune(start.request), isinstance(config, DiagnoseConfig)
            add_tokens(tokenizer := base.tokenizer(), token_names(config.finetune.new_tokens))
            chat = choose_chat(base, config.finetune.template, download=not planning, tokenizer=tokenizer)
            data = prepare_examples(config, base, chat, watcher)
            trains = not (planning or reread)  # `prepare` rereads
            return replace(data, base=with_needed_tokens(config, data, download=trains))
        base, chat = base_of(start.run)
        if record.base and not CheckpointIndex(start.run.checkpoints).entries:
            base = replace(base, adapter_place=record.base.adapter_place)
        config = replace(config, train=replace(config.train, seq_len=record.config.train.seq_len))
        settled = "sft" if record.config.finetune.task == "auto" else record.config.finetune.task
        config = replace(config, finetune=replace(config.finetune, task=settled))

        def read(data: DataConfig, keys: FinetuningConfig = config.finetune) -> PreparedExamples:
            try:
                return prepare_examples(
                    replace(config, data=data, finetune=keys), base, chat, watcher, settled=True
                )
            except Refusal as refusal:  # of what the first release left out without a word
                if dropped_fields(refusal.drop) <= dropped_fields(keys.drop):
                    raise
                log.warning(
                    "The run goes on without %s, as it began. A new run would stop: %s", refusal.drop, refusal
                )
                return read(data, replace(keys, drop=f"{keys.drop or ''},{refusal.drop}"))

        try:
            return same_data(
                start,
                read,
                lambda: cached_examples(config, base, chat, record.data_cache, record.data.fingerprint),
                "base",
            )
        except MissingData as error:
            raise UserError(f"{error} If the examples have moved, give their place as data.path.") from error

    def describe(self, data: PreparedExamples) -> DataReport:
        provenance, stop = data.provenance, data.chat.tokenizer.eos_token
        skipped = "".join(f", {kind}: {count:,}" for kind, count in provenance.skipped.items())
        template, lesson = "none, for plain text" if data.plain else data.chat.origin, ""
        if data.plain and not continues_text(data):
            template = f"none round the texts, and {data.chat.origin} round a prompt"
            lesson = "plain text teaches a manner and not facts; for facts, give questions with their answers"
        dropped = f"dropped: {provenance.dropped:,}"
        sources = zip(data.facts.sources, data.mix, strict=True)
        lines = {
            "format": "; ".join(provenance.formats),
            "task": self.title,
            **unused_line(provenance),
            "pairs"
            if data.task == "dpo"
            else "examples": f"{len(data.train):,} with {format_count(data.facts.train_tokens)} tokens, "
            + (
                f"and {len(data.val):,} held out ({provenance.validation})"
                if data.holds_out
                else "and none held out"
            ),
            "mix": ", ".join(f"{own.name} {weight:.0%} ({count:,})" for own, (count, weight) in sources)
            * (len(data.mix) > 1),
            "limit": f"{data.seq_len:,} tokens; cut: {provenance.cut:,}, {dropped}{skipped}",
            "template": f"{template}; answers end with {stop}",
            "note": lesson,
            "tokens": _new_tokens_line(data),
            "system": "every row has the same prompt, which is now the template's default"
            * (data.habits.system is not None),
        }
        lines = {label: line for label, line in lines.items() if line}
        return DataReport(lines, lines, {}, example=self.marked_example(data, _middling(data.train)))

    def marked_example(self, data: PreparedExamples, number: int) -> str:
        return marked(data.chat, data.train[number])

    def dump(self, data: PreparedExamples) -> Iterable[dict[str, Any]]:
        return example_rows(data)

    def base_spec(self, config: TrainConfig, data: PreparedExamples) -> BaseShape:
        return spec_for(data.base, config, data.seq_len, data.train)

    def assumed_inputs(self, config: TrainConfig) -> tuple[DataFacts, BaseShape] | None:
        if config.data.path or config.data.hub or config.data.mix:
            return None
        return assumed_inputs(config)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, base, examples = situation.request.config, situation.base, situation.data.examples
        assert base and examples
        notes.settle("finetune.task", config.finetune.task, self.name, "what the rows are for")
        if unheeded := [
            key for key in vars(config.dpo) if situation.request.given(f"dpo.{key}") and not self.sums
        ]:
            notes.warn(f"dpo.{unheeded[0]} has no effect, since this run does not learn from preferences.")
        notes.settle(
            "train.seq_len", config.train.seq_len, base.context, "the longest example, up to a limit"
        )
        if base.method != config.finetune.method:
            notes.warn(f"{base.name} is stored in 4 bits, so its adapters are trained as in qlora.")
        for key, value in base.adapter_keys:
            notes.decide(f"lora.{key}", value, "as the adapter that is continued has it")
        optim = sft_optimizer(situation.request, base, notes)
        if base.token_rows and optim.embedding_lr == "auto":
            lr, reason = (
                rounded(_TOKEN_LR_GAIN * float(optim.lr)),
                "higher, for tokens that are new to the model",
            )
            optim = replace(optim, embedding_lr=notes.decide("optim.embedding_lr", lr, reason))
        train, data = sft_length(situation, examples, notes), config.data
        if data.share_prefix is True and not data.packing:
            notes.warn("data.share_prefix=true has no effect with data.packing=false.")
        shares, reason = True, "wherever it is exact"
        slight = 0 < base.workload.saved_share < _WORTH_GATHERING and not self.needs_sharing
        if data.share_prefix == "auto" and situation.hardware.kind == "cuda" and slight:
            shares, reason = False, f"it would save {base.workload.saved_share:.0%}, and cost a GPU as much"
            base = replace(base, workload=base.workload.unshared())
        data = replace(
            data,
            share_prefix=notes.settle("data.share_prefix", data.share_prefix, shares, reason),
            drop_last=notes.settle("data.drop_last", data.drop_last, False, "every example counts"),
            preload=notes.settle("data.preload", data.preload, False, "a step reads only a few examples"),
            workers=notes.settle("data.workers", data.workers, 0, "a step reads only a few examples"),
            pin_memory=notes.settle("data.pin_memory", data.pin_memory, False, "a step's examples are small"),
        )
        config = replace(config, train=train, optim=optim, data=data)
        return TaskDefaults(
            config, base, sft_global_batch_size(examples, base.workload.plain), preload_in_host=True
        )

    def base_record(self, data: PreparedExamples) -> BaseRecord:
        base = data.base
        return BaseRecord(
            name=base.name,
            place=base.place,
            revision=base.revision,
            digest=weights_digest(base.place),
            config=stored_config(base.place),
            template=data.chat.origin,
            plain=continues_text(data),
            copied=base.copied,
            adapter=base.adapter,
            adapter_place=base.adapter_place,
            date=data.chat.date,
            text_only=base.text_only,
            vocab_size=base.vocab_size,
            trained_tokens=base.trained_tokens,
        )

    def keep(self, run: RunFolder, data: PreparedExamples) -> None:
        keep_base(run, data.base, data.chat)

    def model(self, record: RunRecord, plan: Plan, run: RunFolder | None = None, data: Any = None) -> HFModel:
        from gptlab.hf.model import HFModel

        config, base = record.config, data.base if data else stored_base(record, run)
        log.info("Loading %s", base.name)
        # What will be sharded may not fit one device until it is.
        device = "cpu" if plan.layout.weight_shards > 1 else plan.hardware.kind
        precision = "fp32" if plan.layout.strategy == "deepspeed" else plan.execution.precision
        method = config.finetune.method
        network = load_weights(base, method, torch.float32 if method == "full" else DTYPES[precision], device)
        if base.text_only:
            text_part(network)
        if data:
            _check_against(network, data, fp16=plan.execution.precision == "fp16")
        if not self.keeps_dropout:
            _without_dropout(network)
        if self.has_adapter(config):
            add_adapters(network, base, config.lora)
        model = HFModel(network, base)
        model.accelerate(
            cast(BaseShape, plan.model),
            plan.execution,
            packing=config.data.packing,
            share=shares_prefixes(config),
            device=plan.hardware.kind,
            strategy=plan.layout.strategy,
        )
        return model

    def initialise(self, model: Any, config: TrainConfig, plan: Plan, data: PreparedExamples) -> None:
        if data.base.adapter and not Path(data.base.adapter_place or "/nowhere").is_dir():
            raise UserError(
                f"The run has no checkpoint, and the adapter of base={config.base} is gone. Start anew."
            )
        self.start_new_tokens(model, data)

    def start_new_tokens(self, model: HFModel, data: PreparedExamples) -> None:
        start_from_spelling(model.network, data.chat.tokenizer, data.base.trained_tokens)

    def stored_spec(self, shape: dict[str, Any]) -> BaseShape:
        return BaseShape.from_dict(shape)

    def steps(self, data: PreparedExamples, plan: Plan, first_sequence: int) -> Steps:
        if plan.loader.preload:
            data.train.preload()
        span: Any = {"global_batch_size": plan.global_batch_size, "sequences": plan.length.max_sequences}
        order: Any = {"seed": plan.seed, "fingerprint": data.facts.fingerprint, "mix": data.mix}
        return ExampleSteps(data.train, **order, **span, first=first_sequence)

    def validation(self, data: PreparedExamples, plan: Plan) -> Validation:
        return ValidationExamples(data.val)

    def micro_batches(
        self, model: HFModel, batch: ExampleBatch, size: int, rank: int = 0, ranks: int = 1
    ) -> list[MicroBatch]:
        return [(model.placed(pack),) for pack in self.packs(model, batch.examples, size, rank, ranks)]

    def packs(
        self, model: HFModel, examples: Sequence[Tokens], size: int, rank: int, ranks: int
    ) -> list[Pack]:
        shards = dealt(examples, ranks, share=model.shares_prefixes)
        return self.in_step([list(model.packs(shard, size)) for shard in shards], rank)

    def in_step(self, packs_by_rank: list[list[Pack]], rank: int) -> list[Pack]:
        """That rank's packs, and empty ones until it has as many as any other."""
        self.saved_tokens = sum(pack.saved_tokens for packs in packs_by_rank for pack in packs)
        lacking = max(map(len, packs_by_rank)) - len(packs_by_rank[rank])
        return packs_by_rank[rank] + [empty_pack() for _ in range(lacking)]

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        (pack,) = micro_batch
        hidden = model(pack.ids, pack.positions, branches=pack.branches, keep=pack.labelled)
        return model.balanced(model.cross_entropy(hidden, pack.targets, smoothing), pack)

    def prompter(self, data: PreparedExamples) -> ChatPrompter:
        return ChatPrompter(data.chat, continues_text(data))

    def questions(self, data: PreparedExamples) -> list[list[int]]:
        """Held-out prompts, the shortest first; of a plain text, its opening."""
        shortest = [data.val[at] for at in data.val.index["first_label"].argsort(kind="stable")[:_QUESTIONS]]
        return [ids[: int(labelled.argmax()) or min(8, len(ids) - 1)].tolist() for ids, labelled in shortest]

    def write_result(self, run: RunFolder, which: Which) -> Path:
        return write_result(run, which)

    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        from gptlab.hf.model import HFModel

        network, chat = load_tuned(run, checkpoint["state_dict"], device, merged=merged)
        stored = run.record().base
        return TextModel(HFModel(network).eval(), ChatPrompter(chat, bool(stored and stored.plain)))

    @contextmanager
    def held_out(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig | None, size: int
    ) -> Iterator[tuple[Iterable[Any], float]]:
        config, (base, chat) = run.record().config, base_of(run)
        examples = (
            read_other(other, config, chat, room=room_of(run, base)) if other else self.answers_held_out(run)
        )
        yield self.scoring(model, base, config, examples, size)

    def answers_held_out(self, run: RunFolder) -> Examples:
        """The good ones. If only bad ones were held out, some that were trained on stand in."""
        data = self.data(Start.as_stored(run))
        return data.val.good() or data.train.good().first(len(data.val))

    def comparison(
        self, run: RunFolder, config: EvaluateConfig, base_model: HFModel, size: int
    ) -> Callable[[HFModel], dict[str, Any]]:
        """For `evaluate`, which lets the base go before it loads the tuned model: more figures on that."""
        return lambda _: {}

    def scoring(
        self, model: TextModel, base: Base, config: TrainConfig, examples: Examples, size: int
    ) -> tuple[Iterable[Any], float]:
        """Make the model ready to score those. Returns what `held_out` gives."""
        hub_model, chat = cast("HFModel", model.model), cast(ChatPrompter, model.prompter).chat
        precision: Precision = "fp32" if hub_model.network.dtype == torch.float32 else "bf16"
        spec = spec_for(base.bare(), config, examples.seq_len, examples)
        execution = Execution(precision=precision, micro_batch_size=size, compile=False)
        hub_model.accelerate(spec, execution, packing=True, share=spec.workload.saved_share > 0)
        hub_model.eval()
        targets, text_bytes = answer_bytes(examples, chat)
        at_once = 64
        if examples.seq_len > (seq_len := int(config.train.seq_len)):  # `size` counts sequences of the run's
            at_once = min(at_once, max(1, size * seq_len // examples.seq_len))
        return examples.in_order(at_once), text_bytes / targets

    def samples(self, run: RunFolder, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
        splits = self.data(Start.as_stored(run)).train.good(), self.answers_held_out(run)
        train, val = ([own[n] for n in spread(len(own), tokens / own.lengths.mean())] for own in splits)
        return train, val

    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        return stream_tuned(run, weights)

    def has_adapter(self, config: TrainConfig) -> bool:
        return config.finetune.method != "full"

    def origin(self, record: RunRecord) -> str:
        return f"fine-tuned ({record.config.finetune.method})"


@torch.no_grad()
def _check_against(network: Any, data: PreparedExamples, *, fp16: bool) -> None:
    known = len(network.get_input_embeddings().weight)
    if known <= max(data.chat.stop_id, data.train.largest_id()):
        raise UserError(
            f"The tokenizer of base={data.base.name} gives ids beyond its {known:,} embeddings. Use another."
        )
    for ids, _ in islice(data.train, _PROBED_EXAMPLES * fp16):
        with torch.autocast(network.device.type, torch.float16):
            output = network(input_ids=torch.from_numpy(ids[:256])[None].to(network.device), use_cache=False)
        if not output.logits.isfinite().all():
            raise NeedsWiderType


def _new_tokens_line(data: PreparedExamples) -> str:
    if not (names := data.chat.tokenizer.convert_ids_to_tokens(list(data.base.trained_tokens))):
        return ""
    more = f" and {len(names) - _SHOWN_TOKENS:,} more" if len(names) > _SHOWN_TOKENS else ""
    return (
        f"{', '.join(names[:_SHOWN_TOKENS])}{more}: the base has not learned them, so their rows are trained"
    )


def _without_dropout(network: Any) -> None:
    for layer in network.modules():
        for name, value in vars(layer).items():
            rate = name == "p" if isinstance(layer, torch.nn.Dropout) else name.endswith("dropout")
            if rate and isinstance(value, float):
                setattr(layer, name, 0.0)


def room_of(run: RunFolder, base: Base) -> int:
    """How long other examples may be. A limit that only followed the run's own does not hold for them."""
    followed = run.record().requested["train"]["seq_len"] == "auto"
    return (base.most_positions or 2**31) if followed else 0


def read_other(
    other: EvaluateConfig, config: TrainConfig, chat: Chat, task: str = "sft", room: int = 0
) -> Examples:
    """The run's limit grows to `room` as these need. For a `task` other than sft, it may be empty."""
    given = {key: own for key, own in vars(other.finetune).items() if own != getattr(FinetuningConfig, key)}
    named = any(key.endswith("_field") for key in given)  # fields that are named replace all of the run's
    fields = (
        replace(other.finetune, drop=config.finetune.drop, system=config.finetune.system)
        if named
        else config.finetune
    )
    fields = replace(fields, **given)
    folder, stored = tokenize_examples(whole_source(other.data), fields, chat, unwatched)
    seq_len = max(int(config.train.seq_len), min(room, needed_length(folder)))
    examples = examples_for(task, folder, seq_len)[0]
    if task != "sft":
        return examples
    for warning in stored["warnings"]:
        log.warning(warning)
    if examples.cut or examples.dropped:
        losses = f"cuts {examples.cut} examples and drops {examples.dropped}"
        log.warning("The limit of %d tokens %s.", seq_len, losses)
    if not len(examples):
        raise UserError(
            f"No answer in {other.data.path} starts within the run's {seq_len} tokens. Give shorter examples."
        )
    return examples


def _middling(examples: Examples) -> int:
    return int(examples.lengths.argsort(kind="stable")[len(examples) // 4])


def marked(chat: Chat, example: Tokens) -> str:
    """With «these marks» round what carries loss."""
    parts = []
    for text, carries_loss in labelled_spans(chat.tokenizer, *example):
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"«{text}»" if carries_loss else text)
    return "".join(parts)
