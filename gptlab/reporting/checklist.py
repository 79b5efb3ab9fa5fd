"""The plan, as the short checklist that a run starts with."""

from gptlab.config.options import show
from gptlab.engine.execution import checkpointed_layers
from gptlab.planning.settings import Plan
from gptlab.units import format_count, format_duration


def plan_lines(plan: Plan) -> dict[str, str]:
    model, execution, hardware, length = plan.model, plan.execution, plan.hardware, plan.length
    reasons = {decision.key: decision.reason for decision in plan.decisions}

    def why(key: str) -> str:
        return f" ({reasons[key]})" if key in reasons else ""

    limits = []
    if plan.may_end_early:
        epochs = next(decision.value for decision in plan.decisions if decision.key == "train.epochs")
        limits.append(f"{epochs:g} epochs{why('train.epochs')}")
    elif length.max_steps and length.max_sequences:
        tokens = length.max_sequences * model.workload.mean_tokens
        limits.append(f"{length.max_steps:,} steps, {format_count(tokens)} tokens{why('train.max_steps')}")
    if length.max_seconds:
        limits.append(f"{format_duration(length.max_seconds)} by the clock")
    layers = checkpointed_layers(execution.gradient_checkpointing, model.n_layer)
    extras = []
    if execution.cuda_graphs:
        extras.append("CUDA graphs")
    if layers:
        extras.append(f"gradient checkpointing of {layers} of {model.n_layer} layers")
    if execution.offload_activations:
        extras.append("their inputs offloaded")
    if execution.mlp_tile_tokens:
        extras.append(f"MLPs in tiles of {execution.mlp_tile_tokens:,} tokens")
    if execution.offload:
        extras.append("offload")
    lines = {
        "device": f"{hardware.name} ({hardware.kind}), {execution.precision_name}{why('gpu.precision')}",
        **model.describe(plan.global_batch_size, execution.micro_batch_size, plan.accumulation),
        "optimizer": f"{plan.optimizer.name} at {plan.optimizer.lr:g}, warm-up of "
        f"{plan.schedule.warmup_steps}, {plan.schedule.name} schedule",
        "length": ", or ".join(limits),
        "compile": ", with ".join([show(execution.compile) + why("gpu.compile"), *extras]),
    }
    lines["model"] += why("model.d_model")
    if noise := model.noise_rate:
        lines["dropout"] = f"{noise:g}{why('model.dropout')}"
        if plan.average:
            lines["dropout"] += ", and averaged weights"
    if plan.layout.strategy != "single":
        lines["parallel"] = (
            f"{plan.layout}{why('parallel.name')}; micro-batches and memory are those of one device"
        )
    return lines
