"""Choose a base's chat template, asking the model itself what its config does not say."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gptlab.data.cache import build_once, cache_key
from gptlab.data.chat.tokenizer import Chat
from gptlab.errors import UserError
from gptlab.files import read_versioned, write_json
from gptlab.hf.base import Base, loading
from gptlab.hf.weights import load_weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_PROBE_FILE, _PROBE_VERSION = "probe.json", 1


def choose_chat(
    base: Base,
    template: str = "auto",
    *,
    download: bool = True,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Chat:
    """Without `download`, a model whose weights are not here is not asked whether it ends its turns.

    A given `tokenizer` replaces the base's.
    """
    ask = partial(_turn_end_probability, base, download=download)
    chat = Chat.choose(tokenizer or base.tokenizer(), base.end_tokens(), template, ask)
    if chat.origin.startswith("a plain one"):
        _space_after_special_tokens(chat.tokenizer)
    return chat


def _turn_end_probability(base: Base, texts: list[list[int]], *, download: bool) -> float | None:
    """The mean probability that the base gives to each text's last token, or None if it cannot be loaded."""

    @torch.no_grad()
    def write(folder: Path) -> None:
        log.info("Asking %s whether it ends its turns, which its config does not say", base.name)
        model = load_weights(base, "lora", "auto", "cpu", local_files_only=not download)
        total = 0.0
        with loading(f"base={base.name}"):
            if max(map(max, texts)) < len(model.get_input_embeddings().weight):
                for *prompt, last in texts:
                    logits = model(input_ids=torch.tensor([prompt])).logits[0, -1]
                    total += float(logits.float().softmax(0)[last])
        write_json(folder / _PROBE_FILE, {"format_version": _PROBE_VERSION, "chance": total / len(texts)})

    def read(folder: Path) -> float:
        return read_versioned(folder / _PROBE_FILE, _PROBE_VERSION)["chance"]

    try:
        folder, _ = build_once("probes", cache_key(f"{base.identity()} {texts}"), write, check=read)
    except UserError as error:
        log.log(logging.WARNING if download else logging.DEBUG, "%s", error)
        return None
    return read(folder)


def _space_after_special_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a tokenizer that puts a space before a text also put one after each special token.

    Such a base was trained with a space after its start token, and llama.cpp adds those spaces.
    """
    splitter = tokenizer.backend_tokenizer.pre_tokenizer if tokenizer.is_fast else None
    if splitter and getattr(splitter, "prepend_scheme", None) == "first":
        splitter.prepend_scheme = "always"
        tokenizer.legacy = tokenizer.init_kwargs["legacy"] = True
