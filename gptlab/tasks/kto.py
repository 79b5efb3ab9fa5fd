"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on single answers that are good or bad.

With r(y) = log π(y|x) - log π_ref(y|x), and z_0 an estimate of KL(π ‖ π_ref), an answer's loss is

    good   1 - σ(β (r(y) - z_0))
    bad    λ_U (1 - σ(β (z_0 - r(y))))        where λ_U is `dpo.bad_weight`
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import DpoConfig, TrainConfig
from gptlab.data.examples.batch import ExampleBatch, MicroBatch
from gptlab.data.examples.preferences import Rows
from gptlab.datasets.examples import ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.model.workload import Workload
from gptlab.planning.hyperparameters import rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.preference import (
    FORWARD_SHARE,
    Answers,
    Preference,
    answer_lengths,
    balanced_by_row,
    gradient_only,
)
from gptlab.tasks.task_engine import TaskEngine


def kto_losses(keys: DpoConfig, log_ratios: Tensor, good: Tensor, kl: Tensor | float) -> Tensor:
    weights = torch.where(good, 1.0, float(keys.bad_weight))
    return weights * torch.sigmoid(float(keys.beta) * torch.where(good, kl - log_ratios, log_ratios - kl))


class KTO(Preference):
    rows, recordable = Rows.RATINGS, True

    def loss_name(self, keys: DpoConfig) -> str:
        return "kto"

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        workload = super().workload(config, data)
        least_tokens = (
            0 if workload.saved_share else 2 * data.seq_len
        )  # the reference scores two answers at once
        return replace(workload, other_work=FORWARD_SHARE, least_tokens=least_tokens)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        bad_share = situation.data.bad_share
        balance = rounded((1 - bad_share) / bad_share) if 0 < bad_share < 1 else 1.0
        reason = "so that all the bad answers weigh as the good ones do"
        notes.settle("dpo.bad_weight", situation.request.config.dpo.bad_weight, balance, reason)
        return super().defaults(situation, notes)

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        """z_0 is estimated over the whole batch, on other rows' answers behind its prompts."""
        rows, reference = self.rated_rows(batch, engine)
        if engine.rehearsing:
            kl = torch.zeros((), device=engine.model.device)
        else:
            mismatched = engine.example_logprobs(ExampleBatch([row.other for row in rows]))
            kl = (mismatched.mean() - float(reference[:, 1].mean())).clamp(min=0)
        return replace(batch, mean_over=len(rows)).with_example_columns(
            reference=reference[:, 0].copy(),
            length=answer_lengths(batch),
            good=np.array([row.good for row in rows]),
            kl=kl.expand(len(rows)),
        )

    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> tuple[Tensor, Mapping[str, Mean]]:
        (pack,) = micro_batch
        answers, good, kl = Answers.of(model, pack), pack.example_columns["good"], pack.example_columns["kl"]
        losses = torch.where(answers.in_pack, kto_losses(self.keys, answers.log_ratios, good, kl), 0)
        loss = losses.sum() + float(self.keys.sft_weight) * gradient_only(answers.sft_loss(good))
        rewards = float(self.keys.beta) * answers.log_ratios
        is_right = torch.where(good, answers.log_ratios > kl, answers.log_ratios < kl)
        return balanced_by_row(model, loss, pack, 1), {
            "preference_accuracy": answers.mean(is_right, answers.has_reference),
            "chosen_reward": answers.mean(rewards, good),
            "rejected_reward": answers.mean(rewards, ~good),
            "chosen_gain": answers.gain(good),
        }
