"""Models that are larger than memory: each weight is read when it is needed, and let go after.

Such a model is hollow. Its parameters have their shapes but no storage, and read as NaN, so that a weight
which is used without being read cannot go unnoticed.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gptlab.config.schema import Method
from gptlab.extras import library
from gptlab.hf.base import Base, loading, pretrained
from gptlab.hf.weights import dequantized, load_weights, resized

Reader = Callable[[str], Tensor]  # a weight by its name, in any type


class Streamed:
    """`read` takes the names that the hollow parameters have now. Layers may be wrapped or moved later."""

    def __init__(self, network: Any, read: Reader | None = None) -> None:
        self.network = network
        self.sources: dict[Tensor, Callable[[], Tensor]] = (
            {own: partial(read, name) for name, own in network.named_parameters()} if read else {}
        )

    def value(self, tensor: Tensor) -> Tensor:
        """Of one of the network's parameters or buffers. It must not be changed in place."""
        return self.sources[tensor]() if tensor in self.sources else tensor.detach()

    def whole(self) -> Any:
        """The network with all its weights in memory, from now on."""
        for parameter in list(self.sources):
            value = self.sources.pop(parameter)()
            parameter.data = value.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return self.network

    @contextmanager
    def filled(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        hollow = [own for own in parameters if own in self.sources]
        try:
            for parameter in hollow:
                parameter.data = self.value(parameter).float()
            yield
        finally:
            for parameter in hollow:
                parameter.data = _nothing(parameter)

    @property
    def blocks(self) -> list[nn.Module]:
        if hasattr(self.network, "blocks"):
            return list(self.network.blocks)
        kinds = self.network._no_split_modules or ()
        found = {name: own for name, own in self.network.named_modules() if type(own).__name__ in kinds}
        return [own for name, own in found.items() if not any(name.startswith(f"{n}.") for n in found)]

    @contextmanager
    def running(self) -> Iterator[Any]:
        """The network, for forward passes. It holds its embeddings, and one block at a time."""
        inner = {own for block in self.blocks for own in block.parameters()}
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(self.filled(own for own in self.network.parameters() if own not in inner))
            current = stack.enter_context(ExitStack())

            def enter(block: nn.Module, _: Any) -> None:
                current.close()
                current.enter_context(self.filled(block.parameters()))

            for block in self.blocks:
                stack.enter_context(block.register_forward_pre_hook(enter))
            yield self.network.eval()

    def logits(self, ids: Tensor, keep: Tensor | None = None) -> Tensor:
        """Of a transformers model: at every place, or as (1, kept, vocabulary) at the flattened `keep`."""
        with self.running() as network, ExitStack() as stack:
            if keep is not None:
                head = network.get_output_embeddings()
                stack.enter_context(
                    head.register_forward_pre_hook(lambda _, x: x[0].flatten(0, 1)[None, keep])
                )
            return network(input_ids=ids, use_cache=False).logits


class Stock(NamedTuple):
    """A run's model as stock tools take it."""

    model: Streamed  # of transformers, with any adapters merged
    tokenizer: Any
    run_logits: Callable[[Tensor], Tensor]  # as the run itself computes them, to check the other against


def _nothing(like: Tensor) -> Tensor:
    return torch.tensor(torch.nan).expand(like.shape)


def hollow(build: Callable[[], Any]) -> Any:
    """What `build` returns, with real buffers."""

    def without_storage(_: nn.Module, __: str, own: nn.Parameter) -> Any:
        return None if own.is_meta else nn.Parameter(own.to("meta"), own.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_storage):
        network = build()
    for parameter in network.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(_nothing(parameter), parameter.requires_grad))
    return network.eval()


def from_config(config: Any, loader: str = "AutoModelForCausalLM") -> Any:
    vars(config := copy.deepcopy(config)).pop("quantization_config", None)
    build = getattr(library("transformers"), loader).from_config
    return hollow(lambda: build(config, dtype=torch.float32, trust_remote_code=False))


def as_stored(network: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names and in the layout of the family's files, which other programs expect."""
    return library("transformers.core_model_loading").revert_weight_conversion(network, dict(weights))


class StoredModel:
    """The files of a transformers model.

    A tensor that transformers takes as it stands is read from them. For any other, as for stacked experts,
    quantized weights and pickles, the whole model is loaded once, in the type that it is stored in.
    With `method="qlora"` it gives the matrices as 4 bits round them, since the adapters were fitted to those.
    """

    def __init__(self, base: Base, method: Method = "lora") -> None:
        self._base, self._loaded = base, cache(partial(_load_whole, base, method))
        self._quantizes = method == "qlora"
        with loading(f"the weights of base={base.name}"):
            self._files = {} if base.quantization else _safetensors_files(base)
            network = from_config(base.config, base.loader)
        shapes = {name: own.to("meta") for name, own in network.state_dict().items()}
        ends = network.get_input_embeddings(), network.get_output_embeddings()
        tables = {table for end in ends for table in end.parameters()} if base.vocab_size else set()
        self._resized = {
            name for name, table in network.named_parameters(remove_duplicate=False) if table in tables
        }
        stored = {id(own): name for name, own in as_stored(network, shapes).items()}
        self._keys = {
            name: key
            for name, own in shapes.items()
            if id(own) in stored
            for key in (stored[id(own)].removeprefix(f"{network.base_model_prefix}."), name, stored[id(own)])
            if key in self._files
        }
        # transformers unties the output layer of a model whose files hold one of its own.
        distinct, self._config = dict(network.named_parameters()), base.sized_config
        owners = {own: name for name, own in distinct.items()}
        for name, own in network.named_parameters(remove_duplicate=False):
            if (
                name not in distinct
                and name in self._keys
                and not self.read(name).equal(self.read(owners[own]))
            ):
                self._config.tie_word_embeddings = self._config.get_text_config().tie_word_embeddings = False

    def read(self, name: str) -> Tensor:
        if (key := self._keys.get(name)) is None or self._quantizes:
            return _widened(self._loaded(), name)
        # Not mapped, or every page that was read would stay resident.
        with (
            loading(f"the weights of base={self._base.name}"),
            library("safetensors").safe_open(self._files[key], "pt", backend="pread") as file,
        ):
            tensor, size = file.get_tensor(key), self._base.vocab_size
        return resized(tensor, size) if size and name in self._resized else tensor

    def streamed(self, read: Reader | None = None) -> Streamed:
        """With other weights, if `read` gives them."""
        network, base = from_config(self._config, self._base.loader), self._base
        for name, own in network.state_dict(keep_vars=True).items():
            if not isinstance(own, nn.Parameter):
                own.copy_(self.read(name))
        with suppress(OSError):  # many models have none
            network.generation_config = pretrained("GenerationConfig", base.place, revision=base.revision)
        return Streamed(network, read or self.read)


def stored_file(base: Base, name: str) -> str | None:
    with suppress(OSError):
        return library("transformers").utils.hub.cached_file(base.place, name, revision=base.revision)
    return None


def weights_are_here(base: Base) -> bool:
    """Whether reading them would download nothing."""
    if Path(base.place).is_dir():
        return True
    in_cache = partial(library("huggingface_hub").try_to_load_from_cache, base.place, revision=base.revision)
    return any(
        isinstance(in_cache(name), str) for name in ("model.safetensors", "model.safetensors.index.json")
    )


def _safetensors_files(base: Base) -> dict[str, str]:
    """By the name of a tensor, the file that holds it."""
    paths = [stored_file(base, "model.safetensors")]
    if not paths[0] and (index := stored_file(base, "model.safetensors.index.json")):
        names = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()
        paths = [stored_file(base, name) for name in set(names)]
    files: dict[str, str] = {}
    for path in filter(None, paths):
        with library("safetensors").safe_open(path, "pt", backend="pread") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def _load_whole(base: Base, method: Method) -> Any:
    network = load_weights(base, method, "auto", "cpu")
    if base.quantization == "bitsandbytes" or method == "qlora":
        return network
    return dequantized(network, base, network.dtype)


def _widened(network: Any, name: str) -> Tensor:
    path, _, kind = name.rpartition(".")
    layer = network.get_submodule(path)
    if type(tensor := getattr(layer, kind)).__module__.startswith("bitsandbytes"):
        return library("peft").utils.integrations.dequantize_module_weight(layer)
    return tensor.detach()
