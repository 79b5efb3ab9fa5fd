"""A teacher on this machine. Its weights are loaded only if there is work that the cache does not have."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import torch

from gptlab.config.compose import Request
from gptlab.config.schema import FinetuningConfig, LoraConfig, Method, Precision, TrainConfig
from gptlab.data.documents import Watcher
from gptlab.datasets.examples import ChatPrompter
from gptlab.engine.generation import Prompt, Sampling, TextModel
from gptlab.errors import UserError
from gptlab.hardware.cards import imagine
from gptlab.hardware.detect import detect
from gptlab.hardware.facts import Hardware
from gptlab.hf.base_shape import base_shape
from gptlab.hf.chat import choose_chat
from gptlab.hf.frozen import base_identity, load_base
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.model_sources.bases import find_base
from gptlab.planning.answering import answering_bytes, answering_seconds
from gptlab.planning.device import absence
from gptlab.planning.memory import capacity_bytes
from gptlab.teaching.replies import Ask, Reply
from gptlab.teaching.teacher import Teacher
from gptlab.units import format_bytes, format_duration, format_number

log = logging.getLogger(__name__)

USUAL_SHARE_OF_LIMIT = 0.25  # how long the answers will be is not known beforehand
_SAMPLED_PROMPTS = 64  # that an estimate tokenizes


class LocalTeacher(Teacher):
    def __init__(self, request: Request[TrainConfig], watcher: Watcher, *, only_plans: bool) -> None:
        """With no `finetune.teacher`, it is the base."""
        self._config = config = request.config
        named, self._only_plans = config.finetune.teacher, only_plans
        super().__init__(named or config.base or "", config, watcher)
        try:
            self.base = find_base(self.name, "auto" if named else config.weights)
            template = "auto" if named else config.finetune.template
            self.chat = choose_chat(self.base, template, download=not only_plans)
        except UserError as error:
            raise UserError(
                str(error).replace("base=", "finetune.teacher=") if named else str(error)
            ) from error
        self.chat = self.chat.with_defaults(None, thinking=self.keys.reasoning)
        self.may_reason = self.keys.reasoning
        in_4_bits = config.finetune.teacher_quantize or (not named and config.finetune.method == "qlora")
        self._method: Method = "qlora" if in_4_bits else "lora"
        self._given_precision = config.gpu.precision if request.given("gpu.precision") else None
        self._model: TextModel | None = None

    @cached_property
    def identity(self) -> str:
        return f"{base_identity(self.base)} {self._method} {self.chat.tokenizer.chat_template}"

    # Its plan

    @cached_property
    def hardware(self) -> Hardware:
        """A diagnosis may be for a card that is not here."""
        gpu, here = self._config.gpu, detect(self._config.gpu)
        card = imagine(gpu) if self._only_plans and absence(gpu, here) else None
        return card.hardware if card else here

    @cached_property
    def _precision(self) -> Precision:
        return "fp32" if self._given_precision == "fp32" else self.hardware.best_precision

    def _shape(self, method: Method) -> BaseShape:
        config = replace(self._config, finetune=FinetuningConfig(method=method), lora=LoraConfig())
        return base_shape(self.base, config, self.keys.max_tokens, Workload.of_windows(self.keys.max_tokens))

    def _check_fits(self) -> int:
        """Returns the bytes that it needs."""
        hardware = self.hardware  # whose free memory was read before the teacher took any
        capacity = capacity_bytes(hardware, self._config.gpu.memory_gb)
        needed = answering_bytes(self._shape(self._method), hardware, self._precision)
        if needed <= capacity:
            return needed
        remedy = "Use a smaller teacher, or serve it with Ollama or llama-server and give that URL"
        if self._method == "lora" and not self.base.quantization:
            quantized = answering_bytes(self._shape("qlora"), hardware, self._precision)
            if quantized <= capacity:
                remedy = f"With finetune.teacher_quantize=true it needs {format_bytes(quantized)}, in 4 bits"
            else:
                remedy = f"Even finetune.teacher_quantize=true needs {format_bytes(quantized)}. {remedy}"
        raise UserError(
            f"The teacher {self.name} needs about {format_bytes(needed)}, and {hardware.name} has "
            f"{format_bytes(capacity)}. {remedy}."
        )

    def estimate_seconds(self, asks: Sequence[Ask]) -> float:
        sample = asks[:: max(1, len(asks) // _SAMPLED_PROMPTS)]
        # Earlier turns are mostly a system prompt or examples, which are computed once for many asks.
        new_tokens = sum(map(len, self.chat.encode([ask.conversation.turns[-1].text for ask in sample])))
        prompts = len({ask.conversation.key() for ask in asks})
        written = USUAL_SHARE_OF_LIMIT * sum(ask.max_tokens for ask in asks)
        return self.seconds_for(prompts * new_tokens / max(1, len(sample)), written, len(asks))

    def seconds_for(self, read_tokens: float, written_tokens: float = 0, answers: int = 1) -> float:
        self._check_fits()
        shape = self._shape(self._method)
        return answering_seconds(shape, self.hardware, self._precision, read_tokens, written_tokens, answers)

    def _announce(self, asks: Sequence[Ask]) -> None:
        seconds = format_duration(self.estimate_seconds(asks))
        log.info("The teacher writes %s, in roughly %s.", format_number(len(asks), "text"), seconds)

    # Its work

    @property
    def model(self) -> TextModel:
        if not self._model:
            needed = format_bytes(self._check_fits())
            form = "4 bits" if self._method == "qlora" else self._precision
            log.info("Loading the teacher %s, in %s and about %s", self.name, form, needed)
            network = load_base(self.base, self.hardware.kind, self._precision, self._method)
            cuda_graphs = bool(self._config.gpu.cuda_graphs)
            self._model = TextModel(network, ChatPrompter(self.chat, False), cuda_graphs=cuda_graphs)
        return self._model

    def _replies(self, asks: Sequence[Ask]) -> Iterator[tuple[Ask, Reply]]:
        for (temperature, top_p), group in groupby(asks, lambda ask: (ask.temperature, ask.top_p)):
            asked: list[Ask] = []  # in the order of the engine's numbers
            refused: list[tuple[Ask, Reply]] = []
            prompts = self._prompts(list(group), asked, refused)
            sampling = Sampling(max_tokens=self.keys.max_tokens, temperature=temperature, top_p=top_p)
            for number, completion in self.model.as_finished(prompts, sampling):
                yield asked[number], Reply(completion.text, is_cut=completion.stop == "length")
            yield from refused

    def _prompts(
        self, asks: Sequence[Ask], asked: list[Ask], refused: list[tuple[Ask, Reply]]
    ) -> Iterator[Prompt]:
        """Each ask is tokenized when the engine wants it, and is added to one of the two lists."""
        for ask in asks:
            try:
                ids = self.chat.conversation_ids(ask.conversation)
            except UserError as error:
                refused.append((ask, Reply("", refusal=str(error).rstrip("."))))
                continue
            room = min(ask.max_tokens, (self.base.most_positions or len(ids) + ask.max_tokens) - len(ids))
            if room > 0:
                asked.append(ask)
                yield Prompt(ids, room, seed=ask.seed)
            else:
                refused.append((ask, Reply("", refusal=f"a prompt of {len(ids):,} tokens fills its context")))

    def release(self) -> None:
        if self._model:
            self._model = None
            gc.collect()
            torch.cuda.empty_cache()
