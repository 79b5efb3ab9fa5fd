"""A transformers model as a `CausalLM`: packed examples, logits at labels only, and batched decoding."""

import importlib.util
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.data.examples import Tokens
from gptlab.data.packing import Pack, packed, padded
from gptlab.hardware.detect import is_out_of_memory
from gptlab.hf import kernels
from gptlab.hf.base import library
from gptlab.model.causal_lm import CausalLM, Decoder
from gptlab.model.loss import ChunkedLoss
from gptlab.model.spec import BaseShape, Execution

log = logging.getLogger(__name__)

COMPILED_MULTIPLE = 64  # micro-batches are filled up to this, so that few shapes are met
_PROBE_LENGTHS = (7, 5)


class HFModel(CausalLM):
    weights_prefix, saves_every_weight, takes_narrow_gains = "network.", False, False

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.loss = network, ChunkedLoss(len(network.get_output_embeddings().weight))
        self._stock_attention = network.config._attn_implementation
        self.attention: str | None = None  # the implementation that packs are run with; None pads instead
        # Many models scale or cap their logits. Until a probe has shown that this one does not, it runs its
        # own output layer, and what it returns as hidden states are the logits already.
        self._plain_head = False

    def accelerate(
        self, spec: BaseShape, run: Execution, *, packing: bool, device: str | None = None
    ) -> None:
        """What is not certain of every architecture is tried on a few tokens first, and dropped if wrong.

        `device` is the kind that it will train on, if it is not there yet.
        """
        network, self.spec, self._destination = self.network.eval(), spec, device or self.network.device.type
        self.loss.chunk_tokens = run.loss_chunk_tokens
        self._multiple = COMPILED_MULTIPLE if run.compile else 1
        self._tolerance = 1e-3 if run.precision == "fp32" and spec.method != "qlora" else 0.08
        self.attention = None
        self._use(self._stock_attention)
        self._plain_head = self._head_is_plain()
        if not self._plain_head:
            log.info("This model adjusts its logits, so they are taken by its own code, not in chunks.")
        for attention in self._candidates(run) if packing else ():
            self.attention = attention
            if self._packs_safely():
                break
            self.attention = None
        if packing and self.attention is None:
            log.warning(
                "Packed examples would see each other in this model, so they are grouped by length instead."
            )
        self._use(self.attention or self._stock_attention)
        if run.compile:
            torch.compiler.reset()
            mode = "max-autotune-no-cudagraphs" if run.compile == "max-autotune" else "default"
            for layer in self.blocks:
                layer.forward = torch.compile(layer.forward, mode=mode)
        else:
            kernels.fuse_adapters(network, onednn=run.onednn)
        self.gradient_checkpointing = run.gradient_checkpointing
        self.train()  # transformers loads in eval mode, which turns dropout and gradient checkpointing off

    @property
    def blocks(self) -> list[nn.Module]:
        return [
            m for m in self.network.modules() if type(m).__name__ in (self.network._no_split_modules or ())
        ]

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    @property
    def gradient_checkpointing(self) -> bool:
        return self.network.is_gradient_checkpointing

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, wanted: bool) -> None:
        if wanted and self.network.supports_gradient_checkpointing:
            # Later releases of transformers 5 rename the method, and warn of the old name.
            renamed = getattr(self.network, "activation_checkpointing_enable", None)
            (renamed or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
        elif wanted:
            log.warning("This model lacks gradient checkpointing, so it may need more memory than planned.")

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

    def packs(self, examples: Sequence[Tokens], micro_batch_size: int) -> Iterator[Pack]:
        budget = micro_batch_size * self.spec.context
        return packed(examples, budget, self._multiple) if self.attention else padded(examples, budget)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        lengths: tuple[int, ...] | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        inputs = self._inputs(ids, positions, lengths)
        if self._plain_head:
            states = self.network.base_model(**inputs)[0]
        elif keep is not None and len(ids) == 1 and "logits_to_keep" in _arguments(self.network):
            return self.network(**inputs, logits_to_keep=keep).logits[0]
        else:
            states = self.network(**inputs).logits
        return states if keep is None else states.flatten(0, 1)[keep]

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) if self._plain_head else hidden

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if self._plain_head:
            return super().cross_entropy(hidden, targets, smoothing)
        logits = hidden.flatten(0, -2).float()
        return F.cross_entropy(logits, targets.flatten(), reduction="sum", label_smoothing=smoothing)

    @contextmanager
    def decoding(self, rows: int, most_tokens: int) -> Iterator[Decoder]:
        self._use(self._stock_attention)
        try:
            # Not inference mode: some layers keep tensors from their first call, which training cannot use.
            with torch.no_grad():
                yield _CachedHFModel(self.network)
        finally:
            self._use(self.attention or self._stock_attention)

    def _inputs(
        self, ids: Tensor, positions: Tensor | None, lengths: tuple[int, ...] | None
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if self.attention:  # transformers finds the examples where the positions start again
            inputs["position_ids"] = positions
        if self.attention == kernels.EACH_EXAMPLE:
            inputs["example_lengths"] = lengths or (ids.size(1),)
        return inputs

    def _hidden(self, pack: Pack) -> Tensor:
        return self.network.base_model(**self._inputs(pack.ids, pack.positions, pack.lengths))[0]

    def _use(self, attention: str) -> None:
        self.network.config._attn_implementation = attention

    def _candidates(self, run: Execution) -> Iterator[str]:
        config, device = self.network.config.get_text_config(), self.network.device
        spans = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
        plain = all(not span or span >= self.spec.context for span in spans) and not getattr(
            config, "attn_logit_softcapping", None
        )
        if self._destination == "cpu" and plain and not run.compile and self._stock_attention == "sdpa":
            library("transformers").AttentionInterface.register(
                kernels.EACH_EXAMPLE, kernels.attend_to_each_example
            )
            yield kernels.EACH_EXAMPLE
        recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        if recent and run.precision != "fp32" and importlib.util.find_spec("flash_attn"):
            yield "flash_attention_2"
        yield self._stock_attention

    def _probe(self, seed: int, *, alone: bool = False) -> Pack:
        """Two examples, of which `seed` changes only the first."""
        first, second = (
            np.random.default_rng(n).integers(self.spec.vocab_size, size=size)
            for n, size in zip((seed, 0), _PROBE_LENGTHS, strict=True)
        )
        examples = [
            Tokens(ids, np.ones(len(ids), dtype=bool)) for ids in ([second] if alone else [first, second])
        ]
        return next(packed(examples, sum(_PROBE_LENGTHS))).to(self.network.device)

    def _agree(self, ours: Tensor, theirs: Tensor) -> bool:
        return ours.shape == theirs.shape and bool(
            (ours.float() - theirs.float()).norm() <= self._tolerance * theirs.float().norm()
        )

    @torch.no_grad()
    def _head_is_plain(self) -> bool:
        config = self.network.config.get_text_config()
        head = self.network.get_output_embeddings()
        pack = self._probe(0, alone=True)
        if (
            type(head) is not nn.Linear
            or head.bias is not None
            or getattr(config, "final_logit_softcapping", None)
        ):
            return False
        hidden = self._hidden(pack)
        return hidden.size(-1) == head.in_features and self._agree(
            head(hidden), self.network(input_ids=pack.ids, use_cache=False).logits
        )

    @torch.no_grad()
    def _packs_safely(self) -> bool:
        self._use(self._stock_attention)
        alone = self.network.base_model(input_ids=self._probe(0, alone=True).ids, use_cache=False)[0]
        self._use(self.attention or self._stock_attention)
        try:
            one, other = (self._hidden(self._probe(seed))[:, _PROBE_LENGTHS[0] :] for seed in (1, 2))
        except Exception as error:  # a model may lack the argument, or the kernel
            if is_out_of_memory(error):
                raise
            return False
        return self._agree(one, alone) and bool(
            (one - other).float().norm() <= 0.02 * self._tolerance * one.float().norm()
        )


def _arguments(network: Any) -> Mapping[str, Any]:
    return inspect.signature(network.forward).parameters


class _CachedHFModel:
    """Prompts that are prefilled together share one KV cache, padded on the left, and are decoded together.

    A model that takes no positions may not honour padding, so each of its prompts has a cache of its own.
    """

    def __init__(self, network: Any) -> None:
        self._network, names = network, _arguments(network)
        self.context = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 2**62
        self._key = next((key for key in ("cache", "cache_params") if key in names), "past_key_values")
        self._pads = "position_ids" in names and self._key != "cache_params"
        self._batches: dict[int, dict[str, Any]] = {}  # that each row is in

    def prefill(self, rows: list[int], prompts: list[list[int]]) -> Tensor:
        if len(rows) > 1 and not self._pads:
            return torch.cat([self.prefill([row], [ids]) for row, ids in zip(rows, prompts, strict=True)])
        batch = {"rows": rows, "kv_cache": None, "mask": torch.zeros(len(rows), 0, dtype=torch.long)}
        self._batches |= dict.fromkeys(rows, batch)
        return self._forward(batch, prompts)

    def decode(self, rows: list[int], tokens: list[int]) -> Tensor:
        new, scores = dict(zip(rows, tokens, strict=True)), dict[int, Tensor]()
        for row in rows:
            if row not in scores:  # a row that has ended, or has left for another batch, is given padding
                batch = self._batches[row]
                own = [[new[r]] if r in new and self._batches[r] is batch else [] for r in batch["rows"]]
                results = zip(batch["rows"], own, self._forward(batch, own), strict=True)
                scores |= {r: result for r, ids, result in results if ids}
        return torch.stack([scores[row] for row in rows])

    def _forward(self, batch: dict[str, Any], texts: list[list[int]]) -> Tensor:
        width = max(map(len, texts))
        inputs = {"input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in texts])}
        if len(texts) > 1:
            real = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in texts])
            mask = batch["mask"] = torch.cat([batch["mask"], real], dim=1)
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -width:] - 1).clamp(min=0)}
        inputs = {name: tensor.to(self._network.device) for name, tensor in inputs.items()}
        output = self._network(**inputs, **{self._key: batch["kv_cache"]}, use_cache=True, logits_to_keep=1)
        batch["kv_cache"] = getattr(output, self._key)
        return output.logits[:, -1]
