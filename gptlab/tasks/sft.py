"""Supervised fine-tuning (SFT): a pretrained model learns the answers of examples."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.batch import ExampleBatch, MicroBatch
from gptlab.data.examples.splits import Wanted
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.workload import usual_batch_size, will_share, workload_of
from gptlab.engine.causal_lm import CausalLM
from gptlab.errors import UserError
from gptlab.model.workload import Workload
from gptlab.model_sources.pretrained import examples_for_base
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.resume import Start
from gptlab.tasks.metric_sums import Mean
from gptlab.tasks.sft_defaults import settle_length, settle_loader, settle_optimizer
from gptlab.tasks.task import Task

# The sections of the config that only some tasks read, and what those tasks do.
_SECTIONS = {"dpo": "learn from preferences", "grpo": "train against a checker", "distill": "have a teacher"}


class SFT(Task[ExampleDataset, ExampleBatch]):
    starts_trained = recordable = True
    sections: tuple[str, ...] = ()  # which of those it reads
    takes_a_checker = False
    needs_sharing = False  # whether the size of its micro-batches counts on shared prefixes

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> ExampleDataset:
        is_open = start.request.config.finetune.task == "auto" and not start.record
        return examples_for_base(start, Wanted(None if is_open else self.rows), watcher, reread=reread)

    def workload(self, config: TrainConfig, data: ExampleDataset) -> Workload:
        return workload_of(config, data.seq_len, data.train, shares=will_share(data.base, config))

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        request, base, examples = situation.request, situation.base, situation.data.examples
        config = request.config
        assert base and examples
        notes.settle("finetune.task", config.finetune.task, self.rows.value, "what the rows are for")
        if config.finetune.reward and not self.takes_a_checker:
            raise UserError(
                f"finetune.reward does not go with this run's task, which is {self.rows.value}. To train "
                "against a checker, start a run with finetune.task=grpo; its base may be a run."
            )
        for section, purpose in _SECTIONS.items():
            given = [key for key in vars(getattr(config, section)) if request.given(f"{section}.{key}")]
            if given and section not in self.sections:
                notes.warn(f"{section}.{given[0]} has no effect, since this run does not {purpose}.")
        notes.settle(
            "train.seq_len", config.train.seq_len, base.context, "the longest example, up to a limit"
        )
        if base.method != config.finetune.method:
            notes.warn(f"{base.name} is stored in 4 bits, so its adapters are trained as in qlora.")
        for key, value in base.adapter_keys:
            notes.decide(f"lora.{key}", value, "as the adapter that is continued has it")
        optim = settle_optimizer(request, base, notes)
        train = settle_length(situation, examples, base.workload, notes)
        data, base = settle_loader(situation, base, notes, needs_sharing=self.needs_sharing)
        config = replace(config, train=train, optim=optim, data=data)
        return TaskDefaults(
            config, base, usual_batch_size(examples, base.workload.plain), preload_in_host=True
        )

    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> Tensor | tuple[Tensor, Mapping[str, Tensor | Mean]]:
        (pack,) = micro_batch
        return model.balanced(model.cross_entropy(model.at_targets(pack), pack.targets, smoothing), pack)

    def origin(self, config: TrainConfig) -> str:
        return f"fine-tuned ({config.finetune.method})"
