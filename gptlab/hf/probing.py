"""Find the fastest way to run a transformers model that is still exact, by trying each on a few tokens."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from gptlab.data.examples.packing import Pack, packed
from gptlab.data.examples.store import Tokens
from gptlab.engine import attention
from gptlab.engine.attention import Kernel
from gptlab.engine.causal_lm import DTYPES
from gptlab.engine.execution import Execution
from gptlab.hardware.detect import is_out_of_memory
from gptlab.hf.families import hybrid_sizes
from gptlab.hf.route import Route, register, soft_capped
from gptlab.hf.token_rows import without_rows
from gptlab.model.shape import BaseShape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)


class Probe:
    """Three examples begin alike. The last must come out as it does alone, however the first goes on."""

    def __init__(
        self, network: PreTrainedModel, stock: str, spec: BaseShape, run: Execution, destination: str
    ) -> None:
        self._network, self._stock, self._spec, self._destination = network, Route(stock), spec, destination
        self._config, self._dtype = network.config.get_text_config(), DTYPES[run.precision]
        self._tolerance = 1e-3 if run.precision == "fp32" and spec.method != "qlora" else 0.08

    @torch.no_grad()
    def best_route(self, *, packing: bool, share: bool) -> Route:
        device = self._network.eval().device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), self._autocast():
            self._alone = self._hidden(self._stock, self._pack(None))
            scale, cap = self._logit_scale_and_cap()
            if not (plain_head := self._head_is_plain(scale, cap)):
                scale, cap = 1.0, None
                log.info("This model adjusts its logits, so they are taken by its own code, not in chunks.")
            route = next(filter(self._is_exact, self._candidates(packing)), self._stock)
            has_dropout = self._has_dropout(route)
            shares = share and route.packs and bool(route.kernel) and not has_dropout
            shares = shares and self._is_exact(replace(route, shares=True))
        if packing and not route.packs:
            log.warning("Packed examples would see each other in this model, so they are grouped by length.")
        if share and packing and not shares:
            log.warning(
                "Shared prefixes are off, since they would not be exact in this model: it has dropout, "
                "or attention or recurrent layers of its own."
            )
        route = replace(route, plain_head=plain_head, logit_scale=scale, logit_cap=cap)
        return replace(route, shares=shares, has_dropout=has_dropout)

    @torch.no_grad()
    def gives_the_same(self, forward: Callable[[Pack], Tensor]) -> bool:
        """Whether another way to the hidden states at a pack's labels agrees with transformers' own."""
        self._network.eval()
        with self._autocast(), torch.compiler.set_stance("force_eager"):
            try:
                return self._agree(forward(self._pack(1)), self._alone)
            except (AttributeError, KeyError, TypeError):  # a newer transformers has changed the layer
                return False

    def _autocast(self) -> torch.autocast:
        enabled = self._network.device.type == "cuda" and self._dtype != torch.float32
        return torch.autocast("cuda", self._dtype, enabled)

    def _candidates(self, packing: bool) -> Iterator[Route]:
        """The routes to try, the fastest first."""
        kernels_apply = self._kernels_apply()
        fastest, is_hybrid = self._fastest_kernel(), hybrid_sizes(self._config) is not None
        if packing and kernels_apply:
            for kernel in filter(None, (fastest, attention.by_branch)):
                yield Route(register(kernel), kernel, packs=True, is_hybrid=is_hybrid)
        if packing and fastest is attention.variable_length and importlib.util.find_spec("flash_attn"):
            yield Route("flash_attention_2", packs=True)
        if packing:
            yield replace(self._stock, packs=True)
        if kernels_apply:
            yield Route(register(attention.by_branch), attention.by_branch)

    def _fastest_kernel(self) -> Kernel | None:
        kernel = attention.variable_length_kernel(self._network.device, self._dtype, self._spec.head_dim)
        if kernel is attention.variable_length:
            return kernel
        if self._destination == "cpu":
            return attention.by_block
        window = getattr(self._config, "sliding_window", None)
        return None if window and window < self._spec.context else kernel

    def _kernels_apply(self) -> bool:
        """Whether gptlab's kernels are told of any limit on how far back the model attends.

        A few tokens cannot show whether a long sliding window is honoured, so the layers must pass it on.
        """
        chunk, window = (
            getattr(self._config, key, None) for key in ("attention_chunk_size", "sliding_window")
        )
        given: set[int | None] = set()

        def noting(*arguments: Any) -> Tensor:
            *_, given_window, _changes = arguments
            given.add(given_window)
            return attention.by_branch(*arguments)

        slides = "sliding_attention" in (getattr(self._config, "layer_types", None) or ["sliding_attention"])
        if chunk and chunk < self._spec.context:
            return False
        if not (slides and window and window < self._spec.context):
            return True
        return self._is_exact(Route(register(noting), noting)) and window in given

    def _has_dropout(self, route: Route) -> bool:
        """Judged by the random state, since the outputs may not show dropout: new adapters add zero."""
        device = self._network.train().device
        state = torch.get_rng_state if device.type == "cpu" else torch.get_device_module(device).get_rng_state
        before = state()
        self._hidden(route, self._pack(1 if route.packs else None))
        self._network.eval()
        return not before.equal(state())

    def _pack(self, seed: int | None, *, share: bool = False) -> Pack:
        """`seed` changes only how the first example goes on. With none, there is only the last."""
        prefix, stem, tail = np.split(
            np.random.default_rng(0).integers(self._spec.vocab_size, size=9), [4, 6]
        )
        ending = np.random.default_rng(seed).integers(self._spec.vocab_size, size=9)
        texts = [[*prefix, 0, *ending], [*prefix, 1, *stem, 0, *tail], [*prefix, 1, *stem, 1, *tail]]
        examples = [Tokens(np.array(ids), np.full(len(ids), ids is texts[-1])) for ids in texts]
        return next(packed(examples[-1:] if seed is None else examples, 64, share=share)).to(
            self._network.device
        )

    def _hidden(self, route: Route, pack: Pack) -> Tensor:
        self._network.config._attn_implementation = route.attention
        states = self._network.base_model(**route.inputs(pack.ids, pack.positions, pack.branches))[0]
        return states[0, pack.labelled].float()

    def _is_exact(self, route: Route) -> bool:
        seeds = (1, 2) if route.packs else (None,)
        try:
            results = [self._hidden(route, self._pack(seed, share=route.shares)) for seed in seeds]
        except Exception as error:  # a model may lack the argument, or the kernel
            if is_out_of_memory(error):
                raise
            return False
        return self._agree(results[0], self._alone) and self._agree(results[0], results[-1], 0.02)

    def _agree(self, actual: Tensor, expected: Tensor, strictness: float = 1.0) -> bool:
        most = strictness * self._tolerance * expected.float().norm()
        return actual.shape == expected.shape and bool((actual.float() - expected.float()).norm() <= most)

    def _logit_scale_and_cap(self) -> tuple[float, float | None]:
        """As the config states them."""
        factor, divisor = (
            getattr(self._config, key, None) or 1.0 for key in ("logit_scale", "logits_scaling")
        )
        return factor / divisor, getattr(self._config, "final_logit_softcapping", None)

    def _head_is_plain(self, scale: float, cap: float | None) -> bool:
        whole_head, pack = self._network.get_output_embeddings(), self._pack(None)
        head = without_rows(whole_head)
        if type(head) is not nn.Linear or head.bias is not None or self._alone.size(-1) != head.in_features:
            return False
        # The products are magnified, since small logits do not show a cap.
        with whole_head.register_forward_hook(lambda _head, _inputs, products: (cap or 1) * products):
            logits = self._network(input_ids=pack.ids, use_cache=False).logits[0, pack.labelled]
            products = whole_head(self._alone.to(head.weight.dtype))
        return self._agree(soft_capped(scale * products, cap), logits)
