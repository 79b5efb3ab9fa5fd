"""Knowledge distillation (Hinton et al., 2015): a student learns a teacher's distribution at each token.

With p the teacher, q the student and y the text, the loss at a place t is

    L_t = (1 - α) KL(p(· | y_<t) ‖ q(· | y_<t)) - α log q(y_t | y_<t)

Of p, only the likeliest tokens are kept, and all others count as one. α is `distill.text_weight`. Where the
teacher gives no distribution, α is 1, and that is sequence-level distillation (Kim and Rush, 2016).
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.batch import ExampleBatch, MicroBatch
from gptlab.data.examples.packing import IGNORE
from gptlab.datasets.examples import ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.scoring import kl_on_likeliest
from gptlab.errors import UserError
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.metrics import Metric
from gptlab.runs.resume import Start
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.sft import SFT
from gptlab.tasks.task_engine import TaskEngine
from gptlab.teaching.answering import answered_rows
from gptlab.teaching.dataset import TaughtDataset

TEACHER_KL = Metric("teacher_kl", "teacher divergence", higher_is_better=False, group="teacher")
TEXT_WEIGHT_OF_CHOSEN_ANSWERS = 0.5


class Distill(SFT):
    sections, loss_key = ("distill",), "teacher_loss"
    metrics: tuple[Metric, ...] = (TEACHER_KL,)
    takes_a_checker = recordable = True

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> TaughtDataset:
        return TaughtDataset.at(start, answered_rows, watcher, with_scores=True, reread=reread)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, teacher = situation.request.config, situation.data.teacher
        task = notes.settle("finetune.task", config.finetune.task, "distill", "there is a teacher")
        weight, reason = 0.0, "the answers are the teacher's own"
        if teacher and teacher.why_text:
            weight, reason = 1.0, teacher.why_text
            if config.distill.text_weight not in ("auto", 1):
                raise UserError(f"Only the text can be learned, since {reason}. Drop distill.text_weight.")
        elif config.train.label_smoothing:
            raise UserError("A teacher's distribution is smooth already. Drop train.label_smoothing.")
        elif config.finetune.reward or (teacher and teacher.given_rows):
            weight, reason = TEXT_WEIGHT_OF_CHOSEN_ANSWERS, "some answers are better than the teacher's usual"
        weight = notes.settle("distill.text_weight", config.distill.text_weight, weight, reason)
        config = replace(
            config,
            finetune=replace(config.finetune, task=task),
            distill=replace(config.distill, text_weight=weight),
        )
        return super().defaults(situation._replace(request=replace(situation.request, config=config)), notes)

    def setup(self, engine: TaskEngine[ExampleDataset]) -> None:
        self._scores = engine.data.scores if isinstance(engine.data, TaughtDataset) else None
        if not self._scores:
            self.metrics = ()

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        if not self._scores:
            return batch
        places = [self._scores.of(number, is_training=batch.is_training) for number in batch.numbers]
        kl_weight = 1 - float(engine.config.distill.text_weight)
        return batch.with_columns(
            teacher_tokens=[example["tokens"].astype(np.int64) for example in places],
            teacher_logprobs=[np.nan_to_num(example["logprobs"]) for example in places],
            is_scored=[example["scored"].astype(np.float32) for example in places],
            kl_weight=[kl_weight * example["scored"] for example in places],
        )

    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> Tensor | tuple[Tensor, Mapping[str, Tensor | Mean]]:
        (pack,) = micro_batch
        if "teacher_tokens" not in pack.columns:
            return super().loss(model, micro_batch, smoothing)
        tokens = torch.cat([pack.targets.clamp(min=0)[:, None], pack.columns["teacher_tokens"]], dim=1)
        logprobs = model.logprobs_of_several(model.at_targets(pack), tokens)
        is_scored, kl_weight = pack.columns["is_scored"], pack.columns["kl_weight"]
        kl = kl_on_likeliest(pack.columns["teacher_logprobs"], logprobs[:, 1:]) * is_scored
        losses = kl_weight * kl - (1 - kl_weight) * logprobs[:, 0] * (pack.targets != IGNORE)
        return model.balanced(losses.sum(), pack), {TEACHER_KL.name: Mean(kl.sum(), is_scored.sum())}

    def origin(self, config: TrainConfig) -> str:
        return f"distilled from a teacher ({config.finetune.method})"
