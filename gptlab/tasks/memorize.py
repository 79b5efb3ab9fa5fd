"""`finetune.memorize`: learn every answer by heart, while anchors hold the model to its base elsewhere."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.batch import ExampleBatch, MicroBatch, batches_in_order
from gptlab.data.examples.splits import Wanted
from gptlab.data.examples.store import Tokens
from gptlab.datasets.examples import ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.scoring import reduced_logits
from gptlab.model.workload import Workload
from gptlab.model_sources.pretrained import examples_for_base
from gptlab.planning.hyperparameters import has_length, rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.resume import Start
from gptlab.tasks.anchors import ANCHOR_TOKENS, anchor_count, anchor_divergence, anchors_of, with_anchors
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.sft import SFT
from gptlab.tasks.sft_defaults import has_validation_interval
from gptlab.tasks.task_engine import TaskEngine

MOST_EPOCHS, GLOBAL_BATCH_SIZE, LR_GAIN = 30, 8, 2.5
_STEPS_FOR_FEW_ROWS = 100  # 30 epochs of a few rows are too few steps for answers that are much alike
# Of the anchors' loss. More forgets less, but competes with the small gradient of the last few answers.
ANCHOR_WEIGHT = 0.6
_CLEAR_LEAD = 0.25  # in nats; bf16 rounds a logit of 16 to 32 to an eighth
_WORTH_CHECKING = 0.1  # with a higher loss, some answer is likely still wrong


class Memorize(SFT):
    stops_when_learned = answers_greedily = recordable = True

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> ExampleDataset:
        return examples_for_base(start, Wanted(self.rows, holds_out=False), watcher, reread=reread)

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        workload = super().workload(config, data)
        rows = GLOBAL_BATCH_SIZE if config.train.batch_size == "auto" else config.train.batch_size
        anchor_tokens = 2 * ANCHOR_TOKENS * anchor_count(rows)  # with their prompts
        return replace(
            workload,
            most_step_tokens=workload.most_step_tokens + anchor_tokens,
            other_work=anchor_tokens / (rows * (workload.mean_tokens - workload.saved_tokens)),
        )

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, examples = situation.request.config, situation.data.examples or 1
        train = config.train
        has_only_time = train.max_time and not (train.epochs or train.max_steps)
        if has_only_time or not (has_length(train) or situation.trial):
            reason = "a limit; it ends sooner if every answer comes back"
            epochs = max(MOST_EPOCHS, _STEPS_FOR_FEW_ROWS * min(examples, GLOBAL_BATCH_SIZE) // examples)
            train = replace(train, epochs=notes.decide("train.epochs", float(epochs), reason))
        if not has_validation_interval(train):
            every = notes.decide("train.val_every_epochs", 2.0, "to see whether the answers come back")
            train = replace(train, val_every_epochs=every)
        request = replace(situation.request, config=replace(config, train=train))
        made = super().defaults(situation._replace(request=request), notes)
        optim = made.config.optim
        if config.optim.lr == "auto":
            lr = notes.decide("optim.lr", rounded(LR_GAIN * float(optim.lr)), "higher, to learn by heart")
            optim = replace(optim, lr=lr)
        batch_size = min(examples, GLOBAL_BATCH_SIZE) if examples < 2000 else made.global_batch_size
        return made._replace(config=replace(made.config, optim=optim), global_batch_size=batch_size)

    def setup(self, engine: TaskEngine[ExampleDataset]) -> None:
        self._anchors = anchors_of(engine)

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        return with_anchors(batch, self._anchors) if engine.model.training else batch

    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> Tensor | tuple[Tensor, Mapping[str, Tensor | Mean]]:
        if not model.training:
            return super().loss(model, micro_batch, smoothing)
        pack, anchors = micro_batch
        keep = torch.cat([pack.labelled, anchors.places])
        hidden = model(pack.ids, pack.positions, branches=pack.branches, keep=keep)
        at_answers, at_anchors = hidden.split([len(pack.labelled), len(anchors.places)])
        divergence = anchor_divergence(model, at_anchors, anchors)
        loss = model.cross_entropy(at_answers, pack.targets, smoothing) + ANCHOR_WEIGHT * divergence
        return model.balanced(loss, pack)

    def has_learned(self, engine: TaskEngine[ExampleDataset], val_loss: float) -> bool:
        """Greedy decoding gives an answer back just if each of its tokens is the likeliest in its place."""
        data = engine.data
        if val_loss > _WORTH_CHECKING and not data.holds_out:
            return False
        # A question that has several answers can give only one of them back.
        unchecked, learned = Counter(map(_prompt_of, data.train)), set[bytes]()
        for batch in batches_in_order(data.train, 16):
            choices = reduced_logits(engine.model, batch.examples, _clear_choice)
            for example, chosen in zip(batch.examples, choices, strict=True):
                prompt = _prompt_of(example)
                unchecked[prompt] -= 1
                if np.array_equal(chosen.numpy(), example.targets):
                    learned.add(prompt)
                elif not unchecked[prompt] and prompt not in learned:
                    return False
        return True


def _prompt_of(example: Tokens) -> bytes:
    """A plain text has no prompt, and stands for itself."""
    return example.ids[: example.labelled.argmax() or None].tobytes()


def _clear_choice(logits: Tensor) -> Tensor:
    """The likeliest token, or -1 at a near tie, which another precision could turn."""
    scores, tokens = logits.topk(2, dim=-1)
    return tokens[..., 0].where(scores[..., 0] - scores[..., 1] > _CLEAR_LEAD, -1)
