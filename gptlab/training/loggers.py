"""Where logged rows go: `metrics.jsonl` and TensorBoard."""

import copy
import math
import re
import textwrap
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from gptlab.config.options import flatten, show
from gptlab.runs.folder import RunFolder
from gptlab.runs.journal import Journal, read_rows
from gptlab.runs.metrics import Metric, headline_metrics
from gptlab.units import GIB, capitalized

# A row's keys as TensorBoard tags. Sizes are shown in GiB.
TAGS = {
    "train_loss": "loss/train",
    "val_loss": "loss/val",
    "val_bits_per_byte": "loss/val_bits_per_byte",
    "lr": "optimizer/lr",
    "grad_norm": "optimizer/grad_norm",
    "tokens": "progress/tokens",
    "epochs": "progress/epochs",
    "tokens_per_second": "speed/tokens_per_second",
    "samples_per_second": "speed/samples_per_second",
    "epoch_seconds": "speed/epoch_seconds",
    "mfu": "speed/mfu",
    "memory_bytes": "memory/held_gib",
    "peak_memory_bytes": "memory/peak_gib",
    "gpu_utilization": "gpu/utilization",
    "gpu_celsius": "gpu/celsius",
    "gpu_watts": "gpu/watts",
}
SAMPLE_TAG = "sample"
LAYOUT = {
    "Learning": {
        "Loss": ["train_loss", "val_loss"],
        "Bits per byte": ["val_bits_per_byte"],
        "Learning rate": ["lr"],
        "Gradient norm": ["grad_norm"],
    },
    "Speed": {
        "Tokens per second": ["tokens_per_second"],
        "Samples per second": ["samples_per_second"],
        "Seconds per epoch": ["epoch_seconds"],
        "MFU": ["mfu"],
    },
    "Memory": {"GiB": ["memory_bytes", "peak_memory_bytes"]},
    "GPU": {"Utilisation": ["gpu_utilization"], "Celsius": ["gpu_celsius"], "Watts": ["gpu_watts"]},
}
# The HParams tab opens on its first five columns, so it gets what people compare, not every key.
_HPARAMS = (
    *("gpu.batch_size", "gpu.compile", "gpu.precision", "model.arch", "model.d_model", "model.n_layer"),
    *("optim.lr", "optim.name", "optim.schedule", "train.batch_size", "train.seed", "train.seq_len"),
)
_HPARAM_METRICS = ("val_loss", "train_loss", "tokens", "tokens_per_second", "peak_memory_bytes")


def _metric_tags(metrics: Sequence[Metric]) -> dict[str, str]:
    tags = {}
    for metric in metrics:
        stem = f"{metric.group}/{metric.name.removeprefix(f'{metric.group}_')}"
        tags[metric.train_key] = f"{stem}/train"
        tags[metric.val_key] = f"{stem}/val"
    return tags


def _charts(metrics: Sequence[Metric]) -> dict[str, dict[str, list[str]]]:
    """`LAYOUT`, with the groups of the task's metrics after Learning."""
    names = ["Learning", *(capitalized(metric.group) for metric in metrics), *LAYOUT]
    groups = {name: copy.deepcopy(LAYOUT.get(name, {})) for name in names}
    for metric in metrics:
        title = metric.chart or capitalized(metric.label_in_group)
        groups[capitalized(metric.group)].setdefault(title, []).extend([metric.train_key, metric.val_key])
    return groups


def _is_row(metrics: Mapping[str, float]) -> bool:
    """Whether these are a step's row, and not values that a user's callback logs."""
    return "step" in metrics and "tokens" in metrics


class _RunLogger(Logger):
    @property
    def name(self) -> str:
        return "gptlab"

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The settings are in the run's `config.yaml` already."""


class MetricsFile(_RunLogger):
    def __init__(self, run: RunFolder) -> None:
        self._metrics, self._samples = Journal(run.metrics), Journal(run.samples)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if _is_row(metrics):
            self._metrics.write_row(metrics)

    def log_sample(self, text: str, step: int) -> None:
        self._samples.write_row({"step": step, "text": text})

    def sync(self) -> None:
        self._metrics.sync()
        self._samples.sync()

    def finalize(self, status: str) -> None:
        self._metrics.close()
        self._samples.close()


class Dashboard(_RunLogger):
    """TensorBoard's events. `settings` is the resolved config, and `given` the keys that the user set.

    A resumed run's events are written anew from its rows, so they have no gaps and no repeats.
    """

    def __init__(
        self,
        run: RunFolder,
        settings: Mapping[str, Any],
        given: Collection[str],
        *,
        gpu: bool,
        metrics: Sequence[Metric] = (),
    ) -> None:
        run.tensorboard.mkdir(exist_ok=True)
        for earlier in run.tensorboard.glob("events.out.tfevents.*.gptlab"):
            earlier.unlink()
        # SummaryWriter holds events back for seconds, and its thread dies of a full disk.
        self._journal = Journal(run.tensorboard / f"events.out.tfevents.{time.time_ns()}.gptlab")
        self._records = RecordWriter(self._journal)
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._tags = TAGS | _metric_tags(metrics)
        layout = {
            group: {
                title: ["Multiline", [f"^{re.escape(self._tags[key])}$" for key in keys]]
                for title, keys in charts.items()
            }
            for group, charts in _charts(metrics).items()
            if gpu or group != "GPU"
        }
        shown = {
            key: show(value) if isinstance(value, bool) else value
            for key, value in flatten(settings).items()
            if value is not None and "." in key and (key in _HPARAMS or key in given)
        }
        compared = [*(metric.val_key for metric in headline_metrics(metrics)), *_HPARAM_METRICS]
        *opening, self._closing = summaries.hparams(shown, {self._tags[key]: 0 for key in compared})
        for summary in (summaries.custom_scalars(layout), *opening):
            self._add(summary)
        for row in read_rows(run.metrics):
            self.log_metrics(row, row["step"])
        for row in read_rows(run.samples):
            self.log_sample(row["text"], row["step"])

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        summary = Summary()
        for key, value in metrics.items():
            if not _is_row(metrics):
                summary.value.add(tag=f"own/{key}", simple_value=float(value))
            elif key in self._tags:
                unit = GIB if self._tags[key].startswith("memory/") else 1
                summary.value.add(
                    tag=self._tags[key], simple_value=math.nan if value is None else value / unit
                )
        self._add(summary, step, metrics.get("unix_time"))

    def log_sample(self, text: str, step: int) -> None:
        # TensorBoard renders Markdown. Indented, the sample is a code block, whatever it holds.
        self._add(summaries.text(SAMPLE_TAG, textwrap.indent(text, "    ", lambda _: True)), step)

    def finalize(self, status: str) -> None:
        if self._closing is not None:
            self._add(self._closing)
            self._journal.close()
            self._closing = None

    def _add(self, summary: Summary, step: int | None = None, unix_time: float | None = None) -> None:
        event = Event(wall_time=unix_time or time.time(), step=step, summary=summary)
        self._records.write(event.SerializeToString())
