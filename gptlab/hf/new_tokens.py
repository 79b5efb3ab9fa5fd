"""Tokens that a base never learned: those that `finetune.new_tokens` adds, and those that its files hold."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hf.base import Base
from gptlab.hf.layers import end_names, outline
from gptlab.hf.streaming import StoredModel
from gptlab.hf.token_rows import token_adapter, without_rows

_COMPARED_ROWS, _SAMPLED_ROWS = 8192, 64
_SAME_ROW = 0.1  # a distance, as a share of a usual row's from the mean
_CHANCE_SIGMAS = 6  # a random row's cosine with any of a million others stays below this many over √width


def token_names(new_tokens: str | None) -> list[str]:
    names = [name.strip() for name in new_tokens.split(",")] if new_tokens else []
    if not all(names):
        raise UserError(f'finetune.new_tokens={new_tokens} has an empty token. Write them as in "<a>,<b>".')
    return list(dict.fromkeys(names))


def add_tokens(tokenizer: Any, names: Sequence[str]) -> None:
    """Not as special tokens, which servers leave out of an answer."""
    added_token = library("transformers").AddedToken
    lacking = [name for name in names if token_id(tokenizer, name) is None]
    tokenizer.add_tokens([added_token(name, normalized=False, special=False) for name in lacking])


def token_id(tokenizer: Any, text: str) -> int | None:
    """If the text is one token."""
    if text in tokenizer.added_tokens_encoder:
        return tokenizer.added_tokens_encoder[text]
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids[0] if len(ids) == 1 and tokenizer.decode(ids) == text else None


def never_learned(base: Base, in_prompts: Collection[int], in_answers: Collection[int]) -> set[int]:
    """Judged by the embedding's rows for the tokens that are read, and the output layer's for the written."""
    files, found = StoredModel(base), set[int]()
    model = outline(base)
    embedding, head = end_names(model)
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        tables = {embedding: {*in_prompts, *in_answers}}
    else:
        tables = {embedding: {*in_prompts, *in_answers}, head: set(in_answers)}
    for name, tokens in tables.items():
        if ids := sorted(tokens):
            untrained = _untrained(files.read(f"{name}.weight"), torch.tensor(ids))
            found.update(torch.tensor(ids)[untrained].tolist())
    return found


def _untrained(table: Tensor, ids: Tensor) -> Tensor:
    """Whether each of those rows is as training found it.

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
def start_from_spelling(network: Any, tokenizer: Any, ids: Sequence[int]) -> None:
    """Give each of those rows the mean of the rows that spell its text. As copies, they are hard to part."""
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


def _spelling(tokenizer: Any, token: int) -> list[int]:
    """The tokens of an added token's text, were it not one. None for an ordinary token."""
    if not (added := tokenizer.get_added_tokens_decoder().get(token)):
        return []
    splitter = tokenizer.pre_tokenizer
    words = [word for word, _ in splitter.pre_tokenize_str(added.content)] if splitter else [added.content]
    return [piece.id for word in words for piece in tokenizer.model.tokenize(word) if piece.id != token]
