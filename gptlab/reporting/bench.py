"""A benchmark's tables and its plot."""

from collections.abc import Callable, Iterable
from typing import Any

from gptlab.reporting.plots import Bars, bar_charts
from gptlab.reporting.terminal import print_table
from gptlab.units import format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "val_loss": ("val loss", "{:.3f}".format),
    "val_bits_per_byte": ("bits per byte", "{:.3f}".format),
    "parameters": ("parameters", "{:,.0f}".format),
    "epochs": ("epochs", "{:.1f}".format),
    "tokens": ("tokens", "{:,.0f}".format),
    "train_seconds": ("training", "{:.1f}s".format),
    "command_seconds": ("command", "{:.2f}s".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "overall_tokens_per_second": ("with the first steps", "{:,.0f}".format),
    "speed_ratio": ("against the first", "{:.2f}×".format),
    "speed_change": ("change", "{:+.0%}".format),
    "share_of_peak": ("of the matmul peak", "{:.0%}".format),
    "overhead": ("share of a step", "{:.1%}".format),
    "above_best": ("above the best", "{:.1%}".format),
    "best": ("the best", str),
    "count": ("count", str),
    "operations": ("operations", "{:,.0f}".format),
    "host_seconds": ("the host's time", lambda seconds: f"{1000 * seconds:.1f} ms"),
    "state_bytes": ("weights and optimizer", format_bytes),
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
# The first three of these that a table has are plotted.
_PLOTTED = (
    "val_bits_per_byte",
    *("above_best", "overhead", "memory_error", "speed_error", "train_seconds", "command_seconds"),
    *("tokens_per_second", "examples_per_second", "text_bytes_per_second", "start_seconds"),
    *(
        "blocked_seconds",
        "state_bytes",
        "peak_memory_bytes",
        "size_bytes",
        "loss",
        "count",
        "operations",
        "host_seconds",
    ),
)
Rows = dict[str, dict[str, Any]]


def print_bench(results: dict[str, Any]) -> None:
    print(f"\n{_machine(results)}")
    for title, rows in _tables(results).items():
        keys = _shared(_COLUMNS, rows)
        print()
        print_table(
            [title, *(_COLUMNS[key][0] for key in keys)],
            [[name, *(_cell(row, key) for key in keys)] for name, row in rows.items()],
        )
    print("\n" + results["verdict"])


def plot_bench(results: dict[str, Any]) -> bytes:
    """A bar is a median, and the line across it goes from the least run to the greatest."""
    charts = [
        [
            Bars(
                f"{title}\n{_COLUMNS[key][0]}" if title and not column else _COLUMNS[key][0],
                {name: row[key] for name, row in rows.items()},
                _COLUMNS[key][1],
                {name: spread for name, row in rows.items() if (spread := _spread(row, key))},
            )
            for column, key in enumerate(_shared(_PLOTTED, rows)[:3])
        ]
        for title, rows in _tables(results).items()
    ]
    return bar_charts([row for row in charts if row], f"suite={results['suite']}: {_machine(results)}")


def _machine(results: dict[str, Any]) -> str:
    hardware = results["hardware"]
    return f"{hardware['name']}, {hardware['cores']} cores, torch {results['torch']}"


def _tables(results: dict[str, Any]) -> dict[str, Rows]:
    return results.get("tables") or {"": results["contestants"]}


def _shared(keys: Iterable[str], rows: Rows) -> list[str]:
    return [key for key in keys if all(key in row for row in rows.values())]


def _spread(row: dict[str, Any], key: str) -> tuple[float, float] | None:
    values = [run[key] for run in row.get("runs", ()) if isinstance(run, dict) and key in run]
    return (min(values), max(values)) if len(set(values)) > 1 else None


def _cell(row: dict[str, Any], key: str) -> str:
    show, spread = _COLUMNS[key][1], _spread(row, key)
    timed = key.endswith(("seconds", "per_second", "overhead"))
    return show(row[key]) + (f" ({show(spread[0])}–{show(spread[1])})" if spread and timed else "")
