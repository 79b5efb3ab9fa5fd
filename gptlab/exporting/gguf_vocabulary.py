"""A transformers tokenizer in llama.cpp's terms. Only kinds that it splits in the same way are accepted."""

import json
import re
from typing import Any

from gptlab.errors import UserError
from gptlab.hf.native import byte_symbols

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 2, 3, 4, 5, 6
_NO_MERGE = "<none> <none>"  # llama.cpp insists on one


def write_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {token["id"]: _CONTROL if token["special"] else _USER_DEFINED for token in spec["added_tokens"]}
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [added.get(number, _NORMAL) if number in by_id else _UNUSED for number in range(size)]
    if spec["model"].get("byte_fallback"):  # SentencePiece, whose earlier tokens merge first
        kinds = [
            _BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", t) else k for t, k in zip(tokens, kinds, strict=True)
        ]
        if tokenizer.unk_token_id is not None:
            kinds[tokenizer.unk_token_id] = _UNKNOWN
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        writer.add_token_scores([-float(number) for number in range(size)])
    else:
        merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"].get("merges", ())]
        by_character = tokenizer.init_kwargs.get("gptlab_characters")
        if by_character:  # as bytes, with the merges that put each character together
            symbols = byte_symbols()
            tokens = [
                t if n in added else "".join(symbols[b] for b in t.encode()) for n, t in enumerate(tokens)
            ]
            merges = sorted(
                {
                    f"{t[:at]} {t[at]}"
                    for n, t in enumerate(tokens)
                    if n not in added
                    for at in range(1, len(t))
                }
            )
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2" if by_character else _splitter(spec))
        writer.add_token_merges(merges or [_NO_MERGE])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    start = tokenizer.bos_token_id
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.eos_token_id if start is None else start)
    writer.add_add_bos_token(start is not None and tokenizer("a")["input_ids"][:1] == [start])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _splitter(spec: dict[str, Any]) -> str:
    whole = spec["pre_tokenizer"] or {}
    steps = whole.get("pretokenizers", [whole])
    kinds = [step.get("type") for step in steps]
    pattern = steps[0].get("pattern", {}).get("Regex", "")
    if spec["model"]["type"] == "BPE" and not any(step.get("add_prefix_space") for step in steps):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "smollm"
        if kinds == ["Split", "ByteLevel"] and r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" in pattern:
            return "llama-bpe"
        if kinds == ["Split", "ByteLevel"] and r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" in pattern:
            return "qwen2"
    raise UserError("llama.cpp would split text differently from this model's tokenizer. Use format=hf.")
