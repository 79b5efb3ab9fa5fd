"""A pretrained transformers model, which a run fine-tunes by LoRA, QLoRA or in full."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from gptlab.config.schema import EvaluateConfig, Precision, TrainConfig, Which
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher
from gptlab.data.examples.batch import batches_in_order
from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.splits import Wanted, answer_bytes
from gptlab.data.examples.store import Examples
from gptlab.data.facts import DataFacts
from gptlab.datasets.examples import ChatPrompter, ExampleDataset
from gptlab.datasets.other import other_answers, room_of
from gptlab.datasets.prompts import PromptDataset
from gptlab.datasets.workload import (
    ASSUMED_EXAMPLES,
    ASSUMED_LIMIT,
    assumed_examples,
    wants_sharing,
    will_share,
    workload_of,
)
from gptlab.engine.causal_lm import DTYPES, CausalLM
from gptlab.engine.execution import Execution
from gptlab.engine.generation import TextModel
from gptlab.errors import UserError
from gptlab.hf.adapters import add_adapters
from gptlab.hf.base import Base, stored_config, weights_digest
from gptlab.hf.base_places import hub_name
from gptlab.hf.base_shape import base_shape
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
from gptlab.hf.streaming import Stock, stored_file
from gptlab.hf.weights import load_weights
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.model_sources.bases import base_to_tune, find_base, may_be_copied
from gptlab.model_sources.needed_tokens import with_needed_tokens
from gptlab.model_sources.source import ModelSource, OverflowsFp16, ScoringSet, StockInfo
from gptlab.planning.settings import Plan
from gptlab.runs.folder import TEACHER_NAMES, RunFolder
from gptlab.runs.loading import StoredWeights
from gptlab.runs.record import BaseRecord, RunRecord
from gptlab.runs.resume import Start

if TYPE_CHECKING:  # it brings torch's compiler, a second that `prepare` should not wait for
    from transformers import PreTrainedModel

    from gptlab.hf.model import HFModel

log = logging.getLogger(__name__)

_PROBED_EXAMPLES, _PROBED_TOKENS = 4, 256
_SCORED_AT_ONCE = 64

AnyExamples = TypeVar("AnyExamples", bound=ExampleDataset)


def examples_for_base(
    start: Start, wanted: Wanted, watcher: Watcher, *, reread: bool = False
) -> ExampleDataset:
    """A run's examples, in the tokens and the chat template of its base."""
    if start.run and start.record:
        return ExampleDataset.of_run(start, wanted, watcher)
    base, chat = base_and_chat(start)
    return with_tokens_to_train(
        start, ExampleDataset.prepare(start.request.config, base, chat, wanted, watcher), reread
    )


def prompts_for_base(start: Start, watcher: Watcher, *, reread: bool = False) -> PromptDataset:
    """The same for prompts. No checker is run here, since an export or a report reads a run's data too."""
    if start.run and start.record:
        return PromptDataset.of_resumed_run(start, watcher)
    base, chat = base_and_chat(start)
    return with_tokens_to_train(start, PromptDataset.read(start.request.config, base, chat, watcher), reread)


def base_and_chat(start: Start) -> tuple[Base, Chat]:
    config, base = start.request.config, base_to_tune(start.request)
    tokenizer = base.tokenizer()
    add_tokens(tokenizer, token_names(config.finetune.new_tokens))
    download = not start.only_plans
    return base, choose_chat(base, config.finetune.template, download=download, tokenizer=tokenizer)


def with_tokens_to_train(start: Start, data: AnyExamples, reread: bool) -> AnyExamples:
    config = start.request.config
    trains = not (start.only_plans or reread)  # only `prepare` rereads
    return replace(data, base=with_needed_tokens(config, data, download=trains))


class PretrainedSource(ModelSource[ExampleDataset]):
    def written_names(self) -> tuple[str, ...]:
        names: tuple[str, ...] = ("tokenizer", result_name(self.config))
        if self.config.finetune.has_a_teacher:
            names += TEACHER_NAMES
        return (*names, "base") if may_be_copied(self.config.base or "") else names

    def base_shape(self, data: ExampleDataset, workload: Workload | None) -> BaseShape:
        assert workload
        return base_shape(data.base, self.config, data.seq_len, workload)

    def stored_shape(self, shape: dict[str, Any]) -> BaseShape:
        return BaseShape.from_dict(shape)

    def assumed_inputs(self) -> tuple[DataFacts, BaseShape] | None:
        config = self.config
        if config.data.path or config.data.hub or config.data.mix:
            return None
        base, limit = find_base(config.base or "", config.weights), config.train.seq_len
        if limit == "auto":
            limit = min(ASSUMED_LIMIT, base.most_positions or ASSUMED_LIMIT)
        workload = workload_of(config, limit, assumed_examples(limit), shares=will_share(base, config))
        shape, tokens = (
            base_shape(base, config, limit, workload),
            round(ASSUMED_EXAMPLES * workload.mean_tokens),
        )
        return DataFacts.assumed(tokens, tokens // 10, shape.vocab_size, ASSUMED_EXAMPLES), shape

    def base_record(self, data: ExampleDataset) -> BaseRecord:
        base = data.base
        return BaseRecord(
            name=base.name,
            place=base.place,
            revision=base.revision,
            digest=weights_digest(base.place),
            config=stored_config(base.place),
            template=data.chat.origin,
            plain=data.continues_text,
            copied=base.copied,
            adapter=base.adapter,
            adapter_place=base.adapter_place,
            date=data.chat.date,
            text_only=base.text_only,
            vocab_size=base.vocab_size,
            trained_tokens=base.trained_tokens,
            experts_in_4_bits=base.experts_in_4_bits,
        )

    def weights_identity(self, data: ExampleDataset) -> str:
        return f"{data.base.identity()} {self.config.finetune.method == 'qlora'} {data.base.adapter}"

    def keep(self, run: RunFolder, data: ExampleDataset) -> None:
        keep_base(run, data.base, data.chat)
        data.keep(run)

    def build(
        self,
        record: RunRecord,
        plan: Plan,
        run: RunFolder | None,
        data: ExampleDataset | None,
        *,
        exact: bool = False,
    ) -> HFModel:
        from gptlab.hf.model import HFModel

        config, base = self.config, data.base if data else stored_base(record, run)
        log.info("Loading %s", base.name)
        # What will be sharded may not fit one device until it is.
        device = "cpu" if plan.layout.weight_shards > 1 else plan.hardware.kind
        precision = "fp32" if plan.layout.strategy == "deepspeed" else plan.execution.precision
        method = config.finetune.method
        network = load_weights(base, method, torch.float32 if method == "full" else DTYPES[precision], device)
        if base.text_only:
            text_part(network)
        if data:
            _check_vocabulary(network, data)
        if data and plan.execution.precision == "fp16":
            _check_fp16(network, data)
        if exact:
            _remove_dropout(network)
        if self.has_adapter:
            add_adapters(network, base, config.lora)
        model = HFModel(network, base)
        model.accelerate(
            cast(BaseShape, plan.model),
            plan.execution,
            packing=config.data.packing,
            share=wants_sharing(config),
            device=plan.hardware.kind,
            strategy=plan.layout.strategy,
        )
        return model

    def initialise(self, model: CausalLM, plan: Plan, data: ExampleDataset, *, exact: bool = False) -> None:
        base = data.base
        if base.adapter and not (base.adapter_place and Path(base.adapter_place).is_dir()):
            raise UserError(
                f"The run has no checkpoint, and the adapter of base={self.config.base} is gone. Start anew."
            )
        if not exact:
            start_from_spelling(cast("HFModel", model).network, data.chat.tokenizer, base.trained_tokens)

    def write_result(self, run: RunFolder, which: Which) -> Path:
        return write_result(run, which)

    @property
    def has_adapter(self) -> bool:
        return self.config.finetune.method != "full"

    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        from gptlab.hf.model import HFModel

        network, chat = load_tuned(run, checkpoint["state_dict"], device, merged=merged)
        stored = run.record().base
        return TextModel(HFModel(network).eval(), ChatPrompter(chat, bool(stored and stored.plain)))

    def held_out(self, run: RunFolder, model: TextModel, data: ExampleDataset, size: int) -> ScoringSet:
        return scoring_set(model, data.base, self.config, data.held_out_answers(), size)

    @contextmanager
    def other_data(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig, rows: Rows, size: int
    ) -> Iterator[ScoringSet]:
        base, chat = base_of(run)
        examples = other_answers(other, self.config, chat, rows, room_of(run, base))
        yield scoring_set(model, base, self.config, examples, size)

    def stock_info(self, run: RunFolder, weights: StoredWeights) -> StockInfo:
        base, chat = base_of(run)
        stored, on_hub = run.record().base, hub_name(base)
        return StockInfo(chat, bool(stored and stored.plain), base.config, on_hub.name if on_hub else None)

    def sentencepiece_file(self, run: RunFolder) -> str | None:
        return stored_file(stored_base(run.record(), run), "tokenizer.model")

    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        return stream_tuned(run, weights)


def scoring_set(
    model: TextModel, base: Base, config: TrainConfig, examples: Examples, size: int
) -> ScoringSet:
    """Put the examples in batches, and prepare the loaded model to pack them."""
    hub_model, chat = cast("HFModel", model.model), cast(ChatPrompter, model.prompter).chat
    precision: Precision = "fp32" if hub_model.network.dtype == torch.float32 else "bf16"
    workload = workload_of(config, examples.seq_len, examples, shares=will_share(base.bare(), config))
    shape = base_shape(base.bare(), config, examples.seq_len, workload)
    tile = 0 if config.gpu.mlp_tile == "auto" else config.gpu.mlp_tile  # as the run needed them
    execution = Execution(precision=precision, micro_batch_size=size, compile=False, mlp_tile_tokens=tile)
    hub_model.accelerate(shape, execution, packing=True, share=workload.saved_share > 0)
    hub_model.eval()
    at_once, run_seq_len = _SCORED_AT_ONCE, int(config.train.seq_len)
    if examples.seq_len > run_seq_len:  # `size` counts sequences of the run's length
        at_once = min(at_once, max(1, size * run_seq_len // examples.seq_len))
    targets, text_bytes = answer_bytes(examples, chat)
    return ScoringSet(batches_in_order(examples, at_once), text_bytes / targets)


def give_first_weights(
    model: CausalLM, base: Base, config: TrainConfig, weights: dict[str, torch.Tensor]
) -> None:
    """Turn a loaded base into the model that a run began with, which continued an adapter."""
    from gptlab.hf.token_rows import fuse_token_rows

    network = cast("HFModel", model).network
    add_adapters(network, base, config.lora)
    fuse_token_rows(network)
    model.load_weights(weights)
    model.eval()


def _check_vocabulary(network: PreTrainedModel, data: ExampleDataset) -> None:
    known = len(network.get_input_embeddings().weight)
    if known <= max(data.chat.stop_id, data.train.largest_id()):
        raise UserError(
            f"The tokenizer of base={data.base.name} gives ids beyond its {known:,} embeddings. Use another."
        )


@torch.no_grad()
def _check_fp16(network: PreTrainedModel, data: ExampleDataset) -> None:
    for example in islice(data.train, _PROBED_EXAMPLES):
        ids = torch.from_numpy(example.ids[:_PROBED_TOKENS])[None].to(network.device)
        with torch.autocast(network.device.type, torch.float16):
            logits = network(input_ids=ids, use_cache=False).logits
        if not logits.isfinite().all():
            raise OverflowsFp16


def _remove_dropout(network: torch.nn.Module) -> None:
    for layer in network.modules():
        for name, value in vars(layer).items():
            is_rate = name == "p" if isinstance(layer, torch.nn.Dropout) else name.endswith("dropout")
            if is_rate and isinstance(value, float):
                setattr(layer, name, 0.0)
