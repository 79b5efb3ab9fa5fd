"""What a card can fine-tune: popular sizes by each method, from their shapes alone."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, get_args

from gptlab.config.compose import Request
from gptlab.config.schema import LoraConfig, Method, TrainConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import unwatched
from gptlab.data.examples.lengths import USUAL_LIMIT
from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.splits import examples_for
from gptlab.data.examples.store import read_index
from gptlab.data.examples.tokenizing import tokenize_examples
from gptlab.data.facts import DataFacts
from gptlab.data.sources import whole_source
from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.workload import ASSUMED_LIMIT, assumed_examples, workload_of
from gptlab.diagnosis.catalog_configs import CONFIGS
from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hardware.facts import Hardware
from gptlab.hf.base import Base
from gptlab.hf.base_shape import base_shape
from gptlab.hf.native import stock_tokenizer
from gptlab.model.shape import BaseShape, GPTShape
from gptlab.model.workload import Workload
from gptlab.model_sources import source_for
from gptlab.model_sources.bases import find_base
from gptlab.planning.experience import corrected
from gptlab.planning.fitting import DoesNotFit, longest_context
from gptlab.planning.plan import plan
from gptlab.planning.settings import Plan
from gptlab.tasks import task_for
from gptlab.tasks.sft import SFT

log = logging.getLogger(__name__)

METHODS: tuple[Method, ...] = get_args(Method)
BYTES_PER_TOKEN, _MOST_POSITIONS = 4, 2**17
# A chat template that shows every part of a row, so that all of them are counted.
_ANY_ROW = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}{{ m.role }}\n"
    "{{ m.reasoning_content or '' }}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)


class Model(NamedTuple):
    """The sizes of a popular model that is built like Llama, from its config.json."""

    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_width: int
    vocab_size: int
    positions: int
    tied: bool


POPULAR = {
    "Qwen2.5-0.5B": Model(24, 896, 4864, 14, 2, 64, 151936, 32768, True),
    "Qwen3-0.6B": Model(28, 1024, 3072, 16, 8, 128, 151936, 40960, True),
    "Llama-3.2-1B": Model(16, 2048, 8192, 32, 8, 64, 128256, 131072, True),
    "Qwen3-1.7B": Model(28, 2048, 6144, 16, 8, 128, 151936, 40960, True),
    "Llama-3.2-3B": Model(28, 3072, 8192, 24, 8, 128, 128256, 131072, True),
    "Qwen3-4B": Model(36, 2560, 9728, 32, 8, 128, 151936, 40960, True),
    "Mistral-7B": Model(32, 4096, 14336, 32, 8, 128, 32768, 32768, False),
    "Llama-3.1-8B": Model(32, 4096, 14336, 32, 8, 128, 128256, 131072, False),
    "Qwen3-8B": Model(36, 4096, 12288, 32, 8, 128, 151936, 40960, False),
    "Qwen3-14B": Model(40, 5120, 17408, 40, 8, 128, 151936, 40960, False),
    "Mistral-Small-24B": Model(40, 5120, 32768, 32, 8, 128, 131072, 32768, False),
    "Qwen3-32B": Model(64, 5120, 25600, 64, 8, 128, 151936, 40960, False),
}


class Candidate(NamedTuple):
    """A model with one method of fine-tuning, which makes one cell of the catalog."""

    shape: BaseShape
    positions: int  # the longest context that the model takes


@dataclass(frozen=True)
class CatalogData:
    """The examples that the times are for."""

    examples: int
    context: int
    workload: Workload
    basis: str  # how their tokens were counted

    @classmethod
    def of(cls, examples: int, shape: BaseShape, basis: str) -> "CatalogData":
        workload = replace(shape.workload, step_examples=0, least_tokens=0, paired_tokens=0.0)
        return cls(examples, shape.context, workload, basis)

    @classmethod
    def assumed(cls, config: TrainConfig) -> "CatalogData":
        limit = ASSUMED_LIMIT if config.train.seq_len == "auto" else config.train.seq_len
        examples = assumed_examples(limit)
        return cls(len(examples), limit, workload_of(config, limit, examples, shares=False), "assumed")

    @classmethod
    def read(cls, config: TrainConfig) -> "CatalogData":
        """With no base there is no tokenizer, so the examples are counted in bytes."""
        if config.data.mix:
            raise UserError("The catalog weighs a data.mix only with a tokenizer. Give a base, or data.path.")
        if not (config.data.path or config.data.hub):
            return cls.assumed(config)
        tokenizer = stock_tokenizer(ByteTokenizer())
        tokenizer.chat_template = _ANY_ROW
        folder, _ = tokenize_examples(
            whole_source(config.data), config.finetune, Chat(tokenizer, ""), unwatched
        )
        if (seq_len := config.train.seq_len) == "auto":
            seq_len = USUAL_LIMIT if read_index(folder)["plain"].all() else _MOST_POSITIONS
        limit = BYTES_PER_TOKEN * seq_len
        examples = examples_for(Rows.ANSWERS, folder, limit)[0]
        longest = int(examples.lengths.max())
        in_bytes = workload_of(config, longest, examples, shares=config.data.packing)

        def tokens(size_bytes: float) -> int:
            return max(2, round(size_bytes / BYTES_PER_TOKEN))

        workload = replace(
            in_bytes,
            mean_tokens=tokens(in_bytes.mean_tokens),
            most_step_tokens=tokens(in_bytes.most_step_tokens),
        )
        return cls(len(examples), tokens(longest), workload, f"estimated at {BYTES_PER_TOKEN} bytes a token")

    def to_dict(self) -> dict[str, Any]:
        sizes = {key: value for key, value in asdict(self.workload).items() if key != "varying_batches"}
        return {"examples": self.examples, "context": self.context, **sizes}

    def facts(self, shape: BaseShape) -> DataFacts:
        tokens = round(self.examples * shape.workload.mean_tokens)
        return DataFacts.assumed(tokens, tokens // 10, shape.vocab_size, self.examples)


def shape_of(name: str, method: Method, rank: int, work: CatalogData) -> BaseShape:
    model = POPULAR[name]
    sizes: dict[str, Any] = {
        "arch": "modern",
        "n_layer": model.layers,
        "d_model": model.width,
        "d_mlp": model.mlp,
        "n_head": model.heads,
        "n_kv_head": model.kv_heads,
        "d_head": model.head_width,
        "tied": model.tied,
        "vocab_size": model.vocab_size,
        "qk_norm": name.startswith("Qwen3"),
    }
    whole = GPTShape(**sizes, context=model.positions)
    # An adapter's weights are its rank times the inputs and outputs of its matrix. A block has seven.
    sides = 7 * model.width + whole.qkv_width + model.heads * model.head_width + 3 * model.mlp
    return BaseShape(
        **sizes,
        context=work.context,
        workload=work.workload,
        name=name,
        method=method,
        all_parameters=whole.parameters,
        linear_parameters=whole.matrix_parameters,
        trainable_parameters=whole.parameters if method == "full" else rank * model.layers * sides,
    )


@cache
def _from_config(name: str, rank: int, work: CatalogData) -> list[Candidate]:
    """A candidate for each method that can tune a model of `CONFIGS`."""
    base = Base(name, name, library("transformers").AutoConfig.for_model(**CONFIGS[name]))
    return _by_method(base, TrainConfig(lora=LoraConfig(rank=rank)), work)


def _by_method(base: Base, config: TrainConfig, work: CatalogData) -> list[Candidate]:
    by_method = {}
    for method in METHODS:
        with suppress(UserError):  # a base that is stored quantized allows only some methods
            tuned = base_shape(base, _with_method(config, method), work.context, work.workload)
            by_method[tuned.method] = Candidate(tuned, base.most_positions or _MOST_POSITIONS)
    return list(by_method.values())


def popular_candidates(rank: int, work: CatalogData) -> list[Candidate]:
    """Each popular model by each method, the smallest model first."""
    candidates = [
        Candidate(shape_of(name, method, rank, work), model.positions)
        for name, model in POPULAR.items()
        for method in METHODS
    ]
    if find_spec("transformers"):
        candidates += [candidate for name in CONFIGS for candidate in _from_config(name, rank, work)]
    else:
        log.warning('Only models like Llama are listed. For the others, run: pip install ".[finetune]"')
    return sorted(candidates, key=lambda candidate: candidate.shape.parameters)


def with_base(config: TrainConfig, data: ExampleDataset | None) -> tuple[CatalogData, list[Candidate]]:
    """The examples, and a candidate for each method that can tune the config's base, if it has one."""
    if not config.base:
        return CatalogData.read(config), []
    base, work = data.base if data else find_base(config.base, config.weights), None
    if data:
        shape = source_for(config).base_shape(data, task_for(config, data).workload(config, data))
        assert shape is not None
        work = CatalogData.of(len(data.train), shape, "by this base's tokenizer")
    work = work or CatalogData.assumed(config)
    return work, _by_method(base, config, work)


def _with_method(config: TrainConfig, method: Method) -> TrainConfig:
    return replace(config, finetune=replace(config.finetune, method=method))


def catalog(
    request: Request[TrainConfig],
    hardware: Hardware,
    work: CatalogData,
    first: Sequence[Candidate] = (),
    *,
    here: bool = False,
) -> list[dict[str, Any]]:
    """A cell for each candidate in `first`, and then for each popular model and method.

    If the hardware is `here`, earlier runs correct the times.
    """
    popular = popular_candidates(request.config.lora.rank, work)
    return [_cell(request, hardware, work, candidate, here=here) for candidate in (*first, *popular)]


def _cell(
    request: Request[TrainConfig], hardware: Hardware, work: CatalogData, candidate: Candidate, *, here: bool
) -> dict[str, Any]:
    shape, positions = candidate.shape, candidate.positions
    request = replace(request, config=_with_method(request.config, shape.method))

    def planned(shape: BaseShape) -> Plan:
        return plan(request, hardware, work.facts(shape), SFT(), shape)

    cell = {"model": shape.name, "parameters": shape.parameters, "method": shape.method}
    try:
        most_step_tokens = max(positions, shape.workload.most_step_tokens)
        planned(replace(shape, context=positions).with_workload(most_step_tokens=most_step_tokens))
        longest: int | None = positions
    except DoesNotFit as refusal:
        longest = longest_context(refusal.problem, replace(refusal.run, micro_batch_size=1))
    if not longest:
        return cell | {"fits": False, "longest_context": None, "epoch_seconds": None}
    context = min(longest, shape.context)
    try:
        mean_tokens = min(context, shape.workload.mean_tokens)
        made = planned(replace(shape, context=context).with_workload(mean_tokens=mean_tokens))
    except DoesNotFit:  # with a micro-batch size that was given
        return cell | {"fits": False, "longest_context": longest, "epoch_seconds": None}
    made = corrected(made) if here else made
    return cell | {
        "fits": True,
        "longest_context": longest,
        "cuts": context < shape.context,
        "epoch_seconds": work.examples * made.model.workload.mean_tokens / made.tokens_per_second,
        "tokens_per_second": made.tokens_per_second,
        "memory_bytes": made.memory_bytes,
    }
