"""The native GPT, which a run builds from its plan.

Torch is imported inside the methods that need it, since a mistake in a command should not wait for it.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gptlab.config.schema import EvaluateConfig
from gptlab.data.cache import cache_folder
from gptlab.data.documents import unwatched
from gptlab.data.examples.preferences import Rows
from gptlab.data.order import MixedOrder, windows_in
from gptlab.data.readers import Tally
from gptlab.data.sources import whole_source
from gptlab.data.text.encoding import encode_source
from gptlab.data.text.tokenizer import load_tokenizer
from gptlab.data.text.tokens import token_dtype
from gptlab.datasets.text import PlainPrompter, TextDataset
from gptlab.errors import UserError
from gptlab.model.shape import GPTShape
from gptlab.model_sources.source import ModelSource, ScoringSet, StockInfo
from gptlab.planning.settings import Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import RunRecord

if TYPE_CHECKING:
    from torch import Tensor

    from gptlab.engine.causal_lm import CausalLM
    from gptlab.engine.generation import TextModel
    from gptlab.hf.streaming import Stock
    from gptlab.model.gpt import GPT
    from gptlab.runs.loading import StoredWeights

log = logging.getLogger(__name__)

_BIGRAM_WINDOWS, _BIGRAM_WINDOW = 2**15, 128  # 4M tokens are counted at most
_DECODED_AT_ONCE = 2**18


class NativeSource(ModelSource[TextDataset]):
    has_dry_run = True

    def keep(self, run: RunFolder, data: TextDataset) -> None:
        if not run.has_begun:
            data.tokenizer().save(run.vocabulary)

    def build(
        self,
        record: RunRecord,
        plan: Plan,
        run: RunFolder | None,
        data: TextDataset | None,
        *,
        exact: bool = False,
    ) -> CausalLM:
        from gptlab.model.accelerate import accelerate
        from gptlab.model.gpt import GPT

        # On the CPU, so that a seed gives the same weights on every device.
        model = GPT(cast(GPTShape, plan.model))
        accelerate(model, plan.execution, plan.hardware.kind)
        return model

    def initialise(self, model: CausalLM, plan: Plan, data: TextDataset, *, exact: bool = False) -> None:
        from gptlab.model.bigrams import start_from_bigrams

        if self.config.model.bigram_start is True:
            sources = [(source.train_tokens, source.weight) for source in data.facts.sources]
            count = min(_BIGRAM_WINDOWS, windows_in(data.facts.train_tokens, _BIGRAM_WINDOW))
            starts = MixedOrder(sources, _BIGRAM_WINDOW, plan.seed, "").starts(0, count)
            places = np.sort(starts)[:, None] + np.arange(_BIGRAM_WINDOW + 1)
            start_from_bigrams(cast("GPT", model), np.asarray(data.train()).take(places, mode="wrap"))

    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        import torch

        from gptlab.engine.generation import TextModel
        from gptlab.model.gpt import GPT

        with torch.device(device):
            model = GPT(GPTShape.from_dict(checkpoint["gptlab"]["shape"]))
        model.load_weights(checkpoint["state_dict"])
        prompter = PlainPrompter(load_tokenizer(run.vocabulary), checkpoint["gptlab"]["start_token"])
        return TextModel(model.to(device).eval(), prompter)

    def held_out(self, run: RunFolder, model: TextModel, data: TextDataset, size: int) -> ScoringSet:
        return _scoring_set(run, model, data.val(), size)

    @contextmanager
    def other_data(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig, rows: Rows, size: int
    ) -> Iterator[ScoringSet]:
        """Its tokens are in a file that lasts as long as the block."""
        tokenizer, folder = load_tokenizer(run.vocabulary), cache_folder("unpacked")
        with tempfile.TemporaryFile(dir=folder) as file, tempfile.TemporaryFile(dir=folder) as index:
            source, tally = whole_source(other.data), Tally(other.data.skip_bad_rows)
            written = encode_source(source, tokenizer, file, index, tally, unwatched, always_mark=False)
            for warning in tally.warnings():
                log.warning(warning)
            if written.tokens < 2:
                raise UserError(
                    f"{source.name} has fewer than 2 tokens, so none to predict. Give a longer text."
                )
            file.flush()
            yield _scoring_set(run, model, np.memmap(file, token_dtype(tokenizer.vocab_size), "r"), size)

    def stock_info(self, run: RunFolder, weights: StoredWeights) -> StockInfo:
        from gptlab.data.chat.tokenizer import Chat
        from gptlab.hf.native import stock_config, stock_tokenizer

        tokenizer = load_tokenizer(run.vocabulary)
        config = stock_config(GPTShape.from_dict(weights.checkpoint["gptlab"]["shape"]), tokenizer.eos_id)
        return StockInfo(Chat(stock_tokenizer(tokenizer), ""), plain=True, config=config)

    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        from gptlab.hf.native import stock_tokenizer, streamed_stock_model
        from gptlab.hf.streaming import Stock, Streamed, hollow
        from gptlab.model.gpt import GPT

        tokenizer = load_tokenizer(run.vocabulary)
        shape = GPTShape.from_dict(weights.checkpoint["gptlab"]["shape"])

        def read(name: str) -> Tensor:
            return weights.read(f"model.{name}")

        def logits(ids: Tensor) -> Tensor:
            with Streamed(hollow(lambda: GPT(shape)), read).running() as model:
                return model.logits(model(ids))

        return Stock(streamed_stock_model(shape, read, tokenizer.eos_id), stock_tokenizer(tokenizer), logits)


def _scoring_set(run: RunFolder, model: TextModel, tokens: np.ndarray, size: int) -> ScoringSet:
    from gptlab.data.batches import ValidationWindows

    tokenizer, execution = load_tokenizer(run.vocabulary), run.record().execution
    blocks = (tokens[first : first + _DECODED_AT_ONCE] for first in range(0, len(tokens), _DECODED_AT_ONCE))
    text_bytes = sum(len(tokenizer.decode(block.tolist()).encode()) for block in blocks)
    windows = ValidationWindows(
        tokens,
        seq_len=model.model.spec.context,
        batch_size=size,
        part_tokens=len(tokens),
        boundary_token=tokenizer.eos_id if execution and execution.masked else None,
    )
    return ScoringSet(windows, text_bytes / len(tokens))
