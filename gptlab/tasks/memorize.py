"""`finetune.memorize`: learn every answer by heart, while the model is held to its base on other subjects.

Each step also has a few anchors: the base's own answers to general prompts. Their target is not the next
token but the base's whole distribution there, so they ask the model to change nothing.
"""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.cache import build_once, cache_key
from gptlab.data.examples.general import HELD, general_prompts
from gptlab.data.examples.packing import Pack, Targeted, to_device
from gptlab.data.examples.splits import PreparedExamples
from gptlab.data.examples.store import ExampleBatch, Tokens
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Sampling, TextModel
from gptlab.engine.scoring import answer_example, label_distributions, reduced_logits
from gptlab.files import check_version
from gptlab.model.shape import BaseShape
from gptlab.planning.hyperparameters import has_length, rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes, Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import RunRecord
from gptlab.tasks.bases import continues_text
from gptlab.tasks.sft import SFT
from gptlab.tasks.task import MicroBatch

if TYPE_CHECKING:
    from gptlab.hf.model import HFModel

log = logging.getLogger(__name__)

MOST_EPOCHS, GLOBAL_BATCH_SIZE, LR_GAIN = 30, 8, 2.5
_STEPS_FOR_FEW_ROWS = 100  # that many epochs of a few rows are too few steps for answers that are much alike
ANCHOR_TOKENS, ANCHOR_SHARE = 24, 0.25  # of each answer; anchors for each row of a step
# Of the anchors' loss. More forgets less, but competes with the small gradient of the last few answers.
ANCHOR_WEIGHT = 0.6
_LIKELIEST = 64  # tokens of each distribution are kept; the rest count as one
_CLEAR_LEAD = 0.25  # in nats; bf16 rounds a logit of 16 to 32 to an eighth
_WORTH_CHECKING = 0.1  # with a higher loss, some answer is likely still wrong
_ANCHORS_FILE, _ANCHORS_VERSION = "anchors.pt", 1


class _AnchorTargets(NamedTuple):
    """One row for each labelled token of the anchors in a pack."""

    places: Tensor  # in the pack
    tokens: Tensor  # the base's likeliest
    log_chances: Tensor  # of those, and last of all others together
    counted: Tensor  # false for filler


class Memorize(SFT):
    stops_when_learned = recordable = True

    def base_spec(self, config: TrainConfig, data: PreparedExamples) -> BaseShape:
        spec, size = super().base_spec(config, data), config.train.batch_size
        rows = GLOBAL_BATCH_SIZE if size == "auto" else size
        tokens = 2 * ANCHOR_TOKENS * _anchor_count(rows)
        more = tokens / (rows * (spec.workload.mean_tokens - spec.workload.saved_tokens))
        return spec.with_workload(most_step_tokens=spec.workload.most_step_tokens + tokens, other_work=more)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, examples = situation.request.config, situation.data.examples or 1
        train = config.train
        if not (has_length(train) or situation.trial) or (
            train.max_time and not (train.epochs or train.max_steps)
        ):
            reason = "a limit; it ends sooner if every answer comes back"
            epochs = max(MOST_EPOCHS, _STEPS_FOR_FEW_ROWS * min(examples, GLOBAL_BATCH_SIZE) // examples)
            train = replace(train, epochs=notes.decide("train.epochs", float(epochs), reason))
        if train.val_every == "auto" and not (train.val_every_minutes or train.val_every_epochs):
            every = notes.decide("train.val_every_epochs", 2.0, "to see whether the answers come back")
            train = replace(train, val_every_epochs=every)
        request = replace(situation.request, config=replace(config, train=train))
        made = super().defaults(situation._replace(request=request), notes)
        optim = made.config.optim
        if config.optim.lr == "auto":
            optim = replace(
                optim,
                lr=notes.decide("optim.lr", rounded(LR_GAIN * float(optim.lr)), "higher, to learn by heart"),
            )
        size = min(examples, GLOBAL_BATCH_SIZE) if examples < 2000 else made.global_batch_size
        return made._replace(config=replace(made.config, optim=optim), global_batch_size=size)

    def model(self, record: RunRecord, plan: Plan, run: RunFolder | None = None, data: Any = None) -> HFModel:
        model = super().model(record, plan, run, data)
        if data:
            self._anchors, self._likeliest, self._chances = _anchors_of(model, data, plan)
        return model

    def micro_batches(
        self, model: HFModel, batch: ExampleBatch, size: int, rank: int = 0, ranks: int = 1
    ) -> list[MicroBatch]:
        if batch.first is None:  # it validates
            return super().micro_batches(model, batch, size, rank, ranks)
        first, count = int(ANCHOR_SHARE * batch.first), _anchor_count(batch.sequences)
        anchors = [self._anchors[at % len(self._anchors)] for at in range(first, first + count)]
        packs = self.packs(model, [*batch.examples, *anchors], size, rank, ranks)
        self.saved_tokens -= sum(len(anchor.ids) for anchor in anchors)  # they are no examples
        most_targets = count * (ANCHOR_TOKENS + 1) if model.filling else 0
        return [self._split_off_anchors(model, pack, most_targets) for pack in packs]

    def _split_off_anchors(
        self, model: HFModel, pack: Pack, least_targets: int
    ) -> tuple[Pack, _AnchorTargets]:
        """Their targets are negative, and number the stored distributions. Filler makes `least_targets`."""
        labelled, targets = pack.labelled.numpy(), pack.targets.numpy()
        held = targets < 0
        filler = (0, max(0, least_targets - int(held.sum())))
        rows = np.pad(-1 - targets[held], filler)
        anchors = _AnchorTargets(
            places=torch.from_numpy(np.pad(labelled[held], filler)),
            tokens=torch.from_numpy(self._likeliest.numpy()[rows]),
            log_chances=torch.from_numpy(self._chances.numpy()[rows]),
            counted=torch.from_numpy(np.pad(held[held], filler)),
        )
        pack = replace(
            pack, labelled=torch.from_numpy(labelled[~held]), targets=torch.from_numpy(targets[~held])
        )
        return model.placed(pack), to_device(anchors, model.output_weight.device)

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        if len(micro_batch) == 1:
            return super().loss(model, micro_batch, smoothing)
        pack, anchors = micro_batch
        keep = torch.cat([pack.labelled, anchors.places])
        hidden = model(pack.ids, pack.positions, branches=pack.branches, keep=keep)
        learned, held = hidden.split([len(pack.labelled), len(anchors.places)])
        found = _with_the_rest(model.logits(held).float().log_softmax(-1).gather(-1, anchors.tokens))
        divergences = (anchors.log_chances.exp() * (anchors.log_chances - found)).sum(-1)
        anchor_loss = (divergences * anchors.counted).sum()
        loss = model.cross_entropy(learned, pack.targets, smoothing) + ANCHOR_WEIGHT * anchor_loss
        return model.balanced(loss, pack)

    def has_learned(self, model: HFModel, data: PreparedExamples, loss: float) -> bool:
        """Greedy decoding gives an answer back just if each of its tokens is the likeliest there."""
        if loss > _WORTH_CHECKING and not data.holds_out:
            return False
        # A question that has several answers can give only one of them back.
        waiting, learned = Counter(map(_prompt_of, data.train)), set[bytes]()
        for batch in data.train.in_order(16):
            for example, likeliest in zip(
                batch.examples, reduced_logits(model, batch.examples, _clear_choice), strict=True
            ):
                waiting[prompt := _prompt_of(example)] -= 1
                if np.array_equal(likeliest.numpy(), example.ids[1:][example.labelled[1:]]):
                    learned.add(prompt)
                elif not waiting[prompt] and prompt not in learned:
                    return False
        return True


def _prompt_of(example: Tokens) -> bytes:
    """A plain text has none, and stands for itself."""
    return example.ids[: example.labelled.argmax() or None].tobytes()


def _clear_choice(logits: Tensor) -> Tensor:
    """The likeliest token, or -1 at a near tie, which another precision could turn."""
    scores, tokens = logits.topk(2, dim=-1)
    return tokens[..., 0].where(scores[..., 0] - scores[..., 1] > _CLEAR_LEAD, -1)


def _anchor_count(rows: int) -> int:
    return max(1, round(ANCHOR_SHARE * rows))


def _with_the_rest(log_chances: Tensor) -> Tensor:
    """(tokens, likeliest + 1): the last is the chance of all other tokens together."""
    rest = (1 - log_chances.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([log_chances, rest], dim=-1)


def _anchors_of(model: HFModel, data: PreparedExamples, plan: Plan) -> tuple[list[Tokens], Tensor, Tensor]:
    """The texts, and for each of their labelled tokens the base's likeliest tokens and their log-chances."""
    base, prompter = data.base, SFT().prompter(data)
    prompts = general_prompts(HELD, data.chat, plain=continues_text(data))

    @torch.no_grad()
    def write(folder: Path) -> None:
        log.info("Asking the base for the general answers that it will be held to (once; they are cached)")
        # Drawn, since the base's distribution is to be kept on all that it might write.
        generators = [torch.Generator().manual_seed(number) for number in range(len(prompts))]

        def draw(number: int, logits: Tensor) -> int:
            """Not by the engine's sampler: a resumed run must get the same anchors under every release."""
            scores = logits.float().cpu().double()
            probabilities = ((scores - scores.max()) / 0.7).softmax(dim=0)
            return int(torch.multinomial(probabilities, 1, generator=generators[number]))

        sampling, text_model = Sampling(max_tokens=ANCHOR_TOKENS), TextModel(model.eval(), prompter)
        with model.as_base(untrained=True):
            written = text_model.continue_all(prompts, sampling, choose=draw)
            texts = [
                answer_example(model, prompt, own.token_ids + [data.chat.stop_id] * (own.stop == "eos"))
                for prompt, own in zip(prompts, written, strict=True)
            ]
            found = [
                own
                for at in range(0, len(texts), 8)
                for own in label_distributions(model, texts[at : at + 8])
            ]
            top = [own.topk(min(_LIKELIEST, own.size(-1) - 1)) for own in found]
        model.train()
        stored = {
            "texts": [[torch.from_numpy(part) for part in own] for own in texts],
            "likeliest": torch.cat([own.indices for own in top]),
            "chances": _with_the_rest(torch.cat([own.values for own in top])),
        }
        torch.save({"format_version": _ANCHORS_VERSION, **stored}, folder / _ANCHORS_FILE)

    def read(folder: Path) -> dict[str, Any]:
        try:
            stored = torch.load(folder / _ANCHORS_FILE, weights_only=True)
        except Exception as error:  # whatever is wrong with it, it is made again
            raise ValueError(folder) from error
        check_version(stored, _ANCHORS_VERSION, folder)
        return stored

    method = plan.model.method if isinstance(plan.model, BaseShape) else None
    identity = (base.identity(), method == "qlora", prompts, ANCHOR_TOKENS)
    stored = read(build_once("anchors", cache_key(str(identity)), write, check=read)[0])
    anchors, row = list[Tokens](), 0
    for ids, labelled in stored["texts"]:
        anchors.append(anchor := Targeted(ids.numpy(), labelled.numpy()))
        anchor.targets = -1 - np.arange(row, row := row + int(labelled.sum()))
    return anchors, stored["likeliest"], stored["chances"]
