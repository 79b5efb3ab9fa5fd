"""A transformers model as a `CausalLM`: packed examples, logits at labels only, and batched decoding."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptlab.data.examples import Tokens, common_length
from gptlab.data.packing import Branches, Pack, filled, packed, padded
from gptlab.hf.base import Base, most_positions
from gptlab.hf.kernels import fuse_adapters, fuse_norms
from gptlab.hf.probing import Probe, Route
from gptlab.hf.weights import load_weights
from gptlab.model.causal_lm import DTYPES, CausalLM, Decoder
from gptlab.model.cpu import times_transposed
from gptlab.model.loss import ChunkedLoss, score_chunk
from gptlab.model.spec import GATHERED_KEYS, BaseShape, Execution, checkpointed_layers

log = logging.getLogger(__name__)

_WORTH_SHARING, _ALL_FULL_ATTENTION = (
    8,
    ("llama", "granite", "gpt2"),
)  # tokens; families with no `layer_types`
_SCORED_TOKENS = 1024  # in a micro-batch of `at_labels`
COMPILED_MULTIPLE = 64  # micro-batches are filled up to this, so that few shapes are met


class HFModel(CausalLM):
    weights_prefix, saves_every_weight, takes_narrow_gains = "network.", False, False

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.loss = network, ChunkedLoss(len(network.get_output_embeddings().weight))
        self.route = self._stock = Route(network.config._attn_implementation)
        self.gradient_checkpointing = self.offload_activations = False
        self._replayed: Callable[..., Tensor] | None = None

    def accelerate(
        self,
        spec: BaseShape,
        run: Execution,
        *,
        packing: bool,
        share: bool = False,
        device: str | None = None,
    ) -> None:
        """`device` is the kind that it will train on, if it is not there yet."""
        network, self.spec, self.loss.chunk_tokens = self.network, spec, run.loss_chunk_tokens
        self._dtype = DTYPES[run.precision] if network.dtype == torch.float32 else network.dtype
        self._multiple = COMPILED_MULTIPLE if run.compile else 1
        probe = Probe(network, self._stock.attention, spec, run, device or network.device.type)
        self.route = probe.best_route(packing=packing, share=share)
        self._use(self.route)
        if not self.route.shares:
            self.spec = replace(spec, saved_share=0.0)
        fuse_adapters(network, onednn=run.onednn and not run.compile)
        if (device or network.device.type) == "cpu" and run.precision == "fp32" and not run.compile:
            self.loss.cpu_product = partial(times_transposed, onednn=run.onednn)
            fuse_norms(network)
        compiled: Any = lambda function: function  # noqa: E731
        if run.compile:
            torch.compiler.reset()
            mode = "max-autotune-no-cudagraphs" if run.compile == "max-autotune" else "default"
            compiled = torch.compile(mode=mode)
        self.loss.score_chunk = compiled(score_chunk)
        self._layers = len(self.blocks)
        for number, layer in enumerate(self.blocks):
            layer.forward = partial(self._run_layer, number, compiled(layer.forward))
        self.gradient_checkpointing = run.gradient_checkpointing
        self.offload_activations = run.offload_activations
        if run.offload_activations:
            self._offload_embedding()
        if run.gradient_checkpointing and not self.blocks:
            log.warning("This model names no layers to checkpoint, so it may need more memory than planned.")
        self.train()  # transformers loads in eval mode, which turns dropout off

    def replay_layers(self, wrap: Callable[..., Callable[..., Tensor]] | None) -> bool:
        can = self.route.gathers and self.route.plain_head and not self.route.random
        self._replayed = wrap(self._filled_states) if wrap and can else None
        return can

    def _filled_states(self, ids: Tensor, positions: Tensor, paths: Tensor, bounds: Tensor) -> Tensor:
        """All that a graph cannot read from tensors follows from their shapes."""
        branches = Branches((), (), paths, bounds, ids.numel(), len(paths) > ids.numel())
        return self.network.base_model(**self.route.inputs(ids, positions, branches))[0]

    def _run_layer(self, number: int, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Gradient checkpointing goes round the compiled layer. Inside, it would keep it from compiling."""
        count = checkpointed_layers(self.gradient_checkpointing, self._layers)
        if not torch.is_grad_enabled() or number >= count:
            return forward(*inputs, **named)
        with (
            save_on_cpu(pin_memory=self.output_weight.is_cuda) if self.offload_activations else nullcontext()
        ):
            return checkpoint(partial(forward, **named), *inputs, use_reentrant=False)

    def _offload_embedding(self) -> None:
        """A frozen table that the output layer does not share stays on the host, which looks its rows up."""
        table = self.network.get_input_embeddings()
        if table.weight is not self.output_weight and not table.weight.requires_grad:
            table.cpu()._apply = lambda *_, **__: table  # or Lightning would move it back
            table.register_forward_pre_hook(lambda _, inputs: (inputs[0].cpu(),))
            table.register_forward_hook(lambda _, __, rows: rows.to(self.output_weight.device))

    @property
    def blocks(self) -> list[nn.Module]:
        return [
            m for m in self.network.modules() if type(m).__name__ in (self.network._no_split_modules or ())
        ]

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    def trained_weights(self) -> dict[str, Any]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def matrices(self) -> dict[Any, list[int]]:
        return {weight: [len(weight)] for weight in self.trained_weights().values() if weight.ndim == 2}

    def state_dict(self, *_: Any, destination: Any = None, prefix: str = "", **__: Any) -> Any:
        """Only what is trained, under transformers' names."""
        destination = {} if destination is None else destination
        destination.update(
            {prefix + name: weight.detach() for name, weight in self.trained_weights().items()}
        )
        return destination

    @torch.no_grad()
    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trained_weights().items():
            parameter.copy_(state_dict[f"model.{name}"])

    def packs(self, examples: Sequence[Tokens], micro_batch_size: int, together: int = 1) -> Iterator[Pack]:
        """Each run of `together` examples stays in one."""
        budget, route = self.spec.micro_batch_tokens(micro_batch_size), self.route
        # A model's own attention may have a mask that is only as large as its context.
        if not route.packs or (together > 1 and not route.kernel):
            return padded(examples, budget, together)
        if not route.kernel:
            positions = most_positions(self.network.config)
            budget = min(budget, max(positions or budget, self.spec.context))
        most_keys = GATHERED_KEYS * budget if route.gathers else 2**62
        pack = partial(packed, examples, budget, share=route.shares, most_keys=most_keys, together=together)
        return map(filled, pack()) if self._replayed and torch.is_grad_enabled() else pack(self._multiple)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        branches: Branches | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        inputs = self.route.inputs(ids, positions, branches)
        if self._replayed and branches and torch.is_grad_enabled():
            states = self._replayed(ids, positions, branches.paths, branches.bounds)
        elif self.route.plain_head:
            states = self.network.base_model(**inputs)[0]
        elif keep is not None and len(ids) == 1 and "logits_to_keep" in _arguments(self.network):
            return self.network(**inputs, logits_to_keep=keep).logits[0]
        else:
            states = self.network(**inputs).logits
        return states if keep is None else states.flatten(0, 1).index_select(0, keep)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) if self.route.plain_head else hidden

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.route.plain_head:
            return super().cross_entropy(hidden, targets, smoothing)
        logits = hidden.flatten(0, -2).float()
        return F.cross_entropy(logits, targets.flatten(), reduction="sum", label_smoothing=smoothing)

    def token_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if self.route.plain_head:
            return super().token_logprobs(hidden, targets)
        return self._recomputed_logprobs(hidden, targets)

    def fitted(self, prompt: list[int], answer: list[int]) -> Tokens:
        """An example, without as much of its start as the model has no positions for."""
        most = most_positions(self.network.config) or 2**31
        ids = np.array([*prompt, *answer], dtype=np.int64)[-most:]
        return Tokens(ids, np.arange(len(ids)) >= max(1, len(ids) - len(answer)))

    @torch.no_grad()
    def at_labels(self, examples: Sequence[Tokens], reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """For each example, on the host: what `reduce` makes of the logits for its labelled tokens."""
        counts = [int(own.labelled[1:].sum()) for own in examples]
        parts, owners, device = list[Tensor](), [], self.output_weight.device
        for pack in self.packs(examples, max(1, _SCORED_TOKENS // self.spec.context)):
            owners.append(torch.from_numpy(pack.owners))  # packing changes their order
            pack = pack.to(device)
            with torch.autocast(device.type, self._dtype) if self._dtype != torch.float32 else nullcontext():
                hidden = self(pack.ids, pack.positions, branches=pack.branches, keep=pack.labelled)
                parts += (reduce(self.logits(own).float()).cpu() for own in hidden.split(256))
        return (
            list(torch.cat(parts)[torch.cat(owners).argsort(stable=True)].split(counts)) if examples else []
        )

    def log_probabilities(self, examples: Sequence[Tokens]) -> list[Tensor]:
        return self.at_labels(examples, lambda logits: logits.log_softmax(-1))

    @contextmanager
    def as_base(self, base: Base | None) -> Iterator[None]:
        """Inside, it is the model that it was tuned from. Without `base`, only adapters are undone."""
        layers: Any = [own for own in self.network.modules() if hasattr(own, "_disable_adapters")]
        if base and not layers:
            stored = load_weights(base, "full", "auto", "cpu").named_parameters()
            with self.with_weights({f"model.{name}": own for name, own in stored}):
                yield
            return
        try:
            for layer in layers:  # peft's own switch would also change which weights are trained
                layer._disable_adapters = True
            yield
        finally:
            for layer in layers:
                layer._disable_adapters = False

    def copied_weights(self) -> dict[str, Tensor]:
        """The trained ones, on the host, as `load_weights` takes them."""
        return {name: own.to("cpu", copy=True) for name, own in self.state_dict(prefix="model.").items()}

    @contextmanager
    def with_weights(self, state_dict: Mapping[str, Tensor]) -> Iterator[None]:
        kept = self.copied_weights()
        try:
            self.load_weights(state_dict)
            yield
        finally:
            self.load_weights(kept)

    @contextmanager
    def decoding(self, rows: int, most_tokens: int) -> Iterator[Decoder]:
        self._use(self._stock)
        # transformers hands the output layer a strided slice. Torch then multiplies row by row, and in
        # 16 bits a CPU copies the whole matrix for each row.
        head = self.network.get_output_embeddings()
        hook = head.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(), *inputs[1:]))
        try:
            # Not inference mode: some layers keep tensors from their first call, which training cannot use.
            with torch.no_grad():
                yield _CachedHFModel(self.network, self.output_weight.device)
        finally:
            hook.remove()
            self._use(self.route)

    def _use(self, route: Route) -> None:
        self.network.config._attn_implementation = route.attention


def _arguments(network: Any) -> Mapping[str, Any]:
    return inspect.signature(network.forward).parameters


class _CachedHFModel:
    """Prompts that are prefilled together share one KV cache, padded on the left, and are decoded together.

    A model that takes no positions may not honour padding, so each of its prompts has a cache of its own.
    """

    def __init__(self, network: Any, device: torch.device) -> None:
        self._network, self._device, names = network, device, _arguments(network)
        self.context = most_positions(network.config) or 2**62
        self._key = next((key for key in ("cache", "cache_params") if key in names), "past_key_values")
        self._pads = "position_ids" in names and self._key != "cache_params"
        # A window, a convolution or a recurrence would count padding that stands between two tokens.
        config = network.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or [
            config.model_type in _ALL_FULL_ATTENTION and "full_attention"
        ]
        self._sees_all = set(kinds) == {"full_attention"}
        self._batches: dict[int, dict[str, Any]] = {}  # that each row is in

    def prefill(self, rows: list[int], prompts: list[list[int]]) -> Tensor:
        if len(rows) > 1 and not self._pads:
            return torch.cat([self.prefill([row], [ids]) for row, ids in zip(rows, prompts, strict=True)])
        batch: dict[str, Any] = {
            "rows": rows,
            "kv_cache": None,
            "mask": torch.zeros(len(rows), 0, dtype=torch.long),
        }
        self._batches |= dict.fromkeys(rows, batch)
        # What all prompts begin with is computed once. The padding then comes after it.
        ordered = sorted(prompts)
        shared = min(common_length(np.array(ordered[0]), np.array(ordered[-1])), min(map(len, prompts)) - 1)
        if len(rows) > 1 and self._sees_all and shared >= _WORTH_SHARING:
            self._forward(batch, [prompts[0][:shared]])
            batch["kv_cache"].batch_repeat_interleave(len(rows))
            batch["mask"], prompts = torch.ones(len(rows), shared).long(), [ids[shared:] for ids in prompts]
        return self._forward(batch, prompts)

    def decode(self, rows: list[int], tokens: list[int]) -> Tensor:
        new, scores = dict(zip(rows, tokens, strict=True)), dict[int, Tensor]()
        for row in rows:
            if row not in scores:  # a row that has ended, or has left for another batch, is dropped or padded
                batch = self._batches[row]
                kept = [at for at, r in enumerate(batch["rows"]) if r in new and self._batches[r] is batch]
                if self._sees_all and len(kept) < len(batch["rows"]):
                    batch["kv_cache"].batch_select_indices(torch.tensor(kept, device=self._device))
                    batch["rows"], batch["mask"] = [batch["rows"][at] for at in kept], batch["mask"][kept]
                own = [[new[r]] if r in new and self._batches[r] is batch else [] for r in batch["rows"]]
                results = zip(batch["rows"], own, self._forward(batch, own), strict=True)
                scores |= {r: result for r, ids, result in results if ids}
        return torch.stack([scores[row] for row in rows])

    def _forward(self, batch: dict[str, Any], texts: list[list[int]]) -> Tensor:
        width = max(map(len, texts))
        inputs = {"input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in texts])}
        if len(texts) > 1 or batch["mask"].numel():
            real = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in texts])
            mask = batch["mask"] = torch.cat([batch["mask"], real], dim=1)
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -width:] - 1).clamp(min=0)}
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        output = self._network(**inputs, **{self._key: batch["kv_cache"]}, use_cache=True, logits_to_keep=1)
        batch["kv_cache"] = getattr(output, self._key)
        return output.logits[:, -1]
