"""A transformers model as the generation engine runs it: its own layers, attending over the engine's cache.

Whether that is exact for a model is found out once, from its config and by a trial on a few tokens.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gptlab.engine.decoder import CachedDecoder, Decoder, Decoding, onednn_linear
from gptlab.engine.kv_cache import CacheView, Scores
from gptlab.extras import library
from gptlab.hardware.detect import is_out_of_memory, onednn_has_avx512
from gptlab.hf.families import mixing_forwards
from gptlab.hf.joining import Adapter, Adapters, JoinedLinear
from gptlab.hf.kernels import plain_norms, rms_norm
from gptlab.hf.llama_layer import LlamaLayer
from gptlab.hf.stock_decoder import StockDecoder, attention_named

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

_ATTENTION = "gptlab_cached"  # the name under which transformers knows `_attend`
_ATTENDING_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_FP32_TOLERANCE, _TOLERANCE = 1e-3, 0.08  # of the logits' relative error
_FEW_VALUES = 2**16  # up to this many, a CPU pays for a norm's calls, and not for its passes over them
_TRIAL_TEXTS = ([5, 9, 2, 7, 4], [5, 9, 2, 11, 3, 8, 6])  # which begin alike; in 64ths of the vocabulary

Forwards = Mapping[nn.Module, Callable[..., object]]


@dataclass
class Findings:
    """What is known of a model. The model keeps them, so that only its first answers wait for the trial."""

    bytes_per_token: int
    exact_length: float = math.inf  # of the longest text for which the engine's cache is exact
    why_not: str = ""  # for a longer text
    joined: bool = False  # whether `LlamaLayer` may stand in for transformers' layers
    bytes_per_row: int = 0  # of a hybrid model's states
    is_announced: bool = False  # whether the user has been told of the fallback


class HFDecoding(Decoding):
    def __init__(
        self,
        network: "PreTrainedModel",
        device: torch.device,
        *,
        stock_attention: str,
        llama_layers: Mapping[nn.Module, LlamaLayer],
        adapters_on: Callable[[], bool],
        is_sharded: bool,
        is_compiled: bool,
        findings: Findings | None,
    ) -> None:
        """`llama_layers` has a faster form for each block, if the family has one."""
        library("transformers").AttentionInterface.register(_ATTENTION, _attend)
        self._network, self._config = network, network.config.get_text_config()
        self.device, self.is_sharded, self._is_compiled = device, is_sharded, is_compiled
        self._stock_attention, self._adapters_on = stock_attention, adapters_on
        self.is_hybrid = bool(mixing := mixing_forwards(network))
        self._has_unknown_layers = not self.is_hybrid and _has_other_layers(network)
        self._forwards = {**mixing, **_quick_linears(network)}
        if not is_sharded and not self._has_unknown_layers:
            self._forwards |= {norm: partial(_fused_norm, norm) for norm in plain_norms(network)}
        self.findings = findings or self._find_out(llama_layers)
        self.bytes_per_token, self.bytes_per_row = self.findings.bytes_per_token, self.findings.bytes_per_row
        self._use(llama_layers if self.findings.joined else {})

    def _use(self, llama_layers: Mapping[nn.Module, LlamaLayer]) -> None:
        products = [product for layer in llama_layers.values() for product in layer.products]
        self._gatherer, self._adapters = Adapters(products, hooked=True), dict[JoinedLinear, Adapter]()
        self._blocks = {
            block: partial(
                _run_block,
                self._with_quick_products(layer),
                layer.products,
                self._adapters,
                self._adapters_on,
            )
            for block, layer in llama_layers.items()
        }

    def _with_quick_products(self, layer: LlamaLayer) -> LlamaLayer:
        """Training keeps `layer` as it is."""
        if self.device.type != "cpu" or not onednn_has_avx512():
            return layer
        quick: Any = copy(layer)
        quick.products = tuple(partial(_quick_product, product) for product in layer.products)
        return quick

    @torch.no_grad()
    def refresh(self) -> None:
        """The adapters are gathered once for a job, into the tensors that any CUDA graphs read."""
        gathered = self._gatherer.gather()
        if self._adapters:
            kept = [matrix for product in gathered for matrix in self._adapters[product]]
            torch._foreach_copy_(kept, [matrix for adapter in gathered.values() for matrix in adapter])
        else:
            self._adapters.update(gathered)

    @contextmanager
    def running(self) -> Iterator[None]:
        # Not inference mode: some layers keep tensors from their first call, which training cannot use.
        with (
            torch.no_grad(),
            _replaced_forwards(self._forwards),
            torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext(),
        ):
            yield

    def forward(self, ids: Tensor, positions: Tensor, view: CacheView, *, logits: bool) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
        if view.mixing:
            inputs["mixing"] = view.mixing
        with _replaced_forwards(self._blocks), attention_named(self._network, _ATTENTION):
            if logits:
                return self._network(**inputs, cache_view=view).logits[0]
            return self._network.base_model(**inputs, cache_view=view)[0]

    def fallback(self, rows: int, length: int) -> Decoder | None:
        findings = self.findings
        if length <= findings.exact_length:
            return None
        if not findings.is_announced:
            log.warning("Generating in padded batches, which is slower: %s.", findings.why_not)
            findings.is_announced = True
        if length > _rotary_limit(self._config):  # one long text would change the others' answers
            rows = 1
        return StockDecoder(self._network, self._stock_attention, self.device, rows, length)

    # The trial

    @property
    def _trial_texts(self) -> list[list[int]]:
        """The first ids are often tokens that were never trained, on which 16 bits give wild results."""
        stride = max(1, self._config.vocab_size // 64)
        return [[stride * number for number in text] for text in _TRIAL_TEXTS]

    def _find_out(self, llama_layers: Mapping[nn.Module, LlamaLayer]) -> Findings:
        if self._has_unknown_layers:
            return self._refusal("this model has recurrent or convolutional layers")
        was_training = self._network.training
        self._network.eval()
        try:
            with self.running():
                with attention_named(self._network, self._stock_attention):
                    ids = torch.tensor(self._trial_texts[-1:]).to(self.device)
                    expected = self._network(input_ids=ids, use_cache=False).logits[0, -1]
                findings = self._trial(llama_layers, expected) if llama_layers else None
                findings = findings or self._trial({}, expected)
        finally:
            self._network.train(was_training)
        return findings or self._refusal("this model computes its attention in a way of its own")

    def _trial(self, llama_layers: Mapping[nn.Module, LlamaLayer], expected: Tensor) -> Findings | None:
        """Prefill two texts together and take a step. The second must come out as it does alone."""
        self._use(llama_layers)
        self.refresh()
        decoder, texts = CachedDecoder(self, rows=2, length=8), self._trial_texts
        try:
            decoder.prefill({row: ids[:-1] for row, ids in enumerate(texts)})
            tokens, positions = [ids[-1] for ids in texts], [len(ids) - 1 for ids in texts]
            found = decoder.step([0, 1], tokens, positions)[-1]
        except Exception as error:  # a model may lack an argument, or take its attention from elsewhere
            if is_out_of_memory(error):
                raise
            return None
        is_fp32 = expected.dtype == torch.float32 and not getattr(self._network, "is_quantized", False)
        most = (_FP32_TOLERANCE if is_fp32 else _TOLERANCE) * expected.float().norm()
        windows = decoder.kv_cache.windows
        if not windows or not (found.float() - expected.float()).norm() <= most:
            return None
        length, why_not = self._exact_length(windows)
        row_bytes = decoder.states.nbytes // 2 if decoder.states else 0
        return Findings(decoder.kv_cache.nbytes // (2 * 8), length, why_not, bool(llama_layers), row_bytes)

    def _exact_length(self, windows: list[int | None]) -> tuple[float, str]:
        """What a few tokens cannot show. `windows` are those that the layers have handed over."""
        config, limits = self._config, {"its rotary positions change": _rotary_limit(self._config)}
        if chunk := getattr(config, "attention_chunk_size", None):
            limits["it attends in chunks"] = chunk
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if slides and (window := getattr(config, "sliding_window", None)) and window not in windows:
            limits["it has a window of its own making"] = window
        cause = min(limits, key=limits.__getitem__)
        if limits[cause] == math.inf:
            return math.inf, ""
        return limits[cause], f"a text may pass {limits[cause]:,} tokens in this model, where {cause}"

    def _refusal(self, why_not: str) -> Findings:
        """The bytes are a bound: keys and values of the model's whole width in every layer, in fp32."""
        return Findings(2 * 4 * self._config.num_hidden_layers * self._config.hidden_size, 0, why_not)


def _has_other_layers(network: "PreTrainedModel") -> bool:
    """Whether tokens meet elsewhere than in attention, with a state that a KV cache does not hold."""
    layer_types = set(getattr(network.config.get_text_config(), "layer_types", None) or ())
    return bool(layer_types - _ATTENDING_LAYERS) or any(type(m) is nn.Conv1d for m in network.modules())


def _rotary_limit(config: Any) -> float:
    """LongRoPE takes other frequencies for all texts of a batch as soon as one is longer than this."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def _attend(
    _layer: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cache_view: CacheView,
    **named: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head_dim) and returns (1, tokens, heads, head_dim), as transformers wants."""
    if attention_mask is not None or named.get("position_bias") is not None:
        raise NotImplementedError("this model changes its attention scores")
    scores = Scores(*map(named.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return cache_view.attend(q, k, v, scores)[None], None


def _run_block(
    layer: LlamaLayer,
    products: Sequence[JoinedLinear],
    adapters: Mapping[JoinedLinear, Adapter],
    adapters_on: Callable[[], bool],
    hidden: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    cache_view: Any,
    **_: object,
) -> Tensor:
    used = [adapters.get(product) if adapters_on() else None for product in products]
    return layer(hidden, angles=position_embeddings, branches=cache_view, kernel=_kernel, adapters=used)


def _quick_product(product: JoinedLinear, x: Tensor, adapter: Adapter | None) -> Tensor:
    """An adapted product in fp32 by `onednn_linear`. Any other is left to `product`."""
    frozen = product.frozen
    if not (frozen and adapter) or torch.is_autocast_enabled("cpu"):
        return product(x, adapter)
    if not x.dtype == frozen.dtype == adapter.a.dtype == torch.float32:
        return product(x, adapter)
    return onednn_linear(x, frozen.weight(), frozen.bias).addmm_(x @ adapter.a.T, adapter.b.T)


def _kernel(
    q: Tensor, k: Tensor, v: Tensor, view: Any, _dropout: float, scale: float | None, window: int | None
) -> Tensor:
    """The cache's attention in the form of the kernels for packs. The view comes in place of the branches."""
    return view.attend(*(heads[0].transpose(0, 1) for heads in (q, k, v)), Scores(scale, window))


def _fused_norm(norm: Any, x: Tensor) -> Tensor:
    gain = norm.weight
    if x.is_cpu and x.dtype == gain.dtype == torch.float32 and x.numel() <= _FEW_VALUES:
        return torch.rms_norm(x, gain.shape, gain, norm.variance_epsilon)
    return rms_norm(x, gain, norm.variance_epsilon)


@contextmanager
def _replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Inside, each of those modules runs the given function as its `forward`."""
    earlier = [vars(module).get("forward") for module in forwards]
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, restored in zip(forwards, earlier, strict=True):
            vars(module).pop("forward", None)
            if restored:
                vars(module)["forward"] = restored


def _quick_linears(model: nn.Module) -> Forwards:
    """`onednn_linear` for each plain linear layer of the model, if that is faster here."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    if not (onednn_has_avx512() and all(layer.weight.is_cpu for layer in layers)):
        return {}
    return {layer: partial(_forward_of_linear, layer) for layer in layers}


def _forward_of_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return onednn_linear(x, layer.weight, layer.bias)
