"""Anchors: a base's answers to general prompts, which hold a fine-tune to that base on other subjects.

An anchor's target is not its next token but the base's distribution there, so it asks the model to change
nothing. Of each distribution the likeliest tokens are kept, and all others count as one.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.batch import Cut, ExampleBatch, MicroBatch, Packer
from gptlab.data.examples.filling import with_zero_rows
from gptlab.data.examples.general import HELD, general_prompts
from gptlab.data.examples.packing import Pack, to_device
from gptlab.data.examples.store import Tokens
from gptlab.datasets.examples import ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Sampling, TextModel
from gptlab.engine.scoring import answer_example, kl_on_likeliest, label_distributions, with_the_rest
from gptlab.tasks.frozen_scores import Scores, cached_scores
from gptlab.tasks.task_engine import TaskEngine

log = logging.getLogger(__name__)

ANCHOR_TOKENS = 24  # of each answer
ANCHOR_SHARE = 0.25  # anchors for each row of a step
_LIKELIEST, _TEMPERATURE, _SCORED_AT_ONCE = 64, 0.7, 8


class Anchor(NamedTuple):
    example: Tokens
    likeliest: np.ndarray  # (targets, likeliest): the base's likeliest tokens
    logprobs: np.ndarray  # (targets, likeliest + 1): theirs, and last that of all other tokens together


class AnchorTargets(NamedTuple):
    """The anchors' part of a micro-batch, with a row for each of their targets."""

    places: Tensor  # in the pack
    likeliest: Tensor
    logprobs: Tensor
    counted: Tensor  # false for filler


@dataclass(frozen=True)
class AnchoredBatch(ExampleBatch):
    """Anchors are packed with the examples, but count neither as tokens nor as targets of the step."""

    anchors: Sequence[Anchor] = ()

    def cut(self, model: Packer, size: int, rank: int = 0, ranks: int = 1) -> Cut:
        """Each micro-batch is a pack, with only the examples' targets, and its `AnchorTargets`."""

        def column(of_anchors: list[np.ndarray]) -> list[np.ndarray]:
            width, dtype = of_anchors[0].shape[1], of_anchors[0].dtype
            return [np.zeros((len(example.targets), width), dtype) for example in self.examples] + of_anchors

        both = ExampleBatch([*self.examples, *(anchor.example for anchor in self.anchors)]).with_columns(
            likeliest=column([anchor.likeliest for anchor in self.anchors]),
            logprobs=column([anchor.logprobs for anchor in self.anchors]),
        )
        packs, saved_tokens = both.packs(model, size, rank, ranks)
        return Cut([self._split(model, pack) for pack in packs], saved_tokens - (both.tokens - self.tokens))

    def _split(self, model: Packer, pack: Pack) -> MicroBatch:
        is_anchor = pack.owners >= len(self.examples)
        held = pack.with_targets(is_anchor)
        counted = torch.from_numpy(np.ones(len(held.targets), dtype=bool))
        parts = (held.labelled, held.columns["likeliest"], held.columns["logprobs"], counted)
        # A CUDA graph gets as many rows in every micro-batch.
        filler = len(self.anchors) * (ANCHOR_TOKENS + 1) - len(counted) if model.filling else 0
        targets = AnchorTargets._make(with_zero_rows(part, filler) for part in parts)
        learned = replace(pack.with_targets(~is_anchor), columns={})
        return model.placed(learned), to_device(targets, model.device)


def anchor_count(rows: int) -> int:
    return max(1, round(ANCHOR_SHARE * rows))


def with_anchors(batch: ExampleBatch, anchors: Sequence[Anchor]) -> AnchoredBatch:
    """The steps take the anchors in turn."""
    first = int(ANCHOR_SHARE * (batch.first or 0))
    numbers = range(first, first + anchor_count(batch.sequences))
    return AnchoredBatch(**vars(batch), anchors=[anchors[number % len(anchors)] for number in numbers])


def anchor_divergence(model: CausalLM, hidden: Tensor, targets: AnchorTargets) -> Tensor:
    """KL(base ‖ model), summed over the anchors' targets."""
    logprobs = model.logits(hidden).float().log_softmax(-1).gather(-1, targets.likeliest)
    return (kl_on_likeliest(targets.logprobs, logprobs) * targets.counted).sum()


def anchors_of(engine: TaskEngine[ExampleDataset]) -> list[Anchor]:
    data = engine.data
    prompts = general_prompts(HELD, data.chat, plain=data.continues_text)
    quantized = engine.config.finetune.method == "qlora"
    identity = str((data.base.identity(), quantized, prompts, ANCHOR_TOKENS))
    stored = cached_scores("anchors", "anchors.pt", identity, lambda: _ask_base(engine, prompts))
    examples = [Tokens(ids.numpy(), labelled.numpy()) for ids, labelled in stored["texts"]]
    counts = [len(example.targets) for example in examples]
    parts = zip(examples, stored["likeliest"].split(counts), stored["chances"].split(counts), strict=True)
    return [Anchor(example, likeliest.numpy(), logprobs.numpy()) for example, likeliest, logprobs in parts]


@torch.no_grad()
def _ask_base(engine: TaskEngine[ExampleDataset], prompts: list[list[int]]) -> Scores:
    """The answers are sampled, since the base's distribution is to be kept on all that it might write."""
    log.info("Asking the base for the general answers that it will be held to (once; they are cached)")
    model, data = engine.model, engine.data
    generators = [torch.Generator().manual_seed(number) for number in range(len(prompts))]

    def draw(number: int, logits: Tensor) -> int:
        """Not by the engine's sampler: a resumed run must get the same anchors under every release."""
        scores = logits.float().cpu().double()
        probabilities = ((scores - scores.max()) / _TEMPERATURE).softmax(dim=0)
        return int(torch.multinomial(probabilities, 1, generator=generators[number]))

    examples, tops = [], []
    with model.eval().as_base(untrained=engine.step == 0):
        sampling = Sampling(max_tokens=ANCHOR_TOKENS)
        answers = TextModel(model, data.prompter()).continue_all(prompts, sampling, choose=draw)
        for prompt, answer in zip(prompts, answers, strict=True):
            ending = [data.chat.stop_id] if answer.stop == "eos" else []
            examples.append(answer_example(model, prompt, answer.token_ids + ending))
        for first in range(0, len(examples), _SCORED_AT_ONCE):
            for logprobs in label_distributions(model, examples[first : first + _SCORED_AT_ONCE]):
                tops.append(logprobs.topk(min(_LIKELIEST, logprobs.size(-1) - 1)))
    model.train()
    return {
        "texts": [
            [torch.from_numpy(example.ids), torch.from_numpy(example.labelled)] for example in examples
        ],
        "likeliest": torch.cat([top.indices for top in tops]),
        "chances": with_the_rest(torch.cat([top.values for top in tops])),
    }
