"""The measurements of `suite=data` that need a process of their own. Each prints JSON."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice

from gptlab.config.compose import TRAIN, compose

_BASELINE_CHARACTERS = 50_000_000
_BASELINE_BATCH = 1000  # as `datasets` hands texts to a tokenizer
_LOADER_SECONDS = 2


def tokenizer(words: Sequence[str]) -> dict[str, float]:
    """The library's fastest batch call on texts that are already in memory, with its results thrown away."""
    import tokenizers

    from gptlab.data.documents import Documents
    from gptlab.data.prepare import prepare
    from gptlab.data.readers import Tally
    from gptlab.data.sources import find_corpus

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
    from gptlab.data.prepare import prepare
    from gptlab.hardware.detect import detect
    from gptlab.planning.plan import plan
    from gptlab.tasks.pretrain import Pretrain
    from gptlab.training.clock import Clock
    from gptlab.training.datamodule import LanguageDataModule

    sizes = ["model=gpt_nano", "train.seq_len=1024", "train.batch_size=64", "train.max_steps=10000000"]
    request = compose(TRAIN, [*words, *sizes])
    data = prepare(request.config.data)
    settled = plan(request, detect(request.config.gpu), data.facts, Pretrain())
    batches = iter(
        LanguageDataModule(Pretrain(), data, settled, Clock(settled, data.facts)).train_dataloader()
    )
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

    from gptlab.data.prepare import prepare
    from gptlab.runs.resume import new_start
    from gptlab.training.run import fit, launch

    measured = {}

    class StopAtOnce(Callback):
        def on_train_batch_end(self, *_: object, **__: object) -> None:
            measured["start_seconds"] = time.perf_counter() - started
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        request = compose(TRAIN, [*words, f"out={folder}"])
        opening = time.perf_counter()
        data = prepare(request.config.data)
        measured["open_seconds"] = time.perf_counter() - opening
        fit(launch(new_start(request), data), [lambda _: StopAtOnce()])
    return measured


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = {"tokenizer": tokenizer, "loader": loader, "start": start}[sys.argv[1]](sys.argv[2:])
    print(json.dumps(result))
