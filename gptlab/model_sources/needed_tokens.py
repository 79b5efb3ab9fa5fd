"""Which tokens a fine-tune trains rows for: LoRA alone cannot teach a model one that it never learned."""

import logging
from dataclasses import replace

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.data.examples.store import LABELLED, TOKENS_FILE
from gptlab.datasets.examples import ExampleDataset
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.given_adapters import tokens_trained_by
from gptlab.hf.new_tokens import never_learned, token_id, token_names
from gptlab.hf.streaming import weights_are_here
from gptlab.model_sources.bases import merged_copy

log = logging.getLogger(__name__)

_BLOCK_TOKENS = 2**22


def with_needed_tokens(config: TrainConfig, data: ExampleDataset, *, download: bool) -> Base:
    """The data's base, with the rows to train. Without `download`, only weights on this machine count."""
    base, tokenizer = data.base, data.chat.tokenizer
    rows = base.sized_config.get_text_config().vocab_size
    in_prompts, in_answers = _tokens_in(data)
    named = {name: token_id(tokenizer, name) for name in token_names(config.finetune.new_tokens)}
    if unused := [name for name, token in named.items() if token not in in_prompts | in_answers]:
        log.warning("No example has %s of finetune.new_tokens. Check the spelling.", ", ".join(unused))
    needed = {token for token in named.values() if token is not None}

    added = {token: text for text, token in tokenizer.added_tokens_encoder.items()}
    needed |= {token for token in (in_prompts | in_answers) & added.keys() if token >= rows}
    learned = tokens_trained_by(base) if base.adapter else set()
    doubted = added.keys() - needed - learned - {*base.end_tokens(), tokenizer.bos_token_id}
    if not _borrows_its_template(config, data):
        in_prompts -= {token for token in doubted if added[token] in tokenizer.chat_template}
        doubted -= {data.chat.stop_id}
    in_prompts, in_answers = in_prompts & doubted, in_answers & doubted
    if (in_prompts or in_answers) and (download or weights_are_here(base)):
        needed |= never_learned(base, in_prompts, in_answers)
    needed -= learned
    if not needed:
        return base

    if base.adapter:
        base = merged_copy(config.base or "", base, ["tokens that it has not learned"])
    if max(needed) >= rows:
        if getattr(base.config.get_text_config(), "hidden_size_per_layer_input", 0):
            raise UserError(
                f"base={base.name} has embeddings in every layer, which an adapter cannot grow. Use tokens "
                "that it has, such as <unused0>, in the examples and in finetune.new_tokens."
            )
        # Stock peft grows the embeddings to the tokenizer's size, so the adapter must hold each new row.
        base, needed = replace(base, vocab_size=len(tokenizer)), needed | set(range(rows, len(tokenizer)))
    return replace(base, trained_tokens=tuple(sorted(needed)))


def _borrows_its_template(config: TrainConfig, data: ExampleDataset) -> bool:
    """Whether the user has chosen a template that the model is not known to have been trained with."""
    asked = config.finetune.template
    return data.chat.stop_id not in data.base.end_tokens() if asked == "model" else asked != "auto"


def _tokens_in(data: ExampleDataset) -> tuple[set[int], set[int]]:
    """The ids that are only read somewhere, and those that carry loss somewhere."""
    stored, found = np.memmap(data.folder / TOKENS_FILE, dtype="<u4", mode="r"), set[int]()
    for first in range(0, len(stored), _BLOCK_TOKENS):
        found.update(np.unique(stored[first : first + _BLOCK_TOKENS]).tolist())
    return {token for token in found if token < LABELLED}, {
        token - LABELLED for token in found if token >= LABELLED
    }
