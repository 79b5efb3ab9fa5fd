"""The pretrained model that a fine-tune starts from: its config and its tokenizer, without its weights."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptlab.config.schema import Method
from gptlab.data.cache import content_digest
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.extras import library
from gptlab.files import user_path

# Ways of storing weights that have no backward pass, so they are widened as they are loaded. For some,
# a config of transformers does that.
WIDENED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config", "torchao": None}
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
        # Llama 2's then puts a space after each special token, which a saved copy would no longer do.
        loaded.init_kwargs["legacy"] = True
    if kind == "AutoTokenizer" and loaded.init_kwargs.get("gptlab_characters"):
        # An export's raises at an unknown character. gptlab looks for those itself, and names them.
        loaded.backend_tokenizer.model.unk_token = None
    return loaded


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
        raise UserError(f"Cannot load {what}: {cause}. {_remedy(error)}.") from error


def _remedy(error: BaseException) -> str:
    if is_network_error(error):
        return "Check the network, or download it elsewhere and give its folder"
    causes = {type(own).__name__ for own in (error, error.__cause__, error.__context__)}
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


def most_positions(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def weights_digest(place: str) -> str | None:
    """Of a folder's weights. On the Hub the revision says the same."""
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
    name: str  # as it was given
    place: str  # on the Hub, or a folder
    config: Any
    revision: str | None = None
    text_only: bool = True  # the first release gave adapters to the layers for images too
    copied: bool = False  # whether a run must keep a copy, since `place` will not last
    adapter: dict[str, Any] | None = None  # peft's config of an adapter that comes with it
    adapter_place: str | None = None  # the folder with that adapter's weights, and maybe its tokenizer
    vocab_size: int | None = None  # that its embeddings are resized to as they are loaded
    trained_tokens: tuple[int, ...] = ()  # that it never learned, and whose rows a new run trains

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
            try:
                config = pretrained("AutoConfig", place, revision=revision)
            except (OSError, ValueError) as error:
                if not is_network_error(error):
                    _refuse_an_adapter(f"{key}={name}", place, revision)
                raise
            if not (revision or path.exists()):  # the commit, so that a later change on the Hub does no harm
                hub = transformers.utils.hub
                revision = hub.extract_commit_hash(hub.cached_file(place, "config.json"), None)
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        encodes = getattr(config, "is_encoder_decoder", 0) or (
            masked and not getattr(config, "is_decoder", 0)
        )
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if encodes or not (type(config) in causal or type(getattr(config, "text_config", None)) in causal):
            raise UserError(
                f"{key}={name} is a {config.model_type} model, which does not predict the next token. Give a "
                "causal model, such as HuggingFaceTB/SmolLM2-135M."
            )
        return cls(name, place, config, revision)

    def bare(self) -> "Base":
        return replace(self, adapter=None, adapter_place=None)

    def _with_tokenizer(self) -> tuple[str, str | None]:
        """The place and the revision of its tokenizer."""
        own = self.adapter_place and (Path(self.adapter_place) / "tokenizer_config.json").is_file()
        return (str(self.adapter_place), None) if own else (self.place, self.revision)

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

    def method_for(self, asked: Method) -> Method:
        """What that method comes to with these weights."""
        if self.quantization == "bitsandbytes" and self.config.quantization_config.get("load_in_4bit"):
            if asked != "full":
                return "qlora"
        elif not self.quantization or asked == "lora" or (asked == "full" and self.quantization in WIDENED):
            return asked
        raise UserError(
            f"base={self.name} is stored quantized ({self.quantization}), which finetune.method={asked} "
            "cannot train. Use finetune.method=lora, or the model that it was quantized from."
        )

    @property
    def most_positions(self) -> int | None:
        return most_positions(self.config)

    @property
    def sized_config(self) -> Any:
        """With `vocab_size` in it."""
        config = copy.deepcopy(self.config)
        if self.vocab_size:
            config.get_text_config().vocab_size = self.vocab_size
        return config

    def identity(self) -> str:
        """All that its outputs depend on, without its adapter. For keys in the cache."""
        digest = weights_digest(self.place)
        files = (digest, stored_config(self.place)) if digest else (self.place, self.revision)
        return f"{files} {self.vocab_size}"

    def tokenizer(self) -> Any:
        with loading(f"the tokenizer of base={self.name}"):
            place, revision = self._with_tokenizer()
            tokenizer = pretrained("AutoTokenizer", place, revision=revision)
            if len(tokenizer) < 5:  # with no files, some classes make an empty one
                raise ValueError("it has no tokenizer files")
        return tokenizer

    def end_tokens(self) -> list[int]:
        """Those that the model was trained to stop at."""
        configs = [self.config.get_text_config()]
        for place, revision in dict.fromkeys([(self.place, self.revision), self._with_tokenizer()]):
            with suppress(OSError):  # many models have none
                configs.append(pretrained("GenerationConfig", place, revision=revision))
        listed = (ids for own in configs if (ids := getattr(own, "eos_token_id", None)) is not None)
        return [token for ids in listed for token in (ids if isinstance(ids, list) else [ids])]
