"""`suite=data`: the memory and speed of preparing a corpus at two sizes, and of loading it.

Each probe imports inside its function, since `start` times the imports.
"""

import json
import random
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import Bench, Rows, probe, run_contest, verdict
from gptlab.config.compose import TRAIN, compose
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
_BASELINE_CHARACTERS = 50_000_000
_BASELINE_BATCH = 1000  # as `datasets` hands texts to a tokenizer
_LOADER_SECONDS = 2


def write_corpus(path: Path, lines: list[str], size_bytes: int) -> None:
    """Documents of random lines. As `.txt` they are run together on a single line."""
    rng, written = random.Random(0), 0
    with path.open("wb") as file:
        while written < size_bytes:
            text = "".join(rng.choices(lines, k=rng.randint(10, 150)))
            row = text.replace("\n", " ") if path.suffix == ".txt" else json.dumps({"text": text}) + "\n"
            written += file.write(row.encode("utf-8"))


def run_data(bench: Bench) -> dict[str, Any]:
    megabytes, repeats = bench.config.data.megabytes, bench.config.repeats
    lines, keys = bench.text.splitlines(keepends=True), {}
    with tempfile.TemporaryDirectory(dir=bench.folder, ignore_cleanup_errors=True) as scratch:
        empty_cache = {"GPTLAB_CACHE": str(Path(scratch, "cache").absolute())}
        contest = partial(run_contest, folder=Path(scratch), environment=empty_cache)
        for (form, suffix), size in product(FORMS.items(), (megabytes // 10, megabytes)):
            write_corpus(path := Path(scratch, f"{size}.{suffix}"), lines, size * 10**6)
            keys[f"{size} MB, {form}"] = [f"data.path={path}", "data.tokenizer=bpe"]
        # Each is prepared once, since the second time would find the cache.
        preparing = contest(
            {name: ["gptlab.prepare", *words, "json=true"] for name, words in keys.items()}, 1
        )
        alone = contest({name: probe(tokenizer, words=words) for name, words in keys.items()}, repeats)
        *_, small, large = keys
        loaders = {name: probe(loader, words=[*keys[large], *words]) for name, words in LOADERS.items()}
        starts = {name: probe(start, words=[*keys[name], *_ONE_STEP]) for name in (small, large)}
        loading, starting = contest(loaders, repeats), contest(starts, max(repeats, _START_REPEATS))
    for name, result in preparing.items():
        result["text_bytes_per_second"] = result["text_bytes"] / result["tokenize_seconds"]
        result["share_of_tokenizers"] = result["text_bytes_per_second"] / alone[name]["text_bytes_per_second"]
    tables = {
        "Preparing": preparing,
        "The loader alone, 64 × 1,024 tokens a step": loading,
        "Training on cached tokens": starting,
    }
    return {"tables": tables, "tokenizers_alone": alone, **judge(preparing, loading, starting)}


def judge(preparing: Rows, loading: Rows, starting: Rows) -> dict[str, Any]:
    """`preparing` has the small and then the large corpus of each form; `starting` of one form."""
    peaks = [result["peak_memory_bytes"] for result in preparing.values()]
    growth = max(large - small for small, large in zip(peaks[::2], peaks[1::2], strict=True))
    share = min(result["share_of_tokenizers"] for result in preparing.values())
    rate = min(result["tokens_per_second"] for result in loading.values())
    small, large = (result["start_seconds"] for result in starting.values())
    slower = large / small
    checks = {
        f"Ten times the text peaks {growth / MIB:+.0f} MiB higher (target: within 200)": growth <= 200 * MIB,
        f"The highest peak is {format_bytes(max(peaks))} (target: under 1.5 GiB)": max(peaks) < 1.5 * GIB,
        f"Tokenizing runs at {share:.0%} or more of tokenizers alone (target: 80%)": share >= 0.8,
        f"The slowest loader gives {format_count(rate)} tokens/s (target: 5M)": rate >= 5e6,
        f"Ten times the text starts in {slower:.2f}× the time (target: within 10%)": slower <= 1.1,
    }
    return verdict(checks)


def tokenizer(words: Sequence[str]) -> dict[str, float]:
    """The library's fastest batch call on texts that are already in memory, with its results thrown away."""
    import tokenizers

    from gptlab.data.documents import Documents
    from gptlab.data.readers import Tally
    from gptlab.data.sources import find_corpus
    from gptlab.data.text.prepare import prepare

    config = compose(TRAIN, words).config.data
    model = tokenizers.Tokenizer.from_str(json.dumps(prepare(config).tokenizer().contents()["model"]))
    texts = [text for _, text in Documents(find_corpus(config).sources[0], Tally(), _BASELINE_CHARACTERS)]
    started = time.perf_counter()
    for first in range(0, len(texts), _BASELINE_BATCH):
        model.encode_batch_fast(texts[first : first + _BASELINE_BATCH], add_special_tokens=False)
    seconds = time.perf_counter() - started
    return {"text_bytes_per_second": sum(len(text.encode()) for text in texts) / seconds}


def loader(words: Sequence[str]) -> dict[str, float]:
    """Batches as the training loop gets them, with no model."""
    from gptlab.hardware.detect import detect
    from gptlab.planning.plan import plan
    from gptlab.runs.resume import new_start
    from gptlab.tasks.pretrain import Pretrain
    from gptlab.training.clock import Clock
    from gptlab.training.datamodule import LanguageDataModule

    sizes = ["model=gpt_nano", "train.seq_len=1024", "train.batch_size=64", "train.max_steps=10000000"]
    request = compose(TRAIN, [*words, *sizes])
    data = Pretrain().data(new_start(request))
    settled = plan(request, detect(request.config.gpu), data.facts, Pretrain())
    datamodule = LanguageDataModule(data, settled, Clock(settled, data.facts))
    batches = iter(datamodule.train_dataloader())
    for _ in islice(batches, 10):  # workers start, and tokens are preloaded
        pass
    started, tokens = time.perf_counter(), 0
    while time.perf_counter() - started < _LOADER_SECONDS:
        tokens += next(batches).tokens
    return {"tokens_per_second": tokens / (time.perf_counter() - started)}


def start(words: Sequence[str]) -> dict[str, float]:
    """The time from before the imports to the end of the first step, and the data's part in it."""
    started = time.perf_counter()
    from lightning.pytorch import Callback

    from gptlab.runs.resume import new_start
    from gptlab.tasks.pretrain import Pretrain
    from gptlab.training.run import fit, launch

    measured = {}

    class StopAtOnce(Callback):
        def on_train_batch_end(self, *_: object, **__: object) -> None:
            measured["start_seconds"] = time.perf_counter() - started
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        request = compose(TRAIN, [*words, f"out={folder}"])
        opening = time.perf_counter()
        data = Pretrain().data(new_start(request))
        measured["open_seconds"] = time.perf_counter() - opening
        fit(launch(new_start(request), data), [lambda _: StopAtOnce()])
    return measured
