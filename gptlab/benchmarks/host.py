"""`suite=host`: what a step and a decoding step ask of the host, which a GPU cannot outrun.

The model is a Qwen3 of 28 layers that is so narrow that its arithmetic is next to nothing. Without a GPU,
the stand-in takes the place of CUDA graphs and flash attention, and its own time is left out.
"""

import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab.benchmarks import stand_in
from gptlab.benchmarks.contest import Bench, verdict
from gptlab.benchmarks.finetune import write_random_base, written
from gptlab.config.compose import FINETUNE, compose
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Prompt, Prompter, Sampling, TextModel
from gptlab.engine.recorded_steps import STEPS_PER_READ
from gptlab.errors import GptlabError
from gptlab.files import remove_folder
from gptlab.hardware.detect import synchronize
from gptlab.runs.resume import new_start
from gptlab.tasks.sft import SFT
from gptlab.training.run import build
from gptlab.training.trainer import make_trainer, quiet_lightning

PLAIN, RECORDED = "a LoRA step", "the same as a CUDA graph"
DECODED, RECORDED_DECODING = "a decoding step", "a recorded decoding step"
TARGETS = {PLAIN: 3000, RECORDED: 50, RECORDED_DECODING: 10}  # the most operations
NARROW = {
    **{"num_hidden_layers": 28, "hidden_size": 16, "intermediate_size": 48, "vocab_size": 320},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
}
_ROWS, _WARM_CALLS, _TIMED_CALLS = 16, 2, 5


class _Counter(TorchDispatchMode):
    """Counts PyTorch's operations, without those that only make a view."""

    count = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


class _Meter(Callback):
    """After a few calls it times some, and then counts one, since counting is slow."""

    def __init__(self, device: torch.device, timed_calls: int = _TIMED_CALLS) -> None:
        self.calls = _WARM_CALLS + timed_calls + 1
        self._device, self._counter, self._seconds = device, _Counter(), list[float]()

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        synchronize(self._device)
        if len(self._seconds) == self.calls - 1:
            self._counter.__enter__()
        self._began = time.perf_counter() - stand_in.DEVICE.seconds

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        self._seconds.append(time.perf_counter() - stand_in.DEVICE.seconds - self._began)
        if len(self._seconds) == self.calls:
            self._counter.__exit__(None, None, None)

    def figures(self, replays: int = 0) -> dict[str, float]:
        seconds = statistics.median(self._seconds[_WARM_CALLS:-1])
        return {"operations": self._counter.count + replays, "host_seconds": seconds}


def run_host(bench: Bench) -> dict[str, Any]:
    on_gpu = bench.hardware.kind == "cuda"
    try:
        with nullcontext() if on_gpu else stand_in.standing_in():
            rows = measure_host(bench.folder, ["gpu=auto"] if on_gpu else ["gpu=cpu", "gpu.precision=fp32"])
    finally:
        remove_folder(bench.folder / "base")
    checks = {}
    for name, target in TARGETS.items():
        count = rows[name]["operations"]
        checks[f"{count:,.0f} operations for {name} (target: {target:,})"] = count <= target
    notes = [] if on_gpu else ["A stand-in ran the graphs. On a GPU, each launch adds to the host's time."]
    return {"contestants": rows, **verdict(checks, notes)}


def measure_host(folder: Path, words: Sequence[str]) -> dict[str, dict[str, float]]:
    write_random_base(folder / "base", "qwen3", **NARROW)
    rows = [{"question": f"{chr(65 + number)}?", "answer": "Yes."} for number in range(_ROWS)]
    words = [
        *(*words, f"base={folder / 'base'}", f"data.path={written(folder / 'rows.jsonl', rows)}"),
        *(
            f"train.batch_size={_ROWS}",
            f"train.max_steps={_WARM_CALLS + _TIMED_CALLS + 1}",
            "data.val_fraction=0",
        ),
        *("data.share_prefix=false", "gpu.compile=false", "gpu.recompute=false"),
    ]
    figures = {}
    for name, graphs in ((PLAIN, False), (RECORDED, True)):
        start = new_start(compose(FINETUNE, [*words, f"gpu.cuda_graphs={graphs}"]))
        module, data = build(start, SFT().data(start))
        module.standalone, meter = False, _Meter(torch.device(module.plan.hardware.kind))
        with quiet_lightning():
            make_trainer(module.plan, [meter], limit_val_batches=0).fit(module, datamodule=data)
        if graphs and (why := module.fast_paths.why_off()["cuda_graphs"]):
            raise GptlabError(f"The step cannot be recorded: {why}.")
        figures[name] = meter.figures(replays=2 if graphs else 0)  # the micro-batch's and the optimizer's
    for name, graphs in ((DECODED, False), (RECORDED_DECODING, True)):
        figures[name] = measure_decoding(module.model.eval(), graphs=graphs)
    return figures


def measure_decoding(model: CausalLM, *, graphs: bool, rows: int = _ROWS) -> dict[str, float]:
    """One step for all rows, with its sampling and its share of reading the tokens back."""
    meter = _Meter(model.device, timed_calls=3)

    def after_token(answer: list[int]) -> bool:
        """Each of the meter's calls is the steps from one read to the next."""
        if len(answer) % STEPS_PER_READ == 0:
            if len(answer) > STEPS_PER_READ:
                meter.on_train_batch_end()
            if len(answer) < sampling.max_tokens:
                meter.on_train_batch_start()
        return len(answer) == sampling.max_tokens

    sampling = Sampling(max_tokens=(meter.calls + 1) * STEPS_PER_READ, top_p=0.9, seed=0)
    prompts = [Prompt([1], sampling.max_tokens + 1, after_token)]
    prompts += [Prompt([2 + row]) for row in range(rows - 1)]
    prompter = cast(Prompter, SimpleNamespace(decode=str, stop_ids=(), vocab_size=model.loss.vocab_size))
    TextModel(model, prompter, cuda_graphs=graphs).continue_all(prompts, sampling, rows=rows)
    replays = 2 * STEPS_PER_READ if graphs else 0  # the forward pass's and the sampler's
    return {name: figure / STEPS_PER_READ for name, figure in meter.figures(replays).items()}
