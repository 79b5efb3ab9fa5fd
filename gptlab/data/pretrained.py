"""A Hugging Face model's tokenizer, by name or folder, without importing transformers."""

import json
from pathlib import Path

import tokenizers

from gptlab.data.tokenizer import END_OF_TEXT, SubwordTokenizer
from gptlab.errors import UserError, did_you_mean

BUILT_IN = ("auto", "char", "byte", "bpe")
# For models whose files don't name their end token, as GPT-2's don't.
_USUAL_END_TOKENS = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")


def load_pretrained(name: str) -> SubwordTokenizer:
    try:
        model_file, config_file = _locate(name)
        model = tokenizers.Tokenizer.from_file(str(model_file))
        config = json.loads(config_file.read_text(encoding="utf-8")) if config_file else {}
    except Exception as error:  # `tokenizers` raises plain Exception, and the hub's client many kinds
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise UserError(
            f"Cannot load data.tokenizer={name} ({cause}).{did_you_mean(name, BUILT_IN)} Give "
            f"{', '.join(BUILT_IN)}, or a Hugging Face name or folder that has a tokenizer.json."
        ) from error
    eos_token = config.get("eos_token")
    if isinstance(eos_token, dict):
        eos_token = eos_token["content"]
    known = (token for token in _USUAL_END_TOKENS if model.token_to_id(token) is not None)
    return SubwordTokenizer("hf", model, eos_token or next(known, END_OF_TEXT))


def _locate(name: str) -> tuple[Path, Path | None]:
    path = Path(name).expanduser()
    if path.exists():
        model_file = path / "tokenizer.json" if path.is_dir() else path
        config_file = model_file.with_name("tokenizer_config.json")
        return model_file, config_file if config_file.is_file() else None
    if name.lower() in BUILT_IN or name.lower().removesuffix("s") in BUILT_IN:
        raise ValueError("no such tokenizer")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    model_file = Path(hf_hub_download(name, "tokenizer.json"))
    try:
        return model_file, Path(hf_hub_download(name, "tokenizer_config.json"))
    except EntryNotFoundError:
        return model_file, None
