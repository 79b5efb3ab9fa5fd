"""Examples that `evaluate` is given, in place of a run's validation split."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlab.config.schema import EvaluateConfig, FinetuningConfig, TrainConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import unwatched
from gptlab.data.examples.lengths import NO_LIMIT, needed_length
from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.splits import doubts_accepted_for, examples_for
from gptlab.data.examples.store import Examples
from gptlab.data.examples.tokenizing import tokenize_examples
from gptlab.data.sources import whole_source
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.runs.folder import RunFolder

log = logging.getLogger(__name__)


def room_of(run: RunFolder, base: Base) -> int:
    """How long other examples may be. A limit that only followed the run's examples does not bind them."""
    if run.record().requested["train"]["seq_len"] == "auto":
        return base.most_positions or NO_LIMIT
    return 0


def other_answers(other: EvaluateConfig, config: TrainConfig, chat: Chat, rows: Rows, room: int) -> Examples:
    """The good answers in a file of such `rows`. The run's length limit grows to `room`, as they need."""
    folder, stored = _tokenized(other, config, chat, rows)
    seq_len = max(int(config.train.seq_len), min(room, needed_length(folder)))
    examples = examples_for(Rows.ANSWERS, folder, seq_len)[0]
    for warning in stored["warnings"]:
        log.warning(warning)
    if examples.cut or examples.dropped:
        log.warning(
            "The limit of %d tokens cuts %d examples and drops %d.", seq_len, examples.cut, examples.dropped
        )
    if not len(examples):
        raise UserError(
            f"No answer in {other.data.path} starts within the run's {seq_len} tokens. Give shorter examples."
        )
    return examples


def other_rows(other: EvaluateConfig, config: TrainConfig, chat: Chat, rows: Rows) -> Examples | None:
    """The file as that kind of rows, or None if it has none of them."""
    folder = _tokenized(other, config, chat, rows)[0]
    examples = examples_for(rows, folder, int(config.train.seq_len))[0]
    compares = examples.index["rejected_length"].any() or examples.index["bad"].any()
    return examples if len(examples) and (rows is Rows.ANSWERS or compares) else None


def names_fields(given: FinetuningConfig) -> bool:
    return any(value is not None for key, value in vars(given).items() if key.endswith("_field"))


def reading_keys(given: FinetuningConfig, of_run: FinetuningConfig) -> FinetuningConfig:
    """The keys that other data is read with. Fields that are named replace all of the run's fields."""
    changes = {key: value for key, value in vars(given).items() if value != getattr(FinetuningConfig, key)}
    if names_fields(given):
        of_run = FinetuningConfig(drop=of_run.drop, system=of_run.system)
    return replace(of_run, **changes)


def _tokenized(
    other: EvaluateConfig, config: TrainConfig, chat: Chat, rows: Rows
) -> tuple[Path, dict[str, Any]]:
    keys = reading_keys(other.finetune, config.finetune)
    return tokenize_examples(whole_source(other.data), keys, chat, unwatched, doubts_accepted_for(rows))
