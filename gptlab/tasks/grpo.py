"""Group relative policy optimization (GRPO; Shao et al., 2024): learn from a checker's rewards.

For each prompt x the model writes a group of answers y_1 … y_G, and the checker gives them rewards r_i. With
π the model at the sampling temperature, a step minimizes

    L = 1/Σ|y_i| · Σ_i Σ_t  π(y_it) / π_old(y_it) · (-ρ_it A_i + β KL_it)

- A_i = r_i - mean(r), not divided by the group's spread, which would favour the prompts that are nearly
  always or never solved (Liu et al., 2025). L is a mean over all of the step's tokens (Yu et al., 2025).
- A batch is used once, so π_old is π without its gradient, and nothing needs clipping. The
  sampler's kernels round differently, though, and ρ_it = min(π / π_sampler, 2) corrects for that. It has no
  gradient (truncated importance sampling; Yao et al., 2025).
- KL_it = π_ref/π - log(π_ref/π) - 1 estimates the divergence from the reference (Schulman, 2020).

The value of L says nothing about progress, so the loss that a run shows is the mean reward, negated.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.batch import ExampleBatch, MicroBatch
from gptlab.data.examples.preferences import Rows
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.prompts import PromptDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.judging.checker import CheckerFailed
from gptlab.model.shape import ModelShape
from gptlab.model.workload import Workload
from gptlab.model_sources.pretrained import prompts_for_base
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.resume import Start
from gptlab.tasks import grpo_defaults
from gptlab.tasks.rollouts import (
    METRICS,
    Group,
    best_and_worst,
    figures_of,
    metrics_for,
    rehearsal_groups,
    roll_out,
    why_no_signal,
)
from gptlab.tasks.sft import SFT
from gptlab.tasks.task_engine import TaskEngine

log = logging.getLogger(__name__)

MOST_RATIO = 2.0
SILENT_STEPS = 4  # a run whose first steps have no signal stops after this many


class GRPO(SFT):
    rows, sections, metrics = Rows.PROMPTS, ("grpo",), METRICS
    has_reference = takes_a_checker = needs_sharing = answers_greedily = recordable = True
    _has_had_signal = False

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> PromptDataset:
        return prompts_for_base(start, watcher, reread=reread)

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        return grpo_defaults.workload(config, data)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        made = super().defaults(grpo_defaults.with_length(situation, notes), notes)
        return grpo_defaults.with_rates(situation, made, notes)

    def footprint(self, config: TrainConfig, spec: ModelShape) -> int:
        return grpo_defaults.generation_bytes(config, spec)

    def setup(self, engine: TaskEngine[ExampleDataset]) -> None:
        data, self.keys = cast(PromptDataset, engine.data), engine.config.grpo
        if engine.group.is_rank_zero:  # the other ranks set up later, and never run the checker
            data.checker.try_on([*data.train_rows, *data.val_rows])
        self.metrics, self._silent_groups = metrics_for(data.checker), list[Group]()
        engine.reserve_generation(int(self.keys.parallel_answers), data.seq_len)

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        groups = rehearsal_groups(batch, self.keys) if engine.rehearsing else roll_out(batch, engine)
        batch = replace(
            batch, examples=[], figures=figures_of(groups, self.metrics, is_training=batch.is_training)
        )
        if not batch.is_training:  # a validation only answers, greedily
            return batch
        self._watch_for_signal(groups, engine)
        examples, advantages, sampler_logprobs = [], [], []
        for group in groups:
            if group.has_signal:  # otherwise every advantage is zero, and the group is not computed
                for rollout in group.rewarded:
                    examples.append(rollout.example)
                    advantages.append(np.full(len(rollout.logprobs), rollout.reward - group.mean_reward))
                    sampler_logprobs.append(rollout.logprobs)
        batch = replace(
            batch,
            examples=examples,
            mean_over=sum(len(rollout.logprobs) for group in groups for rollout in group.rewarded),
            skipped_tokens=sum(group.tokens for group in groups)
            - sum(len(example.ids) for example in examples),
            sample=best_and_worst(groups),
        ).with_columns(advantage=advantages, sampler_logprob=sampler_logprobs)
        if self.keys.beta:
            batch = batch.with_columns(
                reference_logprob=engine.reference_logprobs(examples, self.keys.temperature)
            )
        return batch

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        (pack,) = micro_batch
        logprobs = model.token_logprobs(model.at_targets(pack), pack.targets, self.keys.temperature)
        if not model.training:
            return logprobs.sum()  # of no targets
        # π / π_old is 1, since the batch is used once. Its gradient is that of log π.
        policy_ratio = (logprobs - logprobs.detach()).exp()
        sampler_ratio = (logprobs.detach() - pack.columns["sampler_logprob"]).exp().clamp(max=MOST_RATIO)
        losses = -sampler_ratio * pack.columns["advantage"]
        if self.keys.beta:
            log_ratio = pack.columns["reference_logprob"] - logprobs
            losses = losses + self.keys.beta * (log_ratio.exp() - log_ratio - 1)
        return model.balanced((policy_ratio * losses).sum(), pack)

    def _watch_for_signal(self, groups: Sequence[Group], engine: TaskEngine[ExampleDataset]) -> None:
        self._has_had_signal |= any(group.has_signal for group in groups)
        if self._has_had_signal:
            return
        if not self._silent_groups:
            log.warning(
                "Step %d teaches nothing, since each prompt's answers have one reward.", engine.step + 1
            )
        self._silent_groups += groups
        if len(self._silent_groups) >= SILENT_STEPS * len(groups):
            raise CheckerFailed(why_no_signal(self._silent_groups, self.keys))

    def state_dict(self) -> dict[str, Any]:
        return {"has_had_signal": self._has_had_signal}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._has_had_signal = state["has_had_signal"]

    def origin(self, config: TrainConfig) -> str:
        return f"trained against a checker (grpo, {config.finetune.method})"
