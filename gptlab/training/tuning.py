"""Plan a fine-tune, and load its model."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from gptlab.config.compose import Request
from gptlab.config.schema import Precision, TrainConfig
from gptlab.data.examples import ExampleBatch
from gptlab.errors import UserError
from gptlab.hf.prepared import PreparedExamples
from gptlab.hf.starting import shape_for
from gptlab.hf.tunable import Tunable
from gptlab.hf.weights import add_adapters, load_weights
from gptlab.model.base_shape import BaseShape
from gptlab.planning.notes import Decision
from gptlab.planning.settings import Plan
from gptlab.training.accelerate import DTYPES

log = logging.getLogger(__name__)

Planner = Callable[[Request[TrainConfig], BaseShape], Plan]
_PROBED_EXAMPLES = 4


def plan_and_load(
    request: Request[TrainConfig], data: PreparedExamples, planner: Planner
) -> tuple[Plan, Tunable]:
    config = request.config
    shape = shape_for(data.base, config, data.train, data.seq_len)
    plan = planner(request, shape)
    log.info("Loading %s", data.base.name)
    torch.manual_seed(plan.seed)  # for the adapters
    # What will be sharded may not fit one device until it is.
    device = "cpu" if plan.layout.weight_shards > 1 else plan.hardware.kind
    precision = "fp32" if plan.layout.strategy == "deepspeed" else plan.execution.precision
    network = load_weights(data.base, shape.method, DTYPES[precision], device)
    if (known := len(network.get_input_embeddings().weight)) <= max(
        data.chat.stop_id, data.train.largest_id()
    ):
        raise UserError(
            f"The tokenizer of base={data.base.name} gives ids beyond its {known:,} embeddings. Use "
            "another base."
        )
    if plan.execution.precision == "fp16" and _overflows(network, data):
        del network
        wider: Precision = "bf16" if plan.hardware.native_bf16 else "fp32"
        log.warning("This model's activations overflow fp16, so the run uses %s.", wider)
        request = replace(request, config=replace(config, gpu=replace(config.gpu, precision=wider)))
        plan, model = plan_and_load(request, data, planner)
        return replace(
            plan, decisions=(*plan.decisions, Decision("gpu.precision", wider, "fp16 overflows"))
        ), model
    if shape.method != "full":
        add_adapters(network, config.lora)
    return plan, Tunable(
        network, shape, plan.execution, packing=config.data.packing, destination=plan.hardware.kind
    )


@torch.no_grad()
def _overflows(network: torch.nn.Module, data: PreparedExamples) -> bool:
    device = next(network.parameters()).device
    batch: ExampleBatch = next(data.train.in_order(_PROBED_EXAMPLES))
    with torch.autocast(device.type, torch.float16):
        outputs = (
            network(input_ids=torch.from_numpy(ids[:256])[None].to(device), use_cache=False)
            for ids, _ in batch.examples
        )
        return not all(output.logits.isfinite().all() for output in outputs)
