"""A benchmark's table."""

from collections.abc import Callable
from typing import Any

from gptlab.reporting.terminal import print_table
from gptlab.units import format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "val_loss": ("val loss", "{:.3f}".format),
    "tokens": ("tokens", "{:,.0f}".format),
    "train_seconds": ("training", "{:.1f}s".format),
    "command_seconds": ("command", "{:.1f}s".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "text_bytes_per_second": ("tokenizing", lambda rate: f"{rate / 1e6:.1f} MB/s"),
    "share_of_tokenizers": ("of tokenizers alone", "{:.0%}".format),
    "start_seconds": ("to the first step", "{:.2f}s".format),
    "open_seconds": ("opening the data", "{:.3f}s".format),
    "examples_per_second": ("examples/s", "{:.2f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "peak_memory_bytes": ("peak memory", format_bytes),
    "blocked_seconds": ("training waits", "{:.3f}s".format),
    "loss": ("loss", "{:.4f}".format),
    "size_bytes": ("size", format_bytes),
    "file_bytes": ("file", format_bytes),
    "memory_error": ("error in memory", "{:+.1%}".format),
    "speed_error": ("error in speed", "{:+.1%}".format),
}


def print_bench(results: dict[str, Any]) -> None:
    hardware = results["hardware"]
    print(f"\n{hardware['name']}, {hardware['cores']} cores, torch {results['torch']}")
    for title, rows in results.get("tables", {"": results.get("contestants")}).items():
        shown = {key: column for key, column in _COLUMNS.items() if all(key in row for row in rows.values())}
        print()
        print_table(
            [title, *(heading for heading, _ in shown.values())],
            [[name, *(show(row[key]) for key, (_, show) in shown.items())] for name, row in rows.items()],
        )
    print("\n" + results["verdict"])
