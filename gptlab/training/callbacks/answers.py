"""A fine-tune's validation loss and answers before its first step, and its answers after the last."""

import time
from typing import Any

import torch
from lightning.pytorch import Trainer

from gptlab.data.text import normalise
from gptlab.hf.prepared import PreparedExamples
from gptlab.hf.tunable import Tunable
from gptlab.inference.models import TunedModel
from gptlab.inference.sampling import Sampling
from gptlab.training.callbacks.base import AfterStep
from gptlab.training.example_data import ValidationExamples
from gptlab.training.module import LanguageModel

QUESTIONS = 2


class Answers(AfterStep):
    def __init__(self, module: LanguageModel, model: Tunable, data: PreparedExamples) -> None:
        super().__init__(module)
        self.model, self.data = model, data

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        progress = self.progress
        if progress.step:
            return
        self.model.eval()
        began = time.perf_counter()
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            total = sum(float(self.module.score(batch)) for batch in ValidationExamples(self.data.val))
        progress.timed["validation"] = time.perf_counter() - began
        progress.before = {"val_loss": total / (self.data.facts.val_targets or 1), "answers": self._ask()}
        progress.timed["sample"] = time.perf_counter() - began - progress.timed["validation"]
        progress.stopwatch.add("validation", time.perf_counter() - began)
        self.model.train()

    def after_step(self) -> None:
        progress = self.progress
        if progress.finished and (answers := self._ask()):
            progress.answers = answers
            progress.sample = "\n\n".join(f"{own['prompt']}\n{own['text']}" for own in answers)
            progress.stopwatch.mark("validation")

    def _ask(self) -> list[dict[str, Any]]:
        monitoring, chat = self.progress.plan.monitoring, self.data.chat
        if not monitoring.sample_tokens:
            return []
        if monitoring.sample_prompt:
            prompts = [chat.prompt_ids(normalise(monitoring.sample_prompt), raw=self.data.plain)]
        else:  # held-out prompts, the shortest first; of a plain text, its opening
            val = self.data.val
            shortest = (val[number] for number in val.index["first_label"].argsort(kind="stable")[:QUESTIONS])
            prompts = [
                ids[: int(labelled.argmax()) or min(8, len(ids) - 1)].tolist() for ids, labelled in shortest
            ]
        sampling = Sampling(max_tokens=monitoring.sample_tokens, temperature=0)
        module = self.module
        with module.uncompiled(), module.full_precision(), module.engine.whole(self.model) as model:
            if model is None:
                return []
            with model.for_generation() as network:
                answers = TunedModel(network, None, chat, self.data.plain).continue_all(prompts, sampling)
        shown = (chat.tokenizer.decode(prompt, skip_special_tokens=True) for prompt in prompts)
        return [
            {"prompt": prompt, "text": own.text, "stop": own.stop}
            for prompt, own in zip(shown, answers, strict=True)
        ]
