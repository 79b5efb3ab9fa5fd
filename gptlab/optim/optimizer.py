"""One optimizer for the whole model: unscale, clip, then Muon and fused AdamW.

Every decision in a step is made by tensors on the device. The host never waits, and the step can be
recorded as a CUDA graph.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gptlab.optim.muon import aspect_gain, look_ahead, muon_step, orthogonalise, stacks_by
from gptlab.optim.states import MomentStore

ADAM_EPS = 1e-10  # gradients of a mean over many tokens come near the usual 1e-8


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    name: str
    lr: float
    embedding_lr: float
    weight_decay: float
    momentum: float
    betas: tuple[float, float]
    clip: float


class GPTOptimizer(torch.optim.Optimizer):
    """`matrices` maps each matrix to the heights of the maps fused in it, which Muon treats apart."""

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
        rule = "muon" if settings.name == "muon" else "adamw"
        rest = [
            parameter for parameter in parameters if parameter.requires_grad and parameter not in matrices
        ]
        groups = [
            {"params": [*matrices], "rule": rule, "lr": settings.lr, "decay": settings.weight_decay},
            {"params": rest, "rule": "adamw", "lr": settings.embedding_lr, "decay": 0.0},
        ]
        super().__init__(groups, {})
        self.settings = settings
        self.muon_dtype = muon_dtype
        self._store = MomentStore(offload=offload, eight_bit=settings.name == "adamw8bit")
        self._heights = dict(matrices)
        self._one = torch.ones((), device=[*matrices, *rest][0].device)
        self._rate = self._one.clone()
        self.grad_norm = torch.zeros_like(self._one)  # of the last step, before clipping
        self.skipped_steps = torch.zeros_like(self._one)  # those with a non-finite gradient
        self.skipped_in_a_row = torch.zeros_like(self._one)
        self.update: Callable[[Tensor], Tensor] = self._update  # may be wrapped in a CUDA graph
        self.look_ahead: Callable[..., Tensor] = look_ahead  # these two may be compiled
        self.newton_schulz: Callable[..., Tensor] = orthogonalise
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = self._new_state(self._local(parameter), group["rule"])

    def set_rate(self, share_of_peak: float) -> None:
        self._rate.fill_(share_of_peak)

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
        # Unscaling and clipping are one division, which both rules make as they read the gradient.
        excess = (norm / self.settings.clip).clamp(min=1) if self.settings.clip else self._one
        grad_scale = loss_scale * torch.where(finite, excess, 1)
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            rule = self._muon if group["rule"] == "muon" else self._adamw
            for bundle in self._store.bundles(used):
                rule(bundle, self._rate * group["lr"], group["decay"], grad_scale, finite)
        return norm

    def _muon(self, used: list[Any], lr: Tensor, decay: float, grad_scale: Tensor, finite: Tensor) -> None:
        def maps(tensors: list[Tensor]) -> list[Tensor]:
            return [
                part for p, whole in zip(used, tensors, strict=True) for part in whole.split(self._heights[p])
            ]

        weights = maps(used)
        with self._moments(used, "momentum") as momenta:
            muon_step(
                weights,
                maps([parameter.grad for parameter in used]),
                maps(momenta),
                lr=lr,
                momentum=self.settings.momentum,
                weight_decay=decay,
                grad_scale=grad_scale,
                finite=finite,
                stacks=stacks_by(
                    [weight.shape for weight in weights], [weight.numel() for weight in weights]
                ),
                direct=lambda stack, _: (self._orthogonalise(stack), aspect_gain(stack)),
                look_ahead=self.look_ahead,
            )

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        return self.newton_schulz(matrices, self.muon_dtype)

    def _adamw(self, used: list[Any], lr: Tensor, decay: float, grad_scale: Tensor, finite: Tensor) -> None:
        gradients = [self._local(parameter.grad) for parameter in used]
        on_device: dict[str, Any] = {"lr": lr, "grad_scale": grad_scale, "found_inf": (~finite).float()}
        if self._one.device.type == "mps":  # its fused kernel takes neither a scale nor a flag
            if not finite:
                return
            torch._foreach_div_(gradients, grad_scale)
            on_device = {"lr": lr.item()}
        with self._moments(used, "exp_avg") as means, self._moments(used, "exp_avg_sq") as squares:
            adamw(
                [self._local(parameter) for parameter in used],
                gradients,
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
        """In place, so each tensor keeps its type and stays where it rests. The settings stay this one's."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            for name, tensor in self.state[parameter].items():
                tensor.copy_(state_dict["state"][index][name])

    def _gradients(self) -> list[Tensor]:
        return [
            self._local(p.grad) for group in self.param_groups for p in group["params"] if p.grad is not None
        ]

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients())

    def _local(self, tensor: Any) -> Tensor:
        """The part of a parameter or a gradient that this process holds."""
        return tensor

    def held_bytes(self) -> int:
        """Of the parameters and the moments in this process."""
        return sum(t.nbytes for p, state in self.state.items() for t in (self._local(p), *state.values()))

    def _moments(self, parameters: list[Any], name: str) -> AbstractContextManager[list[Tensor]]:
        return self._store.opened(parameters, [self.state[parameter] for parameter in parameters], name)

    def _new_state(self, parameter: Tensor, rule: str) -> dict[str, Tensor]:
        if rule == "muon":
            return self._store.new(parameter, ["momentum"])
        return {"step": torch.zeros_like(self._one), **self._store.new(parameter, ["exp_avg", "exp_avg_sq"])}
