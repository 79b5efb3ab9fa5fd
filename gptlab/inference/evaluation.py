"""A run's loss on its validation split, or on other data."""

import logging
import math
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.batches import ValidationWindows
from gptlab.data.cache import cache_folder
from gptlab.data.encoding import encode_source
from gptlab.data.examples import Examples
from gptlab.data.readers.reading import Tally
from gptlab.data.sources import find_corpus
from gptlab.data.tokens import token_dtype
from gptlab.data.watching import unwatched
from gptlab.errors import UserError
from gptlab.hf.prepared import answer_bytes, read_index, windowed
from gptlab.hf.starting import examples_for, shape_for
from gptlab.hf.tokenizing import tokenize_examples
from gptlab.hf.tunable import Tunable
from gptlab.inference.models import TrainedModel, TunedModel
from gptlab.model.loss import ChunkedLoss
from gptlab.planning.settings import Execution
from gptlab.runs.folder import RunFolder
from gptlab.runs.same_data import data_for
from gptlab.runs.start import Start

log = logging.getLogger(__name__)

PASS_TOKENS, CHUNK_TOKENS = 4096, 512


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token that is predicted
    perplexity: float
    bits_per_byte: float
    tokens: int

    @classmethod
    def of(cls, loss_sum: float, tokens: int, bytes_per_token: float) -> "Score":
        loss = loss_sum / tokens
        return cls(loss, math.exp(min(loss, 700)), loss / math.log(2) / max(1e-9, bytes_per_token), tokens)


@torch.no_grad()
def evaluate(
    run: RunFolder,
    model: TrainedModel | TunedModel,
    other: DataConfig | None = None,
    fields: FinetuningConfig | None = None,
    batch_size: int | None = None,
) -> Score:
    """`other` is data to score whole, in place of the validation split."""
    record, start = run.record(), Start.as_stored(run)
    seq_len = record["settled"]["train"]["seq_len"]
    batch_size = batch_size or max(1, PASS_TOKENS // seq_len)
    if isinstance(model, TunedModel):
        return _on_examples(start, model, other, fields or start.request.config.finetune, seq_len, batch_size)
    if other is None:
        return _on_tokens(model, data_for(start).val(), record, batch_size)
    with (
        tempfile.TemporaryFile(dir=cache_folder("unpacked")) as file,
        tempfile.TemporaryFile(dir=cache_folder("unpacked")) as index,
    ):
        (source, *_), tally = find_corpus(other).sources, Tally(other.skip_bad_rows)
        written = encode_source(source, model.tokenizer, file, index, tally, unwatched, always_mark=False)
        for warning in tally.warnings():
            log.warning(warning)
        if written.tokens < 2:
            raise UserError(
                f"{source.name} has fewer than 2 tokens, so nothing to predict. Give a longer text."
            )
        file.flush()
        return _on_tokens(
            model, np.memmap(file, token_dtype(model.tokenizer.vocab_size), "r"), record, batch_size
        )


def _on_tokens(trained: TrainedModel, tokens: np.ndarray, record: dict[str, Any], batch_size: int) -> Score:
    model, loss = trained.model, ChunkedLoss(trained.model.shape.vocab_size, CHUNK_TOKENS)
    windows = ValidationWindows(
        tokens, seq_len=model.shape.context, batch_size=batch_size, part_tokens=len(tokens)
    )
    total = 0.0
    for batch in windows:
        ids = batch.windows.to(model.embedding.weight.device)
        borders = ids[:, :-1] == trained.tokenizer.eos_id if record["execution"]["masked"] else None
        total += float(loss(model(ids[:, :-1], borders=borders), model.output_weight, ids[:, 1:]))
    blocks = (tokens[first : first + 2**18].tolist() for first in range(0, len(tokens), 2**18))
    text_bytes = sum(len(trained.tokenizer.decode(block).encode()) for block in blocks)
    return Score.of(total, len(tokens) - 1, text_bytes / len(tokens))


def _on_examples(
    start: Start,
    tuned: TunedModel,
    other: DataConfig | None,
    fields: FinetuningConfig,
    seq_len: int,
    batch_size: int,
) -> Score:
    if other is None:
        examples = examples_for(start).val
    else:
        folder, stored = tokenize_examples(find_corpus(other).sources[0], fields, tuned.chat, unwatched)
        examples = Examples(folder, windowed(read_index(folder), seq_len), seq_len)
        for warning in stored["warnings"]:
            log.warning(warning)
        if examples.cut or examples.dropped:
            log.warning(
                "The run's limit of %d tokens cuts %d examples and drops %d.",
                seq_len,
                examples.cut,
                examples.dropped,
            )
        if not len(examples):
            raise UserError(
                f"No answer in {other.path} starts within the run's {seq_len} tokens. Give shorter examples."
            )
    assert tuned.base is not None
    shape = shape_for(tuned.base, start.request.config, examples, seq_len)
    run = Execution(
        precision="fp32" if tuned.model.dtype == torch.float32 else "bf16",
        batch_size=batch_size,
        compile=False,
    )
    model, loss = (
        Tunable(tuned.model, shape, run, packing=True).eval(),
        ChunkedLoss(shape.vocab_size, CHUNK_TOKENS),
    )
    total = sum(
        float(model(pack, loss))
        for batch in examples.in_order(64)
        for pack in model.passes(batch, batch_size)
    )
    model.use_stock_attention()
    targets, text_bytes = answer_bytes(examples, tuned.chat)
    return Score.of(total, targets, text_bytes / targets)
