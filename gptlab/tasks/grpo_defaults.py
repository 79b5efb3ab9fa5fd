"""What GRPO tells the planner: the sizes of its steps, its length and rates, and its KV cache."""

from dataclasses import replace

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.prompts import USUAL_ANSWER_TOKENS
from gptlab.datasets.workload import will_share
from gptlab.errors import UserError
from gptlab.model.shape import ModelShape
from gptlab.model.workload import Workload
from gptlab.planning.hyperparameters import has_length, rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.tasks.sft_defaults import has_validation_interval

PROMPTS_PER_STEP = 8
FEWEST_STEPS, MOST_STEPS, VALIDATIONS = 30, 300, 5
# How long the answers will be is not known beforehand, so the plan's time is a rough estimate.
_USUAL_SHARE_OF_LIMIT = 0.3
_GENERATION_WORK = 1.0  # as a share of the forward and the backward pass
_CACHE_SHARE, _MOST_PARALLEL_ANSWERS = 0.2, 256
_SAMPLING_BYTES = 24  # for each answer and each token of the vocabulary
_LORA_LR, _LORA_LR_WIDTH, _FULL_LR_SHARE = 3e-4, 576, 1 / 15


def _prompts_per_step(config: TrainConfig, prompts: int) -> int:
    return min(prompts, PROMPTS_PER_STEP) if config.train.batch_size == "auto" else config.train.batch_size


def _answer_tokens(config: TrainConfig, context: int) -> int:
    return min(context, USUAL_ANSWER_TOKENS) if config.grpo.max_tokens == "auto" else config.grpo.max_tokens


def workload(config: TrainConfig, data: ExampleDataset) -> Workload:
    """A sequence of the plan is a prompt with its whole group of answers."""
    group_size, prompts = config.grpo.group_size, _prompts_per_step(config, len(data.train))
    limit = _answer_tokens(config, data.seq_len)
    prompt, answer = float(np.mean(data.train.lengths)), _USUAL_SHARE_OF_LIMIT * limit
    longest_prompt = int(data.train.lengths.max())
    longest_answers = group_size * min(limit, data.seq_len)
    shared = (group_size - 1) * prompt if will_share(data.base, config) else 0.0
    mean_tokens = group_size * (prompt + answer)
    return Workload(
        mean_tokens=mean_tokens,
        label_share=group_size * answer / mean_tokens,
        most_step_tokens=prompts * (longest_prompt * (1 if shared else group_size) + longest_answers),
        step_examples=prompts,
        saved_share=shared / mean_tokens,
        paired_tokens=shared,
        other_work=_GENERATION_WORK,
        unit=f"prompts of {group_size} answers",
    )


def with_length(situation: Situation, notes: Notes) -> Situation:
    """Settle the keys whose defaults for SFT do not suit a run whose steps are few and long."""
    config, prompts = situation.request.config, situation.data.examples or 1
    assert situation.base
    train, grpo = config.train, config.grpo
    if train.label_smoothing:
        raise UserError("train.label_smoothing is for answers that are given, not written. Drop it.")
    batch_size = _prompts_per_step(config, prompts)
    if not (has_length(train) or situation.trial):
        steps = min(MOST_STEPS, max(FEWEST_STEPS, prompts // batch_size))
        train = replace(train, max_steps=notes.decide("train.max_steps", steps, "suits this many prompts"))
    if not has_validation_interval(train):
        planned = (
            train.max_steps or (train.epochs and int(train.epochs * prompts / batch_size)) or MOST_STEPS // 3
        )
        every = max(5, -(-planned // VALIDATIONS))
        train = replace(train, val_every=notes.decide("train.val_every", every, "to find the best"))
    limit = _answer_tokens(config, situation.base.context)
    grpo = replace(
        grpo, max_tokens=notes.settle("grpo.max_tokens", grpo.max_tokens, limit, "room for a short working")
    )
    train = replace(
        train,
        log_every=notes.settle("train.log_every", train.log_every, 1, "each step is long"),
        sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, limit, "as in training"),
    )
    config = replace(config, train=train, grpo=grpo)
    return situation._replace(request=replace(situation.request, config=config))


def with_rates(situation: Situation, made: TaskDefaults, notes: Notes) -> TaskDefaults:
    """The learning rate, and how many answers are written at a time."""
    config, shape = made.config, made.shape
    optim, prompts = config.optim, _prompts_per_step(config, situation.data.examples or 1)
    if situation.request.config.optim.lr == "auto":
        # Small models learn a format in a few steps at the first rate. At a width of 4,096 this gives 2.6e-5,
        # which is within the range that other trainers use for models of that size.
        lr = _LORA_LR * min(1.5, (_LORA_LR_WIDTH / shape.d_model) ** 1.25)
        if shape.trains_all_weights:
            lr *= _FULL_LR_SHARE
        optim = replace(
            optim, lr=notes.decide("optim.lr", rounded(lr), "suits grpo, and lower for wider models")
        )
    answers = -(-prompts // situation.ranks) * config.grpo.group_size
    affordable = int(_CACHE_SHARE * situation.capacity_bytes) // _bytes_per_answer(shape, situation.precision)
    rows = max(1, min(answers, affordable, _MOST_PARALLEL_ANSWERS))
    reason = "all of a step's" if rows == answers else "as many as the KV cache has room for"
    grpo = replace(
        config.grpo,
        parallel_answers=notes.settle("grpo.parallel_answers", config.grpo.parallel_answers, rows, reason),
    )
    return made._replace(config=replace(config, optim=optim, grpo=grpo), global_batch_size=prompts)


def generation_bytes(config: TrainConfig, shape: ModelShape) -> int:
    return int(config.grpo.parallel_answers) * _bytes_per_answer(shape, config.gpu.precision)


def _bytes_per_answer(shape: ModelShape, precision: str) -> int:
    """Its row of the KV cache, and the sampler's scores."""
    is_16_bits = precision != "fp32" and not shape.trains_all_weights
    return shape.kv_cache_bytes(shape.context, 2 if is_16_bits else 4) + _SAMPLING_BYTES * shape.vocab_size
