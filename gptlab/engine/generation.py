"""Generate text from any `CausalLM`: one answer, or a stream of any number of them.

| module | job |
|---|---|
| `answers` | a prompt, its answer while it is written, and the completion |
| `batching` | which answers have the cache's rows, and the cache's size |
| `decoder` | prefill and a decoding step, with the model's own weights |
| `kv_cache` | the cache, and attention over it |
| `state_cache` | the states of a hybrid model's other layers |
| `sampling` | the next token of all rows |
| `recorded_steps` | the same steps as CUDA graphs |
"""

import secrets
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor
from tqdm import tqdm

from gptlab.engine.answers import Answer, Completion, OnText, Prompt
from gptlab.engine.batching import CacheSize, Choose, Engine, Job
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.sampling import Sampling, first_counter
from gptlab.engine.text_stream import TextStream

__all__ = ["Completion", "Prompt", "Prompter", "Sampling", "TextModel"]

_QUIET_SECONDS = 2  # before a progress bar appears
_ENDLESS_CONTEXT = 2**40  # of a model that states none


class Prompter(Protocol):
    """Between text and tokens: a tokenizer, with a chat template if the model was trained on one."""

    @property
    def plain(self) -> bool:
        """Whether the model continues a text, so that a prompt is not wrapped."""

    @property
    def stop_ids(self) -> Sequence[int]: ...

    @property
    def vocab_size(self) -> int: ...

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]: ...

    def conversation_ids(self, messages: Sequence[dict[str, str]]) -> list[int]: ...

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        """Without `special`, a template's own tokens are left out."""


@dataclass(frozen=True)
class TextModel:
    """A model that is ready to continue text, as in `complete("Once", Sampling(max_tokens=20)).text`."""

    model: CausalLM
    prompter: Prompter
    rows: int | None = None  # for a stream that is given none
    cuda_graphs: bool = True  # whether decoding steps may be recorded
    engine: Engine | None = field(default=None, repr=False)  # that `keeping_engine` holds

    def complete(self, prompt: str, sampling: Sampling, *, raw: bool = False) -> Completion:
        return self.continue_all([self.prompter.prompt_ids(prompt, raw=raw)], sampling)[0]

    def logits(self, ids: Tensor) -> Tensor:
        return self.model.logits(self.model(ids.to(self.model.device)))

    @contextmanager
    def keeping_engine(
        self, most_rows: int | None = None, length: int | None = None
    ) -> Iterator["TextModel"]:
        """The same model, whose KV cache and CUDA graphs last from one stream to the next until the end.

        Between its streams the weights may be updated in place, as an optimizer does. With `most_rows` and
        `length` (in tokens), the cache has that size whatever the free memory, so that a job repeats bit for
        bit. Only a longer text, or running out of memory, changes it.
        """
        planned = CacheSize(most_rows, length) if most_rows and length else None
        engine = Engine(self.model, cuda_graphs=self.cuda_graphs, lasting=True, planned=planned)
        try:
            yield replace(self, engine=engine)
        finally:
            engine.release()

    def continue_all(
        self, prompts: Iterable[Prompt | Sequence[int]], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        """All that `stream` yields, as a list."""
        return list(self.stream(prompts, sampling, **options))

    def stream(
        self,
        prompts: Iterable[Prompt | Sequence[int]],
        sampling: Sampling,
        *,
        answers: int = 1,
        first_number: int = 0,
        rows: int | None = None,
        on_text: OnText | None = None,
        progress: str | None = None,
        count: int | None = None,
        endless: bool = False,
        choose: Choose | None = None,
    ) -> Iterator[Completion]:
        """Yield `answers` completions for each prompt, in order. It reads a few hundred prompts ahead.

        - The prompts are numbered from `first_number`, and prompt N is seeded with `sampling.seed` + N.
        - `rows` answers are written at a time. By default the free memory decides.
        - `on_text` gets the text as it is written, which is of use for a single answer.
        - `progress` is the title of a bar on a terminal. `count` stands in for the prompts' `len`.
        - If `endless`, no token ends an answer.
        - `choose` picks each token on the host, in place of the sampler.
        """
        if isinstance(prompts, Sized):
            count = len(prompts)
        unwritten = self._answers(enumerate(prompts, first_number), sampling, answers, on_text, endless)
        bar = _ProgressBar(progress, None if count is None else count * answers)
        with closing(self._write(unwritten, sampling, bar, rows=rows, choose=choose)) as written:
            for _, completion in written:
                yield completion

    def as_finished(self, prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Yield each prompt's number and completion, with no wait for the longer answers before it."""
        unwritten = self._answers(enumerate(prompts), sampling, 1, None, False)
        return self._write(unwritten, sampling, _ProgressBar(None, None), in_order=False)

    def _write(
        self,
        unwritten: Iterator[Answer],
        sampling: Sampling,
        bar: "_ProgressBar",
        *,
        rows: int | None = None,
        choose: Choose | None = None,
        in_order: bool = True,
    ) -> Generator[tuple[int, Completion]]:
        began, engine = time.perf_counter(), self.engine or Engine(self.model, cuda_graphs=self.cuda_graphs)
        job = Job(
            engine,
            unwritten,
            sampling,
            vocab_size=self.prompter.vocab_size,
            rows=rows or self.rows,
            choose=choose,
        )
        next_answers = job.next_answers if in_order else job.any_answers

        def rate() -> float:
            return job.tokens / max(time.perf_counter() - began, 1e-9)

        try:
            while done := next_answers(lambda: bar.show(job.finished, rate())):
                bar.hide()  # the caller may print
                for answer in done:
                    yield answer.number, answer.completion(rate())
        finally:
            bar.close()
            if engine is not self.engine:
                engine.release()

    def _answers(
        self,
        numbered: Iterable[tuple[int, Prompt | Sequence[int]]],
        sampling: Sampling,
        per_prompt: int,
        on_text: OnText | None,
        endless: bool,
    ) -> Iterator[Answer]:
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        stop_ids = frozenset(() if endless else self.prompter.stop_ids)
        context = self.model.max_positions or _ENDLESS_CONTEXT
        for number, given in numbered:
            prompt = given if isinstance(given, Prompt) else Prompt(given)
            prompt_seed = seed + number if prompt.seed is None else prompt.seed
            for index in range(per_prompt):
                yield Answer(
                    prompt=prompt,
                    number=number,
                    max_tokens=sampling.max_tokens if prompt.max_tokens is None else prompt.max_tokens,
                    first_counter=first_counter(prompt_seed, index),
                    context=context,
                    stop_ids=stop_ids,
                    text=TextStream(self.prompter.decode, prompt.ids, sampling.stop),
                    on_text=on_text,
                    watches_text=bool(on_text or sampling.stop),
                )


class _ProgressBar:
    """On stderr, if it has a title and that is a terminal."""

    def __init__(self, title: str | None, total: int | None) -> None:
        self._bar, self._is_drawn = None, False
        if title and sys.stderr.isatty():
            # The rate is the mean of the whole job, since answers finish in bursts.
            options: dict[str, Any] = {"delay": _QUIET_SECONDS, "leave": False, "miniters": 0, "smoothing": 0}
            self._bar = tqdm(desc=title, total=total, unit=" answers", dynamic_ncols=True, **options)

    def show(self, finished: int, tokens_per_second: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"{tokens_per_second:,.0f} tokens/s", refresh=False)
            if self._bar.update(finished - self._bar.n):
                self._is_drawn = True

    def hide(self) -> None:
        """Until the next `show`."""
        if self._bar is not None and self._is_drawn and sys.stdout.isatty():
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
