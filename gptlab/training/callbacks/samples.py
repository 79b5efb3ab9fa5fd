"""Show what the model writes: a sample at each validation, or its answers before and after training."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, cast

from gptlab.datasets.dataset import Dataset
from gptlab.engine.generation import Completion, Prompter, Sampling, TextModel
from gptlab.planning.settings import Plan
from gptlab.runs.checkpoints import SAMPLES_KEY
from gptlab.training.callbacks.control import AfterStep, Control
from gptlab.training.loggers import Dashboard, MetricsFile
from gptlab.training.module import LanguageModule

if TYPE_CHECKING:
    from gptlab.datasets.examples import ExampleDataset

_ANSWERS_AT_ONCE = 32  # about this many of a verdict's answers take as long as one sample


class Samples(AfterStep):
    state_key = SAMPLES_KEY

    def __init__(self, control: Control, data: Dataset) -> None:
        super().__init__(control)
        self.data, self.prompter = data, data.prompter()
        self.last_sample: str | None = None
        self.before: dict[str, Any] | None = None  # the loss and the answers before the first step
        self.answers: list[dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"last_sample": self.last_sample, "before": self.before, "answers": self.answers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_sample, self.before, self.answers = map(state_dict.get, self.state_dict())

    def on_train_start(self, *_: object) -> None:
        module, clock = self.module, self.module.clock
        if module.counters.step or not module.task.starts_trained:
            return
        module.eval()
        began = time.perf_counter()
        loss = module.mean_loss(self.data.validation(module.plan))
        clock.timed["validation"] = time.perf_counter() - began
        self.before = {"val_loss": loss, "answers": answers_of(module, self.data)}
        clock.add("validation", time.perf_counter() - began)
        if has_verdict(module.plan):  # the base and the tuned model each read and answer its questions
            from gptlab.inference.verdict import expected_questions

            data = cast("ExampleDataset", self.data)
            questions = max(20, expected_questions(data)) if module.plan.length.max_seconds else 20
            examples = 2 * questions / len(data.val) * clock.timed["validation"]
            answers = 2 * math.ceil(questions / _ANSWERS_AT_ONCE) * module.plan.closing.sample
            clock.timed["sample"] = clock.timed.get("sample", 0) + 2 * examples + answers
        module.train()

    def after_step(self) -> None:
        module, plan = self.module, self.module.plan
        is_logged = module.counters.step % plan.monitoring.log_every == 0 or self.control.validating
        text = module.step_sample if is_logged else None
        if module.task.starts_trained:
            if module.finished and (answers := answers_of(module, self.data)):
                self.answers = answers
                text = answers_text(answers)
        elif module.validated and math.isfinite(module.counters.val_loss or 0):
            prompt = plan.monitoring.sample_prompt
            # The same seed each time, so that samples differ only as the model does.
            sampling = Sampling(max_tokens=plan.monitoring.sample_tokens, top_k=50, seed=plan.seed)
            for completion in _complete(module, self.prompter, [self.prompter.prompt_ids(prompt)], sampling):
                text = self.last_sample = prompt + completion.text
        for logger in module.loggers:
            if text is not None and isinstance(logger, Dashboard | MetricsFile):
                logger.log_sample(text, module.counters.step)


def has_verdict(plan: Plan) -> bool:
    """Whether a fine-tune ends with one. It takes a model that one device holds, and that is kept."""
    return plan.layout.holds_whole_model and plan.monitoring.checkpoints is not None


def answers_of(module: LanguageModule, data: Dataset, *, alone: bool = False) -> list[dict[str, Any]]:
    """Greedy answers to the user's prompt, or else to the data's questions. `alone` is as in `mean_loss`."""
    monitoring, prompter = module.plan.monitoring, data.prompter()
    if monitoring.sample_prompt:
        prompts = [prompter.prompt_ids(monitoring.sample_prompt)]
    elif has_verdict(module.plan) and data.has_answers:
        prompts = []  # the verdict's first answers are shown
    else:
        prompts = data.questions()
    sampling = Sampling(max_tokens=monitoring.sample_tokens, temperature=0)
    completions = _complete(module, prompter, prompts, sampling, alone)
    return [
        {"prompt": prompter.decode(ids, special=False), "text": completion.text, "stop": completion.stop}
        for ids, completion in zip(prompts, completions, strict=False)
    ]


def answers_text(answers: Sequence[Mapping[str, str]]) -> str:
    return "\n\n".join(f"{answer['prompt']}\n{answer['text']}" for answer in answers)


def _complete(
    module: LanguageModule,
    prompter: Prompter,
    prompts: list[list[int]],
    sampling: Sampling,
    alone: bool = False,
) -> list[Completion]:
    """A rank that has no part in generating gets an empty list."""
    if not (prompts and sampling.max_tokens):
        return []
    began, whole = time.perf_counter(), nullcontext if alone else module.parallel.whole
    with module.uncompiled(), module.full_precision(), whole(module.model) as model:
        completions = []
        if model:  # ranks that generate in step must not choose their rows by their own free memory
            text_model = TextModel(model, prompter, len(prompts), module.plan.execution.cuda_graphs)
            completions = text_model.continue_all(prompts, sampling)
    module.clock.mark("validation")
    # A sample that met the end of a document was quick, and the next may not be.
    module.clock.timed["sample"] = max(module.clock.timed.get("sample", 0), time.perf_counter() - began)
    return completions
