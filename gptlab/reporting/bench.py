"""A benchmark's tables and its plot."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gptlab.reporting.plots import Bars, bar_charts
from gptlab.reporting.terminal import print_table
from gptlab.units import format_bytes


class _Column(NamedTuple):
    heading: str
    show: Callable[[Any], str]


_COLUMNS = {
    "val_loss": _Column("val loss", "{:.3f}".format),
    "val_bits_per_byte": _Column("bits per byte", "{:.3f}".format),
    "parameters": _Column("parameters", "{:,.0f}".format),
    "epochs": _Column("epochs", "{:.1f}".format),
    "tokens": _Column("tokens", "{:,.0f}".format),
    "train_seconds": _Column("training", "{:.1f}s".format),
    "steps": _Column("steps", "{:,.0f}".format),
    "step_seconds": _Column("a step", "{:.1f}s".format),
    "reward": _Column("reward", "{:.2f}".format),
    "command_seconds": _Column("command", "{:.2f}s".format),
    "tokens_per_second": _Column("tokens/s", "{:,.0f}".format),
    "overall_tokens_per_second": _Column("with the first steps", "{:,.0f}".format),
    "speed_ratio": _Column("against the first", "{:.2f}×".format),
    "speed_change": _Column("change", "{:+.0%}".format),
    "share_of_peak": _Column("of the matmul peak", "{:.0%}".format),
    "overhead": _Column("share of a step", "{:.1%}".format),
    "above_best": _Column("above the best", "{:.1%}".format),
    "best": _Column("the best", str),
    "count": _Column("count", str),
    "operations": _Column("operations", "{:,.0f}".format),
    "host_seconds": _Column("the host's time", lambda seconds: f"{1000 * seconds:.1f} ms"),
    "state_bytes": _Column("weights and optimizer", format_bytes),
    "text_bytes_per_second": _Column("tokenizing", lambda rate: f"{rate / 1e6:.1f} MB/s"),
    "share_of_tokenizers": _Column("of tokenizers alone", "{:.0%}".format),
    "start_seconds": _Column("to the first step", "{:.2f}s".format),
    "open_seconds": _Column("opening the data", "{:.3f}s".format),
    "examples_per_second": _Column("examples/s", "{:.2f}".format),
    "mfu": _Column("MFU", "{:.1%}".format),
    "peak_memory_bytes": _Column("peak memory", format_bytes),
    "blocked_seconds": _Column("training waits", "{:.3f}s".format),
    "loss": _Column("loss", "{:.4f}".format),
    "size_bytes": _Column("size", format_bytes),
    "file_bytes": _Column("file", format_bytes),
    "memory_error": _Column("error in memory", "{:+.1%}".format),
    "speed_error": _Column("error in speed", "{:+.1%}".format),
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
            [title, *(_COLUMNS[key].heading for key in keys)],
            [[name, *(_cell(row, key) for key in keys)] for name, row in rows.items()],
        )
    print("\n" + results["verdict"])


def plot_bench(results: dict[str, Any]) -> bytes:
    """A bar is a median, and the line across it goes from the least run to the greatest."""
    charts = [
        [
            Bars(
                f"{title}\n{_COLUMNS[key].heading}" if title and not column else _COLUMNS[key].heading,
                {name: row[key] for name, row in rows.items()},
                _COLUMNS[key].show,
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
    show, spread = _COLUMNS[key].show, _spread(row, key)
    timed = key.endswith(("seconds", "per_second", "overhead"))
    if not (spread and timed):
        return show(row[key])
    least, greatest = spread
    return f"{show(row[key])} ({show(least)}–{show(greatest)})"
