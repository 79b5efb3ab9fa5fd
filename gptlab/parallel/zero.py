"""DeepSpeed's ZeRO stages 2 and 3, with PyTorch's fused AdamW, so that nothing has to be compiled."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy

from gptlab.engine.causal_lm import CausalLM
from gptlab.extras import require
from gptlab.optim.optimizer import ADAM_EPS, parameter_groups
from gptlab.parallel.ddp import DataParallel
from gptlab.parallel.group import Ranks
from gptlab.planning.memory import ZERO_BUCKET_ELEMENTS
from gptlab.planning.settings import Plan

_MOMENTS = ("exp_avg", "exp_avg_sq")


def deepspeed_on(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device
    logging.disable(logging.WARNING)  # it logs to stdout as it is imported
    try:
        deepspeed = require("deepspeed", "parallel=deepspeed", extra="deepspeed")
    finally:
        logging.disable(logging.NOTSET)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU it would be compiled first
    return deepspeed


class AutocastPrecision(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        return data  # token ids must keep their type

    def optimizer_step(self, optimizer: Any, model: Any = None, *_: Any, **__: Any) -> None:
        self._after_closure(model, optimizer)
        model.optimizer.step()


class Zero(DataParallel, DeepSpeedStrategy):
    """The weights stay in fp32 and autocast makes the products 16-bit, as under the other strategies."""

    def __init__(self, plan: Plan, group: Ranks) -> None:
        device = torch.device(group.device.type, group.device.index or 0)  # it wants a number, of a CPU too
        self.library = deepspeed_on(device.type)
        zero: dict[str, Any] = {"stage": plan.layout.zero_stage, "reduce_bucket_size": ZERO_BUCKET_ELEMENTS}
        if plan.layout.zero_stage == 3:
            zero |= {"stage3_prefetch_bucket_size": ZERO_BUCKET_ELEMENTS, "stage3_max_reuse_distance": 0}
        if plan.execution.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
        config = {
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": plan.execution.micro_batch_size,
            "gradient_clipping": plan.optimizer.clip,
        }
        super().__init__(plan, group, config=config, logging_level=logging.ERROR)
        self.parallel_devices = [device]

    def setup_environment(self) -> None:
        """Lightning's version refuses a CPU, and sets up the process group itself."""
        assert self.accelerator is not None
        self.accelerator.setup_device(self.root_device)
        rank, size, index = self.group.rank, self.group.size, self.root_device.index
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(index))
        self.library.init_distributed(dist.get_backend())

    def model_sharded_context(self) -> Any:
        return nullcontext()  # the model is built already

    def trainer_options(self) -> dict[str, Any]:
        return super().trainer_options() | {"precision": AutocastPrecision("32-true")}

    def shard(self, module: LightningModule) -> None:
        model = cast(CausalLM, module.model)
        if self.layout.zero_stage == 3:  # which gathers a layer's weights only while that layer runs
            model.read_weights_in_their_modules()
            self.library.zero.register_external_parameter(module, model.output_weight)

    def make_optimizer(self, model: CausalLM, dtype: torch.dtype) -> Any:
        return ZeroOptimizer(model, self)

    def _synchronising(self, *, last: bool) -> AbstractContextManager[object]:
        self.model.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights, gathered on rank 0, so that the checkpoint is that of one device."""
        model, weights = self.lightning_module.model, {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                whole = self.library.utils.safe_get_full_fp32_param(parameter)
                if self.group.is_rank_zero:
                    weights[f"model.{model.saved_name(name)}"] = whole.cpu()
        return weights

    @contextmanager
    def whole(self, model: CausalLM) -> Iterator[CausalLM | None]:
        if self.layout.zero_stage == 2:
            yield model if self.group.is_rank_zero else None
        elif model.saves_every_weight:
            yield self._assembled(model, self.lightning_module_state_dict())
        else:  # all ranks generate the same text in step, and each layer is gathered as it is reached
            yield model


class ZeroOptimizer:
    """What the callbacks ask of a `GPTOptimizer`, answered from DeepSpeed's engine."""

    def __init__(self, model: CausalLM, strategy: Zero) -> None:
        self._strategy, self._utils, settings = strategy, strategy.library.utils, strategy.plan.optimizer
        groups = [g for g in parameter_groups(model.parameters(), model.matrices(), settings) if g["params"]]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self.inner = torch.optim.AdamW(groups, betas=settings.betas, eps=ADAM_EPS, fused=True)
        self.state = self.inner.state
        self.grad_norm, self.skipped_steps, self.skipped_in_a_row = torch.zeros(3).unbind()

    def set_lr_share(self, share_of_peak: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = share_of_peak * group["peak"]

    def zero_grad(self) -> None:
        """The engine's step has already zeroed the gradients."""

    def step(self) -> None:
        engine = self._strategy.model
        self._make_moments()
        engine.step()
        skipped = not engine.was_step_applied()
        self.grad_norm = torch.as_tensor(engine.get_global_grad_norm())
        self.skipped_steps += skipped
        self.skipped_in_a_row.add_(1).mul_(skipped)

    def state_dict(self) -> dict[str, Any]:
        """The state, gathered on rank 0, in the form of `GPTOptimizer`'s."""
        self._make_moments()
        step, state = next(iter(self.state.values()))["step"].cpu(), {}
        for index, parameter in enumerate(self._parameters):
            moments = {key: self._utils.safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
            if self._strategy.group.is_rank_zero:
                state[index] = {"step": step.clone(), **{key: value.cpu() for key, value in moments.items()}}
        return {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._make_moments()
        for index, parameter in enumerate(self._parameters):
            for key in _MOMENTS:
                self._utils.safe_set_full_optimizer_state(parameter, state_dict["state"][index][key], key)
        for state in self.state.values():
            state["step"].copy_(state_dict["state"][0]["step"])

    def held_bytes(self) -> int:
        """The size of the parameters, the master copy and the moments in this process."""
        weights = sum(getattr(parameter, "ds_tensor", parameter).nbytes for parameter in self._parameters)
        return weights + sum(
            tensor.nbytes for shard, state in self.state.items() for tensor in (shard, *state.values())
        )

    def _make_moments(self) -> None:
        """AdamW would make them during its first step, after DeepSpeed has looked for them."""
        zero = self._strategy.model.optimizer
        stage_2 = hasattr(zero, "single_partition_of_fp32_groups")
        for shard in zero.single_partition_of_fp32_groups if stage_2 else zero.fp32_partitioned_groups_flat:
            if not self.state[shard]:
                moments = {key: torch.zeros_like(shard) for key in _MOMENTS}
                self.state[shard] = {"step": shard.new_zeros(()), **moments}
        if stage_2:
            zero._lazy_init_hp_params_optimizer_state()
