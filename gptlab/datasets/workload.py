"""Measure a fine-tune's examples for the planner: their sizes, and what sharing their prefixes saves."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.data.examples.packing import tree_tokens
from gptlab.data.examples.store import Examples, Tokens
from gptlab.hf.base import Base
from gptlab.hf.base_shape import may_share
from gptlab.model.workload import Workload

log = logging.getLogger(__name__)

ASSUMED_EXAMPLES, ASSUMED_LIMIT = 500, 1024
_PLAIN_EPOCH_STEPS = 16


def usual_batch_size(examples: int, plain: bool = False) -> int:
    """Every token of raw text carries loss, so a step on it can do with few examples."""
    most = max(1, examples // _PLAIN_EPOCH_STEPS) if plain else examples
    if examples < 2000:
        return min(most, 8)
    return 16 if examples < 20_000 else 32


def wants_sharing(config: TrainConfig) -> bool:
    return config.data.packing and config.data.share_prefix is not False


def will_share(base: Base, config: TrainConfig) -> bool:
    return wants_sharing(config) and may_share(base, config)


def workload_of(
    config: TrainConfig,
    seq_len: int,
    examples: Sequence[Tokens] | Examples,
    rejected: Callable[[int], Tokens] | None = None,
    *,
    shares: bool,
) -> Workload:
    """What sharing saves is measured on some steps of random examples, since the run's steps are random too.

    `rejected` gives the other side of each example, if they are pairs.
    """
    plain = isinstance(examples, Examples) and bool(examples.index["plain"].all())
    if config.train.batch_size == "auto":
        batch_size = usual_batch_size(len(examples), plain)
        largest_batch = batch_size if config.gpu.accumulation == "auto" else len(examples)
    else:
        batch_size = largest_batch = config.train.batch_size
    if isinstance(examples, Examples):
        lengths = examples.totals
    else:
        lengths = np.array([len(example.ids) for example in examples])

    sample = []
    for number in np.random.default_rng(0).permutation(len(examples))[: min(4096, max(batch_size, 256))]:
        sample.append(examples[number])
        if rejected:
            sample.append(rejected(number))
    step = 2 * batch_size if rejected else batch_size
    tokens = computed = sum(len(example.ids) for example in sample)
    if shares:
        computed = sum(tree_tokens(sample[first : first + step]) for first in range(0, len(sample), step))
    saved_share = 1 - computed / tokens

    longest = np.sort(lengths)[-largest_batch:]
    least_tokens, paired_tokens = int(longest[-1]), 0.0
    if rejected and isinstance(examples, Examples):
        least_tokens = int((lengths - examples.index["parting"]).max()) if saved_share else 2 * seq_len
        paired_tokens = float(examples.index["parting"].mean())
    # A step that shares less than the sample suggests takes one more micro-batch, and no more memory.
    step_tokens = int(longest.sum() - saved_share * np.mean(lengths) * (len(longest) - 1))
    return Workload(
        mean_tokens=float(np.mean(lengths)),
        label_share=sum(int(example.labelled.sum()) for example in sample) / tokens,
        most_step_tokens=max(step_tokens, least_tokens),
        step_examples=len(longest),
        least_tokens=least_tokens if rejected else 0,
        paired_tokens=paired_tokens,
        saved_share=saved_share,
        plain=plain,
    )


def assumed_examples(limit: int = ASSUMED_LIMIT) -> list[Tokens]:
    """For a plan without data: nine in ten are a quarter of the limit, and half of each is its answer."""
    log.info("With no examples to read, the plan is for %d of up to %d tokens.", ASSUMED_EXAMPLES, limit)
    lengths = np.where(np.arange(ASSUMED_EXAMPLES) % 10, max(2, limit // 4), limit)
    return [
        Tokens(np.broadcast_to(number, length), np.arange(length) % 2 > 0)
        for number, length in enumerate(lengths)
    ]
