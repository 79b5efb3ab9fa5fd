"""`suite=budget`: what the defaults make of a text and a time limit. More time must never do harm."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from gptlab.benchmarks import texts
from gptlab.benchmarks.contest import Bench, Rows, gptlab_train, verdict

SMALL, MEDIUM, LARGE = 120_000, 1_000_000, 4_000_000  # in characters
BUDGETS = (30, 90, 300)  # in seconds
MOST_RISE = 0.005
_MEASURES = ("val_bits_per_byte", "command_seconds", "parameters", "epochs")


def run_budget(bench: Bench) -> dict[str, Any]:
    large_path = bench.config.data.large_path
    large_prose = texts.read_beginning(large_path, LARGE) if large_path else ""
    code = texts.read_beginning(None, LARGE)
    tables, checks, notes = {}, {}, []
    for kind, text, large_text in (("prose", bench.text, large_prose), ("code", code, code)):
        sizes = (("120 KB", SMALL, text), ("1 MB", MEDIUM, text), ("4 MB", LARGE, large_text))
        for label, size, source in sizes:
            if len(source) < size:
                key = "data.large_path" if size == LARGE else "data.path"
                notes.append(f"{label} of {kind} is left out. Give a {key} of that size.")
                continue
            title = f"{kind}, {label}"
            tables[title] = rows = _run_each_budget(bench, f"{kind}-{size}", source[:size])
            rise = worst_rise({seconds: rows[f"{seconds:g} s"]["val_bits_per_byte"] for seconds in BUDGETS})
            line = f"{title}: more time changes bits per byte by {rise:+.1%} at worst"
            checks[f"{line} (target: {MOST_RISE:+.1%})"] = rise <= MOST_RISE
    return {"tables": tables, **verdict(checks, notes)}


def _run_each_budget(bench: Bench, name: str, text: str) -> Rows:
    """The text's last tenth is a separate file, so that every tokenizer is scored on the same bytes."""
    folder, cut = bench.folder.absolute() / name, len(text) * 9 // 10
    folder.mkdir()
    words = [
        f"data.path={texts.save_text(folder, text[:cut], 'train')}",
        f"data.val_path={texts.save_text(folder, text[cut:], 'val')}",
    ]
    rows: Rows = {}
    for seconds in BUDGETS:
        runs_folder = folder / f"{seconds:g}s"
        empty_cache = {"GPTLAB_CACHE": str(runs_folder / "cache")}  # so that tokenizing counts too
        contestant = {f"{seconds:g} s": gptlab_train(*words, f"train.max_time={seconds:g}s")}
        rows |= bench.contest(contestant, str(runs_folder), environment=empty_cache, measures=_MEASURES)
    return rows


def worst_rise(bits_by_seconds: Mapping[int, float]) -> float:
    """The largest share by which a run's bits per byte exceed those of any shorter run."""
    pairs = combinations(sorted(bits_by_seconds), 2)
    return max(bits_by_seconds[longer] / bits_by_seconds[shorter] - 1 for shorter, longer in pairs)
