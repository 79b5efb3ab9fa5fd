"""A tokenizer of transformers as the keys of a GGUF file, such that llama.cpp splits text in the same way."""

import json
import re
from typing import TYPE_CHECKING, Any

from gptlab.data.chat.tokenizer import Chat
from gptlab.exporting.families.family import NotCovered
from gptlab.exporting.shipped import Shipped
from gptlab.hf.native import byte_symbols

if TYPE_CHECKING:
    from gguf import GGUFWriter

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 2, 3, 4, 5, 6  # llama.cpp's kinds of token
_NO_MERGE = "<none> <none>"  # llama.cpp refuses an empty list of merges
_SPACE = "▁"
# llama.cpp's names for the patterns that split a text into words, each by a part that tells it from the rest.
_PATTERNS = {
    r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*": "llama-bpe",
    r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*": "qwen2",
    r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*": "qwen35",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*": "tekken",
    r"'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*": "gpt-4o",
}


def write_vocabulary(writer: "GGUFWriter", shipped: Shipped, size: int, name: str) -> None:
    """Write the tokenizer's keys, and the model's `name`, which affects how llama.cpp tokenizes."""
    chat, tokenizer = shipped.chat, shipped.chat.tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {}}
    if spec["model"].get("type") != "BPE":
        raise NotCovered("its tokenizer is not a BPE tokenizer")
    # A server leaves control tokens out of an answer, where `generate` hides only the stop tokens.
    added_ids = (token["id"] for token in spec["added_tokens"])
    added = {number: _CONTROL if number in chat.stop_ids else _USER_DEFINED for number in added_ids}
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [added.get(number, _NORMAL) if number in by_id else _UNUSED for number in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    adds_start = bool(chat.start_ids())
    if spec["model"].get("byte_fallback"):  # SentencePiece
        for number, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                kinds[number] = _BYTE
            elif not token.strip(_SPACE):
                # Gemma lists its runs of spaces as added tokens, but they come from merges.
                kinds[number] = _NORMAL
        if tokenizer.unk_token_id is not None:
            kinds[tokenizer.unk_token_id] = _UNKNOWN
            writer.add_unk_token_id(tokenizer.unk_token_id)
        adds_spaces = _adds_spaces(chat, plain=shipped.plain)
        writer.add_add_space_prefix(adds_spaces)
        if writer.arch == "gemma4" and not adds_spaces and _prompts_have_start(shipped):
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_NO_MERGE])
            # llama.cpp starts every text of this tokenizer, whatever the key says. Ollama writes the start
            # token into Gemma 4's prompts, and would add a second.
            adds_start = False
        else:
            writer.add_tokenizer_model("llama")
        # llama.cpp joins the neighbours whose token scores best; transformers takes the first merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:
        by_character = tokenizer.init_kwargs.get("gptlab_characters")
        if by_character:  # Spell each character in bytes, with the merges that put it together again.
            symbols = byte_symbols()
            spelled = {
                number: "".join(symbols[byte] for byte in token.encode())
                for number, token in enumerate(tokens)
                if number not in added
            }
            tokens = [spelled.get(number, token) for number, token in enumerate(tokens)]
            merges = sorted(
                {(token[:cut], token[cut]) for token in spelled.values() for cut in range(1, len(token))}
            )
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2" if by_character else _splitter(spec))
        writer.add_token_merges([" ".join(pair) for pair in merges] or [_NO_MERGE])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_name(_general_name(name, spec))
    writer.add_eos_token_id(chat.stop_id)
    for token in chat.stop_ids[1:]:
        writer.add_eom_token_id(token)
    writer.add_bos_token_id(chat.stop_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(adds_start)
    if writer.arch == "gemma4":  # or Ollama takes token 106 for the end of a turn
        writer.add_eot_token_id(chat.stop_id)


def _prompts_have_start(shipped: Shipped) -> bool:
    chat = shipped.chat
    return chat.prompt_ids("a", raw=shipped.plain)[0] == chat.tokenizer.bos_token_id


def _adds_spaces(chat: Chat, *, plain: bool) -> bool:
    """llama.cpp puts a space before a text and after each special token, or nowhere.

    transformers may do only the first. Choose whichever tokenizes the run's prompts as training did.
    """
    text = "a" if plain else chat.render([{"role": "user", "content": "a"}])
    tokens = chat.tokenizer.convert_ids_to_tokens(chat.encode([text])[0])
    return "".join(tokens).count(_SPACE) > text.count(" ")


def _general_name(name: str, spec: dict[str, Any]) -> str:
    """Phi-3's special tokens swallow the white space after them. llama.cpp infers that from the name."""
    name = re.sub("(?i)(phi)-?3", r"\1 3", name)
    strips = {token["content"] for token in spec["added_tokens"] if token["rstrip"]}
    listed = {token["content"] for token in spec["added_tokens"]}
    is_phi3 = "<|end|>" in strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= listed
    return f"{name} (phi-3)" if is_phi3 else name


def _splitter(spec: dict[str, Any]) -> str:
    """llama.cpp's name for the tokenizer's way of splitting a text into words."""
    pre_tokenizer = spec["pre_tokenizer"] or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step.get("type") for step in steps]
    pattern = steps[0].get("pattern", {}).get("Regex", "").replace("\r\n", r"\r\n")
    if not any(step.get("add_prefix_space") for step in steps):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "smollm"
        for part, name in _PATTERNS.items():
            if kinds == ["Split", "ByteLevel"] and part in pattern:
                # dbrx has Llama 3's pattern, but applies merges even to a word that is one token.
                return "dbrx" if name == "llama-bpe" and not spec["model"].get("ignore_merges") else name
    raise NotCovered("its tokenizer splits words in a way that gptlab does not know llama.cpp's name for")
