"""`gptlab.load`: a trained run in Python."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from gptlab.config.options import parse
from gptlab.config.schema import DataConfig, GenerateConfig, GpuConfig
from gptlab.hardware.detect import choose_device
from gptlab.inference import evaluation
from gptlab.inference.loading import load_run
from gptlab.inference.models import AnyModel
from gptlab.inference.sampling import Completion, OnText, Sampling
from gptlab.runs.folder import RunFolder

BATCH_SIZE = 16


def sampling_of(config: GenerateConfig) -> Sampling:
    keys = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    return Sampling(**{key: getattr(config, key) for key in keys}, stop=config.stop_strings)


def complete_all(
    model: AnyModel,
    prompts: Sequence[str],
    sampling: Sampling,
    *,
    raw: bool,
    batch_size: int = BATCH_SIZE,
    on_text: OnText | None = None,
) -> list[Completion]:
    ids = [model.prompt_ids(prompt, raw=raw) for prompt in prompts]
    batches = (
        model.continue_all(ids[first : first + batch_size], sampling, on_text, first)
        for first in range(0, len(ids), batch_size)
    )
    return [completion for batch in batches for completion in batch]


class Model:
    def __init__(
        self,
        run: str | os.PathLike[str],
        weights: Literal["latest", "best"] = "latest",
        device: str | None = None,
    ) -> None:
        self.run = RunFolder.open(os.fspath(run))
        which = parse(GenerateConfig, {"weights": weights}).weights
        self._model = load_run(self.run, which, device or choose_device(GpuConfig())[0])

    def generate(
        self, prompt: str | Sequence[str] = "", *, stop: str | Sequence[str] = (), **keys: Any
    ) -> Any:
        """The continuation, or a list of them for a list of prompts. `keys` are those of the command."""
        config, stops = parse(GenerateConfig, keys), (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = Sampling(**{**vars(sampling_of(config)), "stop": tuple(filter(None, stops))})
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = [own.text for own in complete_all(self._model, prompts, sampling, raw=config.raw)]
        return texts[0] if isinstance(prompt, str) else texts

    def evaluate(self, path: str | os.PathLike[str] | None = None, **data_keys: Any) -> evaluation.Score:
        """On all of `path`, or else on the run's validation split."""
        other = None if path is None else parse(DataConfig, {**data_keys, "path": os.fspath(path)}, "data.")
        return evaluation.evaluate(self.run, self._model, other)
