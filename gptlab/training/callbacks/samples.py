"""Show what the model writes: a sample at each validation, or its answers before and after training."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Trainer

from gptlab.model.generation import Completion, Sampling, TextModel
from gptlab.runs.checkpoints import SAMPLES_KEY
from gptlab.training.callbacks.control import AfterStep, Control
from gptlab.training.loggers import Dashboard, MetricsFile


class Samples(AfterStep):
    state_key = SAMPLES_KEY

    def __init__(self, control: Control, data: Any) -> None:
        super().__init__(control)
        self.data, self.prompter = data, self.module.task.prompter(data)
        self.last_sample: str | None = None
        self.before: dict[str, Any] | None = None  # the loss and the answers before the first step
        self.answers: list[dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"last_sample": self.last_sample, "before": self.before, "answers": self.answers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_sample, self.before, self.answers = map(state_dict.get, self.state_dict())

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        module, clock = self.module, self.module.clock
        if module.counters.step or not module.task.starts_trained:
            return
        module.eval()
        began, batches = time.perf_counter(), list(module.task.validation(self.data, module.plan))
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            total = sum(float(module.score(batch.to(module.device, non_blocking=False))) for batch in batches)
        clock.timed["validation"] = time.perf_counter() - began
        loss = total / sum(int(batch.loss_tokens) for batch in batches)
        self.before = {"val_loss": loss, "answers": self._ask()}
        clock.add("validation", time.perf_counter() - began)
        module.train()

    def after_step(self) -> None:
        module, plan, text = self.module, self.module.plan, None
        if module.task.starts_trained:
            if module.finished and (answers := self._ask()):
                self.answers = answers
                text = "\n\n".join(f"{own['prompt']}\n{own['text']}" for own in answers)
        elif module.validated and math.isfinite(module.counters.val_loss or 0):
            prompt = plan.monitoring.sample_prompt
            # The same seed each time, so that samples differ only as the model does.
            for own in self._complete([self.prompter.prompt_ids(prompt)], top_k=50, seed=plan.seed):
                text = self.last_sample = prompt + own.text
        for logger in module.loggers:
            if text is not None and isinstance(logger, Dashboard | MetricsFile):
                logger.log_sample(text, module.counters.step)

    def _ask(self) -> list[dict[str, Any]]:
        prompt = self.module.plan.monitoring.sample_prompt
        prompts = [self.prompter.prompt_ids(prompt)] if prompt else self.module.task.questions(self.data)
        return [
            {"prompt": self.prompter.decode(ids, special=False), "text": own.text, "stop": own.stop}
            for ids, own in zip(prompts, self._complete(prompts, temperature=0), strict=False)
        ]

    def _complete(self, prompts: list[list[int]], **settings: Any) -> list[Completion]:
        """Empty on a rank that has no part in generating."""
        module, began = self.module, time.perf_counter()
        if not (prompts and (length := module.plan.monitoring.sample_tokens)):
            return []
        sampling = Sampling(max_tokens=length, **settings)
        with module.uncompiled(), module.full_precision(), module.parallel.whole(module.model) as model:
            completions = TextModel(model, self.prompter).continue_all(prompts, sampling) if model else []
        module.clock.mark("validation")
        # A sample that met the end of a document was quick, and the next may not be.
        module.clock.timed["sample"] = max(module.clock.timed.get("sample", 0), time.perf_counter() - began)
        return completions
