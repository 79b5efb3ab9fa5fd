"""`suite=data`: the memory and speed of preparing a corpus at two sizes, and of loading it."""

import json
import os
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import run_contest, verdict
from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents
from gptlab.data.readers import Tally
from gptlab.data.sources import find_corpus
from gptlab.errors import UserError
from gptlab.units import GIB, MIB, format_bytes, format_count

FORMS = {"one line": "txt", "JSON Lines": "jsonl"}
LOADERS = {
    "no workers": ("data.preload=false", "data.workers=0"),
    "1 worker, prefetch 1": ("data.preload=false", "data.workers=1", "data.prefetch=1"),
    "1 worker, prefetch 4": ("data.preload=false", "data.workers=1", "data.prefetch=4"),
    "2 workers, prefetch 1": ("data.preload=false", "data.workers=2", "data.prefetch=1"),
    "2 workers, prefetch 4": ("data.preload=false", "data.workers=2", "data.prefetch=4"),
    "preloaded": ("data.preload=true", "data.workers=0"),
}
# The same model at both sizes of corpus.
_ONE_STEP = (
    *("gpu=cpu", "model=gpt_nano", "train.batch_size=4", "train.max_steps=1"),
    *("train.sample_tokens=0", "checkpoint.enabled=false"),
)
_START_REPEATS = 3


def seed_lines(path: str | None) -> list[str]:
    (source,) = find_corpus(DataConfig(path=path)).sources
    lines = "".join(piece for _, piece in Documents(source, Tally(), 20_000_000)).splitlines(keepends=True)
    if len(lines) < 1000:
        raise UserError(f"{source.name} has under 1,000 lines, too few to make a corpus from. Give more.")
    return lines


def write_corpus(path: Path, lines: list[str], size_bytes: int) -> None:
    """Documents of random lines. As `.txt` they are run together on a single line."""
    rng, written = random.Random(0), 0
    with path.open("wb") as file:
        while written < size_bytes:
            text = "".join(rng.choices(lines, k=rng.randint(10, 150)))
            row = text.replace("\n", " ") if path.suffix == ".txt" else json.dumps({"text": text}) + "\n"
            written += file.write(row.encode("utf-8"))


def run_data(lines: list[str], megabytes: int, repeats: int, folder: Path) -> dict[str, Any]:
    sizes = {"small": megabytes // 10, "large": megabytes}
    with _scratch(folder / "scratch") as scratch:
        keys = {}
        for form, suffix in FORMS.items():
            for size in sizes.values():
                write_corpus(path := scratch / f"{size}.{suffix}", lines, size * 10**6)
                keys[f"{size} MB, {form}"] = [f"data.path={path}", "data.tokenizer=bpe"]
        # Each is prepared once, since the second time would find the cache.
        preparing = run_contest(
            {name: ["gptlab.prepare", *own, "json=true"] for name, own in keys.items()}, 1, scratch
        )
        probe = "gptlab.benchmarks.data_probes"
        alone = run_contest(
            {name: [probe, "tokenizer", *own] for name, own in keys.items()}, repeats, scratch
        )
        small, large = (f"{size} MB, JSON Lines" for size in sizes.values())
        loading = run_contest(
            {name: [probe, "loader", *keys[large], *own] for name, own in LOADERS.items()}, repeats, scratch
        )
        starts = {name: [probe, "start", *keys[name], *_ONE_STEP] for name in (small, large)}
        starting = run_contest(starts, max(repeats, _START_REPEATS), scratch)
    for name, result in preparing.items():
        result["text_bytes_per_second"] = result["text_bytes"] / result["tokenize_seconds"]
        result["share_of_tokenizers"] = result["text_bytes_per_second"] / alone[name]["text_bytes_per_second"]
    tables = {
        "Preparing": preparing,
        "The loader alone, 64 × 1,024 tokens a step": loading,
        "Training on cached tokens": starting,
    }
    return {"tables": tables, "tokenizers_alone": alone, **judge(preparing, loading, starting)}


def judge(preparing: dict[str, Any], loading: dict[str, Any], starting: dict[str, Any]) -> dict[str, Any]:
    """`preparing` has the small and then the large corpus of each form; `starting` of one form."""
    peaks = [result["peak_memory_bytes"] for result in preparing.values()]
    growth = max(large - small for small, large in zip(peaks[::2], peaks[1::2], strict=True))
    share = min(result["share_of_tokenizers"] for result in preparing.values())
    rate = min(result["tokens_per_second"] for result in loading.values())
    small, large = (result["start_seconds"] for result in starting.values())
    checks = {
        f"Ten times the text peaks {growth / MIB:+.0f} MiB higher (target: within 200)": growth <= 200 * MIB,
        f"The highest peak is {format_bytes(max(peaks))} (target: under 1.5 GiB)": max(peaks) < 1.5 * GIB,
        f"Tokenizing runs at {share:.0%} or more of tokenizers alone (target: 80%)": share >= 0.8,
        f"The slowest loader gives {format_count(rate)} tokens/s (target: 5M)": rate >= 5e6,
        f"Ten times the text starts in {large / small:.2f}× the time (target: within 10%)": large
        <= 1.1 * small,
    }
    return verdict(checks)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A folder for the corpora and for an empty cache, which is deleted afterwards."""
    folder.mkdir()
    before = os.environ.get("GPTLAB_CACHE")
    os.environ["GPTLAB_CACHE"] = str(folder.absolute() / "cache")
    try:
        yield folder
    finally:
        os.environ.pop("GPTLAB_CACHE")
        os.environ.update({} if before is None else {"GPTLAB_CACHE": before})
        shutil.rmtree(folder, ignore_errors=True)
