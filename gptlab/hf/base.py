"""The pretrained model that a fine-tune starts from: its config and its tokenizer, without its weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab.data.cache import content_digest
from gptlab.errors import UserError, one_line
from gptlab.extras import require
from gptlab.files import user_path


def library(name: str) -> Any:
    extra = "finetune" if name in ("peft", "bitsandbytes") else "finetune,export"
    module = require(name, "This command", extra=extra)
    if name == "transformers":
        module.logging.set_verbosity_error()
        module.logging.disable_progress_bar()
    return module


def pretrained(kind: str, place: str | Path, **options: Any) -> Any:
    """Every `from_pretrained`, as in `pretrained("AutoTokenizer", folder)`.

    Files can name code of their own, and transformers would ask on stdin whether to run it. It is never run.
    Nor are the Hub's kernels, which it would fetch and swap in at each change between training and eval mode.
    """
    if kind.startswith("AutoModel"):
        options.setdefault("use_kernels", False)
    return getattr(library("transformers"), kind).from_pretrained(place, trust_remote_code=False, **options)


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice to programmers, from several libraries
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the libraries, the Hub's client and the network each have their own
        from gptlab.hardware.detect import is_out_of_memory

        if is_out_of_memory(error):
            raise UserError(
                f"The device ran out of memory while loading {what}. Close other programs that use it, or "
                "try finetune.method=qlora or a smaller model."
            ) from error
        if "trust_remote_code" in str(error):
            raise UserError(
                f"Cannot load {what}: it needs code of its own, which gptlab never runs. Use one that "
                "transformers knows."
            ) from error
        cause = one_line(error)[:300].rstrip(".")
        raise UserError(
            f"Cannot load {what}: {cause}. Check the name or the folder, and the network; a gated model "
            "needs `hf auth login`."
        ) from error


@dataclass(frozen=True)
class Base:
    name: str  # as it was given
    place: str  # on the Hub, or a folder
    config: Any
    revision: str | None = None

    @classmethod
    def open(
        cls, name: str, place: str | None = None, revision: str | None = None, *, key: str = "base"
    ) -> "Base":
        path = user_path(place or name)
        if not path.exists() and (path.is_absolute() or len(path.parts) > 2 or name.startswith(".")):
            raise UserError(f"{key}={place or name} does not exist. Give a folder or a Hugging Face name.")
        place = str(path.absolute()) if path.exists() else place or name
        transformers = library("transformers")
        with loading(f"{key}={name}"):
            config = pretrained("AutoConfig", place, revision=revision)
            if not (revision or path.exists()):  # the commit, so that a later change on the Hub does no harm
                hub = transformers.utils.hub
                revision = hub.extract_commit_hash(hub.cached_file(place, "config.json"), None)
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        encodes = getattr(config, "is_encoder_decoder", 0) or (
            masked and not getattr(config, "is_decoder", 0)
        )
        if encodes or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(
                f"{key}={name} is a {config.model_type} model, which does not predict the next token. Give a "
                "causal model, such as HuggingFaceTB/SmolLM2-135M."
            )
        return cls(name, place, config, revision)

    @property
    def most_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def digest(self) -> str | None:
        """Of a folder's weights. On the Hub the revision says the same."""
        files = sorted([*Path(self.place).glob("*.safetensors"), *Path(self.place).glob("*.bin")])
        return content_digest(files) if files else None

    def tokenizer(self) -> Any:
        with loading(f"the tokenizer of base={self.name}"):
            tokenizer = pretrained("AutoTokenizer", self.place, revision=self.revision)
            if len(tokenizer) < 5:  # with no files, some classes make an empty one
                raise ValueError("it has no tokenizer files")
        return tokenizer

    def end_tokens(self) -> list[int]:
        """Those that the model was trained to stop at."""
        configs = [self.config.get_text_config()]
        with suppress(OSError):  # many models have none
            configs.append(pretrained("GenerationConfig", self.place, revision=self.revision))
        listed = (ids for own in configs if (ids := getattr(own, "eos_token_id", None)) is not None)
        return [token for ids in listed for token in (ids if isinstance(ids, list) else [ids])]
