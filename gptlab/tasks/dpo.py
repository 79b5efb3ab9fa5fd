"""Direct preference optimization (Rafailov et al., 2023) and its relatives, on pairs of answers.

For a prompt x with a chosen answer y_w and a rejected answer y_l, let h(y) = log π(y|x) - log π_ref(y|x):

    sigmoid   -log σ(β (h(y_w) - h(y_l)))
    ipo       (h(y_w)/|y_w| - h(y_l)/|y_l| - 1/(2β))²                        Azar et al., 2023
    simpo     -log σ(β log π(y_w|x)/|y_w| - β log π(y_l|x)/|y_l| - γ)        Meng et al., 2024
    orpo      L_SFT - β log σ(log odds(y_w|x) - log odds(y_l|x))             Hong et al., 2024
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.config.schema import DpoConfig, TrainConfig
from gptlab.data.examples.batch import ExampleBatch, MicroBatch
from gptlab.data.examples.preferences import Preferences, Rows
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.workload import will_share, workload_of
from gptlab.engine.causal_lm import CausalLM
from gptlab.model.workload import Workload
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.preference import (
    REFERENCE_FREE,
    Answers,
    Preference,
    answer_lengths,
    balanced_by_row,
    gradient_only,
)
from gptlab.tasks.task_engine import TaskEngine


def rewards(keys: DpoConfig, answers: Answers) -> Tensor:
    if keys.loss in REFERENCE_FREE:
        return float(keys.beta) * (answers.logprobs / answers.lengths)
    return float(keys.beta) * answers.log_ratios


def pair_losses(keys: DpoConfig, chosen: Answers, rejected: Answers) -> Tensor:
    """Without ORPO's L_SFT, which `dpo.sft_weight` adds."""
    beta = float(keys.beta)
    if keys.loss == "ipo":
        return (
            chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths - 1 / (2 * beta)
        ) ** 2
    if keys.loss == "orpo":
        return -beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
    margin = rewards(keys, chosen) - rewards(keys, rejected)
    if keys.loss == "simpo":
        return -F.logsigmoid(margin - keys.gamma)
    return -F.logsigmoid(margin)


def _log_odds(answers: Answers) -> Tensor:
    """log (p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    log_p = (answers.logprobs / answers.lengths).clamp(max=-1e-7)
    return log_p - torch.log(-torch.expm1(log_p))


class DPO(Preference):
    rows, recordable = Rows.PAIRS, True

    def loss_name(self, keys: DpoConfig) -> str:
        return keys.loss

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        pairs, shares = cast(Preferences, data.train), will_share(data.base, config)
        return workload_of(
            config, data.seq_len, pairs, lambda number: pairs.rated(number).other, shares=shares
        )

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        pairs, reference = self.rated_rows(batch, engine)
        answers = [answer for pair in pairs for answer in (pair.answer, pair.other)]
        batch = replace(batch, examples=answers, together=2, mean_over=len(pairs))
        return batch.with_example_columns(reference=reference.flatten(), length=answer_lengths(batch))

    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> tuple[Tensor, Mapping[str, Mean]]:
        (pack,) = micro_batch
        answers = Answers.of(model, pack)
        chosen, rejected = answers.select(slice(0, None, 2)), answers.select(slice(1, None, 2))
        every_pair = torch.ones_like(chosen.in_pack)
        sft_loss = chosen.sft_loss(every_pair)
        if self.keys.loss != "orpo":
            sft_loss = gradient_only(sft_loss)
        losses = torch.where(chosen.in_pack, pair_losses(self.keys, chosen, rejected), 0)
        loss = losses.sum() + float(self.keys.sft_weight) * sft_loss
        return balanced_by_row(model, loss, pack, 2), {
            "preference_accuracy": chosen.mean(chosen.log_ratios > rejected.log_ratios, chosen.has_reference),
            "chosen_reward": chosen.mean(rewards(self.keys, chosen), every_pair),
            "rejected_reward": rejected.mean(rewards(self.keys, rejected), every_pair),
            "chosen_gain": chosen.gain(every_pair),
        }
