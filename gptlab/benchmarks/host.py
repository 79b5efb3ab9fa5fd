"""`suite=host`: what a step and a decoded token ask of the host, which a GPU cannot outrun.

The model is a Qwen3 of 28 layers that is so narrow that its arithmetic is next to nothing. Without a GPU,
the stand-in takes the place of CUDA graphs and flash attention, and its own time is left out.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab.benchmarks import stand_in
from gptlab.benchmarks.contest import Bench, verdict
from gptlab.benchmarks.finetune import write_random_base, written
from gptlab.config.compose import FINETUNE, compose
from gptlab.errors import GptlabError
from gptlab.files import remove_folder
from gptlab.hardware.detect import synchronize
from gptlab.runs.resume import new_start
from gptlab.tasks.sft import SFT
from gptlab.training.run import build
from gptlab.training.trainer import make_trainer, quiet_lightning

PLAIN, RECORDED, DECODED = "a LoRA step", "the same as a CUDA graph", "a decoded token"
TARGETS = {PLAIN: 3000, RECORDED: 50}  # the most operations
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

    calls = _WARM_CALLS + _TIMED_CALLS + 1

    def __init__(self, device: torch.device) -> None:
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

    def measure(self, work: Callable[[], object]) -> None:
        for _ in range(self.calls):
            self.on_train_batch_start()
            work()
            self.on_train_batch_end()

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
        checks[f"{count:,} operations for {name} (target: {target:,})"] = count <= target
    notes = [] if on_gpu else ["A stand-in ran the graphs. On a GPU, each launch adds to the host's time."]
    return {"contestants": rows, **verdict(checks, notes)}


def measure_host(folder: Path, words: Sequence[str]) -> dict[str, dict[str, float]]:
    write_random_base(folder / "base", "qwen3", **NARROW)
    rows = [{"question": f"{chr(65 + number)}?", "answer": "Yes."} for number in range(_ROWS)]
    words = [
        *(*words, f"base={folder / 'base'}", f"data.path={written(folder / 'rows.jsonl', rows)}"),
        *(f"train.batch_size={_ROWS}", f"train.max_steps={_Meter.calls}", "data.val_fraction=0"),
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
        figures[name] = meter.figures(replays=2 * graphs)  # of the micro-batch and of the optimizer's step
    meter = _Meter(module.device)
    with module.model.eval().decoding(1, meter.calls + 1) as decoder:
        decoder.prefill([0], [[1]])
        meter.measure(lambda: decoder.decode([0], [1]))
    return figures | {DECODED: meter.figures()}
