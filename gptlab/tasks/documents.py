"""`finetune.task=documents`: learn to answer a teacher's questions on some files, without those files.

A model that is trained on a text itself can go on with it, but answers few questions on it. It has to meet
each fact behind many wordings (Allen-Zhu and Li, 2024). Each step adds `cues` to the questions, and the
loss is that of `memorize`, anchors and all.
"""

from dataclasses import dataclass, replace
from typing import cast

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.batch import ExampleBatch
from gptlab.datasets.examples import ExampleDataset
from gptlab.model.workload import Workload
from gptlab.planning.hyperparameters import has_length
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.resume import Start
from gptlab.tasks.anchors import AnchoredBatch
from gptlab.tasks.cues import Cues
from gptlab.tasks.memorize import GLOBAL_BATCH_SIZE, Memorize
from gptlab.tasks.task_engine import TaskEngine
from gptlab.teaching.dataset import TaughtDataset
from gptlab.teaching.questions import document_rows

EPOCHS, FEWEST_STEPS = 6, 100  # each fact comes once in an epoch for each of its questions
CUE_SHARE = 0.75  # cues for each row of a step
_SETTLED_LOSS = 0.005


@dataclass(frozen=True)
class _CuedBatch(AnchoredBatch):
    """The plan counts cues as it does anchors: as further work, and not among the step's tokens."""

    cue_tokens: int = 0

    @property
    def tokens(self) -> int:
        return super().tokens - self.cue_tokens


class Documents(Memorize):
    sections = ("distill",)

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> TaughtDataset:
        return TaughtDataset.at(start, document_rows, watcher, with_scores=False, reread=reread)

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        workload = super().workload(config, data)
        most_tokens = round((1 + CUE_SHARE) * workload.most_step_tokens)
        return replace(workload, most_step_tokens=most_tokens, other_work=workload.other_work + CUE_SHARE)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, examples = situation.request.config, situation.data.examples or 1
        if not (has_length(config.train) or situation.trial):
            wanted = max(EPOCHS, FEWEST_STEPS * min(examples, GLOBAL_BATCH_SIZE) // examples)
            epochs = notes.decide("train.epochs", float(wanted), "enough to learn each fact by heart")
            config = replace(config, train=replace(config.train, epochs=epochs))
        return super().defaults(situation._replace(request=replace(situation.request, config=config)), notes)

    def setup(self, engine: TaskEngine[ExampleDataset]) -> None:
        super().setup(engine)
        self._cues = Cues(cast(TaughtDataset, engine.data))

    def prepare_batch(self, batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> ExampleBatch:
        if batch.first is None:
            return super().prepare_batch(batch, engine)
        first, end = (round(CUE_SHARE * rows) for rows in (batch.first, batch.first + batch.sequences))
        cues = self._cues.examples(first, end - first, engine.config.train.seed)
        anchored = super().prepare_batch(replace(batch, examples=[*batch.examples, *cues]), engine)
        return _CuedBatch(**vars(anchored), cue_tokens=anchored.tokens - batch.tokens)

    def has_learned(self, engine: TaskEngine[ExampleDataset], val_loss: float) -> bool:
        """New wordings go on gaining after all that were trained on come back."""
        return val_loss < _SETTLED_LOSS and super().has_learned(engine, val_loss)

    def origin(self, config: TrainConfig) -> str:
        return f"taught to answer questions on documents ({config.finetune.method})"
