"""What DPO and KTO have in common: the reference's scores, the defaults and the metrics.

The reference π_ref is the model as the run began. No second model is held: its scores are taken once, with
this model's first weights, and are kept in the cache and in the checkpoints.
"""

import logging
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import DpoConfig, TrainConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.packing import IGNORE, Pack
from gptlab.data.examples.preferences import Preferences, Rated
from gptlab.datasets.examples import ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.errors import UserError
from gptlab.planning.hyperparameters import rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.metrics import Floor, Metric
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.sft import SFT
from gptlab.tasks.task_engine import TaskEngine, example_logprobs

log = logging.getLogger(__name__)


class Usual(NamedTuple):
    beta: float
    lr_share: float  # of SFT's learning rate


USUAL = {
    "sigmoid": Usual(0.1, 0.25),
    "ipo": Usual(0.1, 0.25),
    "simpo": Usual(2.0, 0.25),
    "orpo": Usual(0.1, 1.0),
    "kto": Usual(0.1, 0.25),
}
REFERENCE_FREE = ("simpo", "orpo")
FORWARD_SHARE = 0.4  # of the time of a forward and a backward pass
_FEW_EXAMPLES = 200  # more examples have more steps to get as far, so they take smaller steps
_MANY_EXAMPLES = 2000
_SCORED_AT_ONCE, _NOTICE_SECONDS = 128, 30

METRICS = (
    Metric(
        "preference_accuracy",
        "preference accuracy",
        higher_is_better=True,
        is_share=True,
        group="preference",
        verdict="It has moved towards the better answer in $value of the $rows.",
        floor=Floor(
            0.6,
            "The preference is NOT learned: it is followed in only $value of the $rows.",
            "Add rows that differ in one clear way, or train for longer.",
        ),
    ),
    Metric(
        "preference_margin",
        "margin",
        higher_is_better=True,
        group="preference",
        difference_of=("chosen_reward", "rejected_reward"),
    ),
    Metric("chosen_reward", "chosen reward", group="preference", chart="Rewards"),
    Metric("rejected_reward", "rejected reward", group="preference", chart="Rewards"),
    Metric(
        "chosen_gain",
        "chosen gain per token",
        group="preference",
        floor=Floor(
            -0.7,  # nats, which about halves each token's probability
            "The chosen answers' likelihood has collapsed ($value nats a token), so the model may write "
            "neither kind of answer.",
            "Raise dpo.sft_weight, or lower optim.lr.",
        ),
    ),
)


class Answers(NamedTuple):
    """A value for each answer y of the batch, whichever pack it is in, so that all packs give one shape."""

    logprobs: Tensor  # log π(y|x)
    log_ratios: Tensor  # log π(y|x) - log π_ref(y|x)
    lengths: Tensor  # |y|, in tokens
    in_pack: Tensor
    has_reference: Tensor  # whether it is in the pack, and the reference has scored it

    @classmethod
    def of(cls, model: CausalLM, pack: Pack) -> Self:
        logprobs, reference = example_logprobs(model, pack), pack.example_columns["reference"]
        in_pack = pack.sum_by_example((pack.targets != IGNORE).float()) > 0
        has_reference = in_pack & ~reference.isnan()
        log_ratios = logprobs - torch.where(has_reference, reference, logprobs.detach())
        return cls(logprobs, log_ratios, pack.example_columns["length"], in_pack, has_reference)

    def select(self, which: slice) -> "Answers":
        return Answers(*(values[which] for values in self))

    def mean(self, values: Tensor, among: Tensor) -> Mean:
        counted = self.in_pack & among
        return Mean((values * counted).sum(), counted.sum())

    def gain(self, good: Tensor) -> Mean:
        """The log ratio for each token of the good answers."""
        counted = self.has_reference & good
        return Mean((self.log_ratios * counted).sum(), (self.lengths * counted).sum())

    def sft_loss(self, good: Tensor) -> Tensor:
        """The mean loss of the good answers' tokens, times the rows that the step will divide it by."""
        return -(self.logprobs * good).sum() / (self.lengths * good).sum().clamp(min=1) * len(good)


class Preference(SFT):
    metrics, loss_key, sections = METRICS, "preference_loss", ("dpo",)
    has_reference = needs_sharing = True
    keys: DpoConfig

    def __init__(self) -> None:
        # For each split (rows, 2): log π_ref of each row's two answers, or NaN until they are scored.
        self._reference: dict[str, Tensor] = {}

    @abstractmethod
    def loss_name(self, keys: DpoConfig) -> str: ...

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, examples = situation.request.config, situation.data.examples or 1
        if config.train.label_smoothing:
            raise UserError("train.label_smoothing is for answers that are learned, not compared. Drop it.")
        made, loss = super().defaults(situation, notes), self.loss_name(config.dpo)
        notes.settle("dpo.beta", config.dpo.beta, USUAL[loss].beta, f"usual for {loss}")
        # A few pairs are told apart soonest by making the worse answer unlikely, which teaches no answer.
        few = examples < _MANY_EXAMPLES and loss not in ("orpo", "kto")
        reason = "so that few pairs teach the better answers too" if few else f"as {loss} is defined"
        notes.settle("dpo.sft_weight", config.dpo.sft_weight, 1.0 if few or loss == "orpo" else 0.0, reason)
        has_effect = {"loss": loss != "kto", "gamma": loss == "simpo", "bad_weight": loss == "kto"}
        for key in has_effect:
            if situation.request.given(f"dpo.{key}") and not has_effect[key]:
                notes.warn(f"dpo.{key} has no effect on the loss of this run, which is {loss}.")
        optim = made.config.optim
        if config.optim.lr == "auto":
            lr = float(optim.lr) * USUAL[loss].lr_share
            if loss != "orpo":  # which is mostly SFT
                lr *= min(1, _FEW_EXAMPLES / examples) ** 0.4
            optim = replace(
                optim, lr=notes.decide("optim.lr", rounded(lr), f"suits {loss} on this many examples")
            )
        first_sight = 0 if loss in REFERENCE_FREE else FORWARD_SHARE
        return made._replace(config=replace(made.config, optim=optim), first_sight=first_sight)

    def setup(self, engine: TaskEngine[ExampleDataset]) -> None:
        self.keys = engine.config.dpo
        splits = {"train": engine.data.train, "val": engine.data.val}
        self._reference = {name: torch.full((len(split), 2), torch.nan) for name, split in splits.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"reference_scores": self._reference}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reference = {name: scores.cpu() for name, scores in state["reference_scores"].items()}

    def origin(self, config: TrainConfig) -> str:
        loss = self.loss_name(config.dpo).replace("sigmoid", "dpo")
        return f"tuned on preferences ({loss}, {config.finetune.method})"

    def rated_rows(
        self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]
    ) -> tuple[list[Rated], np.ndarray]:
        """The batch's rows, and log π_ref (rows, 2) of their two answers; NaN where the loss needs none."""
        name, numbers = "train" if batch.is_training else "val", list(batch.numbers)
        if not engine.rehearsing:
            # The validation split is scored at once, while that is cheap: the model is still the reference.
            self._score_missing("val", np.arange(len(engine.data.val)), engine)
            needs_reference = self.loss_name(self.keys) not in REFERENCE_FREE
            if needs_reference and self._reference[name][numbers].isnan().any():
                self._score_missing(name, engine.upcoming_rows(batch), engine)
        split = cast(Preferences, getattr(engine.data, name))
        return [split.rated(number) for number in numbers], self._reference[name].numpy()[numbers]

    def _score_missing(self, name: str, numbers: np.ndarray, engine: TaskEngine[ExampleDataset]) -> None:
        split = cast(Preferences, getattr(engine.data, name))
        missing = numbers[np.isnan(self._reference[name].numpy()[numbers, 0])]

        def score() -> Tensor:
            if name == "train":
                log.info(
                    "Scoring %s examples with the reference (once; they are cached)", f"{len(missing):,}"
                )
            parts, told_at = [], time.monotonic()
            for first in range(0, len(missing), _SCORED_AT_ONCE):
                if time.monotonic() - told_at > _NOTICE_SECONDS:
                    log.info("The reference has scored %d%% of them", 100 * first // len(missing))
                    told_at = time.monotonic()
                rows = map(split.rated, missing[first : first + _SCORED_AT_ONCE])
                answers = [answer for row in rows for answer in (row.answer, row.other)]
                parts.append(engine.example_logprobs(ExampleBatch(answers, together=2)).cpu().view(-1, 2))
            return torch.cat(parts)

        if len(missing):
            self._reference[name][missing] = engine.reference_scores(f"{name} {missing.tolist()}", score)


def answer_lengths(batch: ExampleBatch) -> np.ndarray:
    return np.array([len(example.targets) for example in batch.examples])


def balanced_by_row(model: CausalLM, loss: Tensor, pack: Pack, answers_per_row: int) -> Tensor:
    """With any load-balancing loss, in which each row counts once, whatever the length of its answers."""
    lengths = pack.example_columns["length"]
    return model.balanced(loss, pack, lambda: 1 / (lengths[pack.columns["example"]] * answers_per_row))


def gradient_only(loss: Tensor) -> Tensor:
    """It is learned, but adds nothing to the loss that is shown, which so compares with other runs'."""
    return loss - loss.detach()
