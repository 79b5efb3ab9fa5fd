"""The plan, as the short checklist that a run starts with."""

import logging

from gptlab.config.options import show
from gptlab.hf.prepared import PreparedExamples
from gptlab.model.base_shape import BaseShape
from gptlab.planning.settings import Plan
from gptlab.reporting.data import describe_reading
from gptlab.reporting.examples import example_lines, marked_example
from gptlab.training.launch import Launch
from gptlab.training.resuming import is_complete
from gptlab.units import format_bytes, format_count, format_duration

log = logging.getLogger(__name__)


def plan_lines(plan: Plan) -> dict[str, str]:
    model, execution, hardware, length = plan.model, plan.execution, plan.hardware, plan.length
    reasons = {decision.key: decision.reason for decision in plan.decisions}

    def why(key: str) -> str:
        return f" ({reasons[key]})" if key in reasons else ""

    limits = []
    if length.max_steps and length.max_sequences:
        tokens = length.max_sequences * model.sequence_tokens
        limits.append(f"{length.max_steps:,} steps, {format_count(tokens)} tokens{why('train.max_steps')}")
    if length.max_seconds:
        limits.append(f"{format_duration(length.max_seconds)} by the clock")
    extras = [
        name
        for name, on in (
            ("CUDA graphs", execution.cuda_graphs),
            ("recompute", execution.recompute),
            ("offload", execution.offload),
        )
        if on
    ]
    passes = (
        "one forward pass"
        if plan.accumulation == 1
        else f"{plan.accumulation} passes of {execution.batch_size}"
    )
    lines = {
        "device": f"{hardware.name} ({hardware.kind}), {execution.precision_name}{why('gpu.precision')}",
        "model": f"{model.arch}, {model.n_layer} layers × {model.d_model}, "
        f"{format_count(model.parameters)} parameters{why('model.d_model')}",
        "step": f"{plan.step_size} × {plan.seq_len} tokens in {passes}",
        "optimizer": f"{plan.optimizer.name} at {plan.optimizer.lr:g}, warm-up of "
        f"{plan.schedule.warmup_steps}, {plan.schedule.name} schedule",
        "length": ", or ".join(limits),
        "compile": ", with ".join([show(execution.compile) + why("gpu.compile"), *extras]),
    }
    if plan.layout.strategy != "single":
        lines["parallel"] = f"{plan.layout}{why('parallel.name')}; passes and memory are those of one device"
    if isinstance(model, BaseShape):
        lines["model"] = (
            f"{model.name}, {format_count(model.parameters)} parameters; {model.method} trains "
            f"{format_count(model.trainable_parameters)}"
        )
        lines["step"] = (
            f"{plan.step_size} examples, in passes of up to {model.pass_tokens(execution.batch_size):,} "
            "tokens"
        )
    return lines


def print_checklist(launch: Launch) -> None:
    plan, data = launch.plan, launch.data.facts
    step = launch.checkpoint["gptlab"]["progress"]["step"] if launch.checkpoint else 0
    if is_complete(plan, launch.checkpoint):
        print(f"{launch.run.path} has already finished. A train.max_steps above {step:,} would extend it.")
        return
    if isinstance(launch.data, PreparedExamples):
        print(marked_example(launch.data))
        data_lines = example_lines(launch.data)
    else:
        reason = f" ({data.tokenizer_reason})" if data.tokenizer_reason else ""
        data_lines = {
            "read": describe_reading(launch.data),
            "data": f"{format_count(data.train_tokens)} tokens, and {format_count(data.val_tokens)} held out",
            "tokenizer": f"{data.tokenizer}, {data.vocab_size:,} tokens{reason}",
        }
    lines = {
        **data_lines,
        **plan_lines(plan),
        "estimate": f"{format_bytes(plan.memory_bytes)} of {format_bytes(plan.capacity_bytes)}, "
        f"{format_count(plan.tokens_per_second)} tokens/s, {format_duration(plan.seconds)}",
        "folder": f"{launch.run.path} (plan.json has every reason)",
    }
    print(
        "Plan for a SHORT TRIAL" if plan.trial else f"Plan, resuming after step {step:,}" if step else "Plan"
    )
    for label, line in lines.items():
        print(f"  - {label:<10}{line}", flush=True)
    for warning in plan.warnings:
        log.warning(warning)
