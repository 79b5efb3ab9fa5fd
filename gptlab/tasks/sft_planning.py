"""What a fine-tune tells the planner: its default length and rates, and the sizes of its examples."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gptlab.config.compose import Request
from gptlab.config.schema import (
    OptimConfig,
    TrainConfig,
    TrainingConfig,
)
from gptlab.data.examples.packing import tree_tokens
from gptlab.data.examples.store import Examples, Tokens
from gptlab.data.facts import DataFacts
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.base_shape import base_shape, may_share
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.optim.rules import rule_for
from gptlab.planning.hyperparameters import ENDS_EARLY, has_length, may_end_early, rounded
from gptlab.planning.plan import Situation
from gptlab.planning.settings import Notes
from gptlab.tasks.bases import find_base

log = logging.getLogger(__name__)

EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 6, 50
_PLAIN_EPOCHS, _PLAIN_EPOCH_STEPS = 2, 16  # on raw text, a third epoch overfits
_TRIAL_STEPS = 3
_ASSUMED_EXAMPLES, ASSUMED_LIMIT = 500, 1024


def sft_global_batch_size(examples: int, plain: bool = False) -> int:
    """Every token of raw text carries loss, so a step can do with few examples."""
    most = max(1, examples // _PLAIN_EPOCH_STEPS) if plain else examples
    return min(most, 8 if examples < 2000 else 16 if examples < 20_000 else 32)


def sft_length(situation: Situation, examples: int, notes: Notes) -> TrainingConfig:
    train, plain = situation.request.config.train, bool(situation.base and situation.base.workload.plain)
    usual_size = sft_global_batch_size(examples, plain)
    global_batch_size = usual_size if train.batch_size == "auto" else train.batch_size
    if situation.trial:
        notes.warn(
            "With no length given, this is a SHORT TRIAL of the set-up. Use gpu=auto, or give train.epochs."
        )
        train = replace(train, max_steps=notes.decide("train.max_steps", _TRIAL_STEPS, "for a short trial"))
    elif not has_length(train):
        enough = max(EPOCHS, math.ceil(FEWEST_STEPS * global_batch_size / examples))
        epochs = 1 if examples >= 50_000 else _PLAIN_EPOCHS if plain else min(MOST_EPOCHS, enough)
        train = replace(train, epochs=notes.decide("train.epochs", float(epochs), "suits this many examples"))
    elif may_end_early(train):
        train = replace(train, epochs=notes.decide("train.epochs", float(MOST_EPOCHS), ENDS_EARLY))
    if train.val_every == "auto" and train.epochs and not (train.val_every_minutes or train.val_every_epochs):
        every = 1.0 if train.epochs > 1 and examples < 2000 else 0.25
        notes.decide("train.val_every_epochs", every, "to find the best")
        train = replace(train, val_every_epochs=every)
    base = situation.base
    answer = (
        64
        if plain or not base
        else min(256, max(64, 32 * math.ceil(base.workload.mean_tokens * base.workload.label_share / 16)))
    )
    sample_tokens = notes.settle("train.sample_tokens", train.sample_tokens, answer, "room for most answers")
    return replace(train, sample_tokens=sample_tokens)


def sft_optimizer(request: Request[TrainConfig], base: BaseShape, notes: Notes) -> OptimConfig:
    optim = request.config.optim
    if not rule_for(optim.rule_name).finetunes:
        if request.given("optim") or request.given("optim.name"):
            raise UserError(f"Fine-tuning does not support optim={optim.name}. Use optim=adamw or adamw8bit.")
        optim = replace(optim, name=notes.decide("optim.name", "adamw", "as pretrained models were trained"))
    usual = rule_for(optim.rule_name).defaults(base.d_model)
    lr, reason = usual.lr / 10, f"{usual.reason}; a tenth of it, for trained weights"
    if usual.adam_scale:
        lr = (2e-5 if base.method == "full" else 3e-4) * (2048 / max(256, base.d_model)) ** 0.5
        reason = f"usual for {base.method}, and lower for wider models"
    lr = notes.settle("optim.lr", optim.lr, rounded(lr), reason)
    decay = notes.settle("optim.weight_decay", optim.weight_decay, 0.0, "the pretrained weights should stay")
    return replace(optim, lr=lr, weight_decay=decay)


def spec_for(
    base: Base,
    config: TrainConfig,
    seq_len: int,
    examples: Sequence[Tokens] | Examples,
    rejected: Callable[[int], Tokens] | None = None,
) -> BaseShape:
    shares = shares_prefixes(config) and may_share(base, config)
    return base_shape(base, config, seq_len, workload_of(config, seq_len, examples, rejected, shares=shares))


def workload_of(
    config: TrainConfig,
    seq_len: int,
    examples: Sequence[Tokens] | Examples,
    rejected: Callable[[int], Tokens] | None = None,
    *,
    shares: bool,
) -> Workload:
    """The sizes of the examples, and of the steps that they make.

    What sharing saves is measured on some steps of random examples, as the run's own will be.
    `rejected` gives the other side of each, if they are pairs.
    """
    size = most = config.train.batch_size
    plain = isinstance(examples, Examples) and bool(examples.index["plain"].all())
    if size == "auto" or most == "auto":  # which `gpu` keys may yet raise
        size = sft_global_batch_size(len(examples), plain)
        most = size if config.gpu.accumulation == "auto" else len(examples)
    lengths = (
        examples.totals if isinstance(examples, Examples) else [len(example.ids) for example in examples]
    )
    drawn = np.random.default_rng(0).permutation(len(examples))[: min(4096, max(size, 256))]
    sides = [examples.__getitem__, *filter(None, [rejected])]
    sample, size = [side(number) for number in drawn for side in sides], size * len(sides)
    tokens = computed = sum(len(example.ids) for example in sample)
    if shares:
        computed = sum(tree_tokens(sample[at : at + size]) for at in range(0, len(sample), size))
    longest, saved_share = np.sort(lengths)[-most:], 1 - computed / tokens
    least, paired = int(longest[-1]), 0.0
    if rejected and isinstance(examples, Examples):
        least = int((lengths - examples.index["parting"]).max()) if saved_share else 2 * seq_len
        paired = float(examples.index["parting"].mean())
    # A step that shares less than the sample suggests takes one more micro-batch, and no more memory.
    step_tokens = int(longest.sum() - saved_share * np.mean(lengths) * (len(longest) - 1))
    return Workload(
        mean_tokens=float(np.mean(lengths)),
        label_share=sum(int(example.labelled.sum()) for example in sample) / tokens,
        most_step_tokens=max(step_tokens, least),
        step_examples=len(longest),
        least_tokens=least if rejected else 0,
        paired_tokens=paired,
        saved_share=saved_share,
        plain=plain,
    )


def assumed_inputs(config: TrainConfig) -> tuple[DataFacts, BaseShape]:
    base, asked = find_base(config.base or "", config.weights), config.train.seq_len
    limit = min(ASSUMED_LIMIT, base.most_positions or ASSUMED_LIMIT) if asked == "auto" else asked
    spec = spec_for(base, config, limit, assumed_examples(limit))
    tokens = round(_ASSUMED_EXAMPLES * spec.workload.mean_tokens)
    return DataFacts.assumed(tokens, tokens // 10, spec.vocab_size, _ASSUMED_EXAMPLES), spec


def assumed_examples(limit: int = ASSUMED_LIMIT) -> list[Tokens]:
    """For a plan without data: nine in ten are a quarter of the limit, and half of each is its answer."""
    log.info("With no examples to read, the plan is for %d of up to %d tokens.", _ASSUMED_EXAMPLES, limit)
    lengths = np.where(np.arange(_ASSUMED_EXAMPLES) % 10, max(2, limit // 4), limit)
    return [Tokens(np.broadcast_to(n, size), np.arange(size) % 2 > 0) for n, size in enumerate(lengths)]


def shares_prefixes(config: TrainConfig) -> bool:
    return config.data.packing and config.data.share_prefix is not False
