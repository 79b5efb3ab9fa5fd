"""Throughputs that were published or measured, each with the plan's estimate for the same work."""

from dataclasses import replace
from typing import NamedTuple

from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import Method
from gptlab.data.facts import DataFacts
from gptlab.diagnosis.catalog import CatalogData, shape_of
from gptlab.hardware.cards import imagine
from gptlab.model.workload import Workload
from gptlab.planning.plan import plan
from gptlab.tasks.pretrain import Pretrain
from gptlab.tasks.sft import SFT

LARGE_CORPUS = DataFacts.assumed(tokens=10**10, val_tokens=2 * 10**6, vocab_size=50257)
_PACKED = CatalogData(
    10**5, 2048, Workload(mean_tokens=2048, label_share=1.0, most_step_tokens=4096), "assumed"
)
_AS_TORCHTUNE = "train.batch_size=2 gpu.recompute=true"


class Yardstick(NamedTuple):
    model: str
    gpu: str
    source: str
    tokens_per_second: int
    tolerance: float | None  # the fit's largest error; None for a figure that was left out of the fit
    method: Method | None = None  # None is pretraining
    keys: str = ""

    def estimate(self) -> float:
        words = [f"gpu={self.gpu}", "gpu.compile=default", *self.keys.split()]
        if not self.method:
            words += [f"model={self.model}", "train.batch_size=256"]
        request = compose(TRAIN, words)
        gpu = request.config.gpu
        card = imagine(gpu)
        assert card is not None
        request = replace(
            request, config=replace(request.config, gpu=replace(gpu, card=replace(gpu.card, name=None)))
        )
        if not self.method:
            return plan(request, card.hardware, LARGE_CORPUS, Pretrain()).tokens_per_second
        shape = shape_of(self.model, self.method, request.config.lora.rank, _PACKED)
        return plan(request, card.hardware, _PACKED.facts(shape), SFT(), shape).tokens_per_second


YARDSTICKS = (
    Yardstick("gpt2", "h100", "gptlab, measured", 509_183, 0.05),
    Yardstick("gpt2", "h100", "gptlab, measured uncompiled", 335_000, 0.05, keys="gpu.compile=false"),
    Yardstick(
        "gpt2", "h100", "gptlab, measured with checkpointing", 414_000, 0.05, keys="gpu.recompute=true"
    ),
    Yardstick("gpt_medium", "h100", "gptlab, measured", 189_109, 0.05),
    Yardstick("gpt2", "a100", "compiled PyTorch", 138_000, 0.25),
    Yardstick("gpt2", "rtx4090", "compiled PyTorch", 110_000, 0.25),
    Yardstick("Llama-3.1-8B", "rtx4090", "torchtune", 3083, 0.25, "lora", _AS_TORCHTUNE),
    Yardstick("Llama-3.1-8B", "rtx4090", "torchtune", 2413, 0.25, "qlora", _AS_TORCHTUNE),
    Yardstick("gpt2", "h100", "llm.c", 468_000, None),
    Yardstick("gpt2", "a100", "llm.c", 218_000, None),
    Yardstick("gpt2", "rtx4090", "llm.c", 144_000, None),
    Yardstick("Qwen3-0.6B", "h100", "Unsloth, by Surogate's comparison", 21_300, None, "lora", _AS_TORCHTUNE),
    Yardstick("Qwen3-0.6B", "h100", "Surogate", 53_900, None, "lora", _AS_TORCHTUNE),
    Yardstick("Qwen3-8B", "h100", "Unsloth, by Surogate's comparison", 8900, None, "lora", _AS_TORCHTUNE),
    Yardstick("Qwen3-8B", "h100", "Surogate", 10_200, None, "lora", _AS_TORCHTUNE),
)
