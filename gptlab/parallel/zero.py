"""DeepSpeed's ZeRO stages 2 and 3, with PyTorch's fused AdamW, so that nothing has to be compiled."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy

from gptlab.extras import require
from gptlab.hf.kernels import unfuse_adapters
from gptlab.model.causal_lm import CausalLM
from gptlab.optim.optimizer import ADAM_EPS
from gptlab.parallel.ddp import DataParallel, WholeSteps
from gptlab.parallel.optimizers import trained_order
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


class DeepSpeed(WholeSteps, DeepSpeedStrategy):
    """Lightning's refuses a CPU, and sets the process group up itself."""

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device(device.type, device.index or 0)  # DeepSpeed wants a number, of a CPU too

    def setup_environment(self) -> None:
        assert self.accelerator is not None
        self.accelerator.setup_device(self.root_device)
        self.set_world_ranks()
        os.environ.update(
            RANK=str(self.global_rank),
            WORLD_SIZE=str(self.world_size),
            LOCAL_RANK=str(self.root_device.index),
        )
        deepspeed_on(self.root_device.type).init_distributed(self._get_process_group_backend())

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        yield  # the model is built already


class Unconverted(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        return data  # tokens

    def optimizer_step(self, optimizer: Any, model: Any = None, *_: Any, **__: Any) -> None:
        self._after_closure(model, optimizer)
        model.optimizer.step()


class Zero(DataParallel):
    """The weights stay in fp32 and autocast narrows the products, as under the other strategies."""

    def _make_strategy(self) -> Any:
        self._library = deepspeed_on(self.group.device.type)
        zero: dict[str, Any] = {"stage": self.layout.zero_stage, "reduce_bucket_size": ZERO_BUCKET_ELEMENTS}
        if self.layout.zero_stage == 3:
            zero |= {"stage3_prefetch_bucket_size": ZERO_BUCKET_ELEMENTS, "stage3_max_reuse_distance": 0}
        if self.plan.execution.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.group.device.type == "cuda"}
        config = {
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": self.plan.execution.micro_batch_size,
            "gradient_clipping": self.plan.optimizer.clip,
        }
        return DeepSpeed(config=config, logging_level=logging.ERROR)

    def trainer_options(self) -> dict[str, Any]:
        return super().trainer_options() | {"precision": Unconverted("32-true")}

    def shard(self, module: LightningModule) -> None:
        model: Any = module.model
        if self.layout.zero_stage == 3:  # which gathers a layer's weights only while that layer runs
            unfuse_adapters(model)
            self._library.zero.register_external_parameter(module, model.output_weight)

    def make_optimizer(self, model: CausalLM, dtype: torch.dtype) -> Any:
        return ZeroOptimizer(
            model, self.plan, self.strategy, self._library.utils, rank_zero=self.group.is_rank_zero
        )

    def _synchronising(self, *, last: bool) -> AbstractContextManager[object]:
        self.strategy.model.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def _weights(self) -> dict[str, Any]:
        """Gathered, so that the checkpoint is that of one device."""
        module, weights = self.strategy.lightning_module, {}
        prefix = f"model.{module.model.weights_prefix}"
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                whole = self._library.utils.safe_get_full_fp32_param(parameter)
                if self.group.is_rank_zero:
                    weights["model." + name.removeprefix(prefix)] = whole.cpu()
        return weights

    @contextmanager
    def whole(self, model: CausalLM) -> Iterator[Any]:
        if self.layout.zero_stage == 2:
            yield model if self.group.is_rank_zero else None
        elif model.saves_every_weight:
            yield self._assembled(self._weights())
        else:  # all ranks generate the same text in step, and each layer is gathered as it is reached
            yield model


class ZeroOptimizer:
    """What the callbacks ask of a `GPTOptimizer`, answered from DeepSpeed's engine."""

    def __init__(self, model: CausalLM, plan: Plan, strategy: Any, utils: Any, *, rank_zero: bool) -> None:
        settings, matrices = plan.optimizer, model.matrices()
        self._strategy, self._utils, self._rank_zero = strategy, utils, rank_zero
        self._parameters = trained_order(model.parameters(), matrices)
        rest = self._parameters[len(matrices) :]
        groups = [
            {"params": [*matrices], "peak": settings.lr, "weight_decay": settings.weight_decay},
            {"params": rest, "peak": settings.embedding_lr, "weight_decay": 0.0},
        ]
        self.inner = torch.optim.AdamW(
            [group for group in groups if group["params"]], betas=settings.betas, eps=ADAM_EPS, fused=True
        )
        self.state = self.inner.state
        self.grad_norm, self.skipped_steps, self.skipped_in_a_row = torch.zeros(3).unbind()

    def set_lr_share(self, share_of_peak: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = share_of_peak * group["peak"]

    def zero_grad(self) -> None:
        """The engine's step has done it."""

    def step(self) -> None:
        engine = self._strategy.model
        self._make_moments()
        engine.step()
        skipped = not engine.was_step_applied()
        self.grad_norm = torch.as_tensor(engine.get_global_grad_norm())
        self.skipped_steps += skipped
        self.skipped_in_a_row.add_(1).mul_(skipped)

    def state_dict(self) -> dict[str, Any]:
        """Gathered on rank 0, in the form of `GPTOptimizer`'s."""
        self._make_moments()
        step, state = next(iter(self.state.values()))["step"].cpu(), {}
        for index, parameter in enumerate(self._parameters):
            moments = {key: self._utils.safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
            if self._rank_zero:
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
        """Of the parameters, the master copy and the moments in this process."""
        weights = sum(getattr(parameter, "ds_tensor", parameter).nbytes for parameter in self._parameters)
        return weights + sum(
            t.nbytes for shard, state in self.state.items() for t in (shard, *state.values())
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
