"""Preference tuning: DPO and its relatives on pairs of answers, and KTO on answers that are good or bad.

An answer's score is the sum of its tokens' log-probabilities, and its gain is that score less the one that
the reference gives it. The reference is the model as the run began. No second model is held: its scores are
taken once, with this model's first weights, and are kept in the cache and in the checkpoints.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.config.schema import DpoConfig, EvaluateConfig, TrainConfig
from gptlab.data.cache import build_once, cache_folder, cache_key
from gptlab.data.examples.packing import Pack, dealt, to_device
from gptlab.data.examples.preferences import PreferenceBatch, Preferences
from gptlab.data.examples.splits import PreparedExamples
from gptlab.engine.causal_lm import CausalLM
from gptlab.errors import UserError
from gptlab.files import check_version
from gptlab.hf.results import base_of
from gptlab.hf.token_rows import fuse_token_rows
from gptlab.model.shape import BaseShape
from gptlab.planning.hyperparameters import rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes, Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import load_for_use
from gptlab.runs.metrics import Floor, Metric
from gptlab.runs.record import RunRecord
from gptlab.runs.resume import Start
from gptlab.tasks.sft import SFT, marked, read_other
from gptlab.tasks.sft_planning import spec_for
from gptlab.tasks.task import MicroBatch, Scorer

if TYPE_CHECKING:
    from gptlab.hf.model import HFModel

log = logging.getLogger(__name__)

# For each loss: its beta, and its learning rate as a share of SFT's.
USUAL = {
    "sigmoid": (0.1, 0.25),
    "ipo": (0.1, 0.25),
    "simpo": (2.0, 0.25),
    "orpo": (0.1, 1.0),
    "kto": (0.1, 0.25),
}
REFERENCE_FREE = ("simpo", "orpo")
_FEW_EXAMPLES = 200  # more have more steps to get as far, so they take smaller ones
_MANY_EXAMPLES = 2000
_FORWARD_SHARE = 0.4  # of the time of a forward and a backward pass
_SCORED_AT_ONCE, _NOTICE_SECONDS = 128, 30
_SCORES_FILE, _SCORES_VERSION = "scores.pt", 1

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
    Metric("preference_margin", "margin", higher_is_better=True, group="preference"),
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


def pair_losses(keys: DpoConfig, scores: Tensor, gains: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's loss, and its two rewards. All three tensors are (pairs, 2), the chosen answer first."""
    beta = float(keys.beta)
    rewards = beta * (scores / counts if keys.loss in REFERENCE_FREE else gains)
    if keys.loss == "ipo":
        return (_lead(gains / counts) - 1 / (2 * beta)) ** 2, rewards
    if keys.loss == "orpo":  # on the odds of an answer's mean token
        means = (scores / counts).clamp(max=-1e-7)
        return -beta * F.logsigmoid(_lead(means - torch.log(-torch.expm1(means)))), rewards
    return -F.logsigmoid(_lead(rewards) - keys.gamma * (keys.loss == "simpo")), rewards


def kto_losses(keys: DpoConfig, gains: Tensor, good: Tensor, kl: Tensor | float) -> Tensor:
    """A good answer should gain more than the model has drifted on answers at large, and a bad one less."""
    weights = torch.where(good, 1.0, float(keys.bad_weight))
    return weights * torch.sigmoid(float(keys.beta) * torch.where(good, kl - gains, gains - kl))


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


class _Items(NamedTuple):
    """What a micro-batch's loss needs. It has a row for each item of the batch, so it has one shape."""

    slots: Tensor  # for each target of the pack, its answer's place in the flattened (items, answers)
    present: Tensor  # whether the item is in this pack
    counts: Tensor  # (items, answers): of the tokens
    reference: Tensor  # the same; NaN where the loss needs none
    good: Tensor
    kl: Tensor  # KTO's estimate
    scoring: bool  # whether the answers' scores are wanted, in place of a loss


class Preference(SFT):
    """A batch of plain examples, as `evaluate` scores the good answers in, is left to SFT."""

    keeps_dropout = False  # or the model would differ from its reference before the first step
    recordable = needs_sharing = True
    trained_sides: tuple[int, ...]  # which of an item's two answers
    sums = ("right", "items", "chosen", "chosen_reward", "rejected", "rejected_reward", "gain", "tokens")
    metrics = METRICS

    def marked_example(self, data: PreparedExamples, number: int) -> str:
        item = cast(Preferences, data.train).item(number)
        if len(self.trained_sides) == 1:
            return f"{marked(data.chat, item.answers[0])}\nis {'good' if item.good else 'bad'}"
        chosen, rejected = (marked(data.chat, own) for own in item.answers)
        return f"{chosen}\nis preferred to\n{rejected[rejected.find('«') :]}"

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, examples = situation.request.config, situation.data.examples or 1
        if config.train.label_smoothing:
            raise UserError("train.label_smoothing is for answers that are learned, not compared. Drop it.")
        made, loss = super().defaults(situation, notes), self._loss_name(config.dpo)
        beta, share = USUAL[loss]
        notes.settle("dpo.beta", config.dpo.beta, beta, f"usual for {loss}")
        # A few pairs are told apart soonest by making the worse answer unlikely, which teaches no answer.
        few = examples < _MANY_EXAMPLES and loss not in ("orpo", "kto")
        reason = "so that few pairs teach the better answers too" if few else f"as {loss} is defined"
        notes.settle("dpo.sft_weight", config.dpo.sft_weight, float(few or loss == "orpo"), reason)
        heeded = {"loss": loss != "kto", "gamma": loss == "simpo", "bad_weight": loss == "kto"}
        for key in (
            key for key, does in heeded.items() if not does and situation.request.given(f"dpo.{key}")
        ):
            notes.warn(f"dpo.{key} has no effect on the loss of this run, which is {loss}.")
        optim = made.config.optim
        if config.optim.lr == "auto":
            lr = rounded(float(optim.lr) * share * min(1, _FEW_EXAMPLES / examples) ** (0.4 * (share < 1)))
            optim = replace(optim, lr=notes.decide("optim.lr", lr, f"suits {loss} on this many examples"))
        scored = 0 if loss in REFERENCE_FREE else _FORWARD_SHARE
        return made._replace(config=replace(made.config, optim=optim), first_sight=scored)

    def _loss_name(self, keys: DpoConfig) -> str:
        return "kto" if self.name == "kto" else keys.loss

    def model(self, record: RunRecord, plan: Plan, run: RunFolder | None = None, data: Any = None) -> HFModel:
        model, self.keys = super().model(record, plan, run, data), record.config.dpo
        self._plan, self._data, self._untouched = plan, data, True
        # Adapters that begin at zero can be switched off, and a whole model can be read again.
        self._first = model.copied_weights() if record.base and record.base.adapter else None
        splits = {"train": data.train, "val": data.val} if data else {}
        self._scores = {name: torch.full((len(own), 2), torch.nan) for name, own in splits.items()}
        return model

    def start_new_tokens(self, model: HFModel, data: PreparedExamples) -> None:
        """They stay as the reference has them."""

    def state_dict(self) -> dict[str, Any]:
        return {"reference_scores": self._scores, "first_weights": self._first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores = {name: own.cpu() for name, own in state["reference_scores"].items()}
        self._first, self._untouched = state["first_weights"], False

    # The reference

    def make_ready(self, model: HFModel, batch: PreferenceBatch, score: Scorer, group: Any) -> bool:
        wanted = {"val": np.arange(len(self._data.val))}
        if batch.first is not None and self._loss_name(self.keys) not in REFERENCE_FREE:
            unknown = self._scores["train"][[item.number for item in batch.items]].isnan().any()
            wanted["train"] = self._coming(batch) if unknown else np.arange(0)
        missing = {name: own[self._scores[name][own, 0].isnan().numpy()] for name, own in wanted.items()}
        for name, numbers in missing.items():
            if len(numbers):
                self._scores[name][numbers] = self._reference_scores(model, name, numbers, score, group)
        self._untouched &= batch.first is None
        return any(map(len, missing.values()))

    def _coming(self, batch: PreferenceBatch) -> np.ndarray:
        """The items from this batch on. A run of under an epoch does not wait for those it will never see."""
        plan, first, everything = self._plan, batch.first or 0, len(self._data.train)
        count = (plan.length.max_sequences or 2**62) - first
        if limit := plan.length.max_seconds:  # whose end is not known, so an eighth at a time
            count = min(count, int(limit * plan.tokens_per_second / plan.model.workload.mean_tokens / 8))
        if count >= everything or not plan.layout.holds_whole_model:
            return np.arange(everything)
        steps: Any = self.steps(self._data, plan, first)
        return np.unique(steps.numbers(first, max(count, batch.sequences)))

    def _reference_scores(
        self, model: HFModel, split: str, numbers: np.ndarray, score: Scorer, group: Any
    ) -> Tensor:
        base, items = self._data.base, getattr(self._data, split)
        weights = [base.identity(), model.spec.method == "qlora"]
        weights += [base.adapter, *(own.double().sum().item() for own in (self._first or {}).values())]
        kernels = [name for name, why_off in model.fast_paths().items() if not why_off]
        rounding = (self._plan.execution.precision, self._plan.hardware.kind, model.network.dtype, kernels)
        key = cache_key(f"{weights} {rounding} {self._data.facts.fingerprint} {split} {numbers.tolist()}")
        cached = None
        if group.is_rank_zero:
            with suppress(OSError, ValueError):
                cached = _read_scores(cache_folder("references") / key)
        if (cached := group.broadcast(cached)) is not None:
            return cached
        if split == "train":
            log.info("Scoring %s examples with the reference (once; they are cached)", f"{len(numbers):,}")
        training = model.training
        try:
            with self._as_reference(model.eval()):
                scores = _scores_of(items, numbers, score)
        finally:
            model.train(training)
        if group.is_rank_zero:
            stored = {"format_version": _SCORES_VERSION, "scores": scores}
            build_once(
                "references", key, lambda own: torch.save(stored, own / _SCORES_FILE), check=_read_scores
            )
        return scores

    def _as_reference(self, model: HFModel) -> AbstractContextManager[object]:
        if self._first:
            return nullcontext() if self._untouched else model.with_weights(self._first)
        return model.as_base(untrained=self._untouched)

    # A step

    def micro_batches(
        self, model: HFModel, batch: Any, size: int, rank: int = 0, ranks: int = 1
    ) -> list[MicroBatch]:
        if not isinstance(batch, PreferenceBatch):
            return super().micro_batches(model, batch, size, rank, ranks)
        sides, device = batch.scored or self.trained_sides, model.output_weight.device
        shards = dealt(batch.items, ranks, share=model.shares_prefixes)
        answers = [[item.answers[side] for item in shard for side in sides] for shard in shards]
        packs = self.in_step([list(model.packs(texts, size, len(sides))) for texts in answers], rank)
        place_of = {id(item): place for place, item in enumerate(batch.items)}
        places = np.array([place_of[id(item)] for item in shards[rank]], dtype=np.int64)
        counts = [[item.answers[side].labelled[1:].sum() for side in sides] for item in batch.items]
        reference = self._scores[batch.source].numpy()[[item.number for item in batch.items]][:, list(sides)]
        good = [item.good for item in batch.items]
        of_batch = to_device([torch.from_numpy(np.array(rows)) for rows in (counts, reference, good)], device)
        kl = batch.kl if isinstance(batch.kl, Tensor) else torch.full((), batch.kl, device=device)
        micro_batches: list[MicroBatch] = []
        for pack in map(model.placed, packs):
            in_shard, side = np.divmod(pack.owners, len(sides))
            slots = np.pad(places[in_shard] * len(sides) + side, (0, len(pack.targets) - len(pack.owners)))
            present = np.isin(np.arange(len(batch.items)), places[in_shard])
            of_pack = to_device([torch.from_numpy(slots), torch.from_numpy(present)], device)
            micro_batches.append((pack, _Items._make([*of_pack, *of_batch, kl, bool(batch.scored)])))
        return micro_batches

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        if len(micro_batch) == 1:
            return super().loss(model, micro_batch, smoothing)
        pack, items = cast(tuple[Pack, _Items], micro_batch)
        hidden = model(pack.ids, pack.positions, branches=pack.branches, keep=pack.labelled)
        logprobs = model.token_logprobs(hidden, pack.targets)
        # In fp32, a sum of a thousand would round away the small differences that the loss is about.
        wide = torch.float32 if logprobs.is_mps else torch.float64
        scores = logprobs.new_zeros(items.counts.numel(), dtype=wide).index_add(
            0, items.slots, logprobs.to(wide)
        )
        scores = scores.view_as(items.counts).float()
        if items.scoring:
            return scores
        present, referenced = items.present, items.present[:, None] & ~items.reference.isnan()
        gains = scores - torch.where(referenced, items.reference, scores.detach())
        losses, right, rewards = self.judged(scores, gains, items)
        good_tokens = (items.counts[:, 0] * items.good).sum().clamp(min=1)
        likelihood = (scores[:, 0] * items.good).sum() / good_tokens * len(present)
        chosen = torch.stack([items.good, ~items.good], dim=1)[:, : scores.size(1)]
        chosen, rejected = chosen & present[:, None], ~chosen & present[:, None]
        known = items.good & referenced[:, 0]
        sums = [(right & present).sum(), referenced[:, 0].sum()]
        sums += [chosen.sum(), (rewards * chosen).sum(), rejected.sum(), (rewards * rejected).sum()]
        sums += [(gains[:, 0] * known).sum(), (items.counts[:, 0] * known).sum()]
        if self._loss_name(self.keys) != "orpo":  # it is learned, but the loss that is shown stays comparable
            likelihood = likelihood - likelihood.detach()
        loss = torch.where(present, losses, 0).sum() - float(self.keys.sft_weight) * likelihood
        # Each item counts once, whatever the length of its answers.
        loss = model.balanced(loss, pack, lambda: 1 / (items.counts.flatten()[items.slots] * scores.size(1)))
        return torch.stack([loss, *(total.detach().float() for total in sums)])

    def judged(self, scores: Tensor, gains: Tensor, items: _Items) -> tuple[Tensor, Tensor, Tensor]:
        """Each item's loss, whether the model has it right, and the rewards of its answers."""
        raise NotImplementedError

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        shares = {"preference_accuracy": ("right", "items"), "chosen_gain": ("gain", "tokens")}
        shares |= {f"{side}_reward": (f"{side}_reward", side) for side in ("chosen", "rejected")}
        found = {name: sums[part] / sums[whole] for name, (part, whole) in shares.items() if sums[whole]}
        if sums["chosen"] and sums["rejected"]:
            found["preference_margin"] = found["chosen_reward"] - found["rejected_reward"]
        return found

    # Using a run

    def comparison(
        self, run: RunFolder, config: EvaluateConfig, base_model: HFModel, size: int
    ) -> Callable[[HFModel], dict[str, Any]]:
        from gptlab.hf.adapters import add_adapters

        settled, (base, chat) = run.record().config, base_of(run)
        other = config.data.path is not None or config.data.hub
        items: Any = (
            read_other(config, settled, chat, self.name) if other else self.data(Start.as_stored(run)).val
        )
        if not len(items) or (other and not (items.rejected_lengths.any() or items.index["bad"].any())):
            return lambda _: {}
        if base.adapter:
            add_adapters(base_model.network, base, settled.lora)
            fuse_token_rows(base_model.network)
            base_model.load_weights(load_for_use(run, config.weights)[1]["gptlab"]["task"]["first_weights"])

        @torch.no_grad()
        def score(model: HFModel, batch: PreferenceBatch) -> Tensor:
            return torch.stack(
                [self.loss(model, own, 0.0) for own in self.micro_batches(model, batch, size)]
            ).sum(0)

        self.keys, self._scores = settled.dpo, {"val": torch.zeros(len(items), 2)}
        self._scores["val"] = _scores_of(items, np.arange(len(items)), partial(score, base_model.eval()))

        def compare(model: HFModel) -> dict[str, Any]:
            batches = (self.look_ahead(own, partial(score, model)) for own in items.in_order(16))
            loss, *sums = torch.stack([score(model, own) for own in batches]).sum(0).tolist()
            return {
                "preference_loss": loss / len(items),
                **self.figures(dict(zip(self.sums, sums, strict=True))),
            }

        return compare

    def origin(self, record: RunRecord) -> str:
        loss = self._loss_name(record.config.dpo).replace("sigmoid", "dpo")
        return f"tuned on preferences ({loss}, {record.config.finetune.method})"


class DPO(Preference):
    name, trained_sides = "dpo", (0, 1)
    title = "dpo, which learns to prefer the chosen answers (finetune.task=sft would learn only those)"

    def base_spec(self, config: TrainConfig, data: PreparedExamples) -> BaseShape:
        pairs = cast(Preferences, data.train)
        return spec_for(data.base, config, data.seq_len, pairs, lambda number: pairs.item(number).answers[1])

    def judged(self, scores: Tensor, gains: Tensor, items: _Items) -> tuple[Tensor, Tensor, Tensor]:
        losses, rewards = pair_losses(self.keys, scores, gains, items.counts)
        return losses, _lead(scores - items.reference) > 0, rewards


class KTO(Preference):
    name, trained_sides = "kto", (0,)
    title = "kto, which learns from good and bad answers (finetune.task=sft would learn only the good)"
    _bad_share = 0.5

    def base_spec(self, config: TrainConfig, data: PreparedExamples) -> BaseShape:
        self._bad_share = float(data.train.index["bad"].mean())
        spec = super().base_spec(config, data)
        return spec.with_workload(
            other_work=_FORWARD_SHARE, least_tokens=2 * spec.context * (not spec.workload.saved_share)
        )

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        asked, bad = situation.request.config.dpo.bad_weight, self._bad_share
        balance = rounded((1 - bad) / bad) if 0 < bad < 1 else 1.0
        notes.settle(
            "dpo.bad_weight", asked, balance, "so that all the bad answers weigh as the good ones do"
        )
        return super().defaults(situation, notes)

    def look_ahead(self, batch: PreferenceBatch, score: Scorer) -> PreferenceBatch:
        """The KL divergence from the reference, estimated on answers behind the wrong prompts."""
        reference = self._scores[batch.source][[item.number for item in batch.items], 1].mean().item()
        return batch._replace(kl=(score(batch._replace(scored=(1,))).mean() - reference).clamp(min=0))

    def judged(self, scores: Tensor, gains: Tensor, items: _Items) -> tuple[Tensor, Tensor, Tensor]:
        losses = kto_losses(self.keys, gains[:, 0], items.good, items.kl)
        return (
            losses,
            torch.where(items.good, gains[:, 0] > items.kl, gains[:, 0] < items.kl),
            float(self.keys.beta) * gains,
        )


def _scores_of(items: Preferences, numbers: Sequence[int] | np.ndarray, score: Scorer) -> Tensor:
    """(items, 2), on the host."""
    parts, told_at = [], time.monotonic()
    for at in range(0, len(numbers), _SCORED_AT_ONCE):
        if time.monotonic() - told_at > _NOTICE_SECONDS:
            log.info("The reference has scored %d%% of them", 100 * at // len(numbers))
            told_at = time.monotonic()
        parts.append(score(items.batch(numbers[at : at + _SCORED_AT_ONCE])._replace(scored=(0, 1))).cpu())
    return torch.cat(parts)


def _read_scores(folder: Path) -> Tensor:
    try:
        stored = torch.load(folder / _SCORES_FILE, weights_only=True)
    except Exception as error:  # whatever is wrong with it, it is made again
        raise ValueError(folder) from error
    check_version(stored, _SCORES_VERSION, folder)
    return stored["scores"]
