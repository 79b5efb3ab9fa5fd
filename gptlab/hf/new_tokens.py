"""Tokens that a base never learned: those that `finetune.new_tokens` adds, and those that its files hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import tokenizers
import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hf.base import Base
from gptlab.hf.layers import end_names, is_tied, outline
from gptlab.hf.streaming import StoredModel
from gptlab.hf.token_rows import token_adapter, without_rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_COMPARED_ROWS, _SAMPLED_ROWS = 8192, 64
_SAME_ROW = 0.1  # a distance, as a share of a usual row's from the mean
_CHANCE_SIGMAS = 6  # a random row's cosine with any of a million others stays below this many over √width


def token_names(new_tokens: str | None) -> list[str]:
    names = [name.strip() for name in new_tokens.split(",")] if new_tokens else []
    if not all(names):
        raise UserError(f'finetune.new_tokens={new_tokens} has an empty token. Write them as in "<a>,<b>".')
    return list(dict.fromkeys(names))


def add_tokens(tokenizer: PreTrainedTokenizerBase, names: Sequence[str]) -> None:
    """Add the names as ordinary tokens, since servers leave special ones out of an answer."""
    added_token = library("transformers").AddedToken
    lacking = [name for name in names if token_id(tokenizer, name) is None]
    tokenizer.add_tokens([added_token(name, normalized=False, special=False) for name in lacking])


def token_id(tokenizer: PreTrainedTokenizerBase, text: str) -> int | None:
    """The text's token, or None if the text is not exactly one token."""
    if text in tokenizer.added_tokens_encoder:
        return tokenizer.added_tokens_encoder[text]
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids[0] if len(ids) == 1 and tokenizer.decode(ids) == text else None


def never_learned(base: Base, in_prompts: Collection[int], in_answers: Collection[int]) -> set[int]:
    """The tokens with an untrained row: in the embedding for any, or in the output layer for an answer's."""
    files, found = StoredModel(base), set[int]()
    model = outline(base)
    embedding, head = end_names(model)
    tables = {embedding: {*in_prompts, *in_answers}}
    if not is_tied(model):
        tables[head] = set(in_answers)
    for name, tokens in tables.items():
        if ids := sorted(tokens):
            untrained = _untrained(files.read(f"{name}.weight"), torch.tensor(ids))
            found.update(torch.tensor(ids)[untrained].tolist())
    return found


def _untrained(table: Tensor, ids: Tensor) -> Tensor:
    """Whether each of those rows still has its initial value.

    Such a row is zero, the mean of the others, or nearly a copy of another that was never used. Or it is
    random: unlike a learned row, it is then no nearer to any other than chance has it.
    """
    mean = table.mean(0, dtype=torch.float32)
    sampled = torch.linspace(0, len(table) - 1, _SAMPLED_ROWS).long()
    judged = torch.cat([ids, sampled])
    rows = table[judged].float() - mean
    distances = torch.minimum(rows.norm(dim=1), (rows + mean).norm(dim=1))
    cosines = torch.zeros(len(rows))
    for first in range(0, len(table), _COMPARED_ROWS):
        others = table[first : first + _COMPARED_ROWS].float()
        itself = judged[:, None] == torch.arange(first, first + len(others))
        apart = torch.cdist(rows, others - mean).masked_fill(itself, torch.inf)
        alike = (F.normalize(rows + mean) @ F.normalize(others).T).masked_fill(itself, 0)
        distances, cosines = torch.minimum(distances, apart.amin(1)), torch.maximum(cosines, alike.amax(1))
    count, chance = len(ids), _CHANCE_SIGMAS / table.size(1) ** 0.5
    copied = distances[:count] < _SAME_ROW * rows[count:].norm(dim=1).median()
    return copied | ((cosines[:count] < chance) & (cosines[count:].median() > chance))


@torch.no_grad()
def start_from_spelling(
    network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]
) -> None:
    """Give each token's row the mean of the rows that spell its text. Equal rows would be slow to diverge."""
    if not tokenizer.is_fast:
        return
    for end in (network.get_input_embeddings(), network.get_output_embeddings()):
        table, adapter = without_rows(end).weight, token_adapter(end)
        for token in ids:
            if not (pieces := _spelling(tokenizer.backend_tokenizer, token)):
                continue
            row = table[pieces].float().mean(0)
            if adapter:
                adapter.trainable_tokens_delta["default"][adapter.token_indices["default"].index(token)] = row
            else:
                table[token] = row


def _spelling(tokenizer: tokenizers.Tokenizer, token: int) -> list[int]:
    """The tokens that would spell an added token's text without it. An ordinary token has none."""
    if not (added := tokenizer.get_added_tokens_decoder().get(token)):
        return []
    splitter = tokenizer.pre_tokenizer
    words = [word for word, _ in splitter.pre_tokenize_str(added.content)] if splitter else [added.content]
    return [piece.id for word in words for piece in tokenizer.model.tokenize(word) if piece.id != token]
