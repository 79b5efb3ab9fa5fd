"""A transformers model as the LightningModule trains it: on packs of examples, with logits at labels only."""

import importlib.util
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.data.examples import ExampleBatch, Tokens
from gptlab.data.packing import Pack, packed, padded
from gptlab.hardware.meters import is_out_of_memory
from gptlab.hf import kernels
from gptlab.hf.base import library
from gptlab.hf.weights import trained_weights
from gptlab.model.base_shape import BaseShape
from gptlab.model.loss import ChunkedLoss
from gptlab.planning.settings import Execution

log = logging.getLogger(__name__)

COMPILED_MULTIPLE = 64  # passes are filled up to this, so that few shapes are met
_PROBE_LENGTHS = (7, 5)


class Tunable(nn.Module):
    """What is not certain of every architecture is tried on a few tokens first, and dropped if wrong."""

    def __init__(
        self, network: Any, shape: BaseShape, run: Execution, *, packing: bool, destination: str | None = None
    ) -> None:
        """`destination` is the kind of device that it will train on, if it is not there yet."""
        super().__init__()
        self._destination = destination or network.device.type
        self.network, self.shape = network.eval(), shape
        self._multiple = COMPILED_MULTIPLE if run.compile else 1
        self._stock_attention = network.config._attn_implementation
        self._tolerance = 1e-3 if run.precision == "fp32" and shape.method != "qlora" else 0.08
        self.attention: str | None = None  # the implementation that packs are run with; None pads instead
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
        self.recompute = run.recompute
        self.train()  # transformers loads in eval mode, which turns dropout and recompute off

    @property
    def blocks(self) -> list[nn.Module]:
        return [
            m for m in self.network.modules() if type(m).__name__ in (self.network._no_split_modules or ())
        ]

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    @property
    def recompute(self) -> bool:
        return self.network.is_gradient_checkpointing

    @recompute.setter
    def recompute(self, wanted: bool) -> None:
        if wanted and self.network.supports_gradient_checkpointing:
            # Later releases of transformers 5 rename the method, and warn of the old name.
            renamed = getattr(self.network, "activation_checkpointing_enable", None)
            (renamed or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
        elif wanted:
            log.warning(
                "This model does not support recompute, so the run may need more memory than planned."
            )

    def matrices(self) -> dict[Any, list[int]]:
        return {
            weight: [len(weight)] for weight in trained_weights(self.network).values() if weight.ndim == 2
        }

    def state_dict(self, *_: Any, destination: Any = None, prefix: str = "", **__: Any) -> Any:
        """Only what is trained, under transformers' names."""
        destination = {} if destination is None else destination
        destination.update(
            {prefix + name: weight.detach() for name, weight in trained_weights(self.network).items()}
        )
        return destination

    def passes(self, batch: ExampleBatch, batch_size: int) -> Iterator[Pack]:
        budget = batch_size * self.shape.context
        packs = (
            packed(batch.examples, budget, self._multiple)
            if self.attention
            else padded(batch.examples, budget)
        )
        return (pack.to(self.network.device) for pack in packs)

    def forward(self, pack: Pack, loss: ChunkedLoss, smoothing: float = 0.0) -> Tensor:
        """The loss summed over the pack's targets."""
        if self._plain_head:
            hidden = self.hidden(pack).flatten(0, 1)[pack.labelled]
            return loss(hidden, self.output_weight, pack.targets, smoothing)
        if len(pack.ids) == 1 and "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            logits = self.network(**self._inputs(pack), logits_to_keep=pack.labelled).logits[0]
        else:
            logits = self.network(**self._inputs(pack)).logits.flatten(0, 1)[pack.labelled]
        return F.cross_entropy(logits.float(), pack.targets, reduction="sum", label_smoothing=smoothing)

    def hidden(self, pack: Pack) -> Tensor:
        return self.network.base_model(**self._inputs(pack))[0]

    def use_stock_attention(self) -> None:
        self._use(self._stock_attention)

    @contextmanager
    def for_generation(self) -> Iterator[Any]:
        self.use_stock_attention()
        try:
            yield self.network
        finally:
            self._use(self.attention or self._stock_attention)

    def _inputs(self, pack: Pack) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": pack.ids, "use_cache": False}
        if self.attention:  # transformers finds the examples where the positions start again
            inputs["position_ids"] = pack.positions
        if self.attention == kernels.EACH_EXAMPLE:
            inputs["example_lengths"] = pack.lengths
        return inputs

    def _use(self, attention: str) -> None:
        self.network.config._attn_implementation = attention

    def _candidates(self, run: Execution) -> Iterator[str]:
        config, device = self.network.config.get_text_config(), self.network.device
        spans = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
        plain = all(not span or span >= self.shape.context for span in spans) and not getattr(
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
            np.random.default_rng(n).integers(self.shape.vocab_size, size=size)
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
        config, head, pack = (
            self.network.config.get_text_config(),
            self.network.get_output_embeddings(),
            self._probe(0, alone=True),
        )
        if (
            type(head) is not nn.Linear
            or head.bias is not None
            or getattr(config, "final_logit_softcapping", None)
        ):
            return False
        hidden = self.hidden(pack)
        return hidden.size(-1) == head.in_features and self._agree(
            head(hidden), self.network(**self._inputs(pack)).logits
        )

    @torch.no_grad()
    def _packs_safely(self) -> bool:
        self._use(self._stock_attention)
        alone = self.network.base_model(input_ids=self._probe(0, alone=True).ids, use_cache=False)[0]
        self._use(self.attention or self._stock_attention)
        try:
            one, other = (self.hidden(self._probe(seed))[:, _PROBE_LENGTHS[0] :] for seed in (1, 2))
        except Exception as error:  # a model may lack the argument, or the kernel
            if is_out_of_memory(error):
                raise
            return False
        return self._agree(one, alone) and bool(
            (one - other).float().norm() <= 0.02 * self._tolerance * one.float().norm()
        )
