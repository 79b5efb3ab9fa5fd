"""Models that are larger than memory: each weight is read when it is needed, and let go after.

Such a model is hollow. Its parameters have their shapes but no storage, and read as NaN, so that a weight
which is used without being read cannot go unnoticed.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from gptlab.config.schema import Method
from gptlab.extras import library
from gptlab.hf.base import Base, loading, pretrained
from gptlab.hf.layers import expert_matrices
from gptlab.hf.quantized_stack import QuantizedStack
from gptlab.hf.weights import dequantized, load_weights, resized

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Reader = Callable[[str], Tensor]  # a weight by its name, in any type


class Streamed:
    """A hollow network and its weights' sources. `read` takes the names that the parameters have now."""

    def __init__(self, network: PreTrainedModel, read: Reader | None = None) -> None:
        self.network = network
        self.sources: dict[Tensor, Callable[[], Tensor]] = (
            {weight: partial(read, name) for name, weight in network.named_parameters()} if read else {}
        )

    def value(self, tensor: Tensor) -> Tensor:
        """The value of one of the network's parameters or buffers. It must not be changed in place."""
        return self.sources[tensor]() if tensor in self.sources else tensor.detach()

    def whole(self) -> Any:
        """The network with all its weights in memory, from now on."""
        for parameter in list(self.sources):
            value = self.sources.pop(parameter)()
            parameter.data = value.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return self.network

    @contextmanager
    def filled(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Inside, those parameters hold their values."""
        hollow = [parameter for parameter in parameters if parameter in self.sources]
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
        found = {name: block for name, block in self.network.named_modules() if type(block).__name__ in kinds}
        nested = tuple(f"{name}." for name in found)
        return [block for name, block in found.items() if not name.startswith(nested)]

    @contextmanager
    def running(self) -> Iterator[Any]:
        """The network, for forward passes. It holds its embeddings, and one block at a time."""
        in_blocks = {weight for block in self.blocks for weight in block.parameters()}
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(self.filled(set(self.network.parameters()) - in_blocks))
            current = stack.enter_context(ExitStack())

            def enter(block: nn.Module, _: Any) -> None:
                current.close()
                current.enter_context(self.filled(block.parameters()))

            for block in self.blocks:
                stack.enter_context(block.register_forward_pre_hook(enter))
            yield self.network.eval()

    def logits(self, ids: Tensor) -> Tensor:
        """A transformers model's logits (rows, time, vocabulary)."""
        with self.running() as network:
            return network(input_ids=ids, use_cache=False).logits


class Stock(NamedTuple):
    """A run's model as stock tools take it."""

    model: Streamed  # of transformers, with any adapters merged
    tokenizer: PreTrainedTokenizerBase
    run_logits: Callable[[Tensor], Tensor]  # as the run itself computes them, to check the other against


def _nothing(like: Tensor) -> Tensor:
    return torch.tensor(torch.nan).expand(like.shape)


def hollow(build: Callable[[], Any]) -> Any:
    """The network that `build` returns, with hollow parameters and real buffers."""

    def without_storage(_: nn.Module, __: str, tensor: nn.Parameter) -> Any:
        return None if tensor.is_meta else nn.Parameter(tensor.to("meta"), tensor.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_storage):
        network = build()
    for parameter in network.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(_nothing(parameter), parameter.requires_grad))
    return network.eval()


def from_config(config: PreTrainedConfig, loader: str = "AutoModelForCausalLM") -> PreTrainedModel:
    vars(config := copy.deepcopy(config)).pop("quantization_config", None)
    build = getattr(library("transformers"), loader).from_config
    return hollow(lambda: build(config, dtype=torch.float32, trust_remote_code=False))


def as_stored(network: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights under the names and in the layout of the family's files, which other programs expect."""
    return library("transformers.core_model_loading").revert_weight_conversion(network, dict(weights))


def _parts_of_stack(network: PreTrainedModel, name: str, stack: Tensor) -> list[str]:
    """The stored names of the matrices that make up a stack of experts, in order. Empty if it is not so made.

    A small stack of numbered values shows where each part comes from.
    """
    matrices_each = len(as_stored(network, {name: stack})) // len(stack)
    if not matrices_each:
        return []
    numbered = torch.arange(len(stack) * matrices_each * 4.0).view(len(stack), 2 * matrices_each, 2)
    parts = as_stored(network, {name: numbered})
    names = sorted(parts, key=lambda part: float(parts[part].min()))
    in_order = torch.cat([parts[part].flatten() for part in names]).equal(numbered.flatten())
    return names if in_order else []


class StoredModel:
    """The files of a transformers model.

    A tensor that transformers takes as it stands, or stacks from the experts' matrices, is read from them.
    For any other, as for quantized weights and pickles, the whole model is loaded once, in its stored type.
    With `method="qlora"` it gives the matrices as 4 bits round them, since the adapters were fitted to those.
    """

    def __init__(self, base: Base, method: Method = "lora") -> None:
        self._base, self._loaded = base, cache(partial(_load_whole, base, method))
        self._quantizes = method == "qlora"
        with loading(f"the weights of base={base.name}"):
            self._files = {} if base.quantization else _safetensors_files(base)
            network = from_config(base.config, base.loader)
        shapes = {name: tensor.to("meta") for name, tensor in network.state_dict().items()}
        ends = network.get_input_embeddings(), network.get_output_embeddings()
        tables = {table for end in ends for table in end.parameters()} if base.vocab_size else set()
        self._resized = {
            name for name, table in network.named_parameters(remove_duplicate=False) if table in tables
        }
        stored_names = {id(tensor): name for name, tensor in as_stored(network, shapes).items()}
        self._prefix, stacks = f"{network.base_model_prefix}.", expert_matrices(network)
        self._keys: dict[str, str] = {}  # in the files, for each tensor that transformers takes as it stands
        self._stacks: dict[
            str, tuple[list[str], torch.Size]
        ] = {}  # the keys of a stack's parts, and its shape
        for name, tensor in shapes.items():
            if stored := stored_names.get(id(tensor)):
                if key := self._key_for(stored) or self._key_for(name):
                    self._keys[name] = key
            elif name in stacks and (parts := _parts_of_stack(network, name, tensor)):
                keys = [key for part in parts if (key := self._key_for(part))]
                if len(keys) == len(parts):
                    self._stacks[name] = keys, tensor.shape
                elif key := self._key_for(name):  # such a family may also be stored in stacks
                    self._keys[name] = key
        # transformers unties the output layer of a model whose files hold a separate one.
        distinct, self._config = dict(network.named_parameters()), base.sized_config
        owners = {tensor: name for name, tensor in distinct.items()}
        for name, tensor in network.named_parameters(remove_duplicate=False):
            if (
                name not in distinct
                and name in self._keys
                and not self.read(name).equal(self.read(owners[tensor]))
            ):
                self._config.tie_word_embeddings = self._config.get_text_config().tie_word_embeddings = False

    def _key_for(self, name: str) -> str | None:
        """The files may hold the model without its head, or as the part of one that also takes images."""
        inner = name.removeprefix(self._prefix)
        keys = (name, inner, f"{self._prefix}language_model.{inner}")
        return next((key for key in keys if key in self._files), None)

    def read(self, name: str) -> Tensor:
        if self._quantizes or not (name in self._keys or name in self._stacks):
            return _dequantized_tensor(self._loaded(), name)
        if name in self._stacks:
            keys, shape = self._stacks[name]
            return torch.stack(self._from_files(keys)).view(shape)
        (tensor,), size = self._from_files([self._keys[name]]), self._base.vocab_size
        return resized(tensor, size) if size and name in self._resized else tensor

    def _from_files(self, keys: Sequence[str]) -> list[Tensor]:
        # Not mapped, or every page that was read would stay resident.
        open_file = partial(library("safetensors").safe_open, framework="pt", backend="pread")
        with loading(f"the weights of base={self._base.name}"), ExitStack() as stack:
            opened = {
                path: stack.enter_context(open_file(path)) for path in {self._files[key] for key in keys}
            }
            return [opened[self._files[key]].get_tensor(key) for key in keys]

    def streamed(self, read: Reader | None = None) -> Streamed:
        """A hollow model that reads these files, or else the weights that `read` gives."""
        network, base = from_config(self._config, self._base.loader), self._base
        for name, tensor in network.state_dict(keep_vars=True).items():
            if not isinstance(tensor, nn.Parameter):
                tensor.copy_(self.read(name))
        with suppress(OSError):  # many models have none
            network.generation_config = pretrained("GenerationConfig", base.place, revision=base.revision)
        return Streamed(network, read or self.read)


def stored_file(base: Base, name: str) -> str | None:
    with suppress(OSError):
        return library("transformers").utils.hub.cached_file(base.place, name, revision=base.revision)
    return None


def weights_are_here(base: Base) -> bool:
    """Whether the base's weights can be read without a download."""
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


def _load_whole(base: Base, method: Method) -> PreTrainedModel:
    network = load_weights(base, method, "auto", "cpu")
    if base.quantization == "bitsandbytes" or method == "qlora":
        return network
    return dequantized(network, base, network.dtype)


def _dequantized_tensor(network: PreTrainedModel, name: str) -> Tensor:
    path, _, kind = name.rpartition(".")
    layer = network.get_submodule(path)
    if isinstance(tensor := getattr(layer, kind), QuantizedStack):
        return tensor.dequantized(dtype=torch.float32)
    if type(tensor).__module__.startswith("bitsandbytes"):
        return library("peft").utils.integrations.dequantize_module_weight(layer)
    return tensor.detach()
