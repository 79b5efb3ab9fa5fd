"""The pretrained model that a fine-tune starts from: its config and its tokenizer, without its weights."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptlab.config.schema import Method
from gptlab.data.cache import content_digest
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.extras import library
from gptlab.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# Quantizations that have no backward pass, so they are dequantized as they are loaded. The value is the class
# of transformers' config that does it, if there is one.
DEQUANTIZED_ON_LOAD = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config", "torchao": None}
# Keys of a config.json that change nothing that the model computes.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "use_cache")


def pretrained(kind: str, place: str | Path, **options: Any) -> Any:
    """Every `from_pretrained`, as in `pretrained("AutoTokenizer", folder)`.

    Files can name code of their own, and transformers would ask on stdin whether to run it. It is never run.
    Nor are the Hub's kernels, which it would fetch and swap in at each change between training and eval mode.
    """
    if kind.startswith("AutoModel"):
        options.setdefault("use_kernels", False)
    loaded = getattr(library("transformers"), kind).from_pretrained(place, trust_remote_code=False, **options)
    if kind == "AutoTokenizer" and getattr(loaded, "legacy", False):
        # Llama 2's tokenizer puts a space after each special token. Without this, a saved copy would not.
        loaded.init_kwargs["legacy"] = True
    if kind == "AutoTokenizer" and loaded.init_kwargs.get("gptlab_characters"):
        # An exported character tokenizer raises at an unknown character. gptlab finds and names those itself.
        loaded.backend_tokenizer.model.unk_token = None
    return loaded


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn any error inside into a `UserError` that names `what` and gives a remedy."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice to programmers, from several libraries
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the libraries, the Hub's client and the network raise many kinds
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
        raise UserError(f"Cannot load {what}: {cause}. {_remedy(error)}.") from error


def _remedy(error: BaseException) -> str:
    if is_network_error(error):
        return "Check the network, or download it elsewhere and give its folder"
    causes = {type(cause).__name__ for cause in (error, error.__cause__, error.__context__)}
    if causes & {"GatedRepoError", "RepositoryNotFoundError", "HfHubHTTPError"}:
        return "Check the name; a gated or private model needs `hf auth login`"
    if isinstance(error, ImportError):
        return "Install what it names"
    if isinstance(error, OSError) or causes & {"SafetensorError", "JSONDecodeError"}:
        return "Check the name, and that its files are all there and whole"
    return "Use another model, or a newer transformers if it is a new one"


def _refuse_an_adapter(what: str, place: str, revision: str | None) -> None:
    try:
        if not library("transformers").utils.hub.cached_file(place, "adapter_config.json", revision=revision):
            return
    except (OSError, ValueError):
        return
    if Path(place).is_dir():
        raise UserError(f"{what} is an adapter, and not a whole model. Merge it into its base first.")
    raise UserError(
        f"{what} is an adapter on the Hub. Fetch it with `hf download {place} --local-dir adapter`, and give "
        "that folder."
    )


def _predicts_next_token(config: PreTrainedConfig) -> bool:
    transformers = library("transformers")
    if getattr(config, "is_encoder_decoder", False):
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return type(config) in causal or type(getattr(config, "text_config", None)) in causal


def most_positions(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def weights_digest(place: str) -> str | None:
    """A hash of a folder's weight files. A model on the Hub has none, and is known by its revision."""
    files = sorted([*Path(place).glob("*.safetensors"), *Path(place).glob("*.bin")])
    return content_digest(files) if files else None


def stored_config(place: str) -> dict[str, Any] | None:
    """A folder's config.json as it is written, which no release of transformers has filled in."""
    with suppress(OSError, ValueError, AttributeError):
        stored = json.loads((Path(place) / "config.json").read_bytes())
        return {key: stored[key] for key in sorted(stored.keys() - _BOOKKEEPING)}
    return None


@dataclass(frozen=True)
class Base:
    name: str  # as the user gave it
    place: str  # a name on the Hub, or a folder
    config: PreTrainedConfig
    revision: str | None = None
    text_only: bool = True  # false only for runs of the first release, which adapted image encoders too
    copied: bool = False  # whether a run must keep a copy, since `place` will not last
    adapter: dict[str, Any] | None = None  # peft's config of an adapter that comes with it
    adapter_place: str | None = None  # the folder with that adapter's weights, and maybe its tokenizer
    vocab_size: int | None = None  # if set, the embeddings are resized to it as they are loaded
    trained_tokens: tuple[int, ...] = ()  # tokens that the base never learned, whose rows the run trains
    experts_in_4_bits: bool = True  # under QLoRA; false only for runs of the releases that left them whole

    @classmethod
    def open(
        cls, name: str, place: str | None = None, revision: str | None = None, *, key: str = "base"
    ) -> Base:
        path = user_path(place or name)
        if not path.exists() and (path.is_absolute() or len(path.parts) > 2 or name.startswith(".")):
            raise UserError(f"{key}={place or name} does not exist. Give a folder or a Hugging Face name.")
        place = str(path.absolute()) if path.exists() else place or name
        transformers = library("transformers")
        with loading(f"{key}={name}"):
            try:
                config = pretrained("AutoConfig", place, revision=revision)
            except (OSError, ValueError) as error:
                if not is_network_error(error):
                    _refuse_an_adapter(f"{key}={name}", place, revision)
                raise
            if not (revision or path.exists()):  # the commit, so that a later change on the Hub does no harm
                hub = transformers.utils.hub
                revision = hub.extract_commit_hash(hub.cached_file(place, "config.json"), None)
        if not _predicts_next_token(config):
            raise UserError(
                f"{key}={name} is a {config.model_type} model, which does not predict the next token. Give a "
                "causal model, such as HuggingFaceTB/SmolLM2-135M."
            )
        return cls(name, place, config, revision)

    def bare(self) -> Base:
        """The same base without its adapter."""
        return replace(self, adapter=None, adapter_place=None)

    def _tokenizer_place(self) -> tuple[str, str | None]:
        """The place and the revision of the tokenizer. One that comes with the adapter wins."""
        if self.adapter_place and (Path(self.adapter_place) / "tokenizer_config.json").is_file():
            return self.adapter_place, None
        return self.place, self.revision

    @property
    def loader(self) -> str:
        """The auto class of transformers that takes its files."""
        causal = type(self.config) in library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING
        return "AutoModelForCausalLM" if causal else "AutoModelForImageTextToText"

    @property
    def quantization(self) -> str | None:
        """How its weights are stored, if not as plain floats."""
        stored = getattr(self.config, "quantization_config", None)
        return str(stored.get("quant_method", "bitsandbytes")) if isinstance(stored, dict) else None

    @property
    def quantizes_experts(self) -> bool:
        """Whether it has experts that QLoRA quantizes. Those of a base stored in 4 bits stay as they are."""
        text = self.config.get_text_config().to_dict()
        has_experts = any("experts" in key and value for key, value in text.items())
        return has_experts and self.experts_in_4_bits and not self.quantization

    def method_for(self, asked: Method) -> Method:
        """The method that is used when that one is asked for: LoRA on 4-bit weights is QLoRA."""
        if self.quantization == "bitsandbytes" and self.config.quantization_config.get("load_in_4bit"):
            if asked != "full":
                return "qlora"
        elif (
            not self.quantization
            or asked == "lora"
            or (asked == "full" and self.quantization in DEQUANTIZED_ON_LOAD)
        ):
            return asked
        raise UserError(
            f"base={self.name} is stored quantized ({self.quantization}), which finetune.method={asked} "
            "cannot train. Use finetune.method=lora, or the model that it was quantized from."
        )

    @property
    def most_positions(self) -> int | None:
        return most_positions(self.config)

    @property
    def sized_config(self) -> PreTrainedConfig:
        """A copy of the config, with `vocab_size` applied."""
        config = copy.deepcopy(self.config)
        if self.vocab_size:
            config.get_text_config().vocab_size = self.vocab_size
        return config

    def identity(self) -> str:
        """A string for cache keys, with all that the outputs of the base without its adapter depend on."""
        digest = weights_digest(self.place)
        files = (digest, stored_config(self.place)) if digest else (self.place, self.revision)
        identity = f"{files} {self.vocab_size}"
        return f"{identity} quantizes its experts" if self.quantizes_experts else identity

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with loading(f"the tokenizer of base={self.name}"):
            place, revision = self._tokenizer_place()
            tokenizer = pretrained("AutoTokenizer", place, revision=revision)
            if len(tokenizer) < 5:  # with no files, some classes make an empty one
                raise ValueError("it has no tokenizer files")
        return tokenizer

    def end_tokens(self) -> list[int]:
        """The tokens at which the model was trained to stop."""
        configs = [self.config.get_text_config()]
        for place, revision in dict.fromkeys([(self.place, self.revision), self._tokenizer_place()]):
            with suppress(OSError):  # many models have none
                configs.append(pretrained("GenerationConfig", place, revision=revision))
        tokens = []
        for config in configs:
            ids = getattr(config, "eos_token_id", None)
            if ids is not None:
                tokens += ids if isinstance(ids, list) else [ids]
        return tokens
