"""One optimizer for the whole model: unscale, clip, then the update rule, such as Muon and fused AdamW.

Every decision in a step is made by tensors on the device. The host never waits, and the step can be
recorded as a CUDA graph.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gptlab.optim.muon import aspect_gain, look_ahead, muon_step, orthogonalise, stacks_by
from gptlab.optim.rules import Step, rule_for
from gptlab.optim.settings import OptimizerSettings
from gptlab.optim.states import MomentStore
from gptlab.optim.stock import StockOptimizer

ADAM_EPS = 1e-10  # gradients of a mean over many tokens come near the usual 1e-8


class GPTOptimizer(torch.optim.Optimizer):
    """`matrices` gives the heights of the linear maps that each matrix fuses. Muon treats them apart."""

    # GradScaler then hands over its scale as `self.grad_scale`, instead of reading results back.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        matrices: Mapping[nn.Parameter, list[int]],
        settings: OptimizerSettings,
        muon_dtype: torch.dtype = torch.float32,
        *,
        offload: bool = False,
    ) -> None:
        super().__init__(parameter_groups(parameters, matrices, settings), {})
        rule = rule_for(settings.name)
        self._rules = (rule, rule_for(rule.others or settings.name))  # one for each group
        self.settings = settings
        self.muon_dtype = muon_dtype
        self._store = MomentStore(offload=offload, eight_bit=rule.eight_bit)
        self._heights = dict(matrices)
        self._parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._one = torch.ones((), device=self._parameters[0].device)
        self._rate = self._one.clone()
        self.grad_norm = torch.zeros_like(self._one)  # of the last step, before clipping
        self.skipped_steps = torch.zeros_like(self._one)  # those with a non-finite gradient
        self.skipped_in_a_row = torch.zeros_like(self._one)
        self.update: Callable[[Tensor], Tensor] = self._update  # may be wrapped in a CUDA graph
        self.look_ahead: Callable[..., Tensor] = look_ahead  # these two may be compiled
        self.newton_schulz: Callable[..., Tensor] = orthogonalise
        for group, group_rule in zip(self.param_groups, self._rules, strict=True):
            for parameter in group["params"]:
                count = {"step": torch.zeros_like(self._one)} if group_rule.counts_steps else {}
                self.state[parameter] = count | self._store.new(self._local(parameter), group_rule.moments)

    @property
    def inner(self) -> torch.optim.Optimizer:
        """What Lightning steps, saves and loads."""
        return self

    def set_lr_share(self, share_of_peak: float) -> None:
        self._rate.fill_(share_of_peak)
        for group in self.param_groups:  # for monitors; a CUDA graph can only read the tensor
            group["lr"] = share_of_peak * group["peak"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Gradients keep their buffers, since a CUDA graph adds to fixed addresses."""
        if set_to_none:
            super().zero_grad(set_to_none=True)
        elif gradients := self._gradients():
            torch._foreach_zero_(gradients)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        loss_scale = getattr(self, "grad_scale", None)
        self.grad_norm = self.update(self._one if loss_scale is None else loss_scale)
        return loss

    @torch.no_grad()
    def _update(self, loss_scale: Tensor) -> Tensor:
        norm = self._gradient_norm() / loss_scale
        finite = norm.isfinite()
        self.skipped_steps += ~finite
        self.skipped_in_a_row.add_(1).mul_(~finite)
        # Unscaling and clipping are one division, which Muon and AdamW make as they read the gradient.
        excess = (norm / self.settings.clip).clamp(min=1) if self.settings.clip else self._one
        grad_scale = loss_scale * torch.where(finite, excess, 1)
        for group, rule in zip(self.param_groups, self._rules, strict=True):
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            step = Step(self._rate * group["peak"], group["weight_decay"], grad_scale, finite)
            for bundle in self._store.bundles(used):
                if rule.sync_free or self._unscale_gradients(bundle, step):
                    rule.update(self, bundle, step)
        return norm

    def _unscale_gradients(self, used: list[Tensor], step: Step) -> bool:
        """Unscale and clip the gradients in place, and wait for the device to say whether they are finite."""
        torch._foreach_div_([self._local(parameter.grad) for parameter in used], step.grad_scale)
        return bool(step.finite)

    def muon(self, used: list[Any], step: Step) -> None:
        def maps(tensors: list[Tensor]) -> list[Tensor]:
            pairs = zip(used, tensors, strict=True)
            return [part for parameter, whole in pairs for part in whole.split(self._heights[parameter])]

        weights = maps(used)
        with self.moments(used, "momentum") as momenta:
            muon_step(
                weights,
                maps([parameter.grad for parameter in used]),
                maps(momenta),
                step,
                momentum=self.settings.momentum,
                stacks=stacks_by(
                    [weight.shape for weight in weights], [weight.numel() for weight in weights]
                ),
                direct=lambda stack, _: (self._orthogonalise(stack), aspect_gain(stack)),
                look_ahead=self.look_ahead,
            )

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        return self.newton_schulz(matrices, self.muon_dtype, self.settings.quick_muon)

    def adamw(self, used: list[Tensor], step: Step) -> None:
        lr, decay, grad_scale, finite = step
        on_device: dict[str, Any] = {"lr": lr, "grad_scale": grad_scale, "found_inf": (~finite).float()}
        if self._one.device.type == "mps":  # its fused kernel takes neither a scale nor a flag
            if not self._unscale_gradients(used, step):
                return
            on_device = {"lr": lr.item()}
        with self.moments(used, "exp_avg") as means, self.moments(used, "exp_avg_sq") as squares:
            adamw(
                [self._local(parameter) for parameter in used],
                [self._local(parameter.grad) for parameter in used],
                means,
                squares,
                [],
                [self.state[parameter]["step"] for parameter in used],
                fused=True,
                amsgrad=False,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                weight_decay=decay,
                eps=ADAM_EPS,
                maximize=False,
                **on_device,
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load in place, so that each tensor keeps its type and device. The stored settings are ignored."""
        for index, parameter in enumerate(self._parameters):
            for name, tensor in self.state[parameter].items():
                tensor.copy_(state_dict["state"][index][name])

    def moment_tensors(self) -> list[Tensor]:
        return [tensor for state in self.state.values() for name, tensor in state.items() if name != "step"]

    def reset(self) -> None:
        """Zero the state in place, since a CUDA graph may hold its addresses."""
        counts = [state["step"] for state in self.state.values() if "step" in state]
        torch._foreach_zero_([*self.moment_tensors(), *counts, self.skipped_steps, self.skipped_in_a_row])

    def _gradients(self) -> list[Tensor]:
        return [self._local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients())

    def _local(self, tensor: Any) -> Tensor:
        """The part of a parameter or a gradient that this process holds."""
        return tensor

    def held_bytes(self) -> int:
        """The bytes of the parameters and the moments that this process holds."""
        return sum(
            tensor.nbytes
            for parameter, state in self.state.items()
            for tensor in (self._local(parameter), *state.values())
        )

    def moments(self, parameters: list[Tensor], name: str) -> AbstractContextManager[list[Tensor]]:
        return self._store.opened(parameters, [self.state[parameter] for parameter in parameters], name)


def parameter_groups(
    parameters: Iterable[nn.Parameter], matrices: Collection[nn.Parameter], settings: OptimizerSettings
) -> list[dict[str, Any]]:
    """The blocks' matrices, then embeddings, gains and biases. Checkpoints number them in this order."""
    rest = [parameter for parameter in parameters if parameter.requires_grad and parameter not in matrices]

    def group(name: str, members: list[nn.Parameter], lr: float, weight_decay: float) -> dict[str, Any]:
        return {"name": name, "params": members, "lr": lr, "peak": lr, "weight_decay": weight_decay}

    return [
        group("matrices", [*matrices], settings.lr, settings.weight_decay),
        group("others", rest, settings.embedding_lr, 0.0),
    ]


def build_optimizer(
    parameters: Iterable[nn.Parameter],
    matrices: Mapping[nn.Parameter, list[int]],
    settings: OptimizerSettings,
    muon_dtype: torch.dtype,
    *,
    offload: bool = False,
    kind: type[GPTOptimizer] = GPTOptimizer,
) -> GPTOptimizer | StockOptimizer:
    """A step is `zero_grad()`, the backward passes, `set_lr_share(share_of_peak)` and `inner.step()`."""
    if rule_for(settings.name).stock:
        return StockOptimizer(parameter_groups(parameters, matrices, settings), settings)
    return kind(parameters, matrices, settings, muon_dtype, offload=offload)
