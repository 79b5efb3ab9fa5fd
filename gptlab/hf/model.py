"""A transformers model as a `CausalLM`: packed examples, logits at labels only, and fast paths."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import Branches, Pack, packed, padded
from gptlab.data.examples.store import Tokens
from gptlab.engine.attention import by_branch
from gptlab.engine.causal_lm import DTYPES, UNCHECKED, CausalLM
from gptlab.engine.delta_rule import fla_sequence
from gptlab.engine.execution import GATHERED_KEYS, Execution, checkpointed_layers
from gptlab.engine.loss import ChunkedLoss, TrainedRows, score_chunk
from gptlab.hardware.detect import compiler_problem, onednn_is_faster
from gptlab.hf.balancing import Balancing, balancing_of
from gptlab.hf.base import Base, most_positions
from gptlab.hf.compiling import compiler, for_any_size
from gptlab.hf.decoding import Findings, HFDecoding
from gptlab.hf.experts import ExpertLayer, expert_layers, group_experts
from gptlab.hf.families import hybrid_sizes, mixing_forwards
from gptlab.hf.grouping import TORCH_KERNELS, torch_waits_for_the_host
from gptlab.hf.joining import Adapters
from gptlab.hf.kernels import fuse_adapters, fuse_norms, plain_norms, unfuse_adapters
from gptlab.hf.layers import has_llama_layers
from gptlab.hf.llama_layer import LlamaLayer
from gptlab.hf.probing import Probe
from gptlab.hf.route import Route, register, soft_capped
from gptlab.hf.stock_decoder import forward_arguments
from gptlab.hf.tiles import Tiles, plain_mlps, tile_mlps
from gptlab.hf.token_rows import fuse_token_rows, is_token_rows, trained_rows, without_rows
from gptlab.hf.weights import load_weights
from gptlab.model.cpu import times_transposed
from gptlab.model.shape import BaseShape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)


class HFModel(CausalLM):
    saves_every_weight = False
    norms_in_bf16 = False  # a CPU's kernel refuses bf16 weights in a norm whose hidden states are fp32
    spec: BaseShape

    def __init__(self, network: PreTrainedModel, base: Base | None = None) -> None:
        """`as_base` reads the weights of `base` again, if the network has no adapters to switch off."""
        super().__init__()
        self.network, self._base = network, base
        self.loss = ChunkedLoss(len(self.output_weight))
        fuse_token_rows(network)
        group_experts(network)
        self.route = self._stock = Route(network.config._attn_implementation)
        self.gradient_checkpointing = self.offload_activations = False
        self._fast_paths: dict[str, str | None] = {}
        self._llama_layers: list[LlamaLayer] = []
        self._expert_layers: list[ExpertLayer] = []
        self._experts_wait = False  # for the host
        self._tiles: Tiles | None = None
        self._adapters_on = True
        self._is_sharded = self._compiles = False
        self._decoding_findings: Findings | None = None
        self._balancing: Balancing | None = None
        self._router_logits: Sequence[Tensor] = ()  # of the last forward pass, until `balanced` takes them

    def accelerate(
        self,
        spec: BaseShape,
        run: Execution,
        *,
        packing: bool,
        share: bool = False,
        device: str | None = None,
        strategy: str = "single",
    ) -> None:
        """Choose the route and the fast paths. `device` is where the model will train, if not yet there."""
        network, self.spec, self.loss.chunk_tokens = self.network, spec, run.loss_chunk_tokens
        device, onednn = device or network.device.type, run.onednn and not run.compile
        self.autocast_dtype = DTYPES[run.precision] if network.dtype == torch.float32 else network.dtype
        for layer, forward in mixing_forwards(network).items():
            layer.forward = forward
        probe = Probe(network, self._stock.attention, spec, run, device)
        self._balancing = balancing_of(network) if spec.balanced_experts else None
        self.route = self._best_route = probe.best_route(packing=packing, share=share and not self._balancing)
        if not self.route.shares:
            self.spec = spec.with_workload(saved_share=0.0)
        fuse_adapters(network, onednn=onednn)
        if device == "cpu" and run.precision == "fp32" and not run.compile:
            self.loss.cpu_product = partial(times_transposed, onednn=run.onednn)
        self._compiles, compiled = bool(run.compile), compiler(run)
        self._plain_score_chunk, self._llama_forward = compiled(score_chunk), compiled(LlamaLayer.__call__)
        self._is_sharded, self._decoding_findings = strategy not in ("single", "ddp"), None
        self._norms, self._layer_count = plain_norms(network), len(self.blocks)
        for number, layer in enumerate(self.blocks):
            layer.forward = partial(self._run_layer, number, compiled(layer.forward))
        self._fast_paths = {
            **self._take_over_experts(),
            "variable_length_attention": self._why_not_variable_length(device, packing),
            "fused_norms": None if self._norms else "this model's norms are of another kind",
            "joined_matrices": self._why_not_joined(strategy),
            "triton_kernels": _why_no_triton(device),
        }
        if (hybrid := hybrid_sizes(network.config)) and hybrid.heads:
            self._fast_paths["fla_kernels"] = self._why_no_fla(device)
        if not self._fast_paths["joined_matrices"]:
            self._llama_layers = [LlamaLayer(layer, onednn=onednn) for layer in self.blocks]
            products = [product for layer in self._llama_layers for product in layer.products]
            self._adapters = Adapters(products, hooked=strategy != "single")
        self._apply_fast_paths()
        if self._llama_layers and not probe.gives_the_same(self.at_targets):
            self.switch("joined_matrices", "transformers computes this model's layers in another way")
        self.gradient_checkpointing = run.gradient_checkpointing
        self.offload_activations = run.offload_activations
        self.use_tiles(run.mlp_tile_tokens)
        if run.offload_activations:
            self._offload_embedding()
        if run.gradient_checkpointing and not self.blocks:
            log.warning("This model names no layers to checkpoint, so it may need more memory than planned.")
        self.train()  # transformers loads in eval mode, which turns dropout off

    # Fast paths

    def fast_paths(self) -> dict[str, str | None]:
        return dict(self._fast_paths)

    def switch(self, fast_path: str, why_off: str | None) -> None:
        self._fast_paths[fast_path] = why_off
        self._apply_fast_paths()

    def _uses(self, fast_path: str) -> bool:
        return self._fast_paths.get(fast_path, "it is not accelerated") is None

    def _apply_fast_paths(self) -> None:
        self.route = self._best_route
        if self.route.is_variable_length and not self._uses("variable_length_attention"):
            self.route = replace(self.route, attention=register(by_branch), kernel=by_branch)
        if self._uses("fla_kernels"):
            self.route = replace(self.route, delta_kernel=fla_sequence)
        self.network.config._attn_implementation = self.route.attention
        fuse_norms(self._norms, fused=self._uses("fused_norms"))
        kernels = None
        if self._uses("triton_kernels"):
            kernels = importlib.import_module("gptlab.hf.triton_kernels")
        self.loss.score_chunk = kernels.score_chunk if kernels else self._plain_score_chunk
        for layer in self._llama_layers:
            layer.triton = kernels
        if self._expert_layers:
            self._choose_expert_kernels()

    def _take_over_experts(self) -> dict[str, str | None]:
        """The fast path of a model that has experts. Sharded ones are whole only inside their own module."""
        layers = expert_layers(self.network)
        if layers and self._is_sharded:
            for layer in layers:
                layer.release()
            return {"grouped_experts": "the weights are sharded"}
        self._expert_layers = layers
        if self.spec.expert_parameters and not layers:
            return {"grouped_experts": "this model's experts are of another kind"}
        return {"grouped_experts": None} if layers else {}

    def _choose_expert_kernels(self) -> None:
        kernels = TORCH_KERNELS if self._uses("grouped_experts") else None
        self._experts_wait = not kernels or torch_waits_for_the_host(self.device, self.autocast_dtype)
        if kernels and self._experts_wait and self._uses("triton_kernels"):
            kernels, self._experts_wait = importlib.import_module("gptlab.hf.triton_grouping").KERNELS, False
        for layer in self._expert_layers:
            layer.use(kernels)

    def use_tiles(self, tokens: int) -> None:
        if not (tokens or self._tiles):
            return
        self._tiles = Tiles(tokens, self.route.has_dropout) if tokens else None
        tile_mlps(plain_mlps(self.network), self._tiles)
        for llama_layer in self._llama_layers:
            llama_layer.tiles = self._tiles
        for expert_layer in self._expert_layers:
            expert_layer.tiles = self._tiles

    def _why_not_variable_length(self, device: str, packing: bool) -> str | None:
        if self.route.is_variable_length:
            return None
        if device != "cuda":
            return "it needs an NVIDIA GPU"
        return "it would not be exact in this model on this card" if packing else "data.packing=false"

    def _why_no_fla(self, device: str) -> str:
        if not self.route.is_hybrid:
            return "the examples are not packed"
        if device == "cuda" and not importlib.util.find_spec("fla"):
            log.warning("This model's linear attention is faster with fla-core. Run: pip install fla-core")
            return "fla-core is not installed"
        return _why_no_triton(device)

    def _why_not_joined(self, strategy: str) -> str | None:
        if not has_llama_layers(self.network.config):
            return "this model's layers are not of Llama's kind"
        if strategy not in ("single", "ddp"):
            return "the weights are sharded"
        return None if self.route.packs and self.route.kernel else "the examples are not packed"

    def prepare_for_graphs(self, micro_batch_size: int | None, *, largest: bool = False) -> str | None:
        self.filling, route, spec = None, self.route, self.spec
        if not route.is_variable_length:
            return "they need variable-length attention"
        if self._experts_wait:
            return "the experts' products wait for the host"
        if route.has_dropout and (self.gradient_checkpointing or self._tiles):
            return "a graph cannot replay dropout for gradient checkpointing"
        if micro_batch_size:
            self.filling = Filling(
                budget=spec.micro_batch_tokens(micro_batch_size),
                largest=largest,
                context=spec.context,
                label_share=spec.workload.label_share / (1 - spec.workload.saved_share),
                shares=route.shares,
            )
        return None

    def mode(self) -> Hashable:
        return self.training, self._adapters_on

    def _apply(self, *arguments: Any, **named: Any) -> Self:
        """Moving the model to another device separates the joined weights, so they are joined again."""
        super()._apply(*arguments, **named)
        for product in (product for layer in self._llama_layers for product in layer.products):
            if product.frozen:
                product.frozen.join()
        return self

    def _run_layer(self, number: int, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Gradient checkpointing goes round the compiled layer. Inside, it would keep it from compiling."""
        if (adapters := named.pop("joined_adapters", None)) is not None:
            layer = self._llama_layers[number]
            forward = partial(self._llama_forward, layer)
            named = {
                "angles": named["position_embeddings"],
                "branches": named["branches"],
                "kernel": self.route.kernel,
                "adapters": [adapters.get(product) for product in layer.products],
            }
        if not torch.is_grad_enabled():
            return forward(*inputs, **named)
        if self._compiles and inputs and named.get("branches"):
            inputs, named = for_any_size(inputs, named)
        if number >= checkpointed_layers(self.gradient_checkpointing, self._layer_count):
            return forward(*inputs, **named)
        with (
            save_on_cpu(pin_memory=self.output_weight.is_cuda) if self.offload_activations else nullcontext()
        ):
            call = partial(forward, **named)
            return checkpoint(call, *inputs, use_reentrant=False, preserve_rng_state=self.route.has_dropout)

    def _offload_embedding(self) -> None:
        """A frozen table that the output layer does not share stays on the host, which looks its rows up."""
        table = without_rows(self.network.get_input_embeddings())
        if table.weight is not self.output_weight and not table.weight.requires_grad:
            table.cpu()._apply = lambda *_, **__: table  # or Lightning would move it back
            table.register_forward_pre_hook(lambda _, inputs: (inputs[0].cpu(),))
            table.register_forward_hook(lambda _, __, rows: rows.to(self.output_weight.device))

    @property
    def blocks(self) -> list[nn.Module]:
        block_classes = self.network._no_split_modules or ()
        return [module for module in self.network.modules() if type(module).__name__ in block_classes]

    @property
    def output_weight(self) -> Tensor:
        return without_rows(self.network.get_output_embeddings()).weight

    def trained_rows(self) -> TrainedRows | None:
        return trained_rows(self.network.get_output_embeddings())

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def matrices(self) -> dict[nn.Parameter, list[int]]:
        """The rows of new tokens are left out, so that they get the embeddings' learning rate."""
        trained = (weight for name, weight in self.trained_weights().items() if not is_token_rows(name))
        return {weight: [len(weight)] for weight in trained if weight.ndim == 2}

    def state_dict(self, *_: Any, destination: Any = None, prefix: str = "", **__: Any) -> Any:
        """Only the trained weights, under transformers' names."""
        destination = {} if destination is None else destination
        destination.update(
            {prefix + name: weight.detach() for name, weight in self.trained_weights().items()}
        )
        return destination

    @torch.no_grad()
    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trained_weights().items():
            parameter.copy_(state_dict[f"model.{name}"])

    @property
    def max_positions(self) -> int | None:
        return most_positions(self.network.config)

    @property
    def has_dropout(self) -> bool:
        return self.route.has_dropout

    @property
    def shares_prefixes(self) -> bool:
        return self.route.shares

    def packs_within(self, examples: Sequence[Tokens], budget: int, together: int = 1) -> Iterator[Pack]:
        route = self.route
        # A model's own attention may have a mask that is only as large as its context.
        if not route.packs or (together > 1 and not route.kernel):
            return padded(examples, budget, together)
        if not route.kernel:
            budget = min(budget, max(self.max_positions or budget, self.spec.context))
        most_keys = GATHERED_KEYS * budget if route.is_variable_length else 2**62
        return packed(examples, budget, share=route.shares, most_keys=most_keys, together=together)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        branches: Branches | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        inputs = self.route.inputs(ids, positions, branches)
        if branches and self._uses("joined_matrices"):
            inputs["joined_adapters"] = self._adapters.gather() if self._adapters_on else {}
        balances = self._balancing is not None and self.training and torch.is_grad_enabled()
        if balances:
            inputs["output_router_logits"] = True
        if self.route.plain_head:
            outputs = self.network.base_model(**inputs)
            hidden = outputs[0]  # the last hidden states, whatever a family calls them
            states = hidden if keep is None else hidden.flatten(0, 1).index_select(0, keep)
            if self.route.logit_scale != 1:  # the output layer is linear, so its input can take the scale
                states = states * self.route.logit_scale
        elif keep is None:
            outputs = self.network(**inputs)
            states = outputs.logits
        else:
            outputs = self._with_logits_at(keep, inputs)
            states = outputs.logits[0]
        if self._balancing:
            self._router_logits = outputs.router_logits if balances else ()
        return states

    def _with_logits_at(self, keep: Tensor, inputs: dict[str, Any]) -> Any:
        """The network's outputs, with logits (1, kept, vocabulary). Those of all places would be huge."""
        if len(inputs["input_ids"]) == 1 and "logits_to_keep" in forward_arguments(self.network):
            return self.network(**inputs, logits_to_keep=keep)

        def select(_head: nn.Module, head_inputs: tuple[Tensor]) -> Tensor:
            (hidden,) = head_inputs
            return hidden.flatten(0, 1).index_select(0, keep)[None]

        with self.network.get_output_embeddings().register_forward_pre_hook(select):
            return self.network(**inputs)

    def balanced(self, loss: Tensor, pack: Pack, weights: Callable[[], Tensor] | None = None) -> Tensor:
        """The loss keeps its value, so that it compares with the validation loss."""
        if not (self._balancing and self._router_logits):
            return loss
        losses, self._router_logits = self._balancing.losses(self._router_logits, pack), ()
        total = (losses * weights() if weights else losses).sum()
        return loss + (total - total.detach())

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.route.plain_head:
            return hidden
        products = (
            self.network.get_output_embeddings()(hidden) if self.trained_rows() else super().logits(hidden)
        )
        return soft_capped(products, self.route.logit_cap)

    @property
    def has_linear_head(self) -> bool:
        return self.route.plain_head and not self.route.logit_cap

    @contextmanager
    def as_base(self, *, untrained: bool = False) -> Iterator[None]:
        layers: Any = [layer for layer in self.network.modules() if hasattr(layer, "_disable_adapters")]
        if not layers and not untrained:
            assert self._base, "a model without adapters must be given its base"
            stored = load_weights(self._base, "full", "auto", "cpu").named_parameters()
            with self.with_weights({f"model.{name}": weight for name, weight in stored}):
                yield
            return
        try:
            self._adapters_on = False
            for layer in layers:  # peft's own switch would also change which weights are trained
                layer._disable_adapters = True
            yield
        finally:
            self._adapters_on = True
            for layer in layers:
                layer._disable_adapters = False

    def saved_name(self, parameter_name: str) -> str:
        return parameter_name.removeprefix("network.")

    def read_weights_in_their_modules(self) -> None:
        unfuse_adapters(self)

    def decoding(self) -> HFDecoding:
        llama_layers = self._llama_layers if self._uses("joined_matrices") else []
        if not self._fast_paths and has_llama_layers(self.network.config):  # it was loaded only to be used
            llama_layers = [LlamaLayer(block, onednn=onednn_is_faster()) for block in self.blocks]
        decoding = HFDecoding(
            self.network,
            self.device,
            stock_attention=self._stock.attention,
            llama_layers=dict(zip(self.blocks, llama_layers, strict=False)),
            adapters_on=lambda: self._adapters_on,
            is_sharded=self._is_sharded,
            is_compiled=self._compiles,
            findings=self._decoding_findings,
        )
        self._decoding_findings = decoding.findings
        return decoding


def _why_no_triton(device: str) -> str:
    """Building Triton kernels fails on many machines, so only a run's check turns them on."""
    return (compiler_problem("cuda") or UNCHECKED) if device == "cuda" else "they need an NVIDIA GPU"
