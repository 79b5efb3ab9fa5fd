"""Any `torch.optim.Optimizer`, under the same schedule, clipping and skipping as gptlab's own."""

import inspect
import os
import pkgutil
import sys
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.config.schema import OptimConfig
from gptlab.errors import UserError, one_line
from gptlab.optim.settings import OptimizerSettings


class StockOptimizer:
    """Lightning steps, saves and loads `inner` itself, so hooks on `inner` clip and skip the steps."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerSettings) -> None:
        kind = _find_class(settings.name)
        groups = [group for group in groups if group["params"]]
        self._clip = settings.clip
        self._takes = inspect.signature(kind).parameters.keys()  # the names of the class's arguments
        given = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in settings.arguments.items()
        }
        if "betas" in self._takes:
            given.setdefault("betas", settings.betas)
        if settings.weight_decay:  # the groups have it too, but a class that has no decay should refuse
            given["weight_decay"] = settings.weight_decay
        self.inner = kind(groups, lr=settings.lr, **given)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self.grad_norm, self.skipped_steps, self.skipped_in_a_row = (
            torch.zeros((), device=self._parameters[0].device) for _ in range(3)
        )
        self._withheld: dict[Tensor, Tensor] | None = None  # None outside a step
        # GradScaler then hands over its scale, and leaves a step that overflowed to be counted here.
        self.inner._step_supports_amp_scaling = True
        self.inner.register_step_pre_hook(self._before_step)
        self.inner.register_step_post_hook(self._after_step)
        self.inner.register_load_state_dict_pre_hook(self._with_current_settings)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        return self.inner.state

    def set_lr_share(self, share_of_peak: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = share_of_peak * group["peak"]

    def zero_grad(self) -> None:
        self._withheld = None
        self.inner.zero_grad(set_to_none=False)

    def held_bytes(self) -> int:
        state = (value for entry in self.state.values() for value in entry.values())
        return sum(value.nbytes for value in (*self._parameters, *state) if isinstance(value, Tensor))

    def _before_step(self, inner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._withheld is not None:  # a subclass's step has called its parent's
            return None
        # The closure may make or change the gradients, so it runs first, and only once.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        loss = closure() if closure else None
        gradients = {p: p.grad for p in self._parameters if p.grad is not None}
        if (loss_scale := getattr(inner, "grad_scale", None)) is not None:
            torch._foreach_div_([*gradients.values()], loss_scale)
        inner.grad_scale = inner.found_inf = None  # or torch's classes would apply them again
        self.grad_norm = torch.nn.utils.get_total_norm(gradients.values())
        skip = not self.grad_norm.isfinite()
        self.skipped_steps += skip
        self.skipped_in_a_row.add_(1).mul_(skip)
        self._withheld = gradients if skip else {}
        for parameter in self._withheld:  # an optimizer leaves a parameter with no gradient alone
            parameter.grad = None
        if self._clip and not skip:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._clip, self.grad_norm)
        return (args[:1], kwargs | {"closure": lambda: loss}) if closure else None

    def _after_step(self, *_: object) -> None:
        for parameter, gradient in (self._withheld or {}).items():
            parameter.grad = gradient
        self._withheld = None

    def _with_current_settings(self, inner: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """A stored state with this run's hyperparameters, which a resume may have changed."""
        keys = {"name", "peak", "lr", "weight_decay", *self._takes} - {"params"}
        pairs = zip(saved["param_groups"], inner.param_groups, strict=True)
        groups = [stored | {key: current[key] for key in keys & current.keys()} for stored, current in pairs]
        return saved | {"param_groups": groups}


def try_out(config: OptimConfig) -> None:
    """Take a step on a tiny model, so that a wrong class or argument is found before the run starts."""
    decay = 0.0 if config.weight_decay == "auto" else config.weight_decay
    settings = OptimizerSettings.of(config, lr=0.01, embedding_lr=0, weight_decay=decay, momentum=0, clip=0)
    matrix, gain = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))
    matrix.grad, gain.grad = torch.ones(2, 2), torch.ones(2)
    try:
        StockOptimizer([{"params": [matrix]}, {"params": [gain]}], settings).inner.step()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"optim._target_={settings.name} cannot be used: {one_line(error)}. Correct the optim keys, or "
            "name another class."
        ) from error


def _find_class(target: str) -> Any:
    """Only an optimizer's class is returned, so that a stored run's config cannot call just any function."""
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # as `python -m` does, and the `gptlab` command does not  # noqa: PTH109
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"optim._target_: cannot import {target}: {one_line(error)}. Check the name, and PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(f"optim._target_: {target} is not a torch.optim.Optimizer. Name a subclass of that.")
    return found
