"""Sample a little text at each validation."""

import math
import time

from gptlab.data.tokenizer import Tokenizer
from gptlab.inference.models import TrainedModel
from gptlab.inference.sampling import Sampling
from gptlab.model.gpt import GPT
from gptlab.training.callbacks.base import AfterStep
from gptlab.training.module import LanguageModel


class Samples(AfterStep):
    def __init__(self, module: LanguageModel, model: GPT, tokenizer: Tokenizer) -> None:
        super().__init__(module)
        self.model, self.tokenizer = model, tokenizer

    def after_step(self) -> None:
        module, progress, plan = self.module, self.progress, self.progress.plan
        length, prompt = plan.monitoring.sample_tokens, plan.monitoring.sample_prompt
        if not (progress.validated and length and math.isfinite(progress.val_loss or 0)):
            return
        # The same seed each time, so that samples differ only as the model does.
        sampling = Sampling(max_tokens=length, top_k=50, seed=plan.seed)
        began = time.perf_counter()
        with module.uncompiled(), module.full_precision(), module.engine.whole(self.model) as model:
            if model is not None:
                text = TrainedModel(model, self.tokenizer, module.start_token).complete(prompt, sampling).text
                progress.sample = progress.last_sample = prompt + text
        progress.stopwatch.mark("validation")
        # A sample that met the end of a document was quick, and the next may not be.
        progress.timed["sample"] = max(progress.timed.get("sample", 0), time.perf_counter() - began)
