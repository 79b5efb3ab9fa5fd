"""`Metric`: a figure that a task measures beside its loss, as loggers and reports need to know it.

A run's record stores its task's metrics, so a report needs neither torch nor the task's code.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from string import Template

from gptlab.files import Serializer
from gptlab.units import format_share


@dataclass(frozen=True)
class Floor:
    """A validation value below this one is a fault of the run, which its summary and its page tell."""

    value: float
    finding: str  # a sentence, as `Metric.sentence` takes it
    remedy: str


@dataclass(frozen=True)
class Metric:
    """Rows of `metrics.jsonl` hold it as `train_<name>` and `val_<name>`, and the summary as `val_<name>`.

    A metric that has a direction is a headline: it gets a tile, and a column in comparisons and sweeps. The
    first of them names the best run, unless there are match rates.
    """

    name: str
    label: str
    higher_is_better: bool | None = None  # None if neither is
    is_share: bool = False  # between 0 and 1, and shown in percent
    group: str = "task"  # its section in TensorBoard, and its line in the terminal
    chart: str | None = None  # the title of a chart that it shares with other metrics
    verdict: str | None = None  # a sentence that judges the run, in place of how many answers match
    floor: Floor | None = None
    # Whether training maximizes it. A run then shows it, negated, as its loss, calls it `<name>` in its rows,
    # and keeps its value before the first step as `val_<name>_before`.
    is_objective: bool = False
    # It is not measured, but is the first of these metrics less the second. A record does not store this.
    difference_of: tuple[str, str] | None = field(default=None, compare=False)

    @property
    def val_key(self) -> str:
        return f"val_{self.name}"

    @property
    def train_key(self) -> str:
        return self.name if self.is_objective else f"train_{self.name}"

    @property
    def label_in_group(self) -> str:
        return self.label.removeprefix(f"{self.group} ")

    def show(self, value: float) -> str:
        if self.is_share:
            return format_share(value)
        return f"{value:,.2f}" if abs(value) >= 0.1 else f"{value:.2g}"

    def sentence(self, text: str, value: float, *, held_out: bool = True, before: float | None = None) -> str:
        """`text` with `$value` and `$before` filled in, and `$rows`, which names what was measured."""
        rows = "held-out rows" if held_out else "rows that it trained on"
        at_first = "?" if before is None else self.show(before)
        return Template(text).safe_substitute(value=self.show(value), before=at_first, rows=rows)


def headline_metrics(metrics: Iterable[Metric]) -> list[Metric]:
    return [metric for metric in metrics if metric.higher_is_better is not None]


METRIC = Serializer(
    Metric,
    "name label higher_is_better is_share group chart verdict is_objective",
    floor=Serializer(Floor, "value finding remedy"),
)
