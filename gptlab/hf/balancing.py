"""The load-balancing loss of a mixture of experts, as transformers gives it for each example alone.

    loss = coefficient × experts × Σ_e f_e × P_e       (Fedus et al., 2021, "Switch Transformers", eq. 4)

f_e is the share of the tokens that are sent to expert e, and P_e its mean probability under the router.
Both are means over all layers. Over a whole micro-batch, they would make what is learned depend on its size.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gptlab.data.examples.packing import IGNORE, Pack

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Balancing(NamedTuple):
    coefficient: float
    chosen_experts: int  # for each token

    def losses(self, router_logits: Sequence[Tensor], pack: Pack) -> Tensor:
        """For each target, the loss of its example. The pack must share no prefixes.

        `router_logits` has (tokens, experts) for each layer. No shape depends on the values.
        """
        tokens, experts = router_logits[0].shape
        ends = pack.branches.bounds[0, 1:]
        places = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
        example_of = torch.bucketize(places, ends[:-1], right=True)
        counted, example_of_target = pack.targets != IGNORE, example_of[pack.labelled]
        # An example ends with its last target. After that come padding and filler.
        last_places = pack.labelled.new_full(ends.shape, -1).scatter_reduce(
            0, example_of_target, torch.where(counted, pack.labelled + 1, -1), "amax"
        )
        real = (places <= last_places[example_of]).float()[:, None]

        probabilities, choices = real.new_zeros(tokens, experts), real.new_zeros(tokens, experts)
        for logits in router_logits:
            probabilities = probabilities + logits.softmax(-1, dtype=torch.float32)
            chosen = logits.topk(self.chosen_experts, dim=-1).indices
            choices.scatter_add_(1, chosen, real.expand_as(chosen))

        def by_example(values: Tensor) -> Tensor:
            return values.new_zeros(len(ends), values.size(1)).index_add(0, example_of, values)

        decisions = (by_example(real) * len(router_logits)).clamp(min=1)
        f, p = by_example(choices) / decisions, by_example(probabilities * real) / decisions
        return self.coefficient * experts * (f * p).sum(1).index_select(0, example_of_target) * counted


def balancing_of(model: PreTrainedModel) -> Balancing | None:
    """None for a family without such a loss, as for those that balance their experts by a bias."""
    config = model.config.get_text_config()
    coefficient, chosen = balancing_coefficient(model.config), getattr(config, "num_experts_per_tok", None)
    defined = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    # Doge's routers score pairs of keys, and not experts.
    if coefficient and chosen and defined and config.model_type != "doge":
        return Balancing(coefficient, chosen)
    return None


def balancing_coefficient(config: PreTrainedConfig) -> float:
    text = config.get_text_config()
    return getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", None) or 0.0
