"""What making a model smaller changed."""

from typing import Any

from gptlab.reporting.terminal import print_table
from gptlab.units import format_size


def print_change(before: dict[str, Any], after: dict[str, Any]) -> None:
    rows = [
        [
            title,
            format_size(own["size_bytes"]),
            f"{own['tokens_per_second']:,.0f}",
            own["loss"] and f"{own['loss']:.4f}",
        ]
        for title, own in (("before", before), ("after", after))
    ]
    print_table(["", "size", "tokens/s", "loss on a sample"], rows)
