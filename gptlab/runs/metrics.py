"""`Metric`: a figure that a task measures beside its loss, as loggers and reports need to know it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """Rows of `metrics.jsonl` hold it as `train_<name>` and `val_<name>`, and the summary as `val_<name>`."""

    name: str
    label: str
    higher_is_better: bool | None = None  # None if neither is
    is_share: bool = False  # between 0 and 1, and shown in percent
